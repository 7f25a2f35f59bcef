//! Making the head of each change, and telling whether a head is part of this authority's history.

use std::collections::BTreeSet;
use std::ops::Range;

use sealbus_crypto::certificate::{Algorithm, fingerprint};
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::head::HeadKey;
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::snapshot::{HeadRank, PolicyHead};
use sealbus_proto::wire::stored::Stored;

use super::tables::{HeadContent, Narrowings, OWNER};
use crate::identity::tables::NodeTag;
use crate::policy::latest_erasures;
use crate::policy::tables::StreamTag;
use crate::state::{Draft, State};

const HEADS_PER_PAGE: u64 = 128;
/// How many pages are kept. A head that is older than those is taken to be part of the history.
const MAX_PAGES: u64 = 256;
/// The most revoked nodes, narrowed members and ranges of ended grants that a head names. It names the latest.
const MAX_NAMED: usize = 2048;

/// Makes a new head if the draft has audit entries or changes a policy.
pub(crate) fn extend_history(draft: &mut Draft<'_>, has_entries: bool) {
    let (before, state) = (&draft.before, &mut draft.state);
    let has_new_policy = || {
        let mut changes = state.stream_changes(before);
        changes.any(|(old, new)| new.is_some_and(|new| old.is_none_or(|old| old.policy != new.policy)))
    };
    if state.head().is_some() && !has_entries && !has_new_policy() {
        return;
    }
    let rank = HeadRank { epoch: state.backups.epoch(), number: PolicyHead::rank_of(state.head()).number + 1 };
    let mut nonce = [0; 8];
    draft.entropy.fill(&mut nonce);
    let nonce = u64::from_be_bytes(nonce);
    let content = HeadContent { nonce, narrowings: narrowings(state) }.to_stored();
    let present_key = state.settings.root.recovery_key();
    let keys = [&present_key].into_iter().chain(&state.settings.former_recovery_keys);
    let sealed = keys.map(|key| Envelope::new(key).seal(content.to_vec(), &context(rank))).collect();
    let (pages, page) = (state.history.edit(OWNER), rank.number / HEADS_PER_PAGE);
    pages.update_or_default(page, |page| page.0.insert(rank.number, nonce));
    pages.retain(|kept, _| kept + MAX_PAGES > page);
    let head = PolicyHead::sign(rank, sealed, &HeadKey::of(&state.settings.root));
    state.set_head(head, OWNER);
}

/// Decrypts a head. `None` unless it was made by an authority that had this recovery key.
pub(crate) fn open_head(head: &PolicyHead, key: &Secret) -> Option<HeadContent> {
    let opened = head.sealed.iter().find_map(|sealed| Envelope::new(key).open(sealed, &context(head.rank)).ok());
    HeadContent::from_stored(&opened?).ok()
}

impl State {
    /// Whether the head of this rank and nonce is one that this authority remembers making.
    pub(crate) fn has_in_history(&self, rank: HeadRank, nonce: u64) -> bool {
        let (own, page) = (PolicyHead::rank_of(self.head()), rank.number / HEADS_PER_PAGE);
        let is_forgotten = rank < own && page + MAX_PAGES <= own.number / HEADS_PER_PAGE;
        is_forgotten || self.history.get(&page).is_some_and(|page| page.0.get(&rank.number) == Some(&nonce))
    }
}

/// Whether the head of `state` takes back something that the head of `before` did not.
pub(crate) fn has_new_narrowings(before: &State, state: &State) -> bool {
    let of = |state| Narrowings { highest_counter: 0, ..narrowings(state) };
    before.head() != state.head() && of(before) != of(state)
}

fn context(rank: HeadRank) -> Vec<u8> {
    wire::encode(&("sealbus/v1/head", rank))
}

fn narrowings(state: &State) -> Narrowings {
    let (settings, lost) = (&state.settings, &state.backups.lost);
    let nodes = state.nodes.tagged_between(NodeTag::Revoked(Time::MIN), NodeTag::Revoked(Time::MAX)).rev();
    let (alone, nodes): (Vec<_>, Vec<_>) =
        nodes.take(MAX_NAMED).map(|(.., node)| node).partition(|node| node.is_revoked_alone);
    // A backup may know a member only by nodes that it has since replaced.
    let nodes = nodes.into_iter().flat_map(|node| [node.id, node.member_id()].map(|id| (node.revoked_at, id)));
    let nodes = nodes.filter_map(|(at, id)| Some((at?, id)));
    let narrowed = state.nodes.tagged_between(NodeTag::Narrowed(Time::MIN), NodeTag::Narrowed(Time::MAX)).rev();
    let links = state.all_partners().filter_map(|partner| Some((partner.ended_at?, partner.link)));
    let heard_of = lost.revoked.iter().map(|id| (state.backups.epoch(), *id));
    let revoked: BTreeSet<(Time, NodeId)> = nodes.chain(links).chain(heard_of).collect();
    // Skipped numbers can close a gap, so as many more ranges are looked at. All below those count as not ended.
    let mut ranges = state.grant_ranges();
    let latest: Vec<Range<u64>> = ranges.by_ref().take(MAX_NAMED + lost.skipped_grants.len()).collect();
    let not_ended = latest.into_iter().chain(ranges.next().map(|rest| 0..rest.end)).chain(lost.skipped_grants.clone());
    let own = ended_grants(not_ended, state.grants_made());
    let highest = state.streams.tagged_between(StreamTag::Counter(0), StreamTag::Counter(u64::MAX)).next_back();
    let mut ended_grants = join_ranges(own.into_iter().chain(lost.ended_grants.iter().cloned()));
    ended_grants.drain(..ended_grants.len().saturating_sub(MAX_NAMED));
    Narrowings {
        revoked: revoked.into_iter().rev().take(MAX_NAMED).map(|(_, id)| id).collect(),
        revoked_alone: alone
            .into_iter()
            .map(|node| node.id)
            .chain(lost.revoked_alone.iter().copied())
            .take(MAX_NAMED)
            .collect(),
        narrowed_members: narrowed
            .take(MAX_NAMED)
            .map(|(.., node)| (node.member_id(), node.profile.digests(&node.roles)))
            .collect(),
        ended_grants,
        partners: state.partners().map(|one| (one.domain.clone(), (one.link, one.excluded.clone()))).collect(),
        erased: latest_erasures(state),
        banned: settings.banned.clone(),
        allowances: settings.allowances.clone(),
        successions: settings.successions.clone(),
        root: root_summary(state),
        highest_counter: highest.map_or(0, |(.., stream)| stream.highest_counter()).max(state.grants_made()),
    }
}

/// The numbers from 1 to `made` that are not among `others`.
pub(crate) fn ended_grants(others: impl Iterator<Item = Range<u64>>, made: u64) -> Vec<Range<u64>> {
    let others = join_ranges(others.chain([0..1, made + 1..u64::MAX]));
    others.windows(2).map(|pair| pair[0].end..pair[1].start).collect()
}

/// The ranges in order, with those that touch made one.
pub(crate) fn join_ranges(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| (next.start <= kept.end).then(|| kept.end = kept.end.max(next.end)).is_some());
    ranges
}

/// The root's algorithm and fingerprint.
pub(crate) fn root_summary(state: &State) -> (Algorithm, Digest) {
    let certificate = &state.settings.root.certificate;
    (certificate.algorithm, fingerprint(&certificate.der))
}
