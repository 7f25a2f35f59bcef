//! Sealing backups. The authority keeps only the lock, so whoever breaks into it later opens none of them.

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::exchange::{Envelope, Mailbox, Share, Wrapped, Wrapper};
use crate::{Entropy, NotAuthentic, Secret};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupKey {
    mailbox: Mailbox,
    origin: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupLock {
    address: Share,
    /// Anyone who knew the address could wrap to it. This shows that it was the authority.
    origin: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sealed(Wrapped);

impl BackupKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self { mailbox: Mailbox::generate(entropy), origin: Secret::generate(entropy) }
    }

    pub fn lock(&self) -> BackupLock {
        BackupLock { address: self.mailbox.address().clone(), origin: self.origin.clone() }
    }

    /// `purpose` must be what it was sealed for.
    pub fn open(&self, sealed: &Sealed, purpose: &str) -> Result<Zeroizing<Vec<u8>>, NotAuthentic> {
        Envelope::new(&self.origin).open(&self.mailbox.open(&sealed.0, purpose.as_bytes())?, purpose.as_bytes())
    }
}

impl BackupLock {
    pub fn seal(&self, data: Vec<u8>, purpose: &str) -> Sealed {
        let wrapper = Wrapper::to(&self.address).expect("the address is that of a key which was made here");
        Sealed(wrapper.wrap(Envelope::new(&self.origin).seal(data, purpose.as_bytes()).into(), purpose.as_bytes()))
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
        let outsiders = BackupLock { origin: other.origin.clone(), ..own.lock() };
        assert!(own.open(&outsiders.seal(b"rows".to_vec(), "backup"), "backup").is_err());
    }
}
