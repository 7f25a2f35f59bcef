//! Streams in broker mode: their settings, and which broker each member reaches them through.

use std::collections::BTreeMap;

use sealbus_crypto::module::Stage;
use sealbus_crypto::{Digest, digest};
use sealbus_model::{Domain, NodeId, NodeName, TrafficShape};
use sealbus_proto::wire;
use sealbus_proto::wire::broker::{ServingBroker, UnservedReason};
use sealbus_proto::wire::partner::SharedBroker;
use sealbus_proto::wire::routing::Neighbour;
use sealbus_proto::wire::snapshot::Path;

use super::tables::BrokerSettings;
use crate::federation::tables::Partner;
use crate::identity::tables::Node;
use crate::policy::tables::Stream;
use crate::state::{Change, Draft, PolicyError, State, require};

/// How many brokers one domain tells another of.
pub(crate) const MAX_SHARED_BROKERS: usize = 16;
pub(crate) const PIN_NEEDS_RELAYS: &str =
    "in broker mode a foreign member's own broker reads for it, so a pin cannot keep its authority out";

/// Changes to a stream's broker settings. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct BrokerOptions {
    /// Whether the stream is to be in broker mode.
    pub is_brokered: Option<bool>,
    pub broker: Option<NodeName>,
    /// The shape of the broker's traffic. `Some(None)` removes it.
    pub shape: Option<Option<TrafficShape>>,
    pub shares_per_event: Option<bool>,
    pub accepts_simulated: Option<bool>,
    pub accepts_trusted: Option<bool>,
}

impl BrokerOptions {
    /// Fills in what is left out with what a new stream has.
    pub(crate) fn or_defaults(self) -> Self {
        let off = (self.is_brokered == Some(true)).then_some(false);
        Self {
            is_brokered: self.is_brokered.or(Some(false)),
            shape: self.shape.or(off.map(|_| None)),
            shares_per_event: self.shares_per_event.or(off),
            accepts_simulated: self.accepts_simulated.or(off),
            accepts_trusted: self.accepts_trusted.or(off),
            ..self
        }
    }
}

/// Applies the options to `stream`, a copy that the caller then stores.
pub(crate) fn apply_broker_options(
    draft: &mut Draft<'_>,
    stream: &mut Stream,
    options: &BrokerOptions,
) -> Result<(), PolicyError> {
    if let Some(is_brokered) = options.is_brokered.filter(|wanted| *wanted != stream.settings.broker.is_some()) {
        require(!stream.has_had_runs, "a stream keeps its mode once it has been published on; add another")?;
        (stream.settings.broker, stream.relay, stream.is_relay_fixed) =
            (is_brokered.then(Default::default), None, false);
        draft.streams_to_rotate.insert(stream.id);
    }
    let Some(settings) = &mut stream.settings.broker else {
        let is_unset = *options == BrokerOptions { is_brokered: options.is_brokered, ..Default::default() };
        return require(is_unset, PolicyError::OnlyForBrokerMode);
    };
    settings.mode.shape = options.shape.unwrap_or(settings.mode.shape);
    settings.mode.shares_per_event = options.shares_per_event.unwrap_or(settings.mode.shares_per_event);
    settings.accepts_simulated = options.accepts_simulated.unwrap_or(settings.accepts_simulated);
    settings.accepts_trusted = options.accepts_trusted.unwrap_or(settings.accepts_trusted);
    require(
        stream.settings.stack.at(Stage::Events).next().is_none(),
        "a stream in broker mode can have no filter module, since what it dropped would depend on hidden fields",
    )?;
    let mut grants = draft.state.foreign_grants_on(&stream.name, draft.now).into_iter();
    require(!grants.any(|grant| grant.pin.is_some() && grant.who.domain() != stream.name.domain()), PIN_NEEDS_RELAYS)?;
    if let Some(name) = &options.broker {
        let broker = draft.state.brokers().find(|node| node.name == *name);
        stream.relay = Some(broker.ok_or_else(|| PolicyError::NoSuchBroker(name.clone()))?.id);
        draft.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: Some(name.clone()) });
    }
    let was_served = draft
        .state
        .stream(stream.id)
        .is_none_or(|old| !old.relay.is_some_and(|own| lacks_sandbox_for(&draft.state, own, old)));
    require(
        !(was_served && stream.relay.is_some_and(|broker| lacks_sandbox_for(&draft.state, broker, stream))),
        "its broker has no sandbox for added modules; first run a sealbus-broker built with --features wasm",
    )
}

impl State {
    /// The broker that a member of `domain` dials for this stream, or why there is none. `None` unless the stream is in
    /// broker mode.
    pub fn serving_broker(
        &self,
        stream: &Stream,
        domain: &Domain,
    ) -> Option<Result<(SharedBroker, ServingBroker), UnservedReason>> {
        let settings = stream.settings.broker?;
        let at_home = || {
            let all = self.brokers().filter(|node| stream.relay.is_none_or(|own| own == node.id) && node.listens());
            let (unable, able): (Vec<_>, Vec<_>) = all
                .filter_map(|node| shared_broker(self, node))
                .partition(|one| lacks_sandbox_for(self, one.id, stream));
            let origin = choose_broker(settings, able.into_iter())
                .or_else(|| Some(Err(UnservedReason::NoSandbox(unable.first()?.name.clone()))));
            let unattested =
                || stream.relay.and_then(|id| self.node(id)).map(|node| UnservedReason::Unattested(node.name.clone()));
            origin.or(unattested().map(Err)).unwrap_or(Err(UnservedReason::NoBroker(self.domain().clone())))
        };
        Some(at_home().and_then(|origin| {
            let theirs = self
                .partner(domain)
                .into_iter()
                .flat_map(|partner| &partner.last_update)
                .flat_map(|update| &update.brokers);
            let dialled = if domain == self.domain() {
                Some(Ok(origin.clone()))
            } else {
                choose_broker(settings, theirs.cloned())
            };
            let dialled = dialled.unwrap_or(Err(UnservedReason::NoBroker(domain.clone())))?;
            let served = ServingBroker { origin: origin.process(), until: dialled.until };
            Ok((dialled, served))
        }))
    }
}

/// Whether the stream has events under an added module, or is to have, and the broker could not open them.
fn lacks_sandbox_for(state: &State, broker: NodeId, stream: &Stream) -> bool {
    let mut stacks = stream.keys().map(|key| &key.stack).chain([&stream.settings.stack]);
    state.attestation(broker).is_some_and(|known| known.lacks_sandbox) && stacks.any(|one| one.first_added().is_some())
}

/// A broker as members and partners are told of it. `None` unless it is attested.
pub(crate) fn shared_broker(state: &State, node: &Node) -> Option<SharedBroker> {
    let keys = state.attestation(node.id)?.process.as_ref()?.keys.digest();
    let (platform, until) = state.attested(node.id)?;
    Some(SharedBroker { id: node.id, name: node.name.clone(), platform, keys, until, address: node.address.clone() })
}

/// The attested brokers, as a partner is told of them. Only the side that joined dials, so only it is told addresses.
pub(crate) fn shared_brokers(state: &State, partner: &Partner) -> Vec<SharedBroker> {
    let attested = state.brokers().filter_map(|node| shared_broker(state, node)).take(MAX_SHARED_BROKERS);
    attested.map(|one| SharedBroker { address: one.address.filter(|_| !partner.is_uplink), ..one }).collect()
}

/// The brokers to which one of this domain's is linked: those of every partner. It serves each only what that partner's
/// members are granted.
pub(crate) fn broker_neighbours(state: &State) -> Vec<Neighbour> {
    let neighbour = |broker: SharedBroker| {
        let (id, SharedBroker { name, address, .. }) = (broker.process(), broker);
        let path = address.map(|address| Path::Relay { id, name: name.clone(), address: Some(address), process: None });
        Neighbour { id, name, path, bandwidth: None }
    };
    state.foreign_brokers().cloned().map(neighbour).collect()
}

/// For each member of another domain, the broker process that may speak for it.
pub(crate) fn broker_proxies(state: &State, stream: &Stream) -> BTreeMap<NodeId, NodeId> {
    let proxy = |id: &NodeId| {
        let home = state.member(*id).map(|member| member.name.domain()).filter(|home| *home != state.domain())?;
        Some((*id, state.serving_broker(stream, home)?.ok()?.0.process()))
    };
    state.foreign_members.keys().filter(|id| stream.has_member(**id)).filter_map(proxy).collect()
}

/// The hash of what decides a broker's deliveries, beyond views and access intervals. A change must raise the stream's
/// policy, which is all that stops a broker that is kept from hearing of it.
pub(crate) fn hash_broker_policy(state: &State, stream: &Stream) -> Option<Digest> {
    let (mode, proxies) = (stream.settings.broker?.mode, broker_proxies(state, stream));
    let roles: Vec<_> = proxies.keys().filter_map(|id| Some(state.member(*id)?.roles)).collect();
    Some(digest(&[&wire::encode(&(mode, proxies, roles))]))
}

/// The best broker for a stream: one that it accepts, and hardware before any other. `None` if there are none to choose
/// from.
fn choose_broker(
    settings: BrokerSettings,
    all: impl Iterator<Item = SharedBroker>,
) -> Option<Result<SharedBroker, UnservedReason>> {
    let best =
        all.min_by_key(|one| (!settings.accepts(one.platform), !one.platform.is_hardware(), one.name.clone()))?;
    Some(if settings.accepts(best.platform) {
        Ok(best)
    } else {
        Err(UnservedReason::NotAccepted(best.name, best.platform))
    })
}
