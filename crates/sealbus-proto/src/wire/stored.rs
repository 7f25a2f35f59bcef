//! The envelope of every stored record: what it is, its format version, and a checksum.

use sealbus_crypto::backup::{BackupKey, SealedBackup};
use sealbus_crypto::module::{Approval, ApprovalKey, Approver, Package};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

const MAGIC: &[u8; 4] = b"SBUS";

/// A type with a stored form.
pub trait Stored: Serialize + DeserializeOwned {
    /// The four bytes that name this kind of record.
    const KIND: [u8; 4];
    /// The format version that is written. Earlier ones are read too, and later ones are refused.
    const VERSION: u16 = 1;

    fn to_stored(&self) -> Zeroizing<Vec<u8>> {
        let body = Zeroizing::new(super::encode(self));
        let mut out = Zeroizing::new(Vec::with_capacity(body.len() + 14));
        for part in [MAGIC.as_slice(), &Self::KIND, &Self::VERSION.to_be_bytes(), &body] {
            out.extend_from_slice(part);
        }
        let checksum = crc32fast::hash(&out);
        out.extend(checksum.to_be_bytes());
        out
    }

    fn from_stored(bytes: &[u8]) -> Result<Self, StoredError> {
        let rest = bytes.strip_prefix(MAGIC).and_then(|rest| rest.strip_prefix(&Self::KIND));
        let (version, rest) = rest.ok_or(StoredError::OtherKind)?.split_first_chunk().ok_or(StoredError::Damaged)?;
        let version = u16::from_be_bytes(*version);
        if version > Self::VERSION {
            return Err(StoredError::Newer(version));
        }
        let (body, checksum) = rest.split_last_chunk().ok_or(StoredError::Damaged)?;
        if crc32fast::hash(&bytes[..bytes.len() - 4]) != u32::from_be_bytes(*checksum) {
            return Err(StoredError::Damaged);
        }
        super::decode(body).map_err(|_| StoredError::Damaged)
    }
}

impl Stored for sealbus_model::Grant {
    const KIND: [u8; 4] = *b"grnt";
    const VERSION: u16 = 2;
}

impl Stored for super::snapshot::PolicyHead {
    const KIND: [u8; 4] = *b"phed";
}

impl Stored for Package {
    const KIND: [u8; 4] = *b"pack";
}

impl Stored for Approval {
    const KIND: [u8; 4] = *b"aprv";
}

impl Stored for ApprovalKey {
    const KIND: [u8; 4] = *b"akey";
}

impl Stored for BackupKey {
    const KIND: [u8; 4] = *b"bkey";
}

impl Stored for SealedBackup {
    const KIND: [u8; 4] = *b"seal";
}

impl Stored for Approver {
    const KIND: [u8; 4] = *b"apvr";
}

/// The reason why a stored record cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum StoredError {
    #[error("it is not this kind of Sealbus file")]
    OtherKind,
    #[error("it has format version {0}, so a later release of Sealbus wrote it; upgrade to read it")]
    Newer(u16),
    #[error("it is damaged or incomplete")]
    Damaged,
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Stored for String {
        const KIND: [u8; 4] = *b"test";
    }

    #[test]
    fn damage_and_later_versions_are_told_apart() {
        let stored = "text".to_owned().to_stored();
        assert_eq!(String::from_stored(&stored).unwrap(), "text");
        let changed = |index: usize| {
            let mut bytes = stored.to_vec();
            bytes[index] += 1;
            String::from_stored(&bytes).unwrap_err()
        };
        assert_eq!(
            [changed(5), changed(9), changed(12)],
            [StoredError::OtherKind, StoredError::Newer(2), StoredError::Damaged]
        );
        assert!((0..stored.len()).all(|length| String::from_stored(&stored[..length]).is_err()));
    }
}
