//! The hybrid key exchange of enrolment: X25519 with ML-KEM-768. Its result is secret while either one holds.

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{NotAuthentic, Secret};

/// What one side sends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    x25519: Bytes,
    /// The joiner's encapsulation key, or the authority's ciphertext.
    ml_kem: Bytes,
}

/// The joiner's half, between its offer and the answer.
#[derive(Debug)]
pub struct Initiator {
    x25519: PrivateKey,
    ml_kem: DecapsulationKey,
    offer: Share,
}

impl Initiator {
    pub fn generate() -> Self {
        let (x25519, public) = x25519_pair();
        let ml_kem = DecapsulationKey::generate(&ML_KEM_768).expect("ML-KEM key generation has no input to refuse");
        let key = ml_kem.encapsulation_key().and_then(|key| key.key_bytes()).expect("a new key has its public half");
        Self { x25519, ml_kem, offer: Share { x25519: public, ml_kem: key.as_ref().to_vec().into() } }
    }

    pub fn offer(&self) -> &Share {
        &self.offer
    }

    pub fn finish(self, answer: &Share) -> Result<Secret, NotAuthentic> {
        let ml_kem = self.ml_kem.decapsulate(answer.ml_kem.as_ref().into()).map_err(|_| NotAuthentic)?;
        combine(&self.x25519, &answer.x25519, ml_kem.as_ref(), [&self.offer, answer])
    }
}

/// The authority's half: its answer, and the shared secret.
pub fn respond(offer: &Share) -> Result<(Share, Secret), NotAuthentic> {
    let key = EncapsulationKey::new(&ML_KEM_768, &offer.ml_kem).map_err(|_| NotAuthentic)?;
    let (ciphertext, ml_kem) = key.encapsulate().map_err(|_| NotAuthentic)?;
    let (x25519, public) = x25519_pair();
    let answer = Share { x25519: public, ml_kem: ciphertext.as_ref().to_vec().into() };
    let shared = combine(&x25519, &offer.x25519, ml_kem.as_ref(), [offer, &answer])?;
    Ok((answer, shared))
}

fn x25519_pair() -> (PrivateKey, Bytes) {
    let private = PrivateKey::generate(&X25519).expect("X25519 key generation has no input to refuse");
    let public = private.compute_public_key().expect("a new key has its public half").as_ref().to_vec();
    (private, public.into())
}

fn combine(own: &PrivateKey, peer: &[u8], ml_kem: &[u8], [offer, answer]: [&Share; 2]) -> Result<Secret, NotAuthentic> {
    agreement::agree(own, UnparsedPublicKey::new(&X25519, peer), NotAuthentic, |x25519| {
        let transcript: [&[u8]; 4] = [&offer.x25519, &offer.ml_kem, &answer.x25519, &answer.ml_kem];
        Ok(Secret::from_material(&Zeroizing::new([ml_kem, x25519].concat()), "sealbus/v1/enrol", &transcript))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_agree_and_a_bad_share_is_refused() {
        let joiner = Initiator::generate();
        let short = Share { ml_kem: Bytes::from_static(b"short"), ..joiner.offer().clone() };
        assert!(respond(&short).is_err());
        let (answer, shared) = respond(joiner.offer()).unwrap();
        assert_eq!(joiner.finish(&answer), Ok(shared));
    }
}
