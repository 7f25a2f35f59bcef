//! Hybrid key exchange and public-key encryption, by X25519 with ML-KEM-768. The result is secret while either
//! algorithm is unbroken.
//!
//! Enrolment uses the exchange once, and so does each refill of a pad. Each member also keeps a long-term key pair, its
//! [`Mailbox`], to which other domains encrypt the keys that they grant it.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Entropy, NotAuthentic, Secret};

/// The public values that one side of an exchange sends. A [`Mailbox`]'s public key has the same form.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyShare {
    x25519: Bytes,
    /// The initiator's encapsulation key, or the responder's ciphertext.
    ml_kem: Bytes,
}

/// The private keys of the side that begins an exchange, kept until the answer comes. In enrolment, that is the joining
/// node.
#[derive(Debug)]
pub struct Initiator {
    x25519: PrivateKey,
    ml_kem: DecapsulationKey,
    offer: KeyShare,
}

impl Initiator {
    pub fn generate() -> Self {
        let (x25519, public) = x25519_pair();
        let ml_kem = DecapsulationKey::generate(&ML_KEM_768).expect("ML-KEM key generation has no input to refuse");
        let key = ml_kem.encapsulation_key().and_then(|key| key.key_bytes()).expect("a new key has its public half");
        Self { x25519, ml_kem, offer: KeyShare { x25519: public, ml_kem: key.as_ref().to_vec().into() } }
    }

    pub fn offer(&self) -> &KeyShare {
        &self.offer
    }

    /// Derives the shared secret from the responder's answer.
    pub fn finish(self, answer: &KeyShare) -> Result<Secret, NotAuthentic> {
        let ml_kem = self.ml_kem.decapsulate(answer.ml_kem.as_ref().into()).map_err(|_| NotAuthentic)?;
        combine(&self.x25519, &answer.x25519, ml_kem.as_ref(), [&self.offer, answer])
    }
}

/// A key pair that can be stored. Other domains use a member's mailbox to encrypt what only that member may read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mailbox {
    x25519: Secret,
    /// The decapsulation key, split into [`Secret`]s so that it is wiped and masked like them.
    ml_kem: Vec<Secret>,
    address: KeyShare,
}

impl Mailbox {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        let (Initiator { ml_kem, offer, .. }, x25519) = (Initiator::generate(), Secret::generate(entropy));
        let private = PrivateKey::from_private_key(&X25519, x25519.expose()).expect("any 32 bytes are a key");
        let public = private.compute_public_key().expect("a new key has its public half").as_ref().to_vec();
        let key = ml_kem.key_bytes().expect("a new key encodes");
        let ml_kem = key.as_ref().as_chunks().0.iter().map(Secret::from_bytes).collect();
        Self { x25519, ml_kem, address: KeyShare { x25519: public.into(), ..offer } }
    }

    /// The public key.
    pub fn address(&self) -> &KeyShare {
        &self.address
    }

    /// Decrypts what a [`Wrapper`] made for this key. `context` must be the one that it was wrapped with.
    pub fn open(&self, wrapped: &Wrapped, context: &[u8]) -> Result<Zeroizing<Vec<u8>>, NotAuthentic> {
        Envelope::new(&self.finish(&wrapped.share)?).open(&wrapped.data, context)
    }

    /// Derives the shared secret from what [`respond`] answered to this key's address.
    pub fn finish(&self, answer: &KeyShare) -> Result<Secret, NotAuthentic> {
        let key = Zeroizing::new(self.ml_kem.iter().flat_map(Secret::expose).copied().collect::<Vec<u8>>());
        let initiator = Initiator {
            x25519: PrivateKey::from_private_key(&X25519, self.x25519.expose()).map_err(|_| NotAuthentic)?,
            ml_kem: DecapsulationKey::new(&ML_KEM_768, &key).map_err(|_| NotAuthentic)?,
            offer: self.address.clone(),
        };
        initiator.finish(answer)
    }
}

impl std::hash::Hash for Mailbox {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.address.hash(hasher);
    }
}

/// A sender's state for encrypting to one [`Mailbox`]. Equal contents give equal bytes, so what has not changed need
/// not be sent again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapper {
    share: KeyShare,
    secret: Secret,
}

/// Data encrypted to a [`Mailbox`], with the sender's share of the exchange.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapped {
    share: KeyShare,
    data: Bytes,
}

impl Wrapper {
    /// Makes one exchange with the public key `address`. Fails if that is not a valid key.
    pub fn to(address: &KeyShare) -> Result<Self, NotAuthentic> {
        respond(address).map(|(share, secret)| Self { share, secret })
    }

    /// A secret for another purpose that concerns the same mailbox.
    pub fn derive(&self, label: &str) -> Secret {
        self.secret.derive(label, &[])
    }

    pub fn wrap(&self, data: Vec<u8>, context: &[u8]) -> Wrapped {
        Wrapped { share: self.share.clone(), data: Envelope::new(&self.secret).seal(data, context) }
    }
}

/// A deterministic authenticated cipher: AES-GCM-SIV with a fixed nonce, so equal contents give equal bytes.
pub struct Envelope(LessSafeKey);

impl Envelope {
    pub fn new(key: &Secret) -> Self {
        let key = UnboundKey::new(&AES_256_GCM_SIV, key.derive("sealbus/v1/envelope", &[]).expose());
        Self(LessSafeKey::new(key.expect("it takes a 256-bit key")))
    }

    pub fn seal(&self, mut data: Vec<u8>, context: &[u8]) -> Bytes {
        self.0.seal_in_place_append_tag(fixed_nonce(), Aad::from(context), &mut data).expect("far below the limit");
        data.into_boxed_slice().into()
    }

    pub fn open(&self, sealed: &[u8], context: &[u8]) -> Result<Zeroizing<Vec<u8>>, NotAuthentic> {
        let mut data = Zeroizing::new(sealed.to_vec());
        let length =
            self.0.open_in_place(fixed_nonce(), Aad::from(context), &mut data).map_err(|_| NotAuthentic)?.len();
        data.truncate(length);
        Ok(data)
    }
}

/// The all-zero nonce. Under AES-GCM-SIV, reusing it shows only whether two contents are equal (RFC 8452, section 1).
fn fixed_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}

/// Answers an initiator's offer. Returns the share to send back, and the shared secret.
pub fn respond(offer: &KeyShare) -> Result<(KeyShare, Secret), NotAuthentic> {
    let key = EncapsulationKey::new(&ML_KEM_768, &offer.ml_kem).map_err(|_| NotAuthentic)?;
    let (ciphertext, ml_kem) = key.encapsulate().map_err(|_| NotAuthentic)?;
    let (x25519, public) = x25519_pair();
    let answer = KeyShare { x25519: public, ml_kem: ciphertext.as_ref().to_vec().into() };
    let shared = combine(&x25519, &offer.x25519, ml_kem.as_ref(), [offer, &answer])?;
    Ok((answer, shared))
}

fn x25519_pair() -> (PrivateKey, Bytes) {
    let private = PrivateKey::generate(&X25519).expect("X25519 key generation has no input to refuse");
    let public = private.compute_public_key().expect("a new key has its public half").as_ref().to_vec();
    (private, public.into())
}

/// Derives the shared secret from the results of both algorithms and from both shares.
fn combine(
    own: &PrivateKey,
    peer: &[u8],
    ml_kem: &[u8],
    [offer, answer]: [&KeyShare; 2],
) -> Result<Secret, NotAuthentic> {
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
        let short = KeyShare { ml_kem: Bytes::from_static(b"short"), ..joiner.offer().clone() };
        assert!(respond(&short).is_err());
        let (answer, shared) = respond(joiner.offer()).unwrap();
        assert_eq!(joiner.finish(&answer), Ok(shared));
    }

    #[test]
    fn only_the_mailbox_opens_what_is_wrapped_to_it_and_only_in_its_context() {
        let [own, other] = [(); 2].map(|()| Mailbox::generate(&mut crate::SystemEntropy));
        let wrapped = Wrapper::to(own.address()).unwrap().wrap(b"keys".to_vec(), b"here");
        assert_eq!(*own.open(&wrapped, b"here").unwrap(), b"keys");
        assert!(own.open(&wrapped, b"there").is_err() && other.open(&wrapped, b"here").is_err());
    }
}
