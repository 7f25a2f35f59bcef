//! The network of relays, and the routes by which each stream reaches its readers.

mod access;
mod bridge;
mod copying;
mod links;
mod network;
pub mod plan;
mod reroute;
mod reservations;
pub(crate) mod tables;

pub(crate) use access::{carried_publishers, carried_readers, relay_assignment, stream_access, streams_at};
pub(crate) use links::{MAX_LINKS, copy_links, own_relay, remove_links_to, restore_links};
pub(crate) use network::{gateway_relays, is_open_to, path_to_relay, relay_neighbours};
pub(crate) use reroute::reroute;
pub(crate) use reservations::{forget_old_routes, may_reserve, reservations_in_use, set_reservations};
