//! Choosing the peer at which a join begins.
//!
//! Whoever is shown a join token can read the credential in it with enough join keys, and colluders have enough. The
//! key server knows the credentials anyway, so it names a peer that will take the joiner. No other sees the token.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::Digest;
use sealbus_model::NodeId;
use sealbus_model::mesh::Credential;
use sealbus_proto::mesh::{MAX_CHILDREN, MAX_DEPTH};
use sealbus_proto::wire::mesh::{Contact, Entry, VirtualPeerReport};

/// The most roots in one entry.
const MAX_ROOTS: usize = 64;
/// A peer with this many children is named only if no other has fewer. Peers have room for twice as many, so one
/// that is named seldom sends the joiner on.
const USUAL_CHILDREN: u32 = 4;

/// A virtual peer that has joined its tree.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) contact: &'a Contact,
    pub(super) report: &'a VirtualPeerReport,
    /// `None` if its process has not told this server.
    pub(super) credential: Option<&'a Credential>,
}

/// Returns an entry for each of the asker's credentials that has no parent. They get different parents where that is
/// possible, so that each parent learns only one. `pick` breaks ties.
pub(super) fn entries(asker: NodeId, credentials: &[Credential], places: &[Place<'_>], pick: &Digest) -> Vec<Entry> {
    let own = || places.iter().filter(|place| place.contact.id == asker);
    let mut taken: BTreeSet<(u8, NodeId)> =
        own().filter_map(|place| Some((place.report.tree, place.report.parent?))).collect();
    let has_parent =
        |credential| own().any(|place| place.credential == Some(credential) && place.report.parent.is_some());
    let entry = |credential: &Credential| {
        let others = || places.iter().filter(|place| place.report.tree == credential.tree && place.contact.id != asker);
        // A peer's credentials do not overlap, so at most one of them covers this.
        let covering: BTreeMap<NodeId, &Place> = others()
            .filter(|place| place.credential.is_some_and(|own| own.covers(credential)))
            .map(|place| (place.contact.id, place))
            .collect();
        let mut ranked: Vec<&Place> =
            covering.values().copied().filter(|place| (place.report.children as usize) < MAX_CHILDREN).collect();
        ranked.sort_by_cached_key(|Place { contact, report, .. }| {
            // The distance of an id from a hash is as good as a random number.
            let distance: [u8; 16] = std::array::from_fn(|at| contact.id.as_bytes()[at] ^ pick.0[at]);
            let load = report.children / USUAL_CHILDREN;
            (taken.contains(&(credential.tree, contact.id)), load, report.depth, distance)
        });
        let is_below_asker = |place: &Place| {
            let ancestors = std::iter::successors(place.report.parent, |id| covering.get(id)?.report.parent);
            ancestors.take(MAX_DEPTH).any(|id| id == asker)
        };
        let parent = ranked.into_iter().find(|place| !is_below_asker(place)).map(|place| place.contact.clone());
        taken.extend(parent.iter().map(|parent| (credential.tree, parent.id)));
        let may_cover = |place: &&Place| place.credential.is_none_or(|own| own.covers(credential));
        let mut roots: Vec<&Contact> = others()
            .filter(|place| place.report.parent.is_none())
            .filter(may_cover)
            .map(|place| place.contact)
            .collect();
        roots.dedup();
        Entry { credential: credential.clone(), parent, roots: roots.into_iter().take(MAX_ROOTS).cloned().collect() }
    };
    credentials.iter().filter(|credential| !has_parent(*credential)).map(entry).collect()
}
