//! What nodes report about a stream: its runs, where they ended, and the keys of added authenticators.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::MAX_SERIAL;
use sealbus_crypto::module::Stage;
use sealbus_crypto::{Digest, PublicKeys, Stack};
use sealbus_model::{NodeId, RunId, StreamId, Time, ViewId};
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::wire::management::{RunReport, RunStage};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{Cutoff, ListedRun, MAX_CUTOFF_RUNS, REMEMBERED_RUNS, RunEnd};

use super::copies::finish_move;
use super::tables::{MAX_VIEWS, OWNER, RecentRuns, Stream};
use crate::state::{Change, Draft};

/// The most runs that are listed for one stream, besides each publisher's mark. Past it, the one that ended first is
/// dropped.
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
        ReportContent::Moved { to } => finish_move(draft, *stream, *reporter, to),
        ReportContent::Runs(runs) => list_earlier_runs(draft, *reporter, *stream, runs),
        ReportContent::ModuleKey { name, key, made_from } => {
            // One that was on its way when the publisher replaced its keys is of no use.
            let (record, member) =
                (draft.state.stream(*stream)?.publishers.get(reporter)?, draft.state.member(*reporter)?);
            let present = record.signing_keys(&member.keys?.signing).id();
            made_from.is_none_or(|id| id == present).then_some(())?;
            register_module_key(draft, *reporter, *stream, *name, key)
        }
    }
}

/// When cutoffs will stop waiting for relays that have not reported.
pub(super) fn cutoff_deadlines(stream: &Stream) -> impl Iterator<Item = Time> {
    let rights = stream.publishers.values().flat_map(|publisher| &publisher.former);
    rights.filter_map(|right| Some(right.reported.as_ref()?.0 + CUTOFF_TIMEOUT))
}

/// Fixes the cutoff of each lost right to publish that is not waiting for a relay.
///
/// A cutoff is given out once every relay that had the publisher's runs has reported, is away or is late, and at least
/// one has reported. The others are still asked, and add to it. If no such relay is left, nothing of those runs is. `is_up` is `None` for a relay that is not in the
/// network.
pub(super) fn settle_cutoffs(draft: &mut Draft<'_>, stream: &mut Stream, is_up: impl Fn(&NodeId) -> Option<bool>) {
    let (state, now) = (&draft.state, draft.now);
    for (id, publisher) in &mut stream.publishers {
        for right in &mut publisher.former {
            right.awaited_relays.retain(|relay| {
                *relay == CutoffScan::id(stream.id)
                    || is_up(relay).is_some()
                    || state.brokers().any(|node| node.id == *relay)
            });
            if right.cutoff.is_some() {
                continue;
            }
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
    let right = former.iter_mut().find(|right| right.closed.policy == closed_policy)?;
    right.awaited_relays.remove(&relay).then_some(())?;
    // Every subscriber's snapshot will carry this, so it holds no more than an honest relay could report.
    let real_part = |end: &RunEnd| {
        let mut views: Vec<_> =
            end.views.iter().filter(|view| stream.views.contains_key(&view.view)).copied().collect();
        views.sort_by_key(|view| view.view);
        views.dedup_by_key(|view| view.view);
        RunEnd { views, ..*end }
    };
    let all = match &mut right.cutoff {
        Some(cutoff) => &mut cutoff.ends,
        None => &mut right.reported.get_or_insert((draft.now, Vec::new())).1,
    };
    all.extend(ends.iter().take(MAX_CUTOFF_RUNS).map(real_part));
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

/// Takes in a publisher's report of a run that it has.
fn list_run(draft: &mut Draft<'_>, publisher: NodeId, report: &RunReport, is_connected: bool) -> Option<()> {
    let &RunReport { stream, run, serial, began_at, policy, stage, .. } = report;
    let end_sealed_at = if let RunStage::Finished { end_sealed_at } = stage { Some(end_sealed_at) } else { None };
    let ended_at = (end_sealed_at.is_some() || !is_connected).then_some(draft.now);
    let listed = ListedRun { publisher, run, serial, began_at, policy, ended_at, end_sealed_at };
    if draft.state.streams.get(&stream)?.publishers.get(&publisher)?.current.is_some() {
        return list(draft, stream, listed, &report.withheld);
    }
    let mut known = Arc::make_mut(draft.state.runs.edit(OWNER).get_mut(&stream)?).listed.iter_mut();
    known.find(|known| (known.publisher, known.run) == (publisher, run))?.ended_at.get_or_insert(draft.now);
    Some(())
}

/// Takes in the runs that a publisher's home has kept for the authority.
fn list_earlier_runs(draft: &mut Draft<'_>, publisher: NodeId, stream: StreamId, runs: &[ListedRun]) -> Option<()> {
    let record = draft.state.streams.edit(OWNER).get_mut(&stream)?;
    let mut revoked_at = Time::MAX;
    if record.publishers.get(&publisher)?.current.is_none() {
        let lost = Arc::make_mut(record).publishers.get_mut(&publisher)?.former.last_mut()?;
        (!std::mem::replace(&mut lost.has_told_runs, true)).then_some(())?;
        revoked_at = lost.closed.at;
    }
    let ended_at = Some(draft.now.min(revoked_at));
    for run in runs.iter().take(REMEMBERED_RUNS).filter(|run| run.serial > 0) {
        // An unfinished one may be live in another process, which then says so itself.

        if run.end_sealed_at.is_some() || draft.state.runs_of(stream, publisher).all(|known| known.run != run.run) {
            list(draft, stream, ListedRun { publisher, ended_at, ..*run }, &[]);
        }
    }
    Some(())
}

/// Adds a run to the stream's list, or updates it there. A run keeps its number, and its end once it has one.
fn list(draft: &mut Draft<'_>, stream: StreamId, run: ListedRun, withheld: &[(ViewId, u64)]) -> Option<()> {
    let (publisher, stream) = (run.publisher, draft.state.streams.edit(OWNER).get_mut(&stream)?);
    (run.serial <= MAX_SERIAL).then_some(())?;
    let runs = Arc::make_mut(draft.state.runs.edit(OWNER).entry(stream.id).or_default());
    let known = runs.listed.iter_mut().find(|known| (known.publisher, known.run) == (publisher, run.run));
    let is_at_own_relay = stream.relay.is_some_and(|relay| stream.publishers[&publisher].origins.contains(&relay));
    if !stream.has_had_runs || (is_at_own_relay && !stream.is_relay_fixed) {
        let stream = Arc::make_mut(stream);
        stream.has_had_runs = true;
        stream.is_relay_fixed |= is_at_own_relay;
    }
    let id = run.run;
    match known {
        Some(known) if known.end_sealed_at.is_some() || known.serial != run.serial => return None,
        Some(known) => *known = run,
        None => runs.listed.push(run),
    }
    let counts: Vec<_> = withheld.iter().copied().take(MAX_VIEWS).collect();
    runs.withheld.extend((!counts.is_empty()).then_some((id, counts)));
    runs.trim(publisher);
    Some(())
}

impl RecentRuns {
    /// Drops the runs that ended before `horizon` but for each publisher's mark, and those of former publishers.
    pub(super) fn forget(&mut self, horizon: Time, stream: &Stream) {
        let marks = self.marks();
        let is_recent = |run: &ListedRun| run.ended_at.is_none_or(|ended_at| ended_at >= horizon);
        let recent: BTreeSet<RunId> = self.listed.iter().filter(|run| is_recent(run)).map(|run| run.run).collect();
        self.listed.retain(|run| {
            is_recent(run) || (marks.contains(&run.run) && stream.publishers.contains_key(&run.publisher))
        });
        self.withheld.retain(|run, _| recent.contains(run));
    }

    /// Brings the list within its limits, after a run of `publisher` has been listed.
    fn trim(&mut self, publisher: NodeId) {
        let is_over = |run: &&ListedRun| run.publisher == publisher && run.serial > 0 && run.ended_at.is_some();
        let mut over: Vec<(u64, RunId)> = self.listed.iter().filter(is_over).map(|run| (run.serial, run.run)).collect();
        over.sort_unstable();
        if let [(_, oldest), .., (_, newest)] = over[..]
            && over.len() > REMEMBERED_RUNS
        {
            self.listed.retain(|run| (run.publisher, run.run) != (publisher, oldest));
            // What it withheld still counts, as part of a later run.
            for (view, count) in self.withheld.remove(&oldest).unwrap_or_default() {
                let counts = self.withheld.entry(newest).or_default();
                match counts.iter().position(|(known, _)| *known == view) {
                    Some(index) => counts[index].1 = counts[index].1.saturating_add(count),
                    None => counts.extend((counts.len() < MAX_VIEWS).then_some((view, count))),
                }
            }
        }
        if self.listed.len() > MAX_LISTED_RUNS {
            let marks = self.marks();
            let others = (0..self.listed.len()).filter(|index| !marks.contains(&self.listed[*index].run));
            let first_ended = others.min_by_key(|index| self.listed[*index].ended_at.unwrap_or(Time::MAX));
            if let Some(index) = first_ended.filter(|_| self.listed.len() - marks.len() > MAX_LISTED_RUNS) {
                self.withheld.remove(&self.listed.remove(index).run);
            }
        }
    }

    /// Each publisher's run with the highest number.
    fn marks(&self) -> BTreeSet<RunId> {
        let mut numbered: Vec<&ListedRun> = self.listed.iter().filter(|run| run.serial > 0).collect();
        numbered.sort_by_key(|run| run.serial);
        let by_publisher: BTreeMap<NodeId, RunId> = numbered.into_iter().map(|run| (run.publisher, run.run)).collect();
        by_publisher.into_values().collect()
    }
}

/// The names under which publishers register keys for this stack's added authenticators.
pub(super) fn added_key_names(stack: &Stack) -> impl Iterator<Item = Digest> {
    stack.at(Stage::Batches).filter(|layer| layer.hash.is_some()).map(PublicKeys::name_of_added)
}
