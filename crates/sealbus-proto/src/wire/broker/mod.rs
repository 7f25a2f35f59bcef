//! Broker mode: the policy that a broker enforces, and the messages between a broker and a subscriber.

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
