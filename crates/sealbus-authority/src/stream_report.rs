//! What nodes say about a stream: its runs, where they ended, and the keys of added authenticators.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_model::{NodeId, StreamId, Time};

use super::change::Change;
use super::draft::Draft;
use super::reconcile::MAX_VIEWS;
use super::records::{RecentRuns, Stream};
use super::state::State;
use super::upkeep::added_key_names;
use crate::plan::Network;
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::relay::MAX_RUNS_PER_PUBLISHER;
use sealbus_proto::wire::management::{RunReport, RunStage};
use sealbus_proto::wire::partner::{Statement, StreamReport};
use sealbus_proto::wire::snapshot::{ListedRun, Pin, RunEnd};

/// Runs listed for one stream. Past it, the one that ended first is dropped.
const MAX_LISTED_RUNS: usize = 1024;
const MAX_MODULE_KEY_BYTES: usize = 16 << 10;
/// Subscribers wait for a pin, so once one relay has reported, the others have only this long.
const PIN_PATIENCE: Duration = Duration::from_secs(30);

impl Stream {
    /// When pins will stop waiting for relays that have not reported.
    pub(super) fn pin_deadlines(&self) -> impl Iterator<Item = Time> {
        let rights = self.publishers.values().flat_map(|publisher| &publisher.former);
        rights.filter_map(|right| Some(right.reported.as_ref()?.0 + PIN_PATIENCE))
    }

    /// A pin is final once every relay that had the publisher's runs has reported, is away or is late, and at least one
    /// has reported. If none is left, nothing of those runs is.
    pub(super) fn settle_pins(&mut self, network: &Network, now: Time, changes: &mut Vec<Change>, state: &State) {
        for (id, publisher) in &mut self.publishers {
            for right in publisher.former.iter_mut().filter(|right| right.pin.is_none()) {
                right.unheard.retain(|relay| {
                    *relay == CutoffScan::id(self.id)
                        || network.relays.contains_key(relay)
                        || state.brokers().any(|node| node.id == *relay)
                });
                let is_awaited = |relay: &NodeId| {
                    right.reported.as_ref().is_none_or(|(at, _)| {
                        network.relays.get(relay).is_some_and(|relay| relay.is_up) && now < *at + PIN_PATIENCE
                    })
                };
                if let (false, Some(member)) = (right.unheard.iter().any(is_awaited), state.member(*id)) {
                    let ends = right.reported.take().map(|(_, ends)| ends).unwrap_or_default();
                    changes.push(Change::RunsPinned {
                        stream: self.name.clone(),
                        publisher: member.name.clone(),
                        runs: ends.chunk_by(|one, next| one.run == next.run).count() as u64,
                    });
                    right.pin = Some(Pin { at: now, ends });
                }
            }
        }
    }
}

impl Draft<'_> {
    /// What is about another domain's stream is passed on to that domain.
    pub(super) fn take_stream_report(&mut self, stream_report: &StreamReport) -> Option<()> {
        let StreamReport { witness, stream, statement } = stream_report;
        match statement {
            _ if !self.state.streams.contains_key(stream) => self.pass_on(stream_report),
            Statement::Ends { publisher, closed_policy, ends } => {
                self.note_ends(*witness, *stream, *publisher, *closed_policy, ends)
            }
            Statement::Run { report, is_connected } if report.stream == *stream => {
                self.list_run(*witness, report, *is_connected)
            }
            Statement::Run { .. } => None,
            Statement::ModuleKey { name, key } => self.register_key(*witness, *stream, *name, key),
        }
    }

    /// Each relay's first report stands, so it cannot move the end later. Where relays differ, all their ends are
    /// kept, the latest first, so that none can disown what another stored.
    fn note_ends(
        &mut self,
        relay: NodeId,
        stream: StreamId,
        publisher: NodeId,
        closed_policy: u64,
        ends: &[RunEnd],
    ) -> Option<()> {
        let stream = Arc::make_mut(self.state.streams.get_mut(&stream)?);
        let former = &mut stream.publishers.get_mut(&publisher)?.former;
        let right = former.iter_mut().find(|right| right.closed.policy == closed_policy && right.pin.is_none())?;
        right.unheard.remove(&relay).then_some(())?;
        // Every subscriber's snapshot will carry this, so it holds no more than an honest relay could report.
        let real_part = |end: &RunEnd| {
            let mut views: Vec<_> =
                end.views.iter().filter(|view| stream.views.contains_key(&view.view)).copied().collect();
            views.sort_by_key(|view| view.view);
            views.dedup_by_key(|view| view.view);
            RunEnd { views, ..*end }
        };
        let (_, all) = right.reported.get_or_insert((self.now, Vec::new()));
        all.extend(ends.iter().take(MAX_RUNS_PER_PUBLISHER).map(real_part));
        all.sort_by_key(|end| (end.run, std::cmp::Reverse(end.last_batch)));
        all.dedup();
        self.is_unsettled = true;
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
        let RecentRuns { listed: runs, withheld } = Arc::make_mut(self.state.runs.entry(report.stream).or_default());
        let known = runs.iter().position(|run| (run.publisher, run.run) == (publisher, report.run));
        if !may_publish {
            runs[known?].ended_at.get_or_insert(self.now);
            return None;
        }
        let is_at_own_relay = stream.relay.is_some_and(|relay| stream.publishers[&publisher].origins.contains(&relay));
        if !stream.has_had_runs || (is_at_own_relay && !stream.is_relay_settled) {
            let stream = Arc::make_mut(stream);
            stream.has_had_runs = true;
            stream.is_relay_settled |= is_at_own_relay;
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
        let counts: Vec<_> = report.withheld.iter().copied().take(MAX_VIEWS).collect();
        withheld.extend((!counts.is_empty()).then_some((report.run, counts)));
        withheld.retain(|id, _| runs.iter().any(|run| run.run == *id));
        Some(())
    }
}
