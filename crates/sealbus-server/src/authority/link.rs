//! One connection from a node: a join, a management link, or a switch of its link key.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_authority::{Admissions, Enrolment, LinkKey, SessionId, codec};
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::SignerId;
use sealbus_net::noise::{self, DialError, Greeted, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::{HandshakePermit, steady_time, system_time};
use sealbus_proto::link::REFRESH_INTERVAL;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{
    Greeting, HandshakeError, JoinRequest, MAX_MESSAGE_BYTES, Purpose, RequestRefusal, ToAuthority,
};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::handle::Authority;
use super::joins::JoinQueue;
use super::link_modules::LinkModules;
use super::link_queue::{LinkQueue, LinkSender};
use super::requests::Requests;
use super::{operator, pad_switch};

/// The limit on a member's messages. Only a relay, reporting run ends, or another authority has reason to send more.
const MAX_MEMBER_MESSAGE_BYTES: usize = 4 << 20;
const MAX_JOIN_BYTES: usize = 64 << 10;
/// The least time between two messages from one link, so that no node can keep the authority to itself.
const MESSAGE_GAP: Duration = Duration::from_millis(2);

/// What a management link tells the event loop.
pub(super) enum LinkEvent {
    /// The node has authenticated, under this generation of its pad. Messages for it go to the sender.
    Opened(SignerId, u32, LinkSender),
    Message(Box<ToAuthority>),
    Closed,
}

/// The sending end of the event loop's queue.
pub(super) type LinkEventSender = mpsc::Sender<(SessionId, LinkEvent)>;

/// The state that all of one server's connections from nodes share.
pub(super) struct LinkContext {
    pub(super) authority: Arc<Authority>,
    pub(super) modules: LinkModules,
    pub(super) joins: JoinQueue,
    pub(super) admissions: Arc<Mutex<Admissions>>,
    pub(super) requests: Arc<Requests>,
    pub(super) events: LinkEventSender,
}

/// Serves one connection to its end. If the link's module failed, it raises an alarm.
///
/// A link's task keeps room for its largest step for as long as it lives, so the steps that pass are boxed.
pub(super) async fn serve(context: &LinkContext, stream: TcpStream, permit: HandshakePermit) {
    let LinkContext { authority, modules, .. } = context;
    let Ok(greeted) = within(HANDSHAKE_TIMEOUT, Greeted::read(stream)).await else { return };
    let greeting = greeted.greeting;
    if greeting == Err(HandshakeError::Version) {
        // Anyone can cause this warning, so it is logged only once.
        static WARNING: std::sync::Once = std::sync::Once::new();
        WARNING.call_once(|| tracing::warn!("a node was refused: {}", HandshakeError::Version));
    }
    let ended = match greeting {
        Ok(Greeting { purpose: Purpose::Pad, node, .. }) => {
            Box::pin(pad_switch::serve(authority, node, greeted.stream, permit)).await.map_err(DialError::from)
        }
        _ => link(context, greeted, permit).await,
    };
    let Err(error) = ended else { return };
    tracing::debug!("a management link ended: {error}");
    let is_module =
        matches!(&error, DialError::Module(_)) || matches!(&error, DialError::Io(io) if noise::is_module_failure(io));
    if let (true, Ok(Greeting { node, .. })) = (is_module, greeting) {
        let _ = authority
            .change(|draft| {
                let module = &draft.state().node(node).ok_or(())?.link.keys.module;
                draft.raise(node, modules.trouble_with(module));
                Ok::<_, ()>(())
            })
            .await;
    }
}

async fn link(context: &LinkContext, greeted: Greeted, permit: HandshakePermit) -> Result<(), DialError> {
    let Some((mut link, first)) = within(HANDSHAKE_TIMEOUT, Box::pin(authenticate(context, greeted, permit))).await?
    else {
        return Ok(());
    };
    if *first == ToAuthority::Request {
        return Box::pin(serve_request(context, *link)).await;
    }
    let session = u64::from_be_bytes(*SystemEntropy.id().first_chunk().expect("an id has 16 bytes"));
    let ended = link.run(session, first, &context.events).await;
    let _ = context.events.send((session, LinkEvent::Closed)).await;
    ended
}

/// Runs one command for an operator. Any other node is told only that it is none.
async fn serve_request(context: &LinkContext, link: AuthenticatedLink) -> Result<(), DialError> {
    let AuthenticatedLink { signer, reader, mut writer, _place, .. } = link;
    let state = context.authority.state().await.map_err(io::Error::other)?;
    let turn = operator::check(&state, signer).and_then(|()| context.requests.take_turn().ok_or(RequestRefusal::Busy));
    drop(state);
    writer.send(&turn.as_ref().map(drop)).await?;
    Ok(turn.map_err(io::Error::other)?.serve(noise::pipe(reader, writer), Some(signer)).await?)
}

/// A link's place among those that its reusable invite allows. Dropping it frees the place.
struct Place(Arc<Mutex<Admissions>>, SignerId);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().close(self.1);
    }
}

/// A management link whose handshake is done.
struct AuthenticatedLink {
    signer: SignerId,
    generation: u32,
    /// `None` for a home.
    _place: Option<Place>,
    /// The most bytes in one message from the node.
    limit: usize,
    reader: Reader,
    writer: Writer,
}

/// Completes the handshake. Also returns the message that proved the node to have the link's key. Returns `None` for a
/// join, which is over once it has been answered.
async fn authenticate(
    LinkContext { authority, modules, joins, admissions, .. }: &LinkContext,
    greeted: Greeted,
    permit: HandshakePermit,
) -> Result<Option<(Box<AuthenticatedLink>, Box<ToAuthority>)>, DialError> {
    let state = authority.state().await.map_err(io::Error::other)?;
    let key = greeted.greeting.and_then(|greeting| {
        let key = state.link_key(greeting, system_time())?;
        let node = state.node(key.signer.node).ok_or(HandshakeError::Unknown)?;
        admissions.lock().check(node, key.signer.instance, steady_time()).map(|()| key)
    });
    let keys = match &key {
        Ok(key) => Ok((&key.keys, modules.load(&state, &key.keys.module).await?)),
        Err(error) => Err(*error),
    };
    let keys = keys.as_ref().map(|(keys, module)| (*keys, &**module)).map_err(|error| *error);
    let (mut reader, mut writer) = greeted.answer(keys).await?;
    let key: LinkKey = key?;
    let node = state.node(key.signer.node).ok_or(HandshakeError::Unknown)?;
    if key.greeting.purpose == Purpose::Join {
        let request: JoinRequest = reader.read(MAX_JOIN_BYTES).await?;
        drop(permit);
        let reply = if node.reusable.is_some() {
            let signer = admissions.lock().admit(node.id, steady_time(), &mut SystemEntropy);
            state.admit(signer, &request)?
        } else {
            joins.step(&key, Some(request)).await?.ok_or(HandshakeError::Unknown)?
        };
        writer.send(&reply).await?;
        return Ok(None);
    }
    let limit = if node.kind == NodeKind::Member { MAX_MEMBER_MESSAGE_BYTES } else { MAX_MESSAGE_BYTES };
    let first = receive(&mut reader, limit).await?;
    drop(permit);
    if matches!(node.enrolment, Enrolment::Invited { .. }) {
        joins.step(&key, None).await?;
        tracing::info!(event = "join", node = node.name.local(), "{} joined as a {}", node.name.local(), node.kind);
    }
    let (signer, generation) = (key.signer, key.greeting.generation);
    let take_place =
        || admissions.lock().open(node, signer.instance, steady_time()).map(|()| Place(admissions.clone(), signer));
    let _place = node.reusable.is_some().then(take_place).transpose()?;
    Ok(Some((AuthenticatedLink { signer, generation, _place, limit, reader, writer }.into(), first)))
}

/// Reads a node's next message, of at most `limit` bytes.
async fn receive(reader: &mut Reader, limit: usize) -> io::Result<Box<ToAuthority>> {
    codec::decode_message(&reader.read_encoded(limit).await?).map(Box::new).map_err(io::Error::other)
}

impl AuthenticatedLink {
    async fn run(
        &mut self,
        session: SessionId,
        first: Box<ToAuthority>,
        events: &LinkEventSender,
    ) -> Result<(), DialError> {
        let Self { signer, generation, limit, reader, writer, .. } = self;
        let tell = async |event| {
            events.send((session, event)).await.map_err(|_| io::Error::other("the authority is stopping"))
        };
        let outbound = Arc::new(LinkQueue::default());
        tell(LinkEvent::Opened(*signer, *generation, LinkSender(outbound.clone()))).await?;
        tell(LinkEvent::Message(first)).await?;
        let receiving = async {
            let mut pace = tokio::time::interval(MESSAGE_GAP);
            pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tell(LinkEvent::Message(within(3 * REFRESH_INTERVAL, receive(reader, *limit)).await?)).await?;
                pace.tick().await;
            }
        };
        let sending = async {
            while let Some(message) = outbound.pop().await {
                Box::pin(writer.send_encoded(&message)).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = receiving => ended,
            ended = sending => ended,
        }
    }
}
