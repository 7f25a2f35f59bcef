//! The working state of one reconciliation, and the making of views and their keys.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::{Entropy, ViewKey, digest};
use sealbus_model::{Domain, Prefix, SplitView, View, ViewId};
use sealbus_proto::wire;
use sealbus_proto::wire::snapshot::AccessInterval;

use crate::modes::tables::KeyServer;
use crate::policy::tables::{IntervalRecord, KeyVersion, PolicyMark, PolicyStamp, Stream, ViewRecord};

/// The most views that one other domain can bring about, by its own grants and by the roles that it gives its members.
/// They come after this domain's own, and do not count against `MAX_VIEWS`.
const MAX_PARTNER_VIEWS: usize = 64;

/// The most views that are ever made. Revoking a broad grant can uncover many narrow ones, and is never refused. A
/// member whose view would come past this many reads nothing until there is room.
pub(super) fn hard_max_views(stream: &Stream) -> usize {
    stream.settings.max_views().saturating_mul(2)
}

/// The keys that serve some grants: those of one view, or of some of its prefixes.
#[derive(Clone, PartialEq)]
pub(super) struct Slice {
    pub(super) view: ViewId,
    /// Empty for the whole view.
    pub(super) prefixes: Vec<Prefix>,
}

/// A copy of one stream that is being brought into line with its grants.
pub(super) struct Reconciler {
    pub(super) stream: Stream,
    /// The policy version that the stream gets if it changes.
    pub(super) stamp: PolicyStamp,
    /// The views that were being sealed, and those made since, by their text, which is one for each view.
    pub(super) live: BTreeMap<String, ViewId>,
    /// The views that some grant or reader needs. The other live ones end.
    pub(super) wanted: BTreeSet<ViewId>,
    /// The prefixes whose present key must not seal anything more. The empty one stands for its view.
    stale: BTreeSet<(ViewId, Prefix)>,
    /// How many views each other domain has brought about.
    partners_views: BTreeMap<Domain, usize>,
}

impl Reconciler {
    pub(super) fn new(stream: &Stream, stamp: PolicyStamp) -> Self {
        let live = stream.live().map(|(id, record, _)| (record.view.to_string(), id)).collect();
        let (wanted, stale, partners_views) = Default::default();
        Self { stream: stream.clone(), stamp, live, wanted, stale, partners_views }
    }

    /// Finds or makes the view, and keeps it alive. `None` if there is no room for it.
    pub(super) fn want(&mut self, view: &View) -> Option<ViewId> {
        let text = view.to_string();
        if self.wanted.len() >= hard_max_views(&self.stream) && !self.is_wanted(&text) {
            return None;
        }
        let id = self.find_or_make(view, text);
        self.wanted.insert(id);
        Some(id)
    }

    /// Finds or makes a view in which a broker is to show the past. One that is not wanted too has its key ended.
    pub(super) fn want_for_past(&mut self, view: &View) -> ViewId {
        self.find_or_make(view, view.to_string())
    }

    fn find_or_make(&mut self, view: &View, text: String) -> ViewId {
        *self.live.entry(text).or_insert_with(|| {
            let id = ViewId(self.stream.views_made);
            self.stream.views_made += 1;
            self.stream
                .views
                .insert(id, ViewRecord { view: view.clone(), created_at: self.stamp.at, keys: Default::default() });
            id
        })
    }

    /// Like `want`, within the partner's own limit.
    pub(super) fn want_for(&mut self, partner: &Domain, view: &View) -> Option<ViewId> {
        if !self.is_wanted(&view.to_string()) {
            let count = self.partners_views.entry(partner.clone()).or_default();
            (*count < MAX_PARTNER_VIEWS).then(|| *count += 1)?;
        }
        self.want(view)
    }

    /// The keys that serve these grants, if their view is being sealed.
    pub(super) fn live_slice(&self, granted: &View) -> Option<Slice> {
        let whole = || SplitView { view: granted.clone(), prefixes: Vec::new() };
        let settings = &self.stream.settings;
        let SplitView { view, prefixes } = if settings.mesh.is_some() { whole() } else { settings.split(granted) };
        Some(Slice { view: *self.live.get(&view.to_string())?, prefixes })
    }

    /// An interval in which a reader has a slice, which serves these grants.
    pub(super) fn interval_on(&self, slice: &Slice, granted: &View, from: u64, to: Option<u64>) -> IntervalRecord {
        let Slice { view, prefixes } = slice.clone();
        let mut held = IntervalRecord::new(AccessInterval::whole(view, from, to));
        if !prefixes.is_empty() {
            // Relays are told the id, so it comes from tags and not from values.
            let hash = digest(&[&wire::encode(&self.stream.paths_of(view, &prefixes))]);
            held.interval.part = u64::from_be_bytes(*hash.0.first_chunk().expect("a digest has 32 bytes")).max(1);
            (held.granted, held.prefixes) = (Some(granted.clone()), prefixes);
        }
        held
    }

    /// Has the keys of these prefixes of a view replaced, or the view's own if there are none.
    pub(super) fn make_stale(&mut self, view: ViewId, prefixes: &[Prefix]) {
        let whole = prefixes.is_empty().then(Prefix::default);
        self.stale.extend(prefixes.iter().cloned().chain(whole).map(|prefix| (view, prefix)));
    }

    fn is_wanted(&self, text: &str) -> bool {
        self.live.get(text).is_some_and(|id| self.wanted.contains(id))
    }

    /// Begins a new generation of a mesh's keys, if it has none or is to be rotated.
    pub(super) fn reconcile_generation(&mut self, rotate_all: bool, entropy: &mut dyn Entropy) {
        let Some(mesh) = &self.stream.settings.mesh else { return };
        if rotate_all || self.stream.key_server.is_none() {
            let server = self.stream.key_server.get_or_insert_with(|| KeyServer::new(entropy));
            server.renew(self.stream.least_version, mesh.epoch, self.stamp.at, entropy);
        }
    }

    /// Ends the key of each view that is stale or not wanted, and gives each wanted view that lacks a key a new one.
    pub(super) fn reconcile_keys(&mut self, rotate_all: bool, entropy: &mut dyn Entropy) {
        let stack = &self.stream.settings.stack;
        for id in self.live.values() {
            let (is_wanted, stamp) = (self.wanted.contains(id), self.stamp);
            let is_good = |key: &KeyVersion| {
                !rotate_all && !self.stale.contains(&(*id, Prefix::default())) && key.stack == *stack
            };
            let last = self.stream.views[id].last_key();
            if is_wanted && last.is_some_and(is_good) {
                continue;
            }
            let last = last.map(|key| key.version);
            self.stream.views.update(id, |record| {
                last.iter().for_each(|version| _ = record.keys.update(version, |key| key.end = Some(stamp)));
                if is_wanted || last.is_none() {
                    let version = last.map_or(1, |last| (last + 1).max(self.stream.least_version));
                    let (key, end) = (ViewKey::generate(entropy), (!is_wanted).then_some(stamp));
                    let (made_at, from_policy) = (stamp.at, stamp.policy);
                    record
                        .keys
                        .insert(version, KeyVersion { version, stack: stack.clone(), key, made_at, from_policy, end });
                }
            });
        }
    }

    /// Raises the generation of each stale prefix, unless its view's key has changed. `head` brings the new policy.
    pub(super) fn reconcile_generations(&mut self, head: u64) {
        let (stamp, changed) = (self.stamp, PolicyMark { policy: self.stamp.policy, head });
        for (view, prefix) in &self.stale {
            let is_kept = |key: &KeyVersion| key.end.is_none() && key.from_policy < stamp.policy;
            if self.stream.views[view].last_key().is_some_and(is_kept) && !prefix.is_empty() {
                self.stream.update_prefix((*view, prefix), changed, |record| record.raises.push(stamp));
            }
        }
    }
}
