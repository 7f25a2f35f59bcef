//! TODO

use sealbus_model::{Domain, NodeId, NodeName, Shape, Time};
use serde::{Deserialize, Serialize};

use crate::wire::attest::Platform;

/// What everyone on a stream in broker mode knows of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerMode {
    pub shape: Option<Shape>,
    /// An event with no shares stays in its domain.
    pub shares_per_event: bool,
}

/// How a member reaches a stream in broker mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    /// The process that holds the log. A member of another domain dials one of its own, which dials this one.
    pub origin: NodeId,
    /// When the attestation of the broker that it dials ends.
    pub until: Time,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Unserved {
    #[error("{0} has no attested broker; one must join with an invite of --kind broker, and run")]
    NoBroker(Domain),
    #[error("the attestation of the broker {0} has lapsed, or it has yet to pass")]
    Unattested(NodeName),
    #[error("the broker {0} is {1}, which the stream's owner has not accepted with {flag}", flag = .1.opt_in())]
    NotAccepted(NodeName, Platform),
}
