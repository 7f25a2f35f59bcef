//! From grants to views, keys and holds.
//!
//! Two rules keep views apart. A view's key changes whenever a reader joins it or leaves it. And a
//! reader is given exactly the key versions that overlap the holds that its grants still cover.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::builtin::pairwise;
use sealbus_crypto::{Entropy, ViewKey};
use sealbus_model::{Action, Domain, Grant, NodeId, NodeName, Principal, Rules, Scope, StreamId, Time, View, ViewId};

use super::delegation::is_subgrant;
use super::intervals::{Limits, Remaining, owed_in};
use super::members::Member;
use super::mesh::KeyServer;
use super::records::{Closing, IntervalRecord, KeyVersion, LostRight, Reader, Stream, ViewRecord};
use super::state::State;
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::wire::snapshot::AccessInterval;

/// Views on one stream. A publisher seals a copy of each event for each.
pub const MAX_VIEWS: usize = 256;
/// Revoking a broad grant can uncover many narrow ones, and is never refused. A member whose view would come past
/// this many reads nothing until there is room.
const HARD_MAX_VIEWS: usize = 2 * MAX_VIEWS;
/// Views that one other domain can bring about, by its own grants and by the roles that it gives its members. They
/// come after this domain's own, and do not count against [`MAX_VIEWS`].
const MAX_PARTNER_VIEWS: usize = 64;

/// The stream as its grants and the domain's members now require it to be.
pub(super) fn reconcile(
    state: &State,
    subgrants: &[Grant],
    id: StreamId,
    rotate_all: bool,
    now: Time,
    entropy: &mut dyn Entropy,
) -> Stream {
    let before = &state.streams[&id];
    let here = Closing { policy: before.policy + 1, at: now };
    let live = before.live().map(|(id, record, _)| (record.view.to_string(), id)).collect();
    let (wanted, stale, partners_views) = Default::default();
    let mut work = Work { stream: Stream::clone(before), here, live, wanted, stale, partners_views };
    work.want(&View::full());
    work.reconcile_generation(rotate_all, entropy);

    let subscribe = Grants::on(state, subgrants, before, Action::Subscribe, now);
    subscribe
        .all()
        .filter(|grant| !is_subgrant(grant))
        .for_each(|grant| _ = work.want(&before.settings.sealed(&own_view(grant))));
    work.reconcile_readers(state, &subscribe);
    for grant in subscribe.all().filter(|grant| is_subgrant(grant)) {
        work.want_for(grant.who.domain(), &own_view(grant));
    }
    work.reconcile_publishers(state, &Grants::on(state, subgrants, before, Action::Publish, now));
    work.reconcile_keys(rotate_all, entropy);

    let mut stream = work.stream;
    stream.rules = Rules::V2;
    stream.broker_terms = state.broker_terms(&stream);
    if stream != **before {
        stream.policy = here.policy;
    }
    stream
}

/// For this domain's own grants and members.
pub(super) fn views_needed(state: &State, stream: &Stream, now: Time) -> usize {
    let grants = Grants::on(state, &[], stream, Action::Subscribe, now);
    let of_members = state.members().filter_map(|node| grants.access(node.as_member())).map(|access| access.view);
    grants
        .all()
        .map(own_view)
        .chain(of_members)
        .map(|view| stream.settings.sealed(&view).to_string())
        .collect::<BTreeSet<_>>()
        .len()
}

pub(super) fn readers_wanted(state: &State, stream: &Stream, now: Time) -> usize {
    let subgrants = state.subgrants(now);
    let grants = Grants::on(state, &subgrants, stream, Action::Subscribe, now);
    state.everyone().filter(|member| grants.access(*member).is_some()).count()
}

fn own_view(grant: &Grant) -> View {
    View::new([grant.scope.clone()])
}

/// One stream's grants for one action, by holder.
struct Grants<'a>(BTreeMap<&'a Principal, Vec<&'a Grant>>);

struct Access<'a> {
    view: View,
    until: Option<Time>,
    grants: Vec<&'a Grant>,
}

impl<'a> Grants<'a> {
    fn on(state: &'a State, subgrants: &'a [Grant], stream: &Stream, action: Action, now: Time) -> Self {
        let mut by_holder = BTreeMap::<_, Vec<_>>::new();
        for grant in
            state.grants(now).chain(subgrants).filter(|grant| grant.action == action && grant.stream == stream.name)
        {
            by_holder.entry(&grant.who).or_default().push(grant);
        }
        Self(by_holder)
    }

    fn all(&self) -> impl Iterator<Item = &'a Grant> {
        self.0.values().flatten().copied()
    }

    fn access(&self, node: Member<'_>) -> Option<Access<'a>> {
        if node.is_admin {
            return Some(Access { view: View::full(), until: None, grants: Vec::new() });
        }
        let holders = node.roles.iter().cloned().map(Principal::Role).chain([Principal::Member(node.name.clone())]);
        let grants: Vec<&Grant> = holders
            .filter_map(|holder| self.0.get(&holder))
            .flatten()
            .copied()
            .filter(|grant| node.holds(grant))
            .collect();
        let view = View::new(grants.iter().map(|grant| grant.scope.clone()));
        // The view lasts until the first of its scopes has no grant left behind it.
        let lasts = |scope: &Scope| {
            grants.iter().filter(|grant| grant.scope == *scope).map(|grant| grant.until.unwrap_or(Time::MAX)).max()
        };
        let until = view.scopes().iter().filter_map(lasts).min()?;
        Some(Access { until: (until < Time::MAX).then_some(until), view, grants })
    }
}

struct Work {
    stream: Stream,
    here: Closing,
    /// By their text, which is one for each view.
    live: BTreeMap<String, ViewId>,
    wanted: BTreeSet<ViewId>,
    /// Views whose present key must not seal anything more.
    stale: BTreeSet<ViewId>,
    partners_views: BTreeMap<Domain, usize>,
}

impl Work {
    /// Finds or makes the view, and keeps it alive.
    fn want(&mut self, view: &View) -> Option<ViewId> {
        let text = view.to_string();
        if self.wanted.len() >= HARD_MAX_VIEWS && !self.is_wanted(&text) {
            return None;
        }
        let id = *self.live.entry(text).or_insert_with(|| {
            let id = ViewId(self.stream.views_made);
            self.stream.views_made += 1;
            self.stream.views.insert(id, ViewRecord { view: view.clone(), created_at: self.here.at, keys: Vec::new() });
            id
        });
        self.wanted.insert(id);
        Some(id)
    }

    fn want_for(&mut self, partner: &Domain, view: &View) -> Option<ViewId> {
        if !self.is_wanted(&view.to_string()) {
            let count = self.partners_views.entry(partner.clone()).or_default();
            (*count < MAX_PARTNER_VIEWS).then(|| *count += 1)?;
        }
        self.want(view)
    }

    fn live_id(&self, view: &View) -> Option<ViewId> {
        self.live.get(&view.to_string()).copied()
    }

    fn is_wanted(&self, text: &str) -> bool {
        self.live.get(text).is_some_and(|id| self.wanted.contains(id))
    }

    fn reconcile_readers(&mut self, state: &State, grants: &Grants<'_>) {
        let mut former = std::mem::take(&mut self.stream.readers);
        let granted: Vec<_> = state.everyone().filter_map(|node| Some((node, grants.access(node)?))).collect();
        // Another domain's new members cannot be refused. Past the limit they wait, and displace nobody.
        let limit = if self.stream.settings.stack.is_pairwise() { pairwise::MAX_READERS } else { usize::MAX };
        let mut room = limit.saturating_sub(granted.iter().filter(|(node, _)| former.contains_key(&node.id)).count());
        for (node, access) in granted {
            if !former.contains_key(&node.id) {
                let Some(left) = room.checked_sub(1) else { continue };
                room = left;
            }
            let wanted = match node.name.domain() {
                home if home == state.domain() => self.want(&self.stream.settings.sealed(&access.view)),
                partner => self.want_for(partner, &access.view),
            };
            let Some(id) = wanted else { continue };
            let mut reader =
                former.remove(&node.id).unwrap_or(Reader { granted_since: self.here.policy, ..Reader::default() });
            self.move_reader(&mut reader, id, self.stream.settings.mesh.is_some().then(|| access.view.clone()));
            self.reconcile_past(&mut reader, id, &access);
            self.stream.readers.insert(node.id, Reader { until: access.until, ..reader });
        }
        let left = former.values().flat_map(|reader| &reader.intervals).filter(|held| held.interval.to.is_none());
        self.stale.extend(left.map(|held| held.interval.view));
        if let Some(server) = &mut self.stream.key_server {
            former
                .iter()
                .for_each(|(id, reader)| server.deny(*id, Action::Subscribe, reader.granted_since, self.here.at));
        }
    }

    fn move_reader(&mut self, reader: &mut Reader, view: ViewId, granted: Option<View>) {
        match reader.intervals.iter_mut().find(|held| held.interval.to.is_none()) {
            Some(open) if open.interval.view == view && open.granted == granted => return,
            Some(open) => {
                (open.interval.to, open.closed_at) = (Some(self.here.policy), Some(self.here.at));
                self.stale.insert(open.interval.view);
            }
            None => {}
        }
        let interval = AccessInterval { view, from: self.here.policy, to: None };
        reader.intervals.push(IntervalRecord {
            interval,
            closed_at: None,
            is_history: false,
            granted,
            withdrawal: None,
        });
        self.stale.insert(view);
    }

    /// Takes back the closed holds that the reader's grants no longer cover, and gives those that they do.
    fn reconcile_past(&mut self, reader: &mut Reader, present: ViewId, access: &Access<'_>) {
        let (remaining, earlier) = (self.note_grants(reader, access), reader.readable());
        let with_history: Vec<&Grant> = access.grants.iter().copied().filter(|grant| grant.history).collect();
        let reach = View::new(with_history.iter().map(|grant| grant.scope.clone()));
        let limits = Limits { granted: &access.view, reach };
        let withdrawn = reader.withdraw_beyond(&limits, &self.stream, self.here);
        // An earlier hold may have lost the one that stood in for it.
        let overlaps = |held: &IntervalRecord| withdrawn.iter().any(|interval| held.interval.overlaps(interval));
        let is_replaceable =
            |held: &&IntervalRecord| held.withdrawal.is_some() && held.granted.is_none() && !held.is_history;
        let mut lost: Vec<IntervalRecord> =
            reader.intervals.iter().filter(is_replaceable).filter(|held| overlaps(held)).cloned().collect();
        lost.sort_by_key(|held| Reverse(held.withdrawal.map(|one| one.policy)));
        for held in &lost {
            self.replace_hold(reader, held, &remaining, &limits);
        }

        let due =
            || with_history.iter().filter(|grant| !withdrawn.is_empty() || !reader.history_given.contains(&grant.id));
        let whole = (due().next().is_some() && limits.reach.includes(&access.view)).then_some(present);
        let each_alone = due().filter_map(|grant| self.live_id(&own_view(grant)));
        for past in whole.into_iter().chain(each_alone).collect::<Vec<_>>() {
            if limits.allow(&self.stream.views[&past].view, true) {
                self.give_history(reader, past, present);
            }
        }
        reader.history_given = with_history.iter().map(|grant| grant.id).collect();
        reader.mark_owed(&remaining, &earlier, &self.stream, self.here);
    }

    /// Records since when the reader has had each grant. The grant's own view changes key then, so that it can stand in
    /// for a wider one later.
    fn note_grants(&mut self, reader: &mut Reader, access: &Access<'_>) -> Vec<Remaining> {
        let known = std::mem::take(&mut reader.grants_since);
        // A reader that was stored without these has had its grants for as long as its view.
        let stored_since = reader.present().map(|held| held.interval.from).filter(|_| known.is_empty());
        let remaining = access.grants.iter().map(|grant| {
            let view = own_view(grant);
            let id = self.live_id(&view);
            let since = known.get(&grant.id).copied().or(stored_since).unwrap_or(self.here.policy);
            self.stale.extend(id.filter(|_| since == self.here.policy));
            reader.grants_since.insert(grant.id, since);
            let oldest_key = id.filter(|_| grant.history).and_then(|id| self.stream.views[&id].first_provable_key());
            Remaining { view, since: oldest_key.map_or(since, |key| key.from_policy.min(since)) }
        });
        remaining.collect()
    }

    /// Gives the reader, for the period of a hold that it has lost, the most that it may still read of it.
    fn replace_hold(
        &mut self,
        reader: &mut Reader,
        lost: &IntervalRecord,
        remaining: &[Remaining],
        limits: &Limits<'_>,
    ) {
        let AccessInterval { view, from, to } = lost.interval;
        let shown = self.stream.views[&view].view.clone();
        // Any view of that period would now come with the names that this one hid.
        if limits.reveals_names_of(&shown) {
            return;
        }
        let owed = owed_in(&lost.interval, remaining, &self.stream);
        // A later grant counts only if the reader has been able to read all of it ever since.
        let is_unbroken = lost.withdrawal.is_some_and(|one| one.policy == self.here.policy);
        let later = Vec::from_iter(remaining.iter().filter(|one| is_unbroken && one.view.follows_from(&shown)));
        // A grant that tells more than the lost view did, such as a pseudonym, reaches no further back than its start.
        let start_of = |one: &Remaining| if one.view.follows_from(&shown) { from } else { from.max(one.since) };
        let starts = Vec::from_iter(owed.iter().map(|one| start_of(one)).chain([from]).collect::<BTreeSet<_>>());
        for (index, &start) in starts.iter().enumerate() {
            let part = AccessInterval { view, from: start, to: starts.get(index + 1).copied().or(to) };
            if reader.readable().iter().any(|interval| interval.overlaps(&part)) {
                continue;
            }
            let union = |grants: &[&Remaining]| View::new(grants.iter().flat_map(|one| one.view.scopes()).cloned());
            let owed = Vec::from_iter(owed.iter().copied().filter(|one| start_of(one) <= start));
            let (widest, together) = (union(&[&later[..], &owed].concat()), union(&owed));
            let each_alone = owed.iter().map(|one| (&one.view, one.since.min(start_of(one))));
            let choices = [(&widest, start), (&together, start)].into_iter().chain(each_alone);
            let mut allowed = choices.filter(|(view, _)| !view.scopes().is_empty() && limits.allow(view, false));
            if let Some(interval) = allowed.find_map(|(view, earliest)| self.stand_in(view, earliest, part)) {
                self.stale.insert(interval.view);
                reader.add_closed(IntervalRecord { interval, withdrawal: None, ..lost.clone() });
            }
        }
    }

    /// A hold on `view` for as much of the period of `lost` as can be read in it. A key that was made before `earliest`
    /// would open events that the reader was never granted.
    fn stand_in(&mut self, view: &View, earliest: u64, lost: AccessInterval) -> Option<AccessInterval> {
        if self.stream.settings.broker.is_some() {
            return Some(AccessInterval { view: self.want(view)?, ..lost });
        }
        let id = self.live_id(view)?;
        let mut starts = self.stream.views[&id].keys.iter().map(|key| key.from_policy);
        let start = starts.find(|start| earliest <= *start && Some(*start) < lost.to)?;
        Some(AccessInterval { view: id, from: start.max(lost.from), to: lost.to })
    }

    /// Adds holds on `past`, back to its oldest key. A subscriber reads one view at a time, so they fill only the
    /// periods that the reader's others leave; only the full view, which includes them all, may overlap them.
    fn give_history(&mut self, reader: &mut Reader, past: ViewId, present: ViewId) {
        let from = self.stream.views[&past].first_provable_key().map_or(self.here.policy, |key| key.from_policy);
        let to = reader.present().map_or(from, |held| held.interval.from);
        let periods = match past {
            ViewId::FULL => Vec::from_iter((from < to).then_some(from..to)),
            _ => reader.unread_periods(from, to),
        };
        for period in periods {
            let (interval, closed_at) =
                (AccessInterval { view: past, from: period.start, to: Some(period.end) }, Some(self.here.at));
            if !reader.readable().contains(&interval) {
                reader.add_closed(IntervalRecord {
                    interval,
                    closed_at,
                    is_history: true,
                    granted: None,
                    withdrawal: None,
                });
                self.stale.extend((past != present).then_some(past));
            }
        }
    }

    fn reconcile_publishers(&mut self, state: &State, grants: &Grants<'_>) {
        let joined = state.everyone().filter(|node| node.keys.is_some());
        let mut current: BTreeMap<NodeId, Access<'_>> =
            joined.filter_map(|node| Some((node.id, grants.access(node)?))).collect();
        let witness = self.stream.is_in_jetstream().then(|| CutoffScan::id(self.stream.id));
        current.keys().for_each(|id| _ = self.stream.publishers.entry(*id).or_default());
        for (id, publisher) in &mut self.stream.publishers {
            let (allowed, until) = current.remove(id).map(|access| (access.view, access.until)).unzip();
            publisher.until = until.flatten();
            let earlier = std::mem::replace(&mut publisher.current, allowed.clone());
            if earlier.is_none() && allowed.is_some() {
                publisher.since = self.here.policy;
            }
            // New rules can narrow any filter, so what was stored under the old ones is pinned as for a lost right.
            let has_new_rules = self.stream.rules != Rules::V2 && self.stream.key_server.is_none();
            let is_lost = |earlier: &View| {
                !allowed.is_some_and(|allowed| allowed.includes(earlier))
                    || (has_new_rules && earlier.scopes().iter().any(|scope| scope.filter.is_some()))
            };
            if let Some(lost) = earlier.filter(is_lost) {
                let since = std::mem::replace(&mut publisher.since, self.here.policy);
                // A mesh has no log whose end could be pinned. Its peers drop all that comes after the denial.
                if let Some(server) = &mut self.stream.key_server {
                    server.deny(*id, Action::Publish, since, self.here.at);
                    continue;
                }
                // Of relays, it can have reached only its own domain's, so no other has a say in where it stopped.
                let home = state.member(*id).map(|member| member.name.domain());
                let is_at_home = |relay: &NodeId| {
                    self.stream.settings.broker.is_some() || state.relay_name(*relay).map(NodeName::domain) == home
                };
                let relays = publisher.origins.iter().chain(self.stream.archives.keys());
                publisher.former.push(LostRight {
                    allowed: lost,
                    rules: self.stream.rules,
                    closed: self.here,
                    was_revoked: publisher.current.is_none(),
                    pin: None,
                    unheard: relays.copied().filter(is_at_home).chain(witness).collect(),
                    reported: None,
                });
            }
        }
    }

    fn reconcile_generation(&mut self, rotate_all: bool, entropy: &mut dyn Entropy) {
        let Some(mesh) = &self.stream.settings.mesh else { return };
        if rotate_all || self.stream.key_server.is_none() {
            let server = self.stream.key_server.get_or_insert_with(|| KeyServer::new(entropy));
            server.renew(self.stream.least_version, mesh.epoch, self.here.at, entropy);
        }
    }

    fn reconcile_keys(&mut self, rotate_all: bool, entropy: &mut dyn Entropy) {
        let stack = &self.stream.settings.stack;
        for id in self.live.values() {
            let Some(record) = self.stream.views.get_mut(id) else { continue };
            let is_wanted = self.wanted.contains(id);
            let is_good = |key: &KeyVersion| !rotate_all && !self.stale.contains(id) && key.stack == *stack;
            if is_wanted && record.keys.last().is_some_and(is_good) {
                continue;
            }
            let version = record.keys.last_mut().map_or(1, |last| {
                last.end = Some(self.here);
                (last.version + 1).max(self.stream.least_version)
            });
            if is_wanted {
                let (key, from_policy) = (ViewKey::generate(entropy), self.here.policy);
                record.keys.push(KeyVersion {
                    version,
                    stack: stack.clone(),
                    key,
                    made_at: self.here.at,
                    from_policy,
                    end: None,
                });
            }
        }
    }
}
