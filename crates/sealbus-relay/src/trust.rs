//! Ending connections when a root or a key is no longer trusted. A connection lasts only as long as every root, and
//! every key of its peer, with which it might have been made.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::snapshot::NodeConfig;
use tokio::sync::watch;

/// The root certificates that a relay trusts at one time: its own domain's, and those for each neighbour.
#[derive(Default, PartialEq)]
pub(super) struct TrustedRoots {
    own: Vec<Bytes>,
    neighbours: BTreeMap<NodeId, Vec<Bytes>>,
    refused_keys: BTreeMap<NodeId, Vec<Digest>>,
}

impl TrustedRoots {
    pub(super) fn new(config: &NodeConfig, now: Time) -> Self {
        let ids = config.neighbours.iter().map(|neighbour| neighbour.id);
        let neighbours = ids.map(|id| (id, config.roots_for(id).trusted(now).to_vec())).collect();
        Self { own: config.roots.trusted(now).to_vec(), neighbours, refused_keys: config.refused_keys.clone() }
    }

    /// Whether a connection that `peer` made under `earlier` may go on. A neighbour's connections also end with its
    /// link.
    pub(super) fn still_trusts(&self, earlier: &Self, peer: NodeId) -> bool {
        let (then, now) = match earlier.neighbours.get(&peer) {
            Some(then) => (then, self.neighbours.get(&peer)),
            None => (&earlier.own, Some(&self.own)),
        };
        let [was_refused, is_refused] =
            [earlier, self].map(|trust| trust.refused_keys.get(&peer).and_then(|keys| keys.last()));
        now.is_some_and(|now| then.iter().all(|root| now.contains(root)))
            && (is_refused.is_none() || is_refused == was_refused)
    }
}

/// Runs `work` for as long as a connection with `peer` may go on. Returns `None` if it was cut short.
pub(super) async fn while_trusted<T>(
    mut trust: watch::Receiver<Arc<TrustedRoots>>,
    peer: NodeId,
    work: impl Future<Output = T>,
) -> Option<T> {
    let earlier = trust.borrow_and_update().clone();
    let distrusted = async { trust.wait_for(|now| !now.still_trusts(&earlier, peer)).await.is_ok() };
    tokio::select! {
        biased;
        true = distrusted => {
            tracing::debug!("closed a connection that was made under an old root or key, or on a link that is gone");
            None
        }
        outcome = work => Some(outcome),
    }
}
