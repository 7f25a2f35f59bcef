//! The most that a server between a publisher and its subscribers could do: copy bytes, with no TLS and no protocol.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use anyhow::Result;
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};
use crate::process::Server;

const BUFFER_BYTES: usize = 64 << 10;

pub async fn round(work: Workload) -> Result<Outcome> {
    let mut command = Command::new(std::env::current_exe()?);
    let (_server, address) =
        Server::start(command.args(["--fan-out", &work.subscribers.to_string()]), "listening on ")?;
    let mut receivers = Vec::new();
    for _ in 0..work.subscribers {
        receivers.push(PlainReceiver(
            BufReader::with_capacity(BUFFER_BYTES, TcpStream::connect(&address).await?),
            vec![0; work.bytes],
        ));
    }
    let socket = TcpStream::connect(&address).await?;
    socket.set_nodelay(true)?;
    let capacity = if work.per_second.is_some() { 0 } else { BUFFER_BYTES };
    Ok(drive::run(work, PlainSender(BufWriter::with_capacity(capacity, socket)), receivers).await?.0)
}

/// Copies the last connection's bytes to those that came before it.
pub fn serve(subscribers: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    let mut outputs = listener.incoming().take(subscribers).collect::<Result<Vec<_>, _>>()?;
    outputs.iter().try_for_each(|output| output.set_nodelay(true))?;
    let (mut input, mut buffer) = (listener.accept()?.0, vec![0; BUFFER_BYTES]);
    while let length @ 1.. = input.read(&mut buffer)? {
        outputs.iter_mut().try_for_each(|output| output.write_all(&buffer[..length]))?;
    }
    Ok(())
}

/// The publisher's socket to the copying server.
struct PlainSender(BufWriter<TcpStream>);

impl EventSender for PlainSender {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        Ok(self.0.write_all(&event).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush().await?)
    }
}

/// A subscriber's socket from the copying server, with a buffer for one event.
struct PlainReceiver(BufReader<TcpStream>, Vec<u8>);

impl EventReceiver for PlainReceiver {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        self.0.read_exact(&mut self.1).await?;
        check(&self.1)
    }
}
