//! The errors of publishing.

use sealbus_crypto::stack::Unusable;
use sealbus_model::UnusableValue;
use sealbus_model::mesh::OutsideIndexError;

use crate::wire::snapshot::Expiry;

/// The reason why a run cannot begin, or refuses an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PublishError {
    Expired(Expiry),
    /// The publisher's grants do not cover the event.
    OutsideGrant,
    /// In a mesh: a value of the event lies outside the stream's index.
    OutsideIndex(OutsideIndexError),
    /// The event has no partition.
    NoPartition(UnusableValue),
    /// The event's partition has been erased.
    Erased,
    /// The run has as many lanes as one may. End it, and give the event to the next.
    TableFull,
    /// The event has shares, which only a broker can apply.
    SharesNeedBroker,
    /// A module of the stream's stack cannot be used.
    Module(Unusable),
    /// After the stack's modules, the event would be too long for a batch, or for one of the carrier's messages.
    TooLarge {
        limit: usize,
    },
}

/// The cause of a library's error for [`PublishError::Erased`].
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the partition has been erased")]
pub struct ErasedPartition;
