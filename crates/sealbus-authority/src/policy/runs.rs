//! What nodes report about a stream: its runs, where they ended, and the keys of added authenticators.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::module::Stage;
use sealbus_crypto::{Digest, PublicKeys, Stack};
use sealbus_model::{NodeId, RunId, StreamId, Time};
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::relay::MAX_RUNS_PER_PUBLISHER;
use sealbus_proto::wire::management::{RunReport, RunStage};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{Cutoff, ListedRun, RunEnd};

use super::tables::{MAX_VIEWS, OWNER, RecentRuns, Stream};
use crate::state::{Change, Draft};

/// The most runs that are listed for one stream. Past it, the one that ended first is dropped.
const MAX_LISTED_RUNS: usize = 1024;
const MAX_MODULE_KEY_BYTES: usize = 16 << 10;
/// How long the other relays have to report, once one has. Subscribers are waiting for the cutoff.
const CUTOFF_TIMEOUT: Duration = Duration::from_secs(30);

impl Draft<'_> {
    /// Marks every run that is not among `connected` as ended, until its publisher reports it again. Call this when a
    /// server has started or died.
    pub fn end_disconnected_runs(&mut self, connected: &BTreeSet<RunId>) {
        for runs in self.state.runs.edit(OWNER).values_mut() {
            let lost = Arc::make_mut(runs).listed.iter_mut().filter(|run| !connected.contains(&run.run));
            lost.for_each(|run| _ = run.ended_at.get_or_insert(self.now));
        }
    }
}

/// Takes in a node's report about one of this domain's streams.
pub(crate) fn apply_stream_report(draft: &mut Draft<'_>, report: &StreamReport) -> Option<()> {
    let StreamReport { reporter, stream, content } = report;
    match content {
        ReportContent::Ends { publisher, closed_policy, ends } => {
            note_cutoff(draft, *reporter, *stream, *publisher, *closed_policy, ends)
        }
        ReportContent::Run { report, is_connected } if report.stream == *stream => {
            list_run(draft, *reporter, report, *is_connected)
        }
        ReportContent::Run { .. } => None,
        ReportContent::ModuleKey { name, key } => register_module_key(draft, *reporter, *stream, *name, key),
    }
}

/// When cutoffs will stop waiting for relays that have not reported.
pub(super) fn cutoff_deadlines(stream: &Stream) -> impl Iterator<Item = Time> {
    let rights = stream.publishers.values().flat_map(|publisher| &publisher.former);
    rights.filter_map(|right| Some(right.reported.as_ref()?.0 + CUTOFF_TIMEOUT))
}

/// Fixes the cutoff of each lost right to publish that is not waiting for a relay.
///
/// A cutoff is final once every relay that had the publisher's runs has reported, is away or is late, and at least one
/// has reported. If no such relay is left, nothing of those runs is. `is_up` is `None` for a relay that is not in the
/// network.
pub(super) fn settle_cutoffs(draft: &mut Draft<'_>, stream: &mut Stream, is_up: impl Fn(&NodeId) -> Option<bool>) {
    let (state, now) = (&draft.state, draft.now);
    for (id, publisher) in &mut stream.publishers {
        for right in publisher.former.iter_mut().filter(|right| right.cutoff.is_none()) {
            right.awaited_relays.retain(|relay| {
                *relay == CutoffScan::id(stream.id)
                    || is_up(relay).is_some()
                    || state.brokers().any(|node| node.id == *relay)
            });
            let is_awaited = |relay: &NodeId| {
                right.reported.as_ref().is_none_or(|(at, _)| is_up(relay) == Some(true) && now < *at + CUTOFF_TIMEOUT)
            };
            if let (false, Some(member)) = (right.awaited_relays.iter().any(is_awaited), state.member(*id)) {
                let ends = right.reported.take().map(|(_, ends)| ends).unwrap_or_default();
                draft.changes.push(Change::RunsCutOff {
                    stream: stream.name.clone(),
                    publisher: member.name.clone(),
                    runs: ends.chunk_by(|one, next| one.run == next.run).count() as u64,
                });
                right.cutoff = Some(Cutoff { at: now, ends });
            }
        }
    }
}

/// Records where a relay says that a publisher's runs ended.
///
/// Each relay's first report stands, so it cannot move the end later. Where relays differ, all their ends are kept, the
/// latest first, so that none can disown what another stored.
fn note_cutoff(
    draft: &mut Draft<'_>,
    relay: NodeId,
    stream: StreamId,
    publisher: NodeId,
    closed_policy: u64,
    ends: &[RunEnd],
) -> Option<()> {
    let stream = Arc::make_mut(draft.state.streams.edit(OWNER).get_mut(&stream)?);
    let former = &mut stream.publishers.get_mut(&publisher)?.former;
    let right = former.iter_mut().find(|right| right.closed.policy == closed_policy && right.cutoff.is_none())?;
    right.awaited_relays.remove(&relay).then_some(())?;
    // Every subscriber's snapshot will carry this, so it holds no more than an honest relay could report.
    let real_part = |end: &RunEnd| {
        let mut views: Vec<_> =
            end.views.iter().filter(|view| stream.views.contains_key(&view.view)).copied().collect();
        views.sort_by_key(|view| view.view);
        views.dedup_by_key(|view| view.view);
        RunEnd { views, ..*end }
    };
    let (_, all) = right.reported.get_or_insert((draft.now, Vec::new()));
    all.extend(ends.iter().take(MAX_RUNS_PER_PUBLISHER).map(real_part));
    all.sort_by_key(|end| (end.run, std::cmp::Reverse(end.last_batch)));
    all.dedup();
    draft.needs_reconcile = true;
    Some(())
}

/// Records a publisher's public key for an added authenticator. The first key stands, since retained batches need it.
fn register_module_key(
    draft: &mut Draft<'_>,
    publisher: NodeId,
    stream: StreamId,
    name: Digest,
    key: &Bytes,
) -> Option<()> {
    let stream = draft.state.streams.edit(OWNER).get_mut(&stream)?;
    let is_needed = added_key_names(&stream.settings.stack).any(|needed| needed == name);
    (is_needed && key.len() <= MAX_MODULE_KEY_BYTES).then_some(())?;
    Arc::make_mut(stream).publishers.get_mut(&publisher)?.module_keys.entry(name).or_insert_with(|| key.clone());
    Some(())
}

/// Adds a run to the stream's list, or updates it there.
fn list_run(draft: &mut Draft<'_>, publisher: NodeId, report: &RunReport, is_connected: bool) -> Option<()> {
    let stream = draft.state.streams.edit(OWNER).get_mut(&report.stream)?;
    let may_publish = stream.publishers.get(&publisher)?.current.is_some();
    let RecentRuns { listed: runs, withheld } =
        Arc::make_mut(draft.state.runs.edit(OWNER).entry(report.stream).or_default());
    let known = runs.iter().position(|run| (run.publisher, run.run) == (publisher, report.run));
    if !may_publish {
        runs[known?].ended_at.get_or_insert(draft.now);
        return None;
    }
    let is_at_own_relay = stream.relay.is_some_and(|relay| stream.publishers[&publisher].origins.contains(&relay));
    if !stream.has_had_runs || (is_at_own_relay && !stream.is_relay_fixed) {
        let stream = Arc::make_mut(stream);
        stream.has_had_runs = true;
        stream.is_relay_fixed |= is_at_own_relay;
    }
    let end_sealed_at =
        if let RunStage::Finished { end_sealed_at } = report.stage { Some(end_sealed_at) } else { None };
    let ended_at = (end_sealed_at.is_some() || !is_connected).then_some(draft.now);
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

/// The names under which publishers register keys for this stack's added authenticators.
pub(super) fn added_key_names(stack: &Stack) -> impl Iterator<Item = Digest> {
    stack.at(Stage::Batches).filter(|layer| layer.hash.is_some()).map(PublicKeys::name_of_added)
}
