//! The subscriber's state machine: batches in from any transport, and each event out once and in order, or a notice.
//!
//! The transport is not trusted, and the same batch may come by several *routes*. The inputs of [`SubscriberState`] are
//! frames from those routes, snapshots and the time. Its outputs are deliveries, [`RouteAction`]s that open or close
//! routes, and a [`Position`] to save. A driver calls [`SubscriberState::begin`] and [`SubscriberState::set_routes`],
//! and then repeats:
//!
//! 1. Open and close routes as [`SubscriberState::poll_route_action`] says.
//! 2. Call [`SubscriberState::poll`] until it has no delivery.
//! 3. Pass one frame to [`SubscriberState::handle`], from a route that [`SubscriberState::accepts`]. Name each
//!    such route that had none ready to [`SubscriberState::handle_drained`].
//!
//! It also passes each snapshot to [`SubscriberState::update`], and calls [`SubscriberState::handle_tick`] a few times a
//! second. A subscription is ready once [`SubscriberState::is_placed`].
//!
//! `subscriber.rs` has the state. A batch comes in through `merge.rs`, is verified and opened in `admit.rs`, and leaves
//! as events through `output.rs`. In a partitioned stream, `lanes.rs` and `open.rs` do the work of `admit.rs`.

mod admit;
mod cipher_cache;
mod delivery;
mod handover;
mod history;
mod instances;
mod keyring;
mod lanes;
mod last;
mod merge;
mod open;
mod output;
mod partitions;
mod position;
mod rights;
mod route_readers;
mod silence;
mod start;
mod subscriber;

pub use delivery::{Delivery, Received};
pub use keyring::Keyring;
pub use merge::RouteAction;
pub use output::PollResult;
pub use route_readers::RouteId;
pub use silence::SILENCE;
pub use subscriber::{Selection, SubscriberState};

pub use crate::wire::broker::BrokerPosition;
pub use crate::wire::notice::{Fault, Notice};
pub use crate::wire::position::Position;
