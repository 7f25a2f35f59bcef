//! Broker mode: the policy that a broker enforces, and the messages between a broker and a subscriber.

mod messages;
mod mode;
mod place;
mod policy;

pub use messages::{
    BrokerRequest, ControlMessage, DeliveredEvent, FilterChange, Load, MAX_CHANGE_BYTES, MAX_FILTERS,
    MAX_FILTERS_BYTES, MAX_MESSAGE_BYTES, MAX_SUBSCRIPTIONS, Numbering, ToSubscriber, WithdrawnBatch, filters_fit,
};
pub use mode::{BrokerMode, ServingBroker, UnservedReason};
pub(crate) use place::{Beginning, LastEvent, SealedRun};
pub use place::{BrokerPosition, Progress};
pub use policy::{BrokerAssignment, BrokerPolicy, BrokerReader, Transit};
