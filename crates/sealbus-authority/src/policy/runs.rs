//! What nodes report about a stream: its runs, where they ended, and the keys of added authenticators.

use std::collections::BTreeSet;

use bytes::Bytes;
use sealbus_crypto::batch::MAX_SERIAL;
use sealbus_crypto::module::Stage;
use sealbus_crypto::{Digest, PublicKeys, Stack};
use sealbus_model::{NodeId, RunId, SignerId, StreamId, Time, ViewId};
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::wire::management::{Erased, RunReport, RunStage};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{
    Cutoff, ListedRun, MAX_CUTOFF_LANES, MAX_CUTOFF_RUNS, REMEMBERED_RUNS, RunEnd, Tail,
};

use super::copies::finish_move;
use super::tables::{
    CUTOFF_TIMEOUT, MAX_VIEWS, OWNER, PublisherRecord, PublisherTag, RecentRuns, RunTag, Stream, StreamRuns,
};
use crate::state::{Change, Draft};

/// The most runs that are listed for one stream, besides each publisher's mark. Past it, the one that ended first is
/// dropped.
const MAX_LISTED_RUNS: usize = 1024;
/// The most nodes in memory whose runs are listed for one stream. Past it, the one that ended first is dropped.
const MAX_LISTED_INSTANCES: usize = 16_384;
const MAX_MODULE_KEY_BYTES: usize = 16 << 10;

impl Draft<'_> {
    /// Marks every run that is not among `connected` as ended, until its publisher reports it again. Call this when a
    /// server has started or died.
    pub fn end_disconnected_runs(&mut self, connected: &BTreeSet<RunId>) {
        let is_lost = |run: &ListedRun| run.ended_at.is_none() && !connected.contains(&run.run);
        self.state.runs.edit(OWNER).update_where(
            |_| true,
            |_, runs| {
                runs.0.update_where(|own| own.listed.iter().any(is_lost), |_, own| own.end(self.now, is_lost));
            },
        );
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
        ReportContent::Erased(erased) => note_erased(draft, *stream, *reporter, *erased),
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

/// Fixes the cutoff of each lost right to publish that is not waiting for a relay.
///
/// A cutoff is given out once every relay that had the publisher's runs has reported, is away or is late, and at least
/// one has reported. The others are still asked, and add to it. If no such relay is left, nothing of those runs is. `is_up` is `None` for a relay that is not in the
/// network.
pub(super) fn settle_cutoffs(draft: &mut Draft<'_>, stream: &mut Stream, is_up: impl Fn(&NodeId) -> Option<bool>) {
    let (state, now) = (&draft.state, draft.now);
    for (id, _) in stream.publishers.clone().tagged(PublisherTag::Unsettled) {
        stream.publishers.update(id, |publisher| {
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
                    right
                        .reported
                        .as_ref()
                        .is_none_or(|(at, _)| is_up(relay) == Some(true) && now < *at + CUTOFF_TIMEOUT)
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
        });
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
    let stream = draft.state.stream(stream)?;
    let mut record = PublisherRecord::clone(stream.publishers.get(&publisher)?);
    let right = record.former.iter_mut().find(|right| right.closed.policy == closed_policy)?;
    right.awaited_relays.remove(&relay).then_some(())?;
    // Every subscriber's snapshot will carry this, so it holds no more than an honest relay could report.
    let mut room = 2 * MAX_CUTOFF_LANES;
    let real_part = |end: &RunEnd| {
        let mut views: Vec<_> =
            end.views.iter().filter(|view| stream.views.contains_key(&view.view)).copied().collect();
        views.sort_by_key(|view| view.view);
        views.dedup_by_key(|view| view.view);
        let tail = end.tail.clone().map(|tail| match &tail {
            Tail::Lanes { lanes, .. } if lanes.len() > room || !lanes.is_sorted_by_key(|lane| lane.path) => {
                Tail::Unlisted
            }
            Tail::Lanes { lanes, .. } => {
                room -= lanes.len();
                tail
            }
            _ => tail,
        });
        RunEnd { views, tail, ..*end }
    };
    let all = match &mut right.cutoff {
        Some(cutoff) => &mut cutoff.ends,
        None => &mut right.reported.get_or_insert((draft.now, Vec::new())).1,
    };
    all.extend(ends.iter().take(MAX_CUTOFF_RUNS).map(real_part));
    all.sort_by_key(|end| (end.run, std::cmp::Reverse(end.last_batch)));
    all.dedup();
    update_publisher(draft, stream.id, publisher, |earlier| *earlier = record)
}

fn update_publisher<T>(
    draft: &mut Draft<'_>,
    stream: StreamId,
    publisher: NodeId,
    change: impl FnOnce(&mut PublisherRecord) -> T,
) -> Option<T> {
    draft.state.streams.edit(OWNER).update(&stream, |stream| stream.publishers.update(&publisher, change))?
}

/// Records a publisher's public key for an added authenticator. The first key stands, since retained batches need it.
fn register_module_key(
    draft: &mut Draft<'_>,
    publisher: NodeId,
    stream: StreamId,
    name: Digest,
    key: &Bytes,
) -> Option<()> {
    let is_needed = added_key_names(&draft.state.stream(stream)?.settings.stack).any(|needed| needed == name);
    (is_needed && key.len() <= MAX_MODULE_KEY_BYTES).then_some(())?;
    update_publisher(draft, stream, publisher, |one| _ = one.module_keys.entry(name).or_insert_with(|| key.clone()))
}

/// Takes in a publisher's report of a run that it has.
fn list_run(draft: &mut Draft<'_>, publisher: NodeId, report: &RunReport, is_connected: bool) -> Option<()> {
    let &RunReport { stream, run, instance, serial, began_at, policy, stage, .. } = report;
    let signer = SignerId { node: publisher, instance };
    let end_sealed_at = if let RunStage::Finished { end_sealed_at } = stage { Some(end_sealed_at) } else { None };
    let ended_at = (end_sealed_at.is_some() || !is_connected).then_some(draft.now);
    let listed = ListedRun { publisher: signer, run, serial, began_at, policy, ended_at, end_sealed_at };
    if draft.state.streams.get(&stream)?.publishers.get(&publisher)?.current.is_some() {
        return list(draft, stream, listed, &report.withheld);
    }
    draft.state.runs.edit(OWNER).update(&stream, |runs| {
        runs.0.update(&signer, |own| own.end(draft.now, |known| known.run == run));
    })
}

/// Takes in the runs that a publisher's home has kept for the authority.
fn list_earlier_runs(draft: &mut Draft<'_>, publisher: NodeId, stream: StreamId, runs: &[ListedRun]) -> Option<()> {
    let revoked_at = update_publisher(draft, stream, publisher, |record| {
        if record.current.is_some() {
            return Some(Time::MAX);
        }
        let lost = record.former.last_mut()?;
        (!std::mem::replace(&mut lost.has_told_runs, true)).then_some(lost.closed.at)
    })??;
    let ended_at = Some(draft.now.min(revoked_at));
    for run in runs.iter().take(REMEMBERED_RUNS).filter(|run| run.serial > 0) {
        let publisher = SignerId { node: publisher, ..run.publisher };
        // An unfinished one may be live in another process, which then says so itself.
        if run.end_sealed_at.is_some() || draft.state.runs_of(stream, publisher).all(|known| known.run != run.run) {
            list(draft, stream, ListedRun { publisher, ended_at, ..*run }, &[]);
        }
    }
    Some(())
}

/// Adds a run to the stream's list, or updates it there. A run keeps its number, and its end once it has one.
fn list(draft: &mut Draft<'_>, stream: StreamId, run: ListedRun, withheld: &[(ViewId, u64)]) -> Option<()> {
    let (publisher, record) = (run.publisher, draft.state.stream(stream).filter(|_| run.serial <= MAX_SERIAL)?);
    let is_at_own_relay = record.relay.is_some_and(|relay| record.publishers[&publisher.node].origins.contains(&relay));
    let most_signers = record.publishers.len() + MAX_LISTED_INSTANCES;
    if !record.has_had_runs || (is_at_own_relay && !record.is_relay_fixed) {
        draft.state.streams.edit(OWNER).update(&stream, |stream| {
            stream.has_had_runs = true;
            stream.is_relay_fixed |= is_at_own_relay;
        });
    }
    let known = draft.state.runs_of(stream, publisher).find(|known| known.run == run.run);
    known.is_none_or(|known| known.end_sealed_at.is_none() && known.serial == run.serial).then_some(())?;
    let counts: Vec<_> = withheld.iter().copied().take(MAX_VIEWS).collect();
    draft.state.runs.edit(OWNER).update_or_default(stream, |runs| {
        runs.0.update_or_default(publisher, |own| {
            own.withheld.extend((!counts.is_empty()).then_some((run.run, counts)));
            own.put(run);
            own.trim();
        });
        runs.trim();
        runs.trim_instances(most_signers);
    });
    Some(())
}

impl StreamRuns {
    /// Drops the runs that ended before `horizon` but for each home's mark, and those of former publishers.
    pub(super) fn forget(&mut self, horizon: Time, stream: &Stream) {
        let is_recent = |run: &ListedRun| run.ended_at.is_none_or(|ended_at| ended_at >= horizon);
        self.0.update_where(
            |own| !own.listed.iter().all(is_recent),
            |publisher, own| {
                let mark =
                    own.mark().filter(|_| publisher.instance == 0 && stream.publishers.contains_key(&publisher.node));
                own.listed.retain(|run| is_recent(run) || Some(run.run) == mark);
                own.withheld.retain(|id, _| own.listed.iter().any(|run| run.run == *id && is_recent(run)));
            },
        );
        self.0.retain(|_, own| !own.listed.is_empty());
    }

    /// Drops the node in memory that ended first, if the stream has runs of more than this many nodes.
    fn trim_instances(&mut self, most: usize) {
        let end = RunTag::Instance(Time::MAX);
        let first = self.0.tagged_between(RunTag::Instance(Time::MIN), end.clone()).map(|(_, id, _)| *id).next();
        let first = first.or_else(|| self.0.tagged(end).map(|(id, _)| *id).next());
        first.filter(|_| self.0.len() > most).map(|id| self.0.remove(&id));
    }

    /// Drops the run that ended first, if there are too many besides the marks.
    fn trim(&mut self) {
        let all = self.0.clone();
        let mut others = all.tagged_between(RunTag::BelowMark(Time::MIN, RunId::from_bytes([0; 16])), RunTag::Last);
        let Some((&RunTag::BelowMark(_, first), publisher, _)) = others.next() else { return };
        if others.nth(MAX_LISTED_RUNS - 1).is_some() {
            let is_empty = self.0.update(publisher, |own| {
                own.listed.retain(|run| run.run != first);
                own.withheld.remove(&first);
                own.listed.is_empty()
            });
            (is_empty == Some(true)).then(|| self.0.remove(publisher));
        }
    }
}

impl RecentRuns {
    /// Marks those runs as ended for which `has_ended` holds, unless they are.
    fn end(&mut self, now: Time, has_ended: impl Fn(&ListedRun) -> bool) {
        self.listed.iter_mut().filter(|run| has_ended(run)).for_each(|run| _ = run.ended_at.get_or_insert(now));
    }

    /// Drops the oldest run that is over, if there are too many.
    fn trim(&mut self) {
        let is_over = |run: &&ListedRun| run.serial > 0 && run.ended_at.is_some();
        let mut over: Vec<(u64, RunId)> = self.listed.iter().filter(is_over).map(|run| (run.serial, run.run)).collect();
        over.sort_unstable();
        if let [(_, oldest), .., (_, newest)] = over[..]
            && over.len() > REMEMBERED_RUNS
        {
            self.listed.retain(|run| run.run != oldest);
            // What it withheld still counts, as part of a later run.
            for (view, count) in self.withheld.remove(&oldest).unwrap_or_default() {
                let counts = self.withheld.entry(newest).or_default();
                match counts.iter().position(|(known, _)| *known == view) {
                    Some(index) => counts[index].1 = counts[index].1.saturating_add(count),
                    None => counts.extend((counts.len() < MAX_VIEWS).then_some((view, count))),
                }
            }
        }
    }
}

/// The names under which publishers register keys for this stack's added authenticators.
pub(super) fn added_key_names(stack: &Stack) -> impl Iterator<Item = Digest> {
    stack.at(Stage::Batches).filter(|layer| layer.hash.is_some()).map(PublicKeys::name_of_added)
}

/// Takes a relay's word for how far it has come.
fn note_erased(draft: &mut Draft<'_>, stream: StreamId, relay: NodeId, erased: Erased) -> Option<()> {
    let origins = draft.state.routing(stream)?.origins();
    draft.state.streams.edit(OWNER).update(&stream, |stream| {
        let through = erased.through.min(stream.latest_erasure());
        if stream.erased_at.get(&relay).map_or(0, |known| known.through) < through {
            stream.erased_at.insert(relay, Erased { through, ..erased });
            stream.erased_at.retain(|id, _| origins.contains(id));
        }
    })
}
