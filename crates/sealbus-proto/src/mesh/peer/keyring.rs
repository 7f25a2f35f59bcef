//! A subscription's credentials, and its keys for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::Stack;
use sealbus_crypto::mesh::SubscriptionKey;
use sealbus_crypto::module::{Library, LoadError};
use sealbus_crypto::stack::Modules;
use sealbus_model::mesh::{Credential, Region};
use sealbus_model::{Filter, Time, ViewId};

use crate::mesh::limits::{MAX_ASKED, MAX_ROUTE_KEYS};
use crate::mesh::membership::Membership;
use crate::mesh::substream::TermKeys;
use crate::subscribe::Fault;
use crate::wire::mesh::{
    Entitlement, Epoch, GRACE, IssuedKeys, KeyTerm, Rejection, RouteKey, Strategy, VirtualPeerKeys, WantedKeys,
};
use crate::wire::snapshot::{HeldKey, ReadRights, Snapshot};

/// The most epochs, and the most terms, that capsules have needed and that are yet to be asked for.
const MAX_MISSING: usize = 64;

/// A subscription's credentials, with its routing and subscription keys for each epoch.
#[derive(Default)]
pub(super) struct PeerKeys {
    /// One credential for each virtual peer.
    pub(super) credentials: Vec<Credential>,
    /// When a grant that has ended stops counting towards the credentials.
    pub(super) review_at: Option<Time>,
    pub(super) filters: Vec<Filter>,
    library: Option<Arc<dyn Library>>,
    modules: Modules,
    entitlements: Vec<Entitlement>,
    view_keys: Vec<HeldKey>,
    virtual_peers: BTreeMap<Epoch, Vec<VirtualPeerKeys>>,
    terms: BTreeMap<KeyTerm, Vec<SubscriptionKey>>,
    term_keys_cache: BTreeMap<KeyTerm, Arc<TermKeys>>,
    missing_epochs: BTreeSet<Epoch>,
    missing_terms: BTreeSet<KeyTerm>,
}

impl PeerKeys {
    pub(super) fn new(filters: Vec<Filter>, library: Option<Arc<dyn Library>>) -> Self {
        Self { filters, library, ..Self::default() }
    }

    pub(super) fn update(&mut self, rights: &ReadRights, snapshot: &Snapshot) {
        (self.entitlements, self.view_keys) = (rights.entitlements.clone(), rights.keys.clone());
        self.modules = snapshot.modules(self.library.clone());
        self.term_keys_cache.clear();
    }

    /// Chooses credentials from the grants and filters, and returns whether they have changed. A grant that has just
    /// ended still counts, since its events may be on their way.
    pub(super) fn choose_credentials(&mut self, member: &Membership, now: Time) -> bool {
        let counts_until = |one: &Entitlement| one.closed_at.map(|at| at + GRACE);
        let recent = || self.entitlements.iter().filter(|one| counts_until(one).is_none_or(|until| now < until));
        let (schema, splits) = (&member.labelling.schema, member.facts.settings.strategy == Strategy::MultiCredential);
        let granted: Vec<Region> = recent().flat_map(|one| schema.granted_regions(&one.granted)).collect();
        self.review_at = recent().filter_map(counts_until).min();
        let credentials = schema.credentials(&granted, &schema.covering_regions(&self.filters), splits);
        let have_changed = credentials != self.credentials;
        if have_changed {
            (self.credentials, self.virtual_peers) = (credentials, BTreeMap::new());
        }
        have_changed
    }

    /// The keys to ask for, and whether any are lacking. `ahead` is the present epoch and the next.
    pub(super) fn wanted(&self, ahead: &[Epoch]) -> (WantedKeys, bool) {
        let epochs: BTreeSet<&Epoch> = ahead.iter().chain(&self.missing_epochs).collect();
        let epochs: Vec<Epoch> =
            epochs.into_iter().filter(|one| !self.virtual_peers.contains_key(one)).take(MAX_ASKED).copied().collect();
        let present = self.view_keys.iter().filter(|key| key.to_policy.is_none() && self.entitlement(key).is_some());
        let terms = present.flat_map(|key| {
            ahead.iter().map(|epoch| KeyTerm { epoch: *epoch, view: key.view, key_version: key.version })
        });
        let terms: BTreeSet<KeyTerm> = terms.chain(self.missing_terms.iter().copied()).collect();
        let terms: Vec<KeyTerm> =
            terms.into_iter().filter(|term| !self.terms.contains_key(term)).take(MAX_ASKED).collect();
        let is_lacking = !epochs.is_empty() || !terms.is_empty();
        (WantedKeys::Keys { credentials: self.credentials.clone(), epochs, terms }, is_lacking)
    }

    /// Stores the keys that answer a request, and drops those that have expired.
    pub(super) fn take(&mut self, wanted: &WantedKeys, issue: &IssuedKeys, member: &Membership, now: Time) {
        let WantedKeys::Keys { credentials, epochs, terms } = wanted else { return };
        if *credentials == self.credentials {
            self.virtual_peers
                .extend(issue.virtual_peers.iter().filter(|(_, keys)| keys.len() == credentials.len()).cloned());
        }
        self.terms.extend(issue.keys.iter().cloned());
        self.missing_epochs.retain(|epoch| !epochs.contains(epoch));
        self.missing_terms.retain(|term| !terms.contains(term));
        let is_live = |epoch: Epoch| {
            let is_early = member.facts.generations.last().is_some_and(|newest| newest.number < epoch.generation);
            is_early || member.facts.span(epoch).is_some_and(|span| now < span.end + GRACE)
        };
        self.virtual_peers.retain(|epoch, _| is_live(*epoch));
        self.terms.retain(|term, _| is_live(term.epoch));
        self.term_keys_cache.retain(|term, _| is_live(term.epoch));
    }

    /// When the last epoch ends for which it has subscription keys.
    pub(super) fn last_until(&self, member: &Membership) -> Option<Time> {
        self.terms.keys().filter_map(|term| Some(member.facts.span(term.epoch)?.end)).max()
    }

    /// The virtual peers' keys for the present epoch, of the newest generation for which there are any.
    pub(super) fn present(&self, member: &Membership, now: Time) -> Option<&[VirtualPeerKeys]> {
        let mut generations = member.facts.generations.iter().rev();
        generations.find_map(|generation| self.virtual_peer_keys(generation.epoch_at(now)))
    }

    pub(super) fn virtual_peer_keys(&self, epoch: Epoch) -> Option<&[VirtualPeerKeys]> {
        self.virtual_peers.get(&epoch).map(Vec::as_slice)
    }

    /// The keys that open capsules of this term. `None` if the term is not for this member. It is an error if keys for
    /// routing or opening have yet to come, and they are then asked for.
    pub(super) fn term_keys(
        &mut self,
        term: KeyTerm,
        member: &mut Membership,
    ) -> Result<Option<Arc<TermKeys>>, Rejection> {
        let held = self.view_key(term.view, term.key_version).and_then(|key| Some((key, self.entitlement(key)?)));
        // A withdrawn interval gets no more keys, so it is read only with those that this peer already has.
        let held = held.filter(|(key, _)| key.key.is_some() || self.terms.contains_key(&term));
        let (lacks_route_keys, lacks_term) =
            (!self.virtual_peers.contains_key(&term.epoch), held.is_some() && !self.terms.contains_key(&term));
        if lacks_route_keys || lacks_term {
            self.missing_epochs
                .extend((lacks_route_keys && self.missing_epochs.len() < MAX_MISSING).then_some(term.epoch));
            self.missing_terms.extend((lacks_term && self.missing_terms.len() < MAX_MISSING).then_some(term));
            return Err(Rejection::Early);
        }
        let (Some((key, entitlement)), None) = (held, self.term_keys_cache.get(&term)) else {
            return Ok(self.term_keys_cache.get(&term).cloned());
        };
        let transforms = match self.modules.transforms(&key.stack).map_err(|unusable| unusable.obstacle) {
            Err(LoadError::Awaited) => return Err(Rejection::Early),
            Err(LoadError::Banned) => Err(Fault::ModuleBanned),
            loaded => loaded.map_err(|_| Fault::ModuleUnusable),
        };
        let term_keys = Arc::new(TermKeys {
            parameters: member.parameters(term.epoch.generation).ok_or(Rejection::Ended)?,
            labelling: member.labelling.clone(),
            keys: self.terms[&term].clone(),
            regions: member.labelling.schema.granted_regions(&entitlement.granted),
            view: entitlement.granted.sealed_in_mesh(),
            transforms,
        });
        self.term_keys_cache.insert(term, term_keys.clone());
        Ok(Some(term_keys))
    }

    /// The route keys, for the newest epochs, of the virtual peers whose bits are set. There are none if the stream
    /// floods.
    pub(super) fn route_keys(&self, virtual_peers: u64, member: &Membership) -> Vec<RouteKey> {
        let chosen = || self.credentials.iter().enumerate().filter(|(index, _)| virtual_peers >> index & 1 == 1);
        if member.facts.settings.strategy == Strategy::Flooding || chosen().count() > MAX_ROUTE_KEYS {
            return Vec::new();
        }
        let route_keys = self.virtual_peers.iter().rev().take(MAX_ASKED).flat_map(|(epoch, keys)| {
            chosen().map(|(index, credential)| {
                Some(RouteKey {
                    epoch: *epoch,
                    tag: member.labelling.schema.tag_of(credential)?,
                    key: keys[index].route.clone()?,
                })
            })
        });
        route_keys.collect::<Option<_>>().unwrap_or_default()
    }

    pub(super) fn newest_stack(&self) -> Option<Stack> {
        self.view_keys.iter().max_by_key(|key| key.from_policy).map(|key| key.stack.clone())
    }

    fn view_key(&self, view: ViewId, version: u32) -> Option<&HeldKey> {
        self.view_keys.iter().find(|key| (key.view, key.version) == (view, version))
    }

    fn entitlement(&self, key: &HeldKey) -> Option<&Entitlement> {
        self.entitlements.iter().find(|one| one.interval.view == key.view && one.interval.covers(key.from_policy))
    }
}
