//! Virtual peers, and their search for a parent.
//!
//! A search asks peers whether they cover it. It goes up from one that does not, and down from one that is full. Each
//! peer that is asked sees the token, so a search begins at the one that the key server expects to be the parent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_crypto::Secret;
use sealbus_crypto::pad::MacKey;
use sealbus_model::{NodeId, Time};

use crate::mesh::base::PeerCore;
use crate::mesh::links::LinkId;
use crate::wire::mesh::{Contact, Entry, JoinVerdict, Message, VirtualPeerKeys};

/// The number of children at which a peer is full, and sends a joiner on to them.
pub(super) const DEGREE: usize = 8;
/// The most children of one virtual peer. A full one takes more only if none of its children covers the joiner.
pub const MAX_CHILDREN: usize = 16;
/// The most ancestors of one virtual peer.
pub const MAX_DEPTH: usize = 40;
/// The most peers that are asked at once.
const MAX_WAVE: usize = 32;
/// The most peers that are asked in one search.
const MAX_ASKED: usize = 1024;
const WAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a peer that has said no, or has failed as a parent, is not asked again.
const MEMORY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How long the key server's choice of a parent is waited for, before other peers are shown the token.
const FALL_BACK_AFTER: Duration = Duration::from_secs(1);
const MAX_CANDIDATES: usize = 64;

/// One credential's place in its attribute's tree.
#[derive(Default)]
pub(super) struct VirtualPeer {
    /// The link to its parent. Without one, a virtual peer that has settled is a root.
    pub(super) parent: Option<LinkId>,
    /// Its ancestors, the root first.
    pub(super) ancestry: Vec<Contact>,
    /// Whether its first search has ended.
    pub(super) has_settled: bool,
    search: Option<Search>,
    /// Peers that may cover it, each with when to ask.
    candidates: Vec<(Time, Contact)>,
    /// Peers that have said that they do not cover it, each with until when that is remembered.
    ruled_out: BTreeMap<NodeId, Time>,
    /// Peers that have failed as its parent or would not adopt it, each with until when they are not asked.
    avoided: BTreeMap<NodeId, Time>,
}

/// The state of one search for a parent.
#[derive(Default)]
struct Search {
    /// The peers that have been asked and have yet to answer, each with the proof that would show it to cover.
    wave: BTreeMap<LinkId, (Contact, Digest)>,
    deadline: Option<Time>,
    /// The answers of the peers that cover the searcher.
    offers: Vec<(LinkId, JoinVerdict)>,
    /// The peers to ask next if nobody in the wave covers the searcher.
    upward: Vec<Contact>,
    /// The peers to ask after those in `upward`.
    roots: Vec<Contact>,
    /// The deepest peer that covers the searcher but is full.
    full: Option<LinkId>,
    /// The peer that has been asked to adopt the searcher.
    chosen: Option<(LinkId, NodeId)>,
    asked: BTreeSet<NodeId>,
}

/// The parts of a peer that a search uses.
pub(super) struct SearchContext<'a> {
    pub(super) base: &'a mut PeerCore,
    pub(super) keys: &'a VirtualPeerKeys,
    /// The parents of the peer's other virtual peers in this tree. One parent of several would learn more.
    pub(super) taken: &'a [NodeId],
}

/// The result of moving a search on.
pub(super) enum SearchOutcome {
    Pending,
    /// The peer on this link is to be the parent. Send it a `Want`.
    Chosen(LinkId),
    BecameRoot,
}

/// The MAC by which `prover` shows that it covers `joiner`. It names both ends, whose certificates the link has
/// checked, so it is no use on another link.
pub(super) fn proof(token_secret: &Secret, joiner: NodeId, prover: NodeId) -> Digest {
    MacKey::new(token_secret).sign(&[b"sealbus/v1/mesh/cover", joiner.as_bytes(), prover.as_bytes()])
}

impl VirtualPeer {
    pub(super) fn is_root(&self) -> bool {
        self.has_settled && self.parent.is_none()
    }

    /// Whether it may take the joiner as a child. Of two roots that ask each other at once, only one may agree.
    pub(super) fn can_adopt(&self, own: NodeId, joiner: NodeId) -> bool {
        self.has_settled
            && !(self.search.is_some() && self.parent.is_none() && own > joiner)
            && self.ancestry.len() < MAX_DEPTH
            && self.ancestry.iter().all(|ancestor| ancestor.id != joiner)
    }

    /// Takes its entry in the directory. Without a place, it begins a search there. As a root, it tries to move there.
    pub(super) fn handle_entry(&mut self, Entry { parent, roots, .. }: &Entry, now: Time) {
        if !self.has_settled && self.search.is_none() {
            let (upward, roots) = (parent.iter().cloned().collect(), roots.clone());
            self.search = Some(Search { upward, roots, ..Search::default() });
        } else if self.parent.is_none() {
            if let Some(parent) = parent {
                self.candidates.retain(|(_, candidate)| candidate.id != parent.id);
                self.consider(parent, now, now);
            }
            roots.iter().for_each(|root| self.consider(root, now + FALL_BACK_AFTER, now));
        }
    }

    /// Adds a candidate parent, to be asked at the time `at`.
    pub(super) fn consider(&mut self, contact: &Contact, at: Time, now: Time) {
        let is_known = self.ruled_out.get(&contact.id).is_some_and(|until| now < *until);
        if !is_known
            && self.candidates.len() < MAX_CANDIDATES
            && self.candidates.iter().all(|(_, candidate)| candidate.id != contact.id)
        {
            self.candidates.push((at, contact.clone()));
        }
    }

    /// Makes it a root until it finds another parent, which it looks for among its other ancestors unless the key
    /// server soon names one.
    pub(super) fn lose_parent(&mut self, base: &mut PeerCore, now: Time) {
        self.end_search(base, now);
        let mut ancestors = std::mem::take(&mut self.ancestry);
        self.avoided.extend(ancestors.pop().map(|parent| (parent.id, now + MEMORY)));
        (self.parent, self.ruled_out) = (None, BTreeMap::new());
        self.candidates = ancestors.into_iter().map(|ancestor| (now + FALL_BACK_AFTER, ancestor)).collect();
    }

    /// Whether the link belongs to its search.
    pub(super) fn owns(&self, link: LinkId) -> bool {
        self.search.as_ref().is_some_and(|search| search.links().any(|own| own == link))
    }

    pub(super) fn parent_or_chosen(&self) -> Option<NodeId> {
        let chosen = self.search.as_ref().and_then(|search| search.chosen).map(|(_, peer)| peer);
        chosen.or(self.ancestry.last().map(|parent| parent.id))
    }

    pub(super) fn has_chosen(&self, link: LinkId) -> bool {
        self.search.as_ref().and_then(|search| search.chosen).is_some_and(|(chosen, _)| chosen == link)
    }

    /// Ends the search with this link as its parent. Returns the link to its earlier parent, if it had one.
    pub(super) fn adopted(&mut self, link: LinkId, base: &mut PeerCore, now: Time) -> Option<LinkId> {
        self.search.iter_mut().for_each(|search| search.chosen = None);
        self.end_search(base, now);
        (self.has_settled, self.candidates) = (true, Vec::new());
        self.parent.replace(link)
    }

    pub(super) fn handle_verdict(
        &mut self,
        link: LinkId,
        verdict: Option<JoinVerdict>,
        base: &mut PeerCore,
        now: Time,
    ) {
        let Some(search) = &mut self.search else { return };
        let Some((contact, expected)) = search.wave.remove(&link) else { return };
        match verdict {
            Some(verdict) if verdict.proof == Some(expected) => return search.offers.push((link, verdict)),
            Some(verdict) => {
                self.ruled_out.insert(contact.id, now + MEMORY);
                if search.full.is_none() && !self.has_settled {
                    search.upward.extend(verdict.ancestry.into_iter().take(MAX_DEPTH));
                }
            }
            None if search.full.is_none() => self.consider(&contact, now + RETRY_AFTER, now),
            None => {}
        }
        base.links.close(link, false, now);
    }

    pub(super) fn handle_ended(&mut self, link: LinkId, now: Time) {
        let Some(search) = &mut self.search else { return };
        search.wave.remove(&link);
        search.offers.retain(|(offer, _)| *offer != link);
        search.full.take_if(|full| *full == link);
        let refuser = search.chosen.take_if(|(chosen, _)| *chosen == link);
        self.avoided.extend(refuser.map(|(_, peer)| (peer, now + RETRY_AFTER)));
    }

    /// Moves the search on, once the peers that were asked have answered or timed out.
    pub(super) fn poll(&mut self, context: SearchContext<'_>, now: Time) -> SearchOutcome {
        let SearchContext { base, keys, taken } = context;
        if self.search.is_none() && self.has_settled && self.candidates.iter().any(|(at, _)| *at <= now) {
            let due = self.candidates.extract_if(.., |(at, _)| *at <= now);
            self.search = Some(Search { roots: due.map(|(_, candidate)| candidate).collect(), ..Search::default() });
        }
        loop {
            let Some(search) = &mut self.search else { return SearchOutcome::Pending };
            let is_waiting = search.chosen.is_some() || !search.wave.is_empty();
            if is_waiting && search.deadline.is_some_and(|deadline| now < deadline && deadline <= now + WAVE_TIMEOUT) {
                return SearchOutcome::Pending;
            }
            let late = std::mem::take(&mut search.wave).into_keys().chain(search.chosen.take().map(|(link, _)| link));
            late.for_each(|link| base.links.close(link, false, now));
            search.deadline = Some(now + WAVE_TIMEOUT);
            let next = match search.best_offer(taken, base, now) {
                Some((link, verdict)) if verdict.children.len() < DEGREE => return search.choose(link, base),
                Some((link, verdict)) => {
                    search.full.replace(link).into_iter().for_each(|earlier| base.links.close(earlier, false, now));
                    verdict.children.into_iter().take(MAX_CHILDREN).collect()
                }
                // A virtual peer that has a parent already gains nothing by crowding another.
                None if let Some(link) = search.full.filter(|_| self.parent.is_none()) => {
                    return search.choose(link, base);
                }
                None if !search.upward.is_empty() => search.upward.drain(..).take(MAX_WAVE).collect(),
                None if !search.roots.is_empty() => search.roots.split_off(search.roots.len().saturating_sub(MAX_WAVE)),
                None => {
                    self.end_search(base, now);
                    return if std::mem::replace(&mut self.has_settled, true) {
                        SearchOutcome::Pending
                    } else {
                        SearchOutcome::BecameRoot
                    };
                }
            };
            self.avoided.retain(|_, until| now < *until);
            self.ruled_out.retain(|_, until| now < *until);
            let is_open = |contact: &Contact| !self.avoided.contains_key(&contact.id);
            next.into_iter().filter(is_open).for_each(|contact| search.ask(contact, keys, base, now));
        }
    }

    fn end_search(&mut self, base: &mut PeerCore, now: Time) {
        self.search.take().iter().flat_map(Search::links).for_each(|link| base.links.close(link, false, now));
    }
}

impl Search {
    fn links(&self) -> impl Iterator<Item = LinkId> {
        let offers = self.offers.iter().map(|(link, _)| *link);
        self.wave.keys().copied().chain(offers).chain(self.full).chain(self.chosen.map(|(link, _)| link))
    }

    fn ask(&mut self, contact: Contact, keys: &VirtualPeerKeys, base: &mut PeerCore, now: Time) {
        let is_new = contact.id != base.id() && self.asked.len() < MAX_ASKED && self.asked.insert(contact.id);
        if let Some(link) = is_new.then(|| base.dial(&contact, now)).flatten() {
            base.links.send(link, &Message::Join(keys.token.clone()));
            let expected = proof(&keys.token_secret, base.id(), contact.id);
            self.wave.insert(link, (contact, expected));
        }
    }

    /// Takes the best offer, and closes the rest. It prefers a peer that is not `taken`, then the highest, then one
    /// with room, then the one with the fewest peers below it.
    fn best_offer(&mut self, taken: &[NodeId], base: &mut PeerCore, now: Time) -> Option<(LinkId, JoinVerdict)> {
        self.offers.sort_by_key(|(link, verdict)| {
            let is_full = verdict.children.len() >= DEGREE;
            let is_taken = base.links.contact(*link).is_some_and(|contact| taken.contains(&contact.id));
            (is_taken, verdict.ancestry.len(), is_full, verdict.weight)
        });
        let mut offers = self.offers.drain(..);
        let best = offers.next();
        offers.for_each(|(link, _)| base.links.close(link, false, now));
        best
    }

    fn choose(&mut self, link: LinkId, base: &PeerCore) -> SearchOutcome {
        self.full.take_if(|full| *full == link);
        self.chosen = base.links.contact(link).map(|contact| (link, contact.id));
        if self.chosen.is_some() { SearchOutcome::Chosen(link) } else { SearchOutcome::Pending }
    }
}
