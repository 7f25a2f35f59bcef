//! Streams in broker mode: their settings, which broker has each, and how members reach it.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::module::Stage;
use sealbus_crypto::{Digest, digest};
use sealbus_model::{Domain, NodeId, NodeName, Shape};
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::draft::Draft;
use super::partners::Partner;
use super::records::{Node, Stream};
use super::refused::{PolicyError, require};
use super::state::State;
use sealbus_proto::wire;
use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::broker::{BrokerMode, Served, Unserved};
use sealbus_proto::wire::partner::SharedBroker;
use sealbus_proto::wire::routing::Neighbour;
use sealbus_proto::wire::snapshot::Path;

/// That one domain tells another of.
pub(super) const MAX_SHARED_BROKERS: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerSettings {
    pub mode: BrokerMode,
    pub accepts_simulated: bool,
    pub accepts_trusted: bool,
}

/// Settings to change. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct BrokerOptions {
    pub is_brokered: Option<bool>,
    pub broker: Option<NodeName>,
    pub shape: Option<Option<Shape>>,
    pub shares_per_event: Option<bool>,
    pub accepts_simulated: Option<bool>,
    pub accepts_trusted: Option<bool>,
}

impl BrokerOptions {
    pub(super) fn or_defaults(self) -> Self {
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

impl BrokerSettings {
    fn accepts(&self, platform: Platform) -> bool {
        match platform {
            Platform::Simulated => self.accepts_simulated,
            Platform::Trusted => self.accepts_trusted,
            Platform::Sgx | Platform::Tdx | Platform::Snp => true,
        }
    }
}

impl State {
    /// The broker that a member of `domain` dials for this stream. `None` unless it is in broker mode.
    pub fn service(&self, stream: &Stream, domain: &Domain) -> Option<Result<(SharedBroker, Served), Unserved>> {
        let settings = stream.settings.broker?;
        let at_home = || {
            let all = self.brokers().filter(|node| stream.relay.is_none_or(|own| own == node.id) && node.listens());
            let origin = choose(settings, all.filter_map(|node| self.shared_broker(node)));
            let unattested =
                || stream.relay.and_then(|id| self.node(id)).map(|node| Unserved::Unattested(node.name.clone()));
            origin.or(unattested().map(Err)).unwrap_or(Err(Unserved::NoBroker(self.domain().clone())))
        };
        Some(at_home().and_then(|origin| {
            let theirs =
                self.partner(domain).into_iter().flat_map(|partner| &partner.heard).flat_map(|heard| &heard.brokers);
            let dialled =
                if domain == self.domain() { Some(Ok(origin.clone())) } else { choose(settings, theirs.cloned()) };
            let dialled = dialled.unwrap_or(Err(Unserved::NoBroker(domain.clone())))?;
            let served = Served { origin: origin.process(), until: dialled.until };
            Ok((dialled, served))
        }))
    }

    /// Only the side that joined dials, so only it is told addresses.
    pub(super) fn shared_brokers(&self, partner: &Partner) -> Vec<SharedBroker> {
        let attested = self.brokers().filter_map(|node| self.shared_broker(node)).take(MAX_SHARED_BROKERS);
        attested.map(|one| SharedBroker { address: one.address.filter(|_| !partner.is_uplink), ..one }).collect()
    }

    pub fn foreign_brokers(&self) -> impl Iterator<Item = &SharedBroker> {
        self.federation_updates().flat_map(|heard| &heard.brokers)
    }

    /// A broker is linked to those of every partner. It serves each only what that partner's members are granted.
    pub(super) fn broker_neighbours(&self) -> Vec<Neighbour> {
        let neighbour = |broker: SharedBroker| {
            let (id, SharedBroker { name, address, .. }) = (broker.process(), broker);
            let path =
                address.map(|address| Path::Relay { id, name: name.clone(), address: Some(address), process: None });
            Neighbour { id, name, path, bandwidth: None }
        };
        self.foreign_brokers().cloned().map(neighbour).collect()
    }

    /// For each member of another domain, the process that may speak for it.
    pub(super) fn proxies(&self, stream: &Stream) -> BTreeMap<NodeId, NodeId> {
        let proxy = |id: &NodeId| {
            let home = self.member(*id).map(|member| member.name.domain()).filter(|home| *home != self.domain())?;
            Some((*id, self.service(stream, home)?.ok()?.0.process()))
        };
        stream.readers.keys().chain(stream.publishers.keys()).filter_map(proxy).collect()
    }

    /// What decides a broker's deliveries, beyond views and holds. A change must raise the stream's policy, which is
    /// all that stops a broker that is kept from hearing of it.
    pub(super) fn broker_terms(&self, stream: &Stream) -> Option<Digest> {
        let (mode, proxies) = (stream.settings.broker?.mode, self.proxies(stream));
        let roles: Vec<_> = proxies.keys().filter_map(|id| Some(self.member(*id)?.roles)).collect();
        Some(digest(&[&wire::encode(&(mode, proxies, roles))]))
    }

    pub(super) fn shared_broker(&self, node: &Node) -> Option<SharedBroker> {
        let keys = self.attestation(node.id)?.process.as_ref()?.keys.digest();
        let (platform, until) = self.attested(node.id)?;
        Some(SharedBroker {
            id: node.id,
            name: node.name.clone(),
            platform,
            keys,
            until,
            address: node.address.clone(),
        })
    }
}

/// The first that the stream accepts, hardware before any other. `None` if there are none to choose from.
fn choose(settings: BrokerSettings, all: impl Iterator<Item = SharedBroker>) -> Option<Result<SharedBroker, Unserved>> {
    let best =
        all.min_by_key(|one| (!settings.accepts(one.platform), !one.platform.is_hardware(), one.name.clone()))?;
    Some(if settings.accepts(best.platform) { Ok(best) } else { Err(Unserved::NotAccepted(best.name, best.platform)) })
}

impl Draft<'_> {
    pub(super) fn set_brokering(&mut self, stream: &mut Stream, options: &BrokerOptions) -> Result<(), PolicyError> {
        if let Some(is_brokered) = options.is_brokered.filter(|wanted| *wanted != stream.settings.broker.is_some()) {
            require(!stream.has_had_runs, "a stream keeps its mode once it has been published on; add another")?;
            (stream.settings.broker, stream.relay, stream.is_relay_settled) =
                (is_brokered.then(Default::default), None, false);
            self.rotate.insert(stream.id);
        }
        let Some(settings) = &mut stream.settings.broker else {
            let is_unset = *options == BrokerOptions { is_brokered: options.is_brokered, ..Default::default() };
            return require(is_unset, "that setting is only for a stream with --mode broker");
        };
        settings.mode.shape = options.shape.unwrap_or(settings.mode.shape);
        settings.mode.shares_per_event = options.shares_per_event.unwrap_or(settings.mode.shares_per_event);
        settings.accepts_simulated = options.accepts_simulated.unwrap_or(settings.accepts_simulated);
        settings.accepts_trusted = options.accepts_trusted.unwrap_or(settings.accepts_trusted);
        require(
            stream.settings.stack.at(Stage::Events).next().is_none(),
            "a stream in broker mode can have no filter module, since what it dropped would depend on hidden fields",
        )?;
        let mut grants = self.state.grants(self.now).filter(|grant| grant.stream == stream.name);
        require(
            !grants.any(|grant| grant.pin.is_some() && grant.who.domain() != stream.name.domain()),
            PIN_NEEDS_RELAYS,
        )?;
        if let Some(name) = &options.broker {
            let broker = self.state.brokers().find(|node| node.name == *name);
            stream.relay = Some(broker.ok_or_else(|| PolicyError::NoSuchBroker(name.clone()))?.id);
            self.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: Some(name.clone()) });
        }
        Ok(())
    }

    /// A stream stays with its broker, where its log is. Its key changes whenever a process that held it may no longer.
    pub(super) fn assign_brokers(&mut self) {
        let concerned = |stream: &&Stream| stream.settings.broker.is_some() || stream.key_holder.is_some();
        for mut stream in self.state.streams().filter(concerned).cloned().collect::<Vec<_>>() {
            stream.relay.take_if(|id| self.state.node(*id).is_none_or(|node| node.revoked_at.is_some()));
            let serving = self.state.service(&stream, self.state.domain()).and_then(Result::ok);
            let (serving, holder) = serving.map(|(broker, _)| (broker.id, broker.keys)).unzip();
            if let (None, Some(id)) = (stream.relay, serving) {
                stream.relay = Some(id);
                self.changes
                    .push(Change::StreamMoved { name: stream.name.clone(), relay: self.state.relay_name(id).cloned() });
            }

            if std::mem::replace(&mut stream.key_holder, holder).is_some_and(|earlier| Some(earlier) != holder) {
                self.rotate.insert(stream.id);
                self.changes.push(Change::Rotated { stream: stream.name.clone() });
            }
            self.state.streams.insert(stream.id, Arc::new(stream));
        }
    }
}

pub(super) const PIN_NEEDS_RELAYS: &str =
    "in broker mode a foreign member's own broker reads for it, so a pin cannot keep its authority out";
