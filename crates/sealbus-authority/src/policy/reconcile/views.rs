//! The working state of one reconciliation, and the making of views and their keys.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::{Entropy, ViewKey};
use sealbus_model::{Domain, View, ViewId};

use crate::modes::tables::KeyServer;
use crate::policy::tables::{KeyVersion, MAX_VIEWS, PolicyStamp, Stream, ViewRecord};

/// The most views that are ever made. Revoking a broad grant can uncover many narrow ones, and is never refused. A
/// member whose view would come past this many reads nothing until there is room.
pub(super) const HARD_MAX_VIEWS: usize = 2 * MAX_VIEWS;
/// The most views that one other domain can bring about, by its own grants and by the roles that it gives its members.
/// They come after this domain's own, and do not count against `MAX_VIEWS`.
const MAX_PARTNER_VIEWS: usize = 64;

/// A copy of one stream that is being brought into line with its grants.
pub(super) struct Reconciler {
    pub(super) stream: Stream,
    /// The policy version that the stream gets if it changes.
    pub(super) stamp: PolicyStamp,
    /// The views that were being sealed, and those made since, by their text, which is one for each view.
    pub(super) live: BTreeMap<String, ViewId>,
    /// The views that some grant or reader needs. The other live ones end.
    pub(super) wanted: BTreeSet<ViewId>,
    /// Views whose present key must not seal anything more.
    pub(super) stale: BTreeSet<ViewId>,
    /// Views in which a broker is to show a reader the past. One that is not wanted too is made with its key ended.
    past: BTreeSet<ViewId>,
    /// How many views each other domain has brought about.
    partners_views: BTreeMap<Domain, usize>,
}

impl Reconciler {
    pub(super) fn new(stream: &Stream, stamp: PolicyStamp) -> Self {
        let live = stream.live().map(|(id, record, _)| (record.view.to_string(), id)).collect();
        let (wanted, stale, past, partners_views) = Default::default();
        Self { stream: stream.clone(), stamp, live, wanted, stale, past, partners_views }
    }

    /// Finds or makes the view, and keeps it alive. `None` if there is no room for it.
    pub(super) fn want(&mut self, view: &View) -> Option<ViewId> {
        let text = view.to_string();
        if self.wanted.len() >= HARD_MAX_VIEWS && !self.is_wanted(&text) {
            return None;
        }
        let id = self.find_or_make(view, text);
        self.wanted.insert(id);
        Some(id)
    }

    /// Finds or makes the view, for events that are past.
    pub(super) fn want_for_past(&mut self, view: &View) -> Option<ViewId> {
        let text = view.to_string();
        (self.past.len() < HARD_MAX_VIEWS || self.live.contains_key(&text)).then_some(())?;
        let id = self.find_or_make(view, text);
        self.past.insert(id);
        Some(id)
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

    pub(super) fn live_id(&self, view: &View) -> Option<ViewId> {
        self.live.get(&view.to_string()).copied()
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
            let is_good = |key: &KeyVersion| !rotate_all && !self.stale.contains(id) && key.stack == *stack;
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
}
