//! A stream's latest erasures, as one copy of its log hands them to another. So a relay that was away erases even
//! while its authority is down.

use bytes::Bytes;
use sealbus_crypto::Secret;
use sealbus_crypto::exchange::Envelope;

use super::snapshot::Erasure;

/// The most paths that are handed over. Earlier erasures come only from the authority.
const MAX_PATHS: usize = 1024;
const CONTEXT: &[u8] = b"sealbus/v1/erasures";

/// Encrypts the first of these orders, newest first, under a key that one relay shares with its authority. So the relay
/// that hands them over cannot make one up. `None` if there are none.
pub fn seal(newest_first: impl Iterator<Item = Erasure>, key: &Secret) -> Option<Bytes> {
    let mut paths = 0;
    let fits = |order: &Erasure| {
        let before = paths;
        paths += order.paths.len();
        before < MAX_PATHS
    };
    let orders = Vec::from_iter(newest_first.take_while(fits));
    (!orders.is_empty()).then(|| Envelope::new(key).seal(super::encode(&orders), CONTEXT))
}

/// Decrypts orders. `None` unless the authority made them for the holder of `key`.
pub(crate) fn open(sealed: &[u8], key: &Secret) -> Option<Vec<Erasure>> {
    super::decode(&Envelope::new(key).open(sealed, CONTEXT).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use sealbus_crypto::SystemEntropy;
    use sealbus_model::TagPath;

    use super::*;

    #[test]
    fn only_the_latest_orders_are_sealed_and_only_their_relay_opens_them() {
        let [key, other] = [0; 2].map(|_| Secret::generate(&mut SystemEntropy));
        let order = |policy| Erasure { policy, paths: vec![TagPath::EMPTY; 2], seen: Default::default() };
        let sealed = seal((1..=1000).rev().map(order), &key).unwrap();
        assert_eq!(open(&sealed, &key), Some((489..=1000).rev().map(order).collect()));
        assert_eq!(open(&sealed, &other), None);
        assert_eq!(open(&sealed[1..], &key), None);
    }
}
