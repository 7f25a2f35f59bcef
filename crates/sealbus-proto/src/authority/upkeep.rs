//! Changes that no administrator asks for: what nodes report, and what time does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::module::{Misbehaviour, Stage};
use sealbus_crypto::{Digest, PublicKeys, Stack};
use sealbus_model::{NodeId, StreamId, Time, check_label};

use super::alarms::Trouble;
use super::draft::{Change, Draft};
use super::records::{Node, Stream};
use super::state::State;
use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::enrol::NodeKind;
use crate::wire::management::{RunReport, RunStage};
use crate::wire::snapshot::{ListedRun, Pin, RunEnd};

/// Runs listed for one stream. Past it, the one that ended first is dropped.
const MAX_LISTED_RUNS: usize = 1024;
const MIN_LISTING: Duration = Duration::from_secs(60);
/// Subscribers hold every key that retained data needs, so scheduled rotation waits while a view has this many.
pub const MAX_SCHEDULED_KEYS: usize = 1024;
const MAX_MODULE_KEY_BYTES: usize = 16 << 10;

/// Something that a node told the authority. Whether that node may say so is checked when it is applied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observation {
    Listening { relay: NodeId, address: String },
    Ends { relay: NodeId, stream: StreamId, publisher: NodeId, closed_policy: u64, ends: Vec<RunEnd> },
    Run { publisher: NodeId, report: RunReport, is_connected: bool },
    ModuleKey { publisher: NodeId, stream: StreamId, name: Digest, key: Bytes },
    Alarm { node: NodeId, module: String, misbehaviour: Misbehaviour },
}

impl State {
    /// When `upkeep` next has something to do on time.
    pub fn next_deadline(&self) -> Time {
        (self.grants.values().filter_map(|grant| grant.until))
            .chain(self.renewal_times().map(|(.., due)| due))
            .chain(self.nodes().filter_map(|node| node.switch_due))
            .chain(self.streams().filter_map(rotation_time))
            .chain(self.settings.retiring_root.as_ref().map(|old| old.until()))
            .min()
            .unwrap_or(Time::MAX)
    }
}

impl Draft<'_> {
    pub fn observe(&mut self, observation: &Observation) {
        match observation {
            Observation::Listening { relay, address } => self.note_address(*relay, address),
            Observation::Ends { relay, stream, publisher, closed_policy, ends } => {
                self.pin_runs(*relay, *stream, *publisher, *closed_policy, ends)
            }
            Observation::Run { publisher, report, is_connected } => self.list_run(*publisher, report, *is_connected),
            Observation::ModuleKey { publisher, stream, name, key } => {
                self.register_key(*publisher, *stream, *name, key)
            }
            Observation::Alarm { node, module, misbehaviour } => {
                let trouble = Trouble::Module { module: module.clone(), misbehaviour: *misbehaviour };
                check_label("module", module).ok().map(|()| self.raise(*node, trouble))
            }
        };
    }

    /// For an authority that has just started: no run is known to be alive until its publisher says so again.
    pub fn lose_touch_with_runs(&mut self) {
        for runs in self.state.runs.values_mut() {
            Arc::make_mut(runs).0.iter_mut().for_each(|run| _ = run.ended_at.get_or_insert(self.now));
        }
    }

    /// Does what has fallen due, and forgets what nothing retained can need any more.
    pub fn upkeep(&mut self) {
        self.renew_certificates();
        self.flag_late_switches();
        for stream in self.state.streams().filter(|stream| rotation_time(stream).is_some_and(|due| due <= self.now)) {
            self.rotate.insert(stream.id);
            self.changes.push(Change::Rotated { stream: stream.name.clone() });
        }
        for (id, stream) in &mut self.state.streams {
            forget_unneeded(Arc::make_mut(stream), self.now);
            let listed_since = self.now - stream.settings.retention.time.max(MIN_LISTING);
            if let Some(runs) = self.state.runs.get_mut(id) {
                Arc::make_mut(runs).0.retain(|run| run.ended_at.is_none_or(|ended_at| ended_at >= listed_since));
            }
        }
    }

    fn note_address(&mut self, relay: NodeId, address: &str) -> Option<()> {
        let node = self.state.node(relay).filter(|node| node.kind == NodeKind::Relay && !node.is_built_in_relay())?;
        // It is shown to people, so it must not hold anything that a terminal would act on.
        let is_address = address.len() <= 260 && address.bytes().all(|byte| byte.is_ascii_graphic());
        (is_address && node.revoked_at.is_none() && node.address.as_deref() != Some(address)).then_some(())?;
        self.changes.push(Change::RelayListening { name: node.name.clone(), address: address.to_owned() });
        self.state.nodes.insert(relay, Node { address: Some(address.to_owned()), ..node.clone() }.into());
        Some(())
    }

    /// The first report stands, so a relay cannot move the end later.
    fn pin_runs(
        &mut self,
        relay: NodeId,
        stream: StreamId,
        publisher: NodeId,
        closed_policy: u64,
        ends: &[RunEnd],
    ) -> Option<()> {
        let name = self.state.node(publisher)?.name.clone();
        let stream = Arc::make_mut(self.state.streams.get_mut(&stream).filter(|stream| stream.relay == Some(relay))?);
        // Every subscriber's snapshot will carry this, so it holds no more than an honest relay could report.
        let real_part = |end: &RunEnd| {
            let mut views: Vec<_> =
                end.views.iter().filter(|view| stream.views.contains_key(&view.view)).copied().collect();
            views.sort_by_key(|view| view.view);
            views.dedup_by_key(|view| view.view);
            RunEnd { views, ..*end }
        };
        let ends: Vec<RunEnd> = ends.iter().take(MAX_RUNS_PER_PUBLISHER).map(real_part).collect();
        let former = &mut stream.publishers.get_mut(&publisher)?.former;
        let right = former.iter_mut().find(|right| right.closed.policy == closed_policy && right.pin.is_none())?;
        self.changes.push(Change::RunsPinned { stream: stream.name.clone(), publisher: name, runs: ends.len() as u64 });
        right.pin = Some(Pin { at: self.now, ends });
        Some(())
    }

    /// The first key stands, since retained batches need it.
    fn register_key(&mut self, publisher: NodeId, stream: StreamId, name: Digest, key: &Bytes) -> Option<()> {
        let stream = self.state.streams.get_mut(&stream)?;
        let is_needed = added_key_names(&stream.settings.stack).any(|needed| needed == name);
        (is_needed && key.len() <= MAX_MODULE_KEY_BYTES).then_some(())?;
        Arc::make_mut(stream).publishers.get_mut(&publisher)?.module_keys.entry(name).or_insert_with(|| key.clone());
        Some(())
    }

    fn list_run(&mut self, publisher: NodeId, report: &RunReport, is_connected: bool) -> Option<()> {
        let stream = self.state.streams.get_mut(&report.stream)?;
        let may_publish = stream.publishers.get(&publisher)?.current.is_some();
        let runs = &mut Arc::make_mut(self.state.runs.entry(report.stream).or_default()).0;
        let known = runs.iter().position(|run| (run.publisher, run.run) == (publisher, report.run));
        if !may_publish {
            runs[known?].ended_at.get_or_insert(self.now);
            return None;
        }
        if !stream.is_relay_settled {
            Arc::make_mut(stream).is_relay_settled = true;
        }
        let end_sealed_at =
            if let RunStage::Finished { end_sealed_at } = report.stage { Some(end_sealed_at) } else { None };
        let ended_at = (end_sealed_at.is_some() || !is_connected).then_some(self.now);
        let listed = ListedRun {
            publisher,
            run: report.run,
            began_at: report.began_at,
            policy: report.policy,
            ended_at,
            end_sealed_at,
        };
        match known {
            Some(index) if runs[index].end_sealed_at.is_some() => {}
            Some(index) => runs[index] = listed,
            None => runs.push(listed),
        }
        if runs.len() > MAX_LISTED_RUNS {
            runs.remove((0..runs.len()).min_by_key(|index| runs[*index].ended_at.unwrap_or(Time::MAX))?);
        }
        Some(())
    }
}

/// When the oldest key in use reaches the age that the stream allows.
fn rotation_time(stream: &Stream) -> Option<Time> {
    let interval = stream.settings.rotate_every?;
    let has_room = stream.live().all(|(_, record, _)| record.keys.len() < MAX_SCHEDULED_KEYS);
    stream.live().map(|(.., key)| key.made_at + interval).min().filter(|_| has_room)
}

fn added_key_names(stack: &Stack) -> impl Iterator<Item = Digest> {
    stack.at(Stage::Batches).filter(|layer| layer.hash.is_some()).map(PublicKeys::name_of_added)
}

fn forget_unneeded(stream: &mut Stream, now: Time) {
    let horizon = now - stream.key_memory();
    for record in stream.views.values_mut() {
        record.keys.retain(|key| key.end.is_none_or(|end| end.at >= horizon));
    }
    stream.views.retain(|_, record| !record.keys.is_empty());
    for reader in stream.readers.values_mut() {
        reader
            .holds
            .retain(|held| held.closed_at.is_none_or(|at| at >= horizon) && stream.views.contains_key(&held.hold.view));
    }
    let keys = stream.views.values().flat_map(|record| &record.keys);
    let needed: BTreeSet<Digest> = keys.flat_map(|key| added_key_names(&key.stack)).collect();
    for publisher in stream.publishers.values_mut() {
        publisher.module_keys.retain(|name, _| needed.contains(name));
        publisher.former.retain(|right| right.closed.at >= horizon);
    }
    stream.publishers.retain(|_, publisher| publisher.current.is_some() || !publisher.former.is_empty());
}
