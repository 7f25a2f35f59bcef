//! Joining a domain from an invite.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures_core::future::BoxFuture;
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::exchange::Initiator;
use sealbus_crypto::stack::Modules;
use sealbus_model::NodeName;
use sealbus_net::noise::{self, DialError};
use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT};
use sealbus_net::{Backoff, steady_time};
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad};
use sealbus_proto::wire::management::{
    FromAuthority, HandshakeError, JoinReply, JoinRequest, MAX_SNAPSHOT_BYTES, Purpose,
};
use zeroize::Zeroizing;

use crate::{Home, HomeError};

/// The environment variable that names a reusable invite. A member's process then joins with that, and uses no home.
pub const INVITE_VARIABLE: &str = "SEALBUS_INVITE";
/// How long a node waits for its turn, if more are joining with its invite than that allows.
const TURN_WAIT: Duration = Duration::from_secs(60);

/// The reason why a home could not join a domain.
#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("this home already belongs to {0}")]
    Occupied(NodeName),
    #[error("this invite has already been used, by this home")]
    AlreadyJoined,
    #[error(
        "this invite is reusable, so it makes nodes that live in memory, and no home; name its file in {INVITE_VARIABLE}"
    )]
    Reusable,
    #[error("this invite works once, and {INVITE_VARIABLE} needs a reusable one, from `sealbus invite --reusable`")]
    NotReusable,
    #[error("cannot read the invite {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("what answered at {0} holds this invite, but is not its authority")]
    Impostor(String),
    #[error("another join is running in this home")]
    Busy,
    #[error("this invite has been replaced by a newer one, or is for another authority")]
    NotRecognised,
    #[error(transparent)]
    Rejected(HandshakeError),
    #[error("cannot reach the authority at {address}: {source}")]
    Unreachable { address: String, source: io::Error },
}

/// Makes the node's keys in `home` and enrols them. If it is interrupted at any point it can be run again.
pub fn join<'a>(home: &'a Home, invite: &'a Invite) -> BoxFuture<'a, Result<Identity, JoinError>> {
    Box::pin(async move {
        if invite.reusable.is_some() {
            return Err(JoinError::Reusable);
        }
        let _lock = home.try_lock("identity")?.ok_or(JoinError::Busy)?;
        let describe = |error| describe(invite, error);
        let identity = match home.identity() {
            Err(HomeError::NotJoined(_)) => Identity::generate(invite, &mut SystemEntropy),
            Ok(other) if other.id != invite.id => return Err(JoinError::Occupied(other.name)),
            Ok(_) if home.lease()?.is_some() => return Err(JoinError::AlreadyJoined),
            Ok(interrupted) => match confirm(&interrupted, &home.pad()?).await {
                Ok(lease) => return Ok(home.save_lease(&lease).map(|()| interrupted)?),
                // The authority never took up that pad, so the exchange starts over with the same keys.
                Err(DialError::Rejected(HandshakeError::Unknown)) => interrupted,
                Err(error) => return Err(describe(error)),
            },
            Err(error) => return Err(error.into()),
        };
        let (_, pad) = exchange(invite, &identity).await?;
        home.save_identity(&identity, &pad)?;
        home.save_lease(&confirm(&identity, &pad).await.map_err(describe)?)?;
        Ok(identity)
    })
}

/// Joins as a new node with a reusable invite, and returns its home, which is in memory.
pub fn join_in_memory(invite: &Invite) -> BoxFuture<'_, Result<Home, JoinError>> {
    Box::pin(async move {
        invite.reusable.as_ref().ok_or(JoinError::NotReusable)?;
        let (identity, mut backoff) = (Identity::generate(invite, &mut SystemEntropy), Backoff::default());
        let deadline = Instant::now() + TURN_WAIT;
        loop {
            match exchange(invite, &identity).await {
                Err(JoinError::Rejected(HandshakeError::TooFast)) if Instant::now() < deadline => {
                    tokio::time::sleep(backoff.next_pause()).await
                }
                joined => {
                    let ((identity, pad), home) = (joined?, Home::in_memory());
                    return Ok(home.save_identity(&identity, &pad).map(|()| home)?);
                }
            }
        }
    })
}

/// Reads an invite from its file.
pub fn read_invite(path: &Path) -> Result<Invite, JoinError> {
    let unreadable = |cause: String| JoinError::Unreadable { path: shown(path), cause };
    let mut text = Zeroizing::new(String::new());
    let read = File::open(path).and_then(|file| file.take(Invite::MAX_TEXT_BYTES).read_to_string(&mut text));
    read.map_err(|error| unreadable(error.to_string()))?;
    Invite::from_text(&text).map_err(|error| unreadable(error.to_string()))
}

/// A path for a message. Someone may have given the invite itself in place of its path, and that is a secret.
fn shown(path: &Path) -> PathBuf {
    let is_path = path.as_os_str().len() < 1024;
    if is_path {
        path.into()
    } else {
        format!("(what {INVITE_VARIABLE} holds is too long for the name of a file)").into()
    }
}

fn describe(invite: &Invite, error: DialError) -> JoinError {
    match error {
        DialError::Io(source) => JoinError::Unreachable { address: invite.authority.join(", "), source },
        DialError::Rejected(HandshakeError::Unknown) => JoinError::NotRecognised,
        // An authority that was restored knows a later invite only as a publisher that has gone.
        DialError::Rejected(HandshakeError::Spent) if invite.reusable.is_some() => JoinError::NotRecognised,
        // Only a node that has joined has a pad that moves, or an added module.
        DialError::Rejected(HandshakeError::Unsettled) | DialError::Module(_) => JoinError::AlreadyJoined,
        DialError::Rejected(rejection) => JoinError::Rejected(rejection),
    }
}

/// Runs one step of a join, and runs it again if a busy authority pushes it out.
async fn with_retries<T, F: Future<Output = Result<T, DialError>>>(step: impl Fn() -> F) -> Result<T, DialError> {
    let mut backoff = Backoff::default();
    loop {
        match step().await {
            Err(DialError::Io(error)) if backoff.retries_handshake(&error).await => {}
            outcome => return outcome,
        }
    }
}

/// Enrols the node's public keys, with a fresh key exchange. Returns the node as it has joined, and its pad.
async fn exchange(invite: &Invite, identity: &Identity) -> Result<(Identity, LinkPad), JoinError> {
    let attempt = || async {
        let pad = LinkPad::new(invite.pad.clone());
        let module = Modules::default().transform(&pad.module)?;
        let (mut reader, mut writer) = noise::dial(&invite.authority, Purpose::Join, invite.id, &pad, &*module).await?;
        let initiator = Initiator::generate();
        let request = JoinRequest { share: initiator.offer().clone(), keys: identity.public_keys() };
        writer.send(&request).await?;
        let reply: JoinReply = socket::within(HANDSHAKE_TIMEOUT, reader.read(1 << 16)).await?;
        Ok((initiator, request, reply))
    };
    let (initiator, request, reply) = with_retries(attempt).await.map_err(|error| describe(invite, error))?;
    let mut identity = identity.clone();
    let pad = reply.finish(invite, (initiator, &request), &mut identity);
    Ok((identity, pad.map_err(|_| JoinError::Impostor(invite.authority.join(", ")))?))
}

/// Opens a first link under the new pad, which tells the authority that the pad is saved. Returns the first lease.
async fn confirm(identity: &Identity, pad: &LinkPad) -> Result<Lease, DialError> {
    with_retries(|| first_lease(identity, pad)).await
}

async fn first_lease(identity: &Identity, pad: &LinkPad) -> Result<Lease, DialError> {
    let module = Modules::default().transform(&pad.module)?;
    let (mut reader, mut writer) = noise::dial(&identity.authority, Purpose::Link, identity.id, pad, &*module).await?;
    let (mut uplink, opening) = Uplink::open(0, None);
    for message in [opening].into_iter().chain(uplink.poll_send(steady_time())) {
        writer.send(&message).await?;
    }
    let first_snapshot = async {
        loop {
            match reader.read(MAX_SNAPSHOT_BYTES).await? {
                FromAuthority::Snapshot { snapshot, answers } => return io::Result::Ok(Some((snapshot, answers))),
                FromAuthority::Switch => return Ok(None),
                FromAuthority::Recovering { .. } => {
                    return Err(io::Error::other("it is in recovery; join again when that has ended"));
                }
                // What else is asked of a linked node is asked again on its next link.
                _ => {}
            }
        }
    };
    let (snapshot, answers) =
        socket::within(HANDSHAKE_TIMEOUT, first_snapshot).await?.ok_or(HandshakeError::Unsettled)?;
    Ok(uplink.handle(snapshot, answers, steady_time()).map_err(io::Error::other)?)
}
