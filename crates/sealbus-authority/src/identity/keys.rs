//! The authority's side of replacing a node's private keys.

use std::collections::BTreeMap;

use sealbus_crypto::{Digest, KeyId};
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::wire::enrol::{KeyChange, KeyStatus, KeySuccession, MAX_SUCCESSIONS, NodeKind};

use super::certificates::certify_node;
use super::tables::{Enrolment, Node, OWNER, ReplacedCertificate};
use crate::audit::tables::AlarmCause;
use crate::policy::{MAX_REPLACEMENTS, has_room_for_new_keys, keep_pins, replace_signing_keys};
use crate::state::{Change, Draft, PolicyError, require};

impl Node {
    /// Whether the keys in the node's home stand for it. A broker makes its own at each start, and another authority is
    /// known by its pad and its root.
    pub fn has_lasting_keys(&self) -> bool {
        matches!(self.kind, NodeKind::Member | NodeKind::Relay) && self.reusable.is_none()
    }
}

/// The keys that an order for new ones accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NewKeys {
    /// Only keys that the node's present ones have signed.
    Signed,
    /// Also those of a copy of its home that lacks the present ones.
    FromAnyCopy,
}

impl Draft<'_> {
    /// Orders a node to replace its private keys. The old ones stay valid until it has.
    pub fn rekey_node(&mut self, id: NodeId, accepted: NewKeys) -> Result<NodeId, PolicyError> {
        let node = self.joined_home(id)?;
        let name = &node.name;
        require(node.has_lasting_keys(), PolicyError::NoLastingKeys(name.clone(), node.kind))?;
        require(has_room_for_new_keys(&self.state, node.id), PolicyError::TooManyKeys(name.clone(), MAX_REPLACEMENTS))?;
        order_new_keys(self, node.id, accepted);
        Ok(node.id)
    }

    /// Gives that order to each of these nodes that can take it. Also returns why the others cannot.
    pub fn rekey_nodes(&mut self, ids: &[NodeId]) -> (Vec<NodeId>, Vec<PolicyError>) {
        let (mut ordered, mut skipped) = (Vec::new(), Vec::new());
        for id in ids {
            match self.rekey_node(*id, NewKeys::Signed) {
                Ok(id) => ordered.push(id),
                Err(refusal) => skipped.push(refusal),
            }
        }
        (ordered, skipped)
    }
}

/// Records an order for new keys. It takes the place of any earlier one, whose keys may have been made before now.
pub(crate) fn order_new_keys(draft: &mut Draft<'_>, id: NodeId, accepted: NewKeys) {
    draft.state.nodes.edit(OWNER).update(&id, |Node { name, key_history: history, .. }| {
        (history.order, history.may_catch_up) = (Some(FixedBytes(draft.entropy.id())), true);
        history.admits_copy = accepted == NewKeys::FromAnyCopy;
        history.is_restored &= !history.admits_copy;
        draft.changes.push(Change::KeysOrdered { name: name.clone(), admits_copy: history.admits_copy });
    });
}

/// Lets each node show, once, the keys that it made in history that is lost. An offer to admit a copy ends, since that
/// history may have withdrawn it.
pub(crate) fn expect_later_keys(draft: &mut Draft<'_>) {
    draft.state.nodes.edit(OWNER).update_where(
        |node| node.revoked_at.is_none() && node.has_joined() && node.has_lasting_keys(),
        |_, Node { key_history: history, .. }| (history.may_catch_up, history.admits_copy) = (true, false),
    );
}

/// Takes a node's new keys if they were ordered, or bring the authority up to date. Its known keys must have signed
/// them, unless the order admits a copy.
///
/// During a recovery it takes none, since a recovery copy may yet replace the streams that they would change.
pub(crate) fn take_key_change(draft: &mut Draft<'_>, id: NodeId, change: &KeyChange) -> Option<()> {
    let node = draft.state.node(id).filter(|node| node.revoked_at.is_none() && node.has_lasting_keys())?.clone();
    let Enrolment::Joined { keys: known, certificate: old_certificate } = &node.enrolment else { return None };
    let is_current = change.known == known.id() && change.keys.id() != known.id() && !draft.state.is_recovering();
    (is_current && change.keys.is_within_limit() && has_room_for_new_keys(&draft.state, id)).then_some(())?;
    let mut history = node.key_history.clone();
    let is_ordered = history.order.take_if(|order| change.order == Some(*order)).is_some();
    let is_signed = KeySuccession::proves(&change.successions, id, known, &change.keys);
    if is_signed && !is_ordered && !history.may_catch_up {
        draft.raise(id, AlarmCause::KeysUnordered);
        return None;
    }
    if !is_signed && !history.admits_copy {
        if history.is_restored {
            order_new_keys(draft, id, NewKeys::FromAnyCopy);
        } else {
            draft.raise(id, AlarmCause::KeysLost);
        }
        return None;
    }
    // A copy that is to be admitted may have sent this before it heard the order.
    (is_signed || is_ordered).then_some(())?;
    history.admits_copy &= !is_ordered;
    (history.may_catch_up, history.is_restored) = (false, false);
    let successions = if is_signed { &change.successions[..] } else { &[] };
    if !is_signed {
        (history.fingerprints, history.successions) = Default::default();
    }
    keep_pins(&draft.state, &mut history.fingerprints, successions);
    history.successions.extend_from_slice(successions);
    history.successions.drain(..history.successions.len().saturating_sub(MAX_SUCCESSIONS));

    let certificate = certify_node(&draft.state, &node, &change.keys, draft.now);
    let replaced = [known].into_iter().chain(successions.iter().skip(1).map(|one| &one.from));
    history.certified.push(ReplacedCertificate {
        keys: replaced.flat_map(|keys| keys.certified.digests()).collect(),
        expires_at: certificate.expires_at.max(old_certificate.expires_at),
        is_refused: false,
    });
    history.certified.drain(..history.certified.len().saturating_sub(MAX_REPLACEMENTS));
    history.replaced_at = Some(draft.now);

    replace_signing_keys(draft, id, (known, successions, &change.keys));
    draft.changes.push(Change::KeysReplaced {
        name: node.name.clone(),
        fingerprint: change.keys.fingerprint(),
        is_signed,
    });
    let enrolment = Enrolment::Joined { keys: change.keys.clone(), certificate };
    draft.state.nodes.edit(OWNER).insert(id, Node { enrolment, key_history: history, ..node });
    Some(())
}

/// Has the certificates for a node's earlier keys refused, now that it has saved one for these. Refusing them sooner
/// would leave the node with none, if the authority then went down.
pub(crate) fn note_keys_in_use(draft: &mut Draft<'_>, id: NodeId, keys: KeyId) -> Option<()> {
    draft.state.node(id).and_then(key_status).filter(|status| status.awaits_use && status.id == keys)?;
    draft.state.nodes.edit(OWNER).update(&id, |node| {
        node.key_history.certified.iter_mut().for_each(|old| old.is_refused = true);
        draft.changes.push(Change::OldKeysRefused { name: node.name.clone() });
    })
}

/// What a node is told of its own keys. `None` until it has joined, and for the nodes of a reusable invite.
pub(crate) fn key_status(node: &Node) -> Option<KeyStatus> {
    let order = node.key_history.order.filter(|_| node.revoked_at.is_none());
    Some(KeyStatus {
        id: node.keys().filter(|_| node.is_home())?.id(),
        order,
        awaits_use: node.key_history.awaits_use(),
    })
}

/// The replaced keys of these nodes for which a certificate may still be in date.
pub(crate) fn refused_keys<'a>(nodes: impl Iterator<Item = &'a Node>, now: Time) -> BTreeMap<NodeId, Vec<Digest>> {
    let of_node = |node: &Node| {
        let refused = node.key_history.certified.iter().filter(|old| old.is_refused && now <= old.expires_at);
        (node.id, Vec::from_iter(refused.flat_map(|old| old.keys.iter().copied())))
    };
    nodes.map(of_node).filter(|(_, keys)| !keys.is_empty()).collect()
}
