//! Bounded reads from an untrusted batch, and their error.

use bytes::{Buf, Bytes, TryGetError};

/// The reason why bytes are not a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the batch has format version {0}, which this release cannot read")]
    Version(u8),
    #[error("the batch is malformed")]
    Structure,
}

/// Splits off the next `length` bytes, if there are that many.
pub(super) fn take(input: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= input.len()).then(|| input.split_to(length))
}

pub(super) fn get_array<const N: usize>(input: &mut Bytes) -> Result<[u8; N], Malformed> {
    let mut array = [0; N];
    input.try_copy_to_slice(&mut array)?;
    Ok(array)
}

pub(super) fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed::Structure) }
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self::Structure
    }
}
