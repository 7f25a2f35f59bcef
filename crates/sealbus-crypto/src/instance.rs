//! Certificates for the nodes of a reusable invite. Readers know only the invite's key, so each batch of such a node
//! carries the node's own key, signed by that one.

use bytes::Bytes;
use sealbus_model::SignerId;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::module::{Authenticator, Failure};
use crate::named_keys::NamedKeys;
use crate::{PublicKeys, SigningKeys};

/// A node's public key for each signature algorithm, with the invite's signature on it by the same algorithm.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct InstanceCertificates(NamedKeys);

impl InstanceCertificates {
    /// Certifies the keys of `signer` with those of its invite. `None` if one is missing, or is too long to be a key.
    pub fn issue(invite: &SigningKeys, signer: SignerId, keys: &PublicKeys) -> Option<Self> {
        let certify = |algorithm: Signature| {
            let key = keys.built_in.get(algorithm.name()).filter(|key| key.len() < 4096)?;
            let signature =
                algorithm.signer(&invite.built_in_seed(algorithm.name())).sign(&statement(signer, key)).ok()?;
            Some((
                algorithm.name().to_owned(),
                [&(key.len() as u16).to_be_bytes(), &key[..], &signature].concat().into(),
            ))
        };
        Signature::ALL.into_iter().map(certify).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn get(&self, algorithm: &str) -> Option<&Bytes> {
        self.0.get(algorithm)
    }
}

/// Checks one certificate against the invite's key, and returns the node's key.
pub(crate) fn certified_key<'a>(
    algorithm: &dyn Authenticator,
    invite_key: &[u8],
    signer: SignerId,
    certificate: &'a [u8],
) -> Result<&'a [u8], Failure> {
    let (length, rest) = certificate.split_first_chunk().ok_or(Failure::NotAuthentic)?;
    let (key, signature) = rest.split_at_checked(u16::from_be_bytes(*length).into()).ok_or(Failure::NotAuthentic)?;
    algorithm.verify(invite_key, &statement(signer, key), signature).map(|()| key)
}

fn statement(signer: SignerId, key: &[u8]) -> Vec<u8> {
    [b"sealbus/v1/instance", &signer.node.as_bytes()[..], &signer.instance.to_be_bytes(), key].concat()
}

#[cfg(test)]
mod tests {
    use sealbus_model::NodeId;

    use super::*;
    use crate::SystemEntropy;

    #[test]
    fn a_certificate_holds_only_for_its_own_node_and_invite() {
        let [invite, other, own] = [(); 3].map(|()| SigningKeys::generate(&mut SystemEntropy));
        let signer = SignerId { node: NodeId::from_bytes([1; 16]), instance: 7 };
        let certificates = InstanceCertificates::issue(&invite, signer, &own.public()).unwrap();
        for algorithm in Signature::ALL {
            let key_of = |keys: &SigningKeys| keys.public().built_in.get(algorithm.name()).unwrap().clone();
            let certificate = certificates.get(algorithm.name()).unwrap();
            let check = |keys, signer, bytes| certified_key(&algorithm, &key_of(keys), signer, bytes).ok();
            assert_eq!(check(&invite, signer, certificate), Some(&key_of(&own)[..]));
            assert_eq!(check(&other, signer, certificate), None);
            assert_eq!(check(&invite, SignerId { instance: 8, ..signer }, certificate), None);
            assert_eq!(check(&invite, signer, &certificate[..9]), None);
        }
    }
}
