//! TODO

use sealbus_crypto::stack::Unusable;
use sealbus_model::mesh::OutsideIndex;

use crate::wire::snapshot::Expiry;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PublishError {
    Expired(Expiry),
    OutsideGrant,
    OutsideIndex(OutsideIndex),
    /// Only a broker can apply an event's shares.
    SharesNeedBroker,
    Module(Unusable),
    /// After the stack's modules, the event would be too long for a batch, or for one of the carrier's messages.
    TooLarge {
        limit: usize,
    },
}
