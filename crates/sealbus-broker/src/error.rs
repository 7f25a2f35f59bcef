//! Why a broker could not start or go on.

use sealbus_node::AgentError;
use sealbus_relay::ServiceError;

use crate::device::EvidenceError;

/// Why a broker could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error("the authority refused this broker: {0}")]
    NotAttested(String),
    #[error("cannot get evidence: {0}")]
    NoEvidence(#[from] EvidenceError),
}

impl From<AgentError> for BrokerError {
    fn from(error: AgentError) -> Self {
        Self::Service(error.into())
    }
}
