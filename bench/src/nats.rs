//! nats-server with TLS: core NATS and JetStream through async-nats, and core NATS on a raw socket.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::jetstream::{self, stream};
use async_nats::{Client, ConnectOptions, Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufStream};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};
use crate::process::{Server, tls_connector, write_certificate};

const NAME: &str = "load";
const SUBJECT: Subject = Subject::from_static(NAME);
/// The size of a subscriber's queue. It exceeds the benchmark's window, so the library drops nothing.
const QUEUED_MESSAGES: usize = 1 << 18;
/// How many publishes may await JetStream's acknowledgement. The library's own limit is 5,000.
const UNACKNOWLEDGED_MESSAGES: usize = 4096;
const BULK_BYTES: usize = 64 << 10;

/// A running nats-server, with TLS and JetStream.
pub struct Deployment {
    address: String,
    _server: Server,
    folder: TempDir,
}

impl Deployment {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        write_certificate(folder.path())?;
        let mut command = Command::new("nats-server");
        command.current_dir(folder.path()).args(
            "--addr 127.0.0.1 --port -1 --tls --tlscert cert.pem --tlskey key.pem --jetstream --store_dir store"
                .split(' '),
        );
        let (_server, address) = Server::start(&mut command, "Listening for client connections on ")?;
        Ok(Self { address, _server, folder })
    }

    /// The flags that put a stream on this server.
    pub fn via(&self) -> Result<String> {
        let credentials = self.folder.path().join("credentials.toml");
        std::fs::write(&credentials, "ca = 'cert.pem'")?;
        Ok(format!("--via tls://{} --via-credentials {}", self.address, credentials.display()))
    }

    pub async fn core_round(&self, work: Workload) -> Result<Outcome> {
        let (mut clients, mut receivers) = (Vec::new(), Vec::new());
        for _ in 0..work.subscribers {
            let client = self.connect().await?;
            receivers.push(client.subscribe(SUBJECT).await?);
            // A flush does not wait for the server, but a message that comes back shows that it has the subscription.
            client.publish(SUBJECT, "ready".into()).await?;
            for receiver in &mut receivers {
                receiver.receive(|_| Ok(())).await?;
            }
            clients.push(client);
        }
        Ok(drive::run(work, self.connect().await?, receivers).await?.0)
    }

    /// Runs a round on a stream that is stored in files. Publishing is pipelined, and the one consumer acknowledges
    /// nothing.
    pub async fn jetstream_round(&self, work: Workload) -> Result<Outcome> {
        let (context, reader) = (jetstream::new(self.connect().await?), jetstream::new(self.connect().await?));
        let config = stream::Config { name: NAME.into(), storage: stream::StorageType::File, ..Default::default() };
        let log = reader.create_stream(config).await?;
        let consumer = log.create_consumer(pull::Config { ack_policy: AckPolicy::None, ..Default::default() }).await?;
        let messages = consumer.stream().max_messages_per_batch(2 * UNACKNOWLEDGED_MESSAGES).messages().await?;
        let (outcome, _) =
            drive::run(work, JetStreamSender { context, awaited: VecDeque::new() }, vec![messages]).await?;
        reader.delete_stream(NAME).await?;
        Ok(outcome)
    }

    pub async fn raw_round(&self, work: Workload) -> Result<Outcome> {
        let subscriber = self.raw(&format!("SUB {NAME} 1\r\n"), format!("MSG {NAME} 1"), work).await?;
        Ok(drive::run(work, self.raw("", format!("PUB {NAME}"), work).await?, vec![subscriber]).await?.0)
    }

    async fn raw(&self, request: &str, verb: String, work: Workload) -> Result<RawClient> {
        let (mut plain, mut line) = (BufReader::new(TcpStream::connect(&self.address).await?), Vec::new());
        plain.get_ref().set_nodelay(true)?;
        plain.read_until(b'\n', &mut line).await?;
        let tls = tls_connector(self.folder.path())?.connect(Ipv4Addr::LOCALHOST.into(), plain.into_inner()).await?;
        let mut socket = BufStream::with_capacity(BULK_BYTES, BULK_BYTES, tls);
        socket.write_all(format!("CONNECT {{\"verbose\":false}}\r\n{request}PING\r\n").as_bytes()).await?;
        socket.flush().await?;
        while !line.ends_with(b"PONG\r\n") {
            ensure!(socket.read_until(b'\n', &mut line).await? > 0, "nats-server closed the connection");
        }
        Ok(RawClient { socket, head: format!("{verb} {}\r\n", work.bytes), line, body: vec![0; work.bytes + 2] })
    }

    async fn connect(&self) -> Result<Client> {
        let options =
            ConnectOptions::new().require_tls(true).add_root_certificates(self.folder.path().join("cert.pem"));
        Ok(options.subscription_capacity(QUEUED_MESSAGES).connect(format!("tls://{}", self.address)).await?)
    }
}

impl EventSender for Client {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        Ok(self.publish(SUBJECT, event).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(Client::flush(self).await?)
    }
}

impl EventReceiver for Subscriber {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the subscription ended")?.payload)
    }
}

/// A JetStream publisher, with the acknowledgements that it still awaits.
struct JetStreamSender {
    context: jetstream::Context,
    awaited: VecDeque<PublishAckFuture>,
}

impl JetStreamSender {
    async fn await_all_but(&mut self, count: usize) -> Result<()> {
        while self.awaited.len() > count {
            self.awaited.pop_front().context("it is not empty")?.await?;
        }
        Ok(())
    }
}

impl EventSender for JetStreamSender {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        self.awaited.push_back(self.context.publish(SUBJECT, event).await?);
        self.await_all_but(UNACKNOWLEDGED_MESSAGES).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.await_all_but(0).await
    }
}

impl EventReceiver for pull::Stream {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the consumer ended")??.payload)
    }
}

/// A NATS client that speaks the protocol directly on a socket.
struct RawClient {
    socket: BufStream<TlsStream<TcpStream>>,
    /// The line before each message.
    head: String,
    line: Vec<u8>,
    body: Vec<u8>,
}

impl EventSender for RawClient {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        for part in [self.head.as_bytes(), &event, b"\r\n"] {
            self.socket.write_all(part).await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.socket.flush().await?)
    }
}

impl EventReceiver for RawClient {
    /// A round is over long before the server would miss an answer to its PING.
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        loop {
            self.line.clear();
            ensure!(self.socket.read_until(b'\n', &mut self.line).await? > 0, "nats-server closed the connection");
            if self.line == self.head.as_bytes() {
                self.socket.read_exact(&mut self.body).await?;
                return check(self.body.trim_ascii_end());
            }
        }
    }
}
