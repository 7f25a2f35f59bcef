//! Changes that no administrator asks for: what nodes report, and what time does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::backup::Sealed;
use sealbus_crypto::module::{Misbehaviour, Stage};
use sealbus_crypto::{Digest, PublicKeys, Stack};
use sealbus_model::{FixedBytes, NodeId, RunId, Time, check_label};

use super::alarms::Trouble;
use super::change::Change;
use super::draft::Draft;
use super::records::{Node, Stream};
use super::state::State;
use sealbus_proto::wire::attest::{Claim, Evidence, Proof};
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::partner::{FederationUpdate, RelayHealth, Reservation, StreamReport};

const MIN_LISTING: Duration = Duration::from_secs(60);
/// Subscribers hold every key that retained data needs, so scheduled rotation waits while a view has this many.
pub const MAX_SCHEDULED_KEYS: usize = 1024;

/// Something that a node told the authority. Whether that node may say so is checked when it is applied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observation {
    Listening {
        relay: NodeId,
        address: Option<String>,
    },
    Health {
        relay: NodeId,
        health: RelayHealth,
    },
    StreamReport(StreamReport),
    Alarm {
        node: NodeId,
        module: String,
        misbehaviour: Misbehaviour,
    },
    Challenge {
        broker: NodeId,
        token: FixedBytes<16>,
    },
    /// The driver has a verifier turn it into `Verified`. As it is, it changes nothing.
    Evidence {
        broker: NodeId,
        claim: Arc<Claim>,
        evidence: Option<Evidence>,
    },
    Verified {
        broker: NodeId,
        claim: Arc<Claim>,
        proof: Result<Option<Proof>, String>,
    },
    RecoveryCopy(Sealed),
    /// All that the domain's connected members are using.
    Reservations(BTreeSet<Reservation>),
    /// Without a bulletin, only a sign of life.
    Partner {
        link: NodeId,
        federation_update: Option<Arc<FederationUpdate>>,
    },
}

impl State {
    /// When `upkeep` next has something to do on time.
    pub fn next_deadline(&self) -> Time {
        (self.grants.values().filter_map(|grant| grant.until))
            .chain(self.streams().flat_map(Stream::expiries))
            .chain(self.streams().flat_map(Stream::pin_deadlines))
            .chain(self.streams().flat_map(Stream::crossing_deadlines))
            .chain(self.attestation_deadlines())
            .chain(self.renewal_times().map(|(.., due)| due))
            .chain(self.nodes().filter_map(|node| node.switch_due))
            .chain(self.streams().filter_map(rotation_time))
            .chain(self.settings.retiring_root.as_ref().map(|old| old.until()))
            .chain(self.recovery_deadline())
            .min()
            .unwrap_or(Time::MAX)
    }
}

impl Draft<'_> {
    pub fn observe(&mut self, observation: &Observation) {
        match observation {
            Observation::Listening { relay, address } => self.note_address(*relay, address.as_deref()),
            Observation::Health { relay, health } => self.note_health(*relay, health),
            Observation::StreamReport(stream_report) => self.take_stream_report(stream_report),
            Observation::Challenge { broker, token } => self.challenge(*broker, *token),
            Observation::Evidence { .. } => None,
            Observation::RecoveryCopy(sealed) => self.take_recovery_copy(sealed),
            Observation::Verified { broker, claim, proof } => self.attest(*broker, claim, proof),
            Observation::Reservations(in_use) => {
                self.set_reservations(in_use, |state, id| state.node(id).is_some());
                None
            }
            Observation::Partner { link, federation_update } => {
                self.state.node(*link).map(drop).and_then(|()| self.hear(*link, federation_update.as_deref()))
            }
            Observation::Alarm { node, module, misbehaviour } => {
                let trouble = Trouble::Module { module: module.clone(), misbehaviour: *misbehaviour };
                check_label("module", module).ok().map(|()| self.raise(*node, trouble))
            }
        };
    }

    /// For when a server has started or died: no other run is known to be alive until its publisher says so again.
    pub fn lose_touch_with_runs(&mut self, connected: &BTreeSet<RunId>) {
        for runs in self.state.runs.values_mut() {
            let lost = Arc::make_mut(runs).listed.iter_mut().filter(|run| !connected.contains(&run.run));
            lost.for_each(|run| _ = run.ended_at.get_or_insert(self.now));
        }
    }

    /// Does what has fallen due, and forgets what nothing retained can need any more.
    pub fn upkeep(&mut self) {
        self.recover_if_due();
        self.renew_certificates();
        self.flag_late_switches();
        self.forget_old_routes();
        self.forget_departed_guests();
        for stream in self.state.streams().filter(|stream| rotation_time(stream).is_some_and(|due| due <= self.now)) {
            self.rotate.insert(stream.id);
            self.changes.push(Change::Rotated { stream: stream.name.clone() });
        }
        // A partner's grant may run out while that partner is away.
        self.is_unsettled |= self.state.streams().flat_map(Stream::expiries).any(|until| until <= self.now);
        self.is_unsettled |= self.state.streams().flat_map(Stream::pin_deadlines).any(|due| due <= self.now);
        self.is_unsettled |= self.state.attestation_deadlines().any(|due| due <= self.now);
        for (id, stream) in &mut self.state.streams {
            let extent = |stream: &Stream| (stream.archives.len(), stream.publishers.len(), stream.readers.len());
            let before = extent(stream);
            forget_unneeded(Arc::make_mut(stream), self.now);
            self.is_unsettled |= extent(stream) != before;
            let listed_since = self.now - stream.settings.retention.time.max(MIN_LISTING);
            if let Some(runs) = self.state.runs.get_mut(id) {
                Arc::make_mut(runs).listed.retain(|run| run.ended_at.is_none_or(|ended_at| ended_at >= listed_since));
            }
        }
    }

    fn note_address(&mut self, relay: NodeId, address: Option<&str>) -> Option<()> {
        let node = self.state.node(relay).filter(|node| node.kind.is_server() && !node.is_built_in_relay())?;
        (address.is_none_or(is_address) && node.revoked_at.is_none() && node.address.as_deref() != address)
            .then_some(())?;
        let address = address.map(str::to_owned);
        self.changes.push(Change::RelayListening { name: node.name.clone(), address: address.clone() });
        self.state.nodes.insert(relay, Node { address, ..node.clone() }.into());
        Some(())
    }
}

/// When the oldest key in use reaches the age that the stream allows.
fn rotation_time(stream: &Stream) -> Option<Time> {
    let interval = stream.settings.rotate_every?;
    let has_room = stream.live().all(|(_, record, _)| record.keys.len() < MAX_SCHEDULED_KEYS);
    stream.live().map(|(.., key)| key.made_at + interval).min().filter(|_| has_room)
}

pub(super) fn added_key_names(stack: &Stack) -> impl Iterator<Item = Digest> {
    stack.at(Stage::Batches).filter(|layer| layer.hash.is_some()).map(PublicKeys::name_of_added)
}

fn forget_unneeded(stream: &mut Stream, now: Time) {
    let (horizon, expired) = (now - stream.key_memory(), now - stream.facts().afterlife());
    stream.key_server.iter_mut().for_each(|server| server.forget_expired(now));
    stream.end_crossings(now);
    stream.archives.retain(|_, left_at| *left_at >= expired);
    for record in stream.views.values_mut() {
        record.keys.retain(|key| key.end.is_none_or(|end| end.at >= horizon));
    }
    stream.views.retain(|_, record| !record.keys.is_empty());
    for reader in stream.readers.values_mut() {
        reader.intervals.retain(|held| {
            held.closed_at.is_none_or(|at| at >= horizon) && stream.views.contains_key(&held.interval.view)
        });
    }
    let keys = stream.views.values().flat_map(|record| &record.keys);
    let needed: BTreeSet<Digest> = keys.flat_map(|key| added_key_names(&key.stack)).collect();
    for publisher in stream.publishers.values_mut() {
        publisher.module_keys.retain(|name, _| needed.contains(name));
        publisher.former.retain(|right| right.closed.at >= horizon);
    }
    stream.publishers.retain(|_, publisher| publisher.current.is_some() || !publisher.former.is_empty());
}
