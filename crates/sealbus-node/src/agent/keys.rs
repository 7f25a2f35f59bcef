//! The node's side of replacing its private keys. The home holds them, since several processes may share it.

use std::sync::Arc;

use sealbus_crypto::SystemEntropy;
use sealbus_proto::wire::enrol::{Identity, KeyStatus};
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::PolicyHead;

use super::state::AgentState;

/// The cause that errors give while the home lacks the keys that its authority knows.
pub const KEYS_LOST: &str = "this home is a copy from before the node's keys were replaced, and needs its operator to \
    run `sealbus rekey NAME --admit-copy`";

impl AgentState {
    /// The identity as this process last read or changed it.
    pub(super) fn keys(&self) -> Arc<Identity> {
        self.keys.lock().clone()
    }

    /// Makes any keys that the status orders, or finds those that another process has made. Returns the message for an
    /// authority that knows others. It may block.
    pub(super) fn follow_key_status(&self, status: KeyStatus) -> Option<ToAuthority> {
        self.change_keys(|identity| identity.follow_order(status, &mut SystemEntropy));
        self.keys().key_change(status).map(|change| ToAuthority::KeyChange(change.into()))
    }

    /// Erases the keys that a saved lease no longer needs, and has the authority told that it is saved. It may block.
    pub(super) fn settle_keys(&self, status: KeyStatus, needs_earlier_keys: bool) {
        if !needs_earlier_keys && self.keys().has_keys_to_erase(status) {
            self.change_keys(|identity| identity.erase_earlier_keys(status));
        }
        self.status.lock().messages.extend(status.awaits_use.then_some(ToAuthority::KeysInUse(status.id)));
    }

    /// Takes up the keys, and the lease for them, that another process has saved. Relays refuse the old ones, so a
    /// process that has lost its authority cannot wait to hear from that. It may block.
    pub(super) fn adopt_saved_keys(&self) -> Option<()> {
        let saved = self.home.identity().ok().filter(|_| self.enclave.is_none())?;
        let (newest, mut snapshot) = (saved.signing_keys.id(), self.snapshot.borrow().clone()?);
        let in_effect = snapshot.config.keys.map(|status| status.id);
        (in_effect != Some(newest) && saved.has_replaced_keys()).then_some(())?;
        let is_new = self.keys().signing_keys.id() != newest;
        let is_for_later_keys = |status: KeyStatus| Some(status.id) != in_effect && saved.holds(status.id);
        let lease = self.home.lease().ok().flatten().filter(|lease| {
            lease.snapshot.config.keys.is_some_and(is_for_later_keys)
                && PolicyHead::rank_of(&lease.snapshot.head) > PolicyHead::rank_of(&snapshot.head)
        });
        (is_new || lease.is_some()).then_some(())?;
        *self.keys.lock() = saved.into();
        lease.into_iter().for_each(|lease| snapshot = lease.snapshot);
        let participants = self.participants.lock();
        self.apply(&participants, &snapshot);
        self.snapshot.send_replace(Some(snapshot));
        Some(())
    }

    fn change_keys(&self, change: impl FnOnce(&mut Identity) -> bool) {
        match self.home.change_identity(change) {
            Ok(identity) => *self.keys.lock() = identity.into(),
            Err(error) => tracing::warn!("{error}; so this node cannot finish replacing its keys"),
        }
    }
}
