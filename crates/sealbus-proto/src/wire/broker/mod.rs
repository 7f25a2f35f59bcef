//! Broker mode: what a broker is told to do, and what it and a subscriber say to each other.

mod messages;
mod mode;
mod place;
mod policy;

pub use messages::{
    Change, ControlMessage, DeliveredEvent, MAX_CHANGE_BYTES, MAX_FILTERS, MAX_FILTERS_BYTES, MAX_MESSAGE_BYTES,
    MAX_SUBSCRIPTIONS, Numbering, Opening, ToSubscriber, WithdrawnBatch, are_few_enough,
};
pub use mode::{BrokerMode, Served, Unserved};
pub(crate) use place::SealedRun;
pub use place::{Place, Progress};
pub use policy::{BrokerAssignment, BrokerPolicy, Reader, Transit};
