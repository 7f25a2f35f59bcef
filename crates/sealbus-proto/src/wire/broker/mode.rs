//! What members are told about a stream in broker mode.

use sealbus_model::{Domain, NodeId, NodeName, Time, TrafficShape};
use serde::{Deserialize, Serialize};

use crate::wire::attest::Platform;

/// The settings of a stream in broker mode, which everyone on the stream knows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerMode {
    /// The fixed rate and size of frames to subscribers, which hides their traffic. `None` if traffic is not shaped.
    pub shape: Option<TrafficShape>,
    /// Whether an event leaves its domain only for those whom its shares name. One with no shares then stays.
    pub shares_per_event: bool,
}

/// The broker that serves a stream, as one member reaches it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServingBroker {
    /// The process that holds the log. A member of another domain dials one of its own, which dials this one.
    pub origin: NodeId,
    /// When the attestation of the broker that the member dials ends.
    pub until: Time,
}

/// The reason why no broker serves a stream to a member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum UnservedReason {
    #[error("{0} has no attested broker")]
    NoBroker(Domain),
    #[error("the attestation of the broker {0} has lapsed, or it has yet to pass")]
    Unattested(NodeName),
    #[error("the broker {0} is {1}, which the stream's owner has not accepted")]
    NotAccepted(NodeName, Platform),
    #[error("the broker {0} has no sandbox, and the stream uses an added module or still holds events that did")]
    NoSandbox(NodeName),
}
