//! The signatures that let added modules run in a domain.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Authenticator;
use crate::builtin::Signature;
use crate::{Digest, Entropy, Secret, digest};

const MODULE: &[u8] = b"sealbus/v1/approve-module";
const SUCCESSOR: &[u8] = b"sealbus/v1/approve-successor";
const ALGORITHM: Signature = Signature::Hybrid;

/// The private key that approves modules. It need not be kept on the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalKey {
    seed: Secret,
}

/// The fingerprint of an approval key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Approver(pub Digest);

/// A signature by an approval key, with the public key that checks it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    public_key: Bytes,
    signature: Bytes,
}

/// A statement, signed by one approval key, that another replaces it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Succession {
    pub successor: Approver,
    approval: Approval,
}

impl ApprovalKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self { seed: Secret::generate(entropy) }
    }

    pub fn approver(&self) -> Approver {
        Approver(digest(&[&ALGORITHM.signer(&self.seed).public_key()]))
    }

    pub fn approve(&self, module: &Digest) -> Approval {
        self.sign(MODULE, module)
    }

    pub fn hand_over_to(&self, successor: Approver) -> Succession {
        Succession { successor, approval: self.sign(SUCCESSOR, &successor.0) }
    }

    fn sign(&self, label: &[u8], subject: &Digest) -> Approval {
        let signer = ALGORITHM.signer(&self.seed);
        let signature = signer.sign(&[label, &subject.0].concat()).expect("a built-in module does not fail");
        Approval { public_key: signer.public_key().into(), signature: signature.into() }
    }
}

impl Approval {
    /// Whether `approver` made this signature for the module with that hash.
    pub fn approves(&self, module: &Digest, approver: Approver) -> bool {
        self.signs(MODULE, module, approver)
    }

    fn signs(&self, label: &[u8], subject: &Digest, approver: Approver) -> bool {
        digest(&[&self.public_key]) == approver.0
            && ALGORITHM.verify(&self.public_key, &[label, &subject.0].concat(), &self.signature).is_ok()
    }
}

impl Approver {
    /// The last key to which this one has handed over, directly or through others. `successions` are oldest first.
    pub fn follow(self, successions: &[Succession]) -> Self {
        successions.iter().fold(self, |trusted, next| {
            if next.approval.signs(SUCCESSOR, &next.successor.0, trusted) { next.successor } else { trusted }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemEntropy;

    #[test]
    fn trust_moves_only_by_the_trusted_keys_signature() {
        let [first, second, third, outsider] = [(); 4].map(|()| ApprovalKey::generate(&mut SystemEntropy));
        let chain = [first.hand_over_to(second.approver()), second.hand_over_to(third.approver())];
        assert_eq!(first.approver().follow(&chain), third.approver());
        assert_eq!(second.approver().follow(&[first.hand_over_to(outsider.approver())]), second.approver());
        let disguised = Succession { successor: outsider.approver(), approval: first.approve(&outsider.approver().0) };
        assert_eq!(first.approver().follow(&[disguised]), first.approver());

        let (module, other) = (digest(&[b"one"]), digest(&[b"two"]));
        assert!(first.approve(&module).approves(&module, first.approver()));
        assert!(!first.approve(&module).approves(&other, first.approver()));
        assert!(!outsider.approve(&module).approves(&module, first.approver()));
    }
}
