//! Serving a stream to concentrators.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sealbus::{Delivery, Rate, Subscription};
use sealbus_formats::c37118::{Decoded, Decoder, MAX_SOURCES};
use sealbus_model::phasor::Frame;
use sealbus_net::socket::within;
use sealbus_net::{Listener, system_time};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::Notify;

use super::fanout::{ClientId, Fanout};
use crate::error::GatewayError;
use crate::throttle::Throttle;
use crate::timeouts::WRITE_TIMEOUT;

const MAX_CLIENTS: usize = 1024;
const FIRST_COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// The options of a [`Server`].
pub struct ServerOptions {
    /// The only source to serve, whatever IDCODE a concentrator names. `None` serves them all.
    pub idcode: Option<u16>,
    /// The rate that the subscription asked for.
    pub rate: Option<Rate>,
    /// The addresses that may connect. Empty lets anyone connect.
    pub allowed: Vec<IpAddr>,
}

/// A gateway that serves a subscription's frames to concentrators.
pub struct Server {
    pub listener: Listener,
    pub subscription: Subscription,
    pub serving: ServerOptions,
}

/// The state that a server's connections share.
struct ServerContext {
    fanout: Mutex<Fanout>,
    allowed: Vec<IpAddr>,
    warnings: Throttle,
}

impl Server {
    /// Serves until `stop`, or until the member loses its grant to subscribe. Returns how many notices told of a loss.
    pub fn run(self, stop: BoxFuture<'_, ()>) -> BoxFuture<'_, Result<u64, GatewayError>> {
        Box::pin(async move {
            let Self { listener, mut subscription, serving: ServerOptions { idcode, rate, allowed } } = self;
            let context =
                Arc::new(ServerContext { fanout: Fanout::new(idcode).into(), allowed, warnings: Throttle::default() });
            let mut losses = 0;
            let pump = async {
                while let Some(delivery) = subscription.recv().await? {
                    match delivery {
                        Delivery::Event(received) => context.deliver(Frame::of(&received.event), rate).await,
                        Delivery::Notice(notice) => {
                            losses += u64::from(notice.is_loss());
                            tracing::warn!("{notice}");
                        }
                    }
                }
                Ok::<_, GatewayError>(())
            };
            tokio::select! {
                outcome = pump => outcome?,
                () = listener.with_first_byte_timeout(None).run(|stream, _| serve(stream, context.clone())) => {}
                () = stop => {}
            }
            Ok(losses)
        })
    }
}

impl ServerContext {
    async fn deliver(&self, frame: Option<&Frame>, rate: Option<Rate>) {
        let Some(frame) = frame else {
            self.warnings.warn(system_time(), "passed over an event that is no C37.118 frame");
            return;
        };
        let slowed = rate.map(|rate| frame.slowed_to(rate));
        if !self.fanout.lock().handle_frame(slowed.as_ref().unwrap_or(frame)) {
            let warning = format_args!("passed over a source past the limit of {MAX_SOURCES}; name one with --idcode");
            self.warnings.warn(system_time(), warning);
        }
        while self.fanout.lock().is_congested(system_time()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

async fn serve(mut stream: TcpStream, context: Arc<ServerContext>) {
    let Ok(peer) = stream.peer_addr() else { return };
    let is_allowed = context.allowed.is_empty() || context.allowed.contains(&peer.ip().to_canonical());
    if !is_allowed || context.fanout.lock().client_count() >= MAX_CLIENTS {
        let cause = if is_allowed { "1,024 concentrators are connected" } else { "--allow does not name it" };
        context.warnings.warn(system_time(), format_args!("turned {peer} away: {cause}"));
        return;
    }
    let (wake, (reader, writer)) = (Arc::new(Notify::new()), stream.split());
    let id = context.fanout.lock().add(wake.clone(), system_time());
    let outcome = tokio::select! {
        Err(error) = read_commands(reader, peer, id, &context) => error,
        Err(error) = write_frames(writer, id, &wake, &context) => error,
    };
    context.fanout.lock().remove(id);
    match outcome.kind() {
        io::ErrorKind::Other | io::ErrorKind::TimedOut => {
            context.warnings.warn(system_time(), format_args!("closed {peer}: {outcome}"));
        }
        _ => tracing::debug!("{peer} has gone: {outcome}"),
    }
}

async fn read_commands(
    mut reader: ReadHalf<'_>,
    peer: SocketAddr,
    id: ClientId,
    context: &ServerContext,
) -> io::Result<()> {
    let (mut decoder, mut buffer) = (Decoder::default(), [0; 512]);
    let mut deadline = Some(tokio::time::Instant::now() + FIRST_COMMAND_TIMEOUT);
    loop {
        let reading = reader.read(&mut buffer);
        let length = match deadline {
            Some(at) => {
                tokio::time::timeout_at(at, reading).await.map_err(|_| io::Error::other("it sent no command"))?
            }
            None => reading.await,
        };
        decoder.push(&buffer[..Some(length?).filter(|length| *length > 0).ok_or(io::ErrorKind::UnexpectedEof)?]);
        while let Some(piece) = decoder.poll() {
            match piece {
                Decoded::Command(header, command) => {
                    let (mut fanout, idcode) = (context.fanout.lock(), header.idcode);
                    if !fanout.handle_command(id, idcode, command) && deadline.is_some() {
                        let mut heard = fanout.sources();
                        heard.truncate(20);
                        let warning = format_args!("{peer} waits for IDCODE {idcode}; frames have come from {heard:?}");
                        context.warnings.warn(system_time(), warning);
                    }
                    deadline = None;
                }
                Decoded::Damage(damage) => {
                    _ = context.warnings.warn(system_time(), format_args!("{peer}: skipped {damage}"))
                }
                Decoded::Data(_) | Decoded::Unconfigured(..) | Decoded::Config(_) => {
                    return Err(io::Error::other("it sends as a device does, and this gateway only serves"));
                }
            }
        }
    }
}

async fn write_frames(
    mut writer: WriteHalf<'_>,
    id: ClientId,
    wake: &Notify,
    context: &ServerContext,
) -> io::Result<()> {
    loop {
        wake.notified().await;
        let bytes = context.fanout.lock().poll_send(id, system_time()).map_err(io::Error::other)?;
        for part in bytes.chunks(64 << 10) {
            within(WRITE_TIMEOUT, writer.write_all(part)).await?;
        }
    }
}
