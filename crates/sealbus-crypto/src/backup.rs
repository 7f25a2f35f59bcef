//! The encryption of backups. The authority keeps only the key that seals them, so an intruder there opens no earlier
//! backup.

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::exchange::{Envelope, KeyShare, Mailbox, Wrapped, Wrapper};
use crate::{Entropy, NotAuthentic, Secret};

/// The private key that opens backups. It is kept away from the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupKey {
    mailbox: Mailbox,
    origin: Secret,
}

/// The key with which the authority seals backups. It cannot open them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupSealingKey {
    address: KeyShare,
    /// The key of an inner layer, which proves that the authority made the backup. Anyone who knew `address` could make
    /// the outer one.
    origin: Secret,
}

/// An encrypted backup.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SealedBackup(Wrapped);

impl BackupKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self { mailbox: Mailbox::generate(entropy), origin: Secret::generate(entropy) }
    }

    /// The matching key for sealing, which the authority keeps and calls its *lock*.
    pub fn lock(&self) -> BackupSealingKey {
        BackupSealingKey { address: self.mailbox.address().clone(), origin: self.origin.clone() }
    }

    /// Decrypts a backup. `purpose` must be the one that it was sealed for.
    pub fn open(&self, sealed: &SealedBackup, purpose: &str) -> Result<Zeroizing<Vec<u8>>, NotAuthentic> {
        Envelope::new(&self.origin).open(&self.mailbox.open(&sealed.0, purpose.as_bytes())?, purpose.as_bytes())
    }
}

impl BackupSealingKey {
    pub fn seal(&self, data: Vec<u8>, purpose: &str) -> SealedBackup {
        let wrapper = Wrapper::to(&self.address).expect("the address is that of a key which was made here");
        SealedBackup(
            wrapper.wrap(Envelope::new(&self.origin).seal(data, purpose.as_bytes()).into(), purpose.as_bytes()),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemEntropy;

    #[test]
    fn only_its_own_lock_seals_for_a_key() {
        let [own, other] = [(); 2].map(|()| BackupKey::generate(&mut SystemEntropy));
        let sealed = own.lock().seal(b"rows".to_vec(), "backup");
        assert_eq!(*own.open(&sealed, "backup").unwrap(), b"rows");
        assert!(own.open(&sealed, "other").is_err() && other.open(&sealed, "backup").is_err());
        let outsiders = BackupSealingKey { origin: other.origin.clone(), ..own.lock() };
        assert!(own.open(&outsiders.seal(b"rows".to_vec(), "backup"), "backup").is_err());
    }
}
