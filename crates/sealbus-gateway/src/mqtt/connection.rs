//! The task that serves one client's socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::v5::{Connect, ConnectAck, ConnectAckReason, DisconnectReasonCode as DisconnectReason, Packet};
use sealbus_net::socket::within;
use sealbus_net::{HandshakePermit, blocking};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::access::common_name;
use super::context::GatewayContext;
use super::hub::{ConnectRequest, LinkId};
use super::users::{Login, User};
use super::websocket;
use super::wire::{BadConnect, Version, take_connect};
use crate::timeouts::WRITE_TIMEOUT;

/// The time allowed for each of TLS, a WebSocket, and CONNECT with the check of its password. Small devices are slow.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// The least time before a wrong password is refused. It is longer than a check takes, so that timing does not show
/// which names exist.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// The time allowed for a closing connection's last packets.
const LINGER: Duration = Duration::from_secs(2);
/// What is read at once from a quiet client, and from a busy one.
const READ_BYTES: [usize; 2] = [1 << 10, 64 << 10];

/// A client's bytes, over TCP, TLS or a WebSocket.
trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub(super) async fn serve(stream: TcpStream, permit: HandshakePermit, context: Arc<GatewayContext>) {
    let (Ok(peer), tls) = (stream.peer_addr(), context.access.lock().tls.clone()) else { return };
    let outcome = match open_transport(stream, tls).await {
        Ok((stream, login)) => run_connection(stream, login, permit, &context).await,
        Err(error) => Err(error),
    };
    match outcome {
        // Health checks connect and leave.
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            context.warnings.warn(context.now(), format_args!("turned {peer} away: {error}"));
        }
        _ => {}
    }
}

/// Completes TLS and a WebSocket's upgrade, where there are those. Returns what they show of the client too.
async fn open_transport(stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<(Box<dyn Transport>, Login)> {
    let (mut login, has_tls) = (Login::default(), tls.is_some());
    let stream: Box<dyn Transport> = match tls {
        None => Box::new(stream),
        Some(tls) => {
            let failed = |error: io::Error| match error.to_string() {
                cause if cause.contains("UnsupportedCertVersion") => {
                    io::Error::other("its certificate is of X.509 version 1; issue it again with an extension")
                }
                cause => io::Error::new(error.kind(), format!("TLS failed: {cause}")),
            };
            let stream = within(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.map_err(failed)?;
            login.certified_name = stream.get_ref().1.peer_certificates().and_then(|chain| common_name(chain.first()?));
            Box::new(stream)
        }
    };
    let mut stream = BufReader::with_capacity(1, stream);
    if within(HANDSHAKE_TIMEOUT, stream.fill_buf()).await? != [websocket::FIRST_BYTE] {
        return Ok((Box::new(stream), login));
    }
    let (stream, is_cross_site) = within(HANDSHAKE_TIMEOUT, websocket::accept(stream, has_tls)).await?;
    Ok((Box::new(stream), Login { is_cross_site, ..login }))
}

/// Serves a client from its CONNECT to its end. Fails only if the client is not let in.
async fn run_connection(
    stream: Box<dyn Transport>,
    login: Login,
    permit: HandshakePermit,
    context: &GatewayContext,
) -> io::Result<()> {
    let ((mut reader, mut writer), mut input, wake) =
        (tokio::io::split(stream), BytesMut::new(), Arc::new(Notify::new()));
    let handshaken = within(HANDSHAKE_TIMEOUT, handshake(&mut reader, &mut input, login, &wake, context)).await?;
    let outcome = match handshaken {
        Ok(link) => {
            drop(permit);
            let mut writing = std::pin::pin!(link.write(&mut writer, &wake));
            let mut reading = std::pin::pin!(link.read(&mut reader, input));
            tokio::select! {
                // A client that has gone may have left acknowledgements, without which it would get messages twice.
                written = &mut writing => if written.is_err() {
                    let _ = timeout(LINGER, reading).await;
                },
                reason = &mut reading => {
                    context.hub.lock().close(link.id, reason, context.now());
                    let _ = timeout(LINGER, writing).await;
                }
            }
            Ok(())
        }
        Err(ConnectRefusal { version, refusal, who }) => {
            let mut out = BytesMut::new();
            version.write(Packet::from(ConnectAck { reason_code: refusal, ..Default::default() }), &mut out);
            let _ = timeout(LINGER, writer.write_all(&out)).await;
            Err(io::Error::other(format!("{refusal:?} ({:#04x}){who}", u8::from(refusal))))
        }
    };
    // Closing with bytes unread would reset the connection, and the client might never see the reason.
    let _ = timeout(LINGER, async {
        (writer.shutdown().await, tokio::io::copy(&mut reader, &mut tokio::io::sink()).await)
    })
    .await;
    outcome
}

/// A refused CONNECT: what to tell the client, and what to log.
struct ConnectRefusal {
    version: Version,
    refusal: ConnectAckReason,
    /// The end of the log message, which names the client. Empty if the packet could not be read.
    who: String,
}

/// Reads the CONNECT, checks its password and joins the client to the hub.
async fn handshake<'a>(
    reader: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
    login: Login,
    wake: &Arc<Notify>,
    context: &'a GatewayContext,
) -> io::Result<Result<Connection<'a>, ConnectRefusal>> {
    let greeting = loop {
        match take_connect(input) {
            Ok(Some(first)) => break first,
            Ok(None) => input.reserve(READ_BYTES[0]),
            Err(BadConnect::NotMqtt) => return Err(io::Error::other("it does not speak MQTT, or expects TLS")),
            Err(BadConnect::Refused(version, refusal)) => {
                return Ok(Err(ConnectRefusal { version, refusal, who: String::new() }));
            }
        }
        if reader.read_buf(input).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    };
    let (version, connect) = (greeting.version, &greeting.connect);
    let cut = |text: &str| format!("{:?}", &text[..text.floor_char_boundary(64)]);
    let (mut who, has_will) = (format!(", for client {}", cut(&connect.client_id)), connect.last_will.is_some());
    who.extend(login.certified_name.as_deref().map(|name| format!(" with a certificate for {}", cut(name))));
    who.extend(login.is_cross_site.then_some(" on a web page of another site, which needs a password"));
    let idle_timeout = (connect.keep_alive > 0).then(|| Duration::from_millis(u64::from(connect.keep_alive) * 1500));
    let checked = authenticate(connect, login, context).await;
    // The lock is held until the session exists, so that a change to the users file cannot come between this check and
    // that.
    let access = context.access.lock();
    let user = checked.and_then(|user| match &access.users {
        Some(users) => {
            users.get(&user.name).filter(|now| now.has_login_of(&user)).cloned().ok_or(ConnectAckReason::NotAuthorized)
        }
        None => Ok(user),
    });
    let is_known = user.is_ok();
    let id = user.and_then(|user| {
        context.hub.lock().connect(ConnectRequest { greeting, user, wake: wake.clone() }, context.now())
    });
    Ok(id.map(|id| Connection { id, version, idle_timeout, context }).map_err(|refusal| {
        let is_for_will = is_known && has_will && refusal == ConnectAckReason::NotAuthorized;
        ConnectRefusal {
            version,
            refusal,
            who: if is_for_will { format!("{who}, whose will it may not publish") } else { who },
        }
    }))
}

async fn authenticate(
    connect: &Connect,
    login: Login,
    context: &GatewayContext,
) -> Result<Arc<User>, ConnectAckReason> {
    let Some(users) = context.access.lock().users.clone() else {
        return if login.is_cross_site { Err(ConnectAckReason::NotAuthorized) } else { Ok(Arc::default()) };
    };
    let (name, password) =
        (connect.username.as_deref().map(String::from), connect.password.as_deref().unwrap_or_default());
    let login = Login { name, password: password.into(), ..login };
    if login.name.is_none() && login.certified_name.is_none() {
        return Err(ConnectAckReason::NotAuthorized);
    }
    let permit = context.hashing.clone().acquire_owned().await;
    let check = move || {
        let _permit = permit;
        users.authenticate(&login)
    };
    let (refuse_at, user) = (Instant::now() + REFUSAL_DELAY, blocking(check).await);
    if user.is_none() {
        tokio::time::sleep_until(refuse_at).await;
    }
    user.ok_or(ConnectAckReason::BadUserNameOrPassword)
}

/// An accepted client's handle on its link in the hub. Dropping it removes the link.
struct Connection<'a> {
    id: LinkId,
    version: Version,
    /// One and a half times the client's keep-alive, or `None` if it asked for none.
    idle_timeout: Option<Duration>,
    context: &'a GatewayContext,
}

impl Connection<'_> {
    /// Passes the client's packets to the hub until the connection must end. Returns the reason to tell the client, or
    /// `None` if it has gone.
    async fn read(&self, reader: &mut (impl AsyncRead + Unpin), mut input: BytesMut) -> Option<DisconnectReason> {
        let (mut heard_at, mut packets, mut is_busy) = (Instant::now(), Vec::new(), false);
        loop {
            let fault = loop {
                match self.version.take_packet(&mut input) {
                    Ok(Some(packet)) => packets.push(packet),
                    other => break other.err(),
                }
            };
            if !packets.is_empty() {
                self.pass_to_hub(std::mem::take(&mut packets)).await;
                heard_at = Instant::now();
            }
            if fault.is_some() {
                return fault;
            }
            if input.is_empty() && !is_busy {
                input = BytesMut::new();
            }
            input.reserve(READ_BYTES[usize::from(is_busy)]);
            let length = match self.idle_timeout {
                Some(idle_timeout) => match timeout_at(heard_at + idle_timeout, reader.read_buf(&mut input)).await {
                    Ok(read) => read,
                    Err(_) => return Some(DisconnectReason::KeepAliveTimeout),
                },
                None => reader.read_buf(&mut input).await,
            };
            is_busy = length.ok().filter(|length| *length > 0)? >= READ_BYTES[0];
        }
    }

    /// Gives the hub these packets. If any is a PUBLISH, waits first for room in the uplink's queue.
    async fn pass_to_hub(&self, packets: Vec<Packet>) {
        let GatewayContext { hub, has_uplink_room, .. } = self.context;
        while packets.iter().any(|packet| matches!(packet, Packet::Publish(_))) {
            let has_room = has_uplink_room.notified();
            if !hub.lock().is_uplink_full() {
                break;
            }
            has_room.await;
        }
        let (mut hub, now) = (hub.lock(), self.context.now());
        packets.into_iter().for_each(|packet| hub.handle_packet(self.id, packet, now));
    }

    /// Sends what the hub has for this client, until its link is closed.
    async fn write(&self, writer: &mut (impl AsyncWrite + Unpin), wake: &Notify) -> io::Result<()> {
        let mut out = BytesMut::new();
        loop {
            let is_open = self.context.hub.lock().poll_send(self.id, &mut out, self.context.now());
            if out.is_empty() && is_open {
                out = BytesMut::new();
                wake.notified().await;
                continue;
            }
            for part in out.chunks(READ_BYTES[1] * 2) {
                within(WRITE_TIMEOUT, async { writer.write_all(part).await.and(writer.flush().await) }).await?;
            }
            out.clear();
            if !is_open {
                return Ok(());
            }
        }
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.context.hub.lock().remove_link(self.id, self.context.now());
    }
}
