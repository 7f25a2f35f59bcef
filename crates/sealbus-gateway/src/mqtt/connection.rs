//! One client's socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::v5::{Connect, ConnectAck, ConnectAckReason as RelayError, DisconnectReasonCode as Reason, Packet};
use sealbus_net::socket::within;
use sealbus_net::{HandshakePermit, blocking, system_time};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::Shared;
use super::hub::{Arrival, LinkId};
use super::users::User;
use super::wire::{BadStart, Version, take_connect};
use crate::WRITE_LIMIT;

/// For TLS, and again for CONNECT and the check of its password. Small devices are slow at both.
pub(super) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
/// Longer than a password takes to check, so that a refusal's time does not show which names exist.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// For a closing connection's last packets.
const LINGER: Duration = Duration::from_secs(2);
/// What is read at once from a quiet client, and from a busy one.
const READ_BYTES: [usize; 2] = [1 << 10, 64 << 10];

pub(super) async fn serve(stream: TcpStream, permit: HandshakePermit, shared: Arc<Shared>) {
    let (Ok(peer), tls) = (stream.peer_addr(), shared.door.lock().tls.clone()) else { return };
    let outcome = match tls {
        None => converse(stream, permit, &shared).await,
        Some(tls) => match within(HANDSHAKE_LIMIT, tls.accept(stream)).await {
            Ok(stream) => converse(stream, permit, &shared).await,
            Err(error) => Err(io::Error::new(error.kind(), format!("TLS failed: {error}"))),
        },
    };
    match outcome {
        // Health checks connect and leave.
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            shared.warnings.warn(system_time(), format_args!("turned {peer} away: {error}"));
        }
        _ => {}
    }
}

/// It fails only if the client is not let in.
async fn converse(stream: impl AsyncRead + AsyncWrite, permit: HandshakePermit, shared: &Shared) -> io::Result<()> {
    let ((mut reader, mut writer), mut input, wake) =
        (tokio::io::split(stream), BytesMut::new(), Arc::new(Notify::new()));
    let greeted = within(HANDSHAKE_LIMIT, greet(&mut reader, &mut input, &wake, shared)).await?;
    let outcome = match greeted {
        Ok(link) => {
            drop(permit);
            let mut writing = std::pin::pin!(link.write(&mut writer, &wake));
            tokio::select! {
                _ = &mut writing => {}
                reason = link.read(&mut reader, input) => {
                    shared.hub.lock().close(link.id, reason, system_time());
                    let _ = timeout(LINGER, writing).await;
                }
            }
            Ok(())
        }
        Err(Turned { version, refusal, who }) => {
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

struct Turned {
    version: Version,
    refusal: RelayError,
    /// For the log.
    who: String,
}

async fn greet<'a>(
    reader: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
    wake: &Arc<Notify>,
    shared: &'a Shared,
) -> io::Result<Result<Connected<'a>, Turned>> {
    let (version, connect) = loop {
        match take_connect(input) {
            Ok(Some(first)) => break first,
            Ok(None) => input.reserve(READ_BYTES[0]),
            Err(BadStart::NotMqtt) => return Err(io::Error::other("it does not speak MQTT, or expects TLS")),
            Err(BadStart::Refused(version, refusal)) => {
                return Ok(Err(Turned { version, refusal, who: String::new() }));
            }
        }
        if reader.read_buf(input).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    };
    let (who, has_will) = (
        format!(", for client {:?}", &connect.client_id[..connect.client_id.floor_char_boundary(64)]),
        connect.last_will.is_some(),
    );
    let patience = (connect.keep_alive > 0).then(|| Duration::from_millis(u64::from(connect.keep_alive) * 1500));
    let checked = authenticate(&connect, shared).await;
    // The door stays locked, so that a change to the file cannot pass between this check and the session.
    let door = shared.door.lock();
    let user = checked.and_then(|user| match &door.users {
        Some(users) => {
            users.get(&user.name).filter(|now| now.has_password_of(&user)).cloned().ok_or(RelayError::NotAuthorized)
        }
        None => Ok(user),
    });
    let is_known = user.is_ok();
    let id = user.and_then(|user| {
        shared.hub.lock().connect(Arrival { version, connect, user, wake: wake.clone() }, system_time())
    });
    Ok(id.map(|id| Connected { id, version, patience, shared }).map_err(|refusal| {
        let is_for_will = is_known && has_will && refusal == RelayError::NotAuthorized;
        Turned {
            version,
            refusal,
            who: if is_for_will { format!("{who}, whose will it may not publish") } else { who },
        }
    }))
}

async fn authenticate(connect: &Connect, shared: &Shared) -> Result<Arc<User>, RelayError> {
    let Some(users) = shared.door.lock().users.clone() else { return Ok(Arc::default()) };
    let name = connect.username.clone().ok_or(RelayError::NotAuthorized)?;
    let (password, turn) = (connect.password.clone().unwrap_or_default(), shared.hashing.clone().acquire_owned().await);
    let check = move || {
        let _turn = turn;
        users.authenticate(&name, &password)
    };
    let (refuse_at, user) = (Instant::now() + REFUSAL_DELAY, blocking(check).await);
    if user.is_none() {
        tokio::time::sleep_until(refuse_at).await;
    }
    user.ok_or(RelayError::BadUserNameOrPassword)
}

/// A link in the hub, for as long as this lives.
struct Connected<'a> {
    id: LinkId,
    version: Version,
    /// One and a half times its keep-alive.
    patience: Option<Duration>,
    shared: &'a Shared,
}

impl Connected<'_> {
    /// Returns what to tell the client, if it is still there.
    async fn read(&self, reader: &mut (impl AsyncRead + Unpin), mut input: BytesMut) -> Option<Reason> {
        let (mut heard_at, mut packets, mut is_busy) = (Instant::now(), Vec::new(), false);
        loop {
            let fault = loop {
                match self.version.take_packet(&mut input) {
                    Ok(Some(packet)) => packets.push(packet),
                    other => break other.err(),
                }
            };
            if !packets.is_empty() {
                self.hand_over(std::mem::take(&mut packets)).await;
                heard_at = Instant::now();
            }
            if fault.is_some() {
                return fault;
            }
            if input.is_empty() && !is_busy {
                input = BytesMut::new();
            }
            input.reserve(READ_BYTES[usize::from(is_busy)]);
            let length = match self.patience {
                Some(patience) => match timeout_at(heard_at + patience, reader.read_buf(&mut input)).await {
                    Ok(read) => read,
                    Err(_) => return Some(Reason::KeepAliveTimeout),
                },
                None => reader.read_buf(&mut input).await,
            };
            is_busy = length.ok().filter(|length| *length > 0)? >= READ_BYTES[0];
        }
    }

    async fn hand_over(&self, packets: Vec<Packet>) {
        let Shared { hub, has_uplink_room, .. } = self.shared;
        while packets.iter().any(|packet| matches!(packet, Packet::Publish(_))) {
            let has_room = has_uplink_room.notified();
            if !hub.lock().is_uplink_full() {
                break;
            }
            has_room.await;
        }
        let (mut hub, now) = (hub.lock(), system_time());
        packets.into_iter().for_each(|packet| hub.handle_packet(self.id, packet, now));
    }

    async fn write(&self, writer: &mut (impl AsyncWrite + Unpin), wake: &Notify) -> io::Result<()> {
        let mut out = BytesMut::new();
        loop {
            let is_open = self.shared.hub.lock().poll_send(self.id, &mut out, system_time());
            if out.is_empty() && is_open {
                out = BytesMut::new();
                wake.notified().await;
                continue;
            }
            for part in out.chunks(READ_BYTES[1] * 2) {
                within(WRITE_LIMIT, async { writer.write_all(part).await.and(writer.flush().await) }).await?;
            }
            out.clear();
            if !is_open {
                return Ok(());
            }
        }
    }
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.shared.hub.lock().remove_link(self.id, system_time());
    }
}
