//! One subscription: batches in from any transport, and each event out once and in order, or a notice.
//!
//! The transport is not trusted. Carry out what [`Subscribing::poll_order`] says, call [`Subscribing::poll`] until it
//! has no delivery, and then pass one frame to [`Subscribing::handle`].

mod admit;
mod cipher_cache;
mod delivery;
mod handover;
mod keyring;
mod merge;
mod output;
mod position;
mod rights;
mod route_readers;
mod silence;
mod subscriber;

pub use delivery::{Delivery, Received};
pub use keyring::Keyring;
pub use merge::Order;
pub use output::Polled;
pub use route_readers::RouteId;
pub use silence::SILENCE;
pub use subscriber::{Selection, Subscribing};

pub use crate::wire::broker::Place;
pub use crate::wire::notice::{Fault, Notice};
pub use crate::wire::position::Position;
