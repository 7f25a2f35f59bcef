//! Streams, grants and modules, and the views and keys that follow from them.

mod access;
mod capacity;
mod copies;
mod delegation;
mod disclosure;
mod erasure;
mod grants;
mod lists;
mod modules;
mod partitions;
mod placement;
mod prefix_keys;
mod reading;
mod reading_parts;
mod reconcile;
mod removal;
mod restore;
mod rights;
mod runs;
mod signing_keys;
mod streams;
pub(crate) mod tables;
mod upkeep;

pub(crate) use capacity::require_room_for_member;
pub(crate) use copies::{assign_copy_relays, require_room_for_copies, usable_relays};
pub(crate) use delegation::{MAX_SUBGRANTS, adds_filter_on};
pub(crate) use disclosure::streams_closed_to_filters;
pub(crate) use erasure::{latest_erasures, may_lack_erasures, repeat_erasure};
pub use grants::GrantRequest;
pub(crate) use grants::{expire_grants, require_grantee, revoke_grants, revoke_grants_where};
pub(crate) use lists::{Lists, edits_between};
pub(crate) use modules::{follow_approver, module_piece, parcel_for, set_ban, store_module};
pub(crate) use placement::{assign_brokers, assign_relays, place_publishers, set_successor};
pub(crate) use reading::Reading;
pub(crate) use reconcile::{date_new_policies, reconcile_streams};
pub(crate) use removal::{MAX_REMOVED_STREAMS, forget_stream};
pub(crate) use restore::{postpone_cutoffs, restore_grant, restore_stream, skip_all_numbers, skip_grant_numbers_to};
pub(crate) use rights::{carried_publisher, policy_key, policy_room, publish_rights, rounded_up};
pub(crate) use runs::apply_stream_report;
pub(crate) use signing_keys::{
    MAX_REPLACEMENTS, has_room_for_new_keys, keep_pins, recover_signing_keys, replace_signing_keys, rotate_for_new_keys,
};
pub(crate) use streams::{MAX_LEASE, MAX_RETENTION, MIN_LEASE, own_stream, upgrade_streams};
pub use streams::{StreamOptions, stream_id};
pub(crate) use upkeep::{meet_stream_deadlines, policy_deadlines, sweep_streams};
