//! The domain's nodes: how they join, their keys and certificates, and the pads that key their management links.

mod certificates;
mod enrolment;
mod keys;
mod pads;
mod reusable;
mod servers;
pub(crate) mod tables;

pub use certificates::MAX_OVERLAP;
pub(crate) use certificates::{ROOT_LIFETIME, next_renewal, renew_certificates, trusted_roots};
pub use enrolment::{InviteRequest, LinkKey};
pub(crate) use enrolment::{
    add_node, add_vacant_node, candidate_pad, complete_join, require_allowed_roles, require_current_key,
    require_room_for_node, retire_if_it_may_have_joined,
};
pub use keys::NewKeys;
pub(crate) use keys::{expect_later_keys, key_status, note_keys_in_use, order_new_keys, refused_keys, take_key_change};
pub(crate) use pads::{
    add_lost_publisher, distrust_restored_pads, flag_late_switches, renew_pad, switch_deadlines, void_invites,
};
pub(crate) use reusable::{count_joins, log_joins, make_reusable};
pub(crate) use servers::{note_address, note_health};
