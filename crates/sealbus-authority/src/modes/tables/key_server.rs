//! The stored state of a mesh's key server.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::mesh::{Master, Signer};
use sealbus_crypto::{Entropy, Secret, SigningKeys};
use sealbus_model::{Action, NodeId, Time};
use sealbus_proto::wire::mesh::{GRACE, Generation, MeshInfo, MeshSettings};
use serde::{Deserialize, Serialize};

/// How many generations are kept. Past this many, the oldest is dropped before its epochs have ended.
const MAX_GENERATIONS: usize = 32;

/// The secrets from which one mesh's keys and tickets are issued. It holds nothing for any event, or for any peer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyServer {
    /// The secret from which each member's rights, and so the marks on its claims, derive.
    seed: Secret,
    /// Oldest first.
    generations: Vec<GenerationRecord>,
    /// The rights that have been revoked, each with when all that it marked will have expired.
    denied: Vec<(Secret, Time)>,
}

/// One generation of a mesh: a master secret and a signing key, with their public halves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct GenerationRecord {
    pub(crate) public: Generation,
    pub(in crate::modes) master: Secret,
    pub(crate) signing: SigningKeys,
    pub(crate) made_at: Time,
    retired_at: Option<Time>,
}

impl KeyServer {
    pub(crate) fn new(entropy: &mut dyn Entropy) -> Self {
        Self { seed: Secret::generate(entropy), generations: Vec::new(), denied: Vec::new() }
    }

    pub(crate) fn generations(&self) -> &[GenerationRecord] {
        &self.generations
    }

    /// Begins a generation, numbered `least` or higher, with a new master secret and a new signing key.
    pub(crate) fn renew(&mut self, least: u32, epoch: Duration, now: Time, entropy: &mut dyn Entropy) {
        let number = self.generations.last_mut().map_or(1, |last| {
            last.retired_at = Some(now);
            (last.public.number + 1).max(least)
        });
        let (master, signing) = (Secret::generate(entropy), SigningKeys::generate(entropy));
        let (parameters, verifier) = (Master::from_seed(&master).publish(), Signer::new(&signing).verifier());
        let public = Generation { number, epoch, parameters, verifier };
        self.generations.push(GenerationRecord { public, master, signing, made_at: now, retired_at: None });
        self.generations.drain(..self.generations.len().saturating_sub(MAX_GENERATIONS));
    }

    /// The secret that stands for a right which a member has had without a break since that policy version.
    pub(in crate::modes) fn right(&self, member: NodeId, action: Action, since: u64) -> Secret {
        self.seed.derive("sealbus/v1/mesh/right", &[member.as_bytes(), &[action as u8], &since.to_be_bytes()])
    }

    /// Lists a right as revoked, so that peers refuse what was issued under it.
    pub(crate) fn deny(&mut self, member: NodeId, action: Action, since: u64, now: Time) {
        let longest = self.generations.iter().map(GenerationRecord::max_validity).max().unwrap_or_default();
        self.denied.push((self.right(member, action, since), now + longest));
    }

    pub(crate) fn forget_expired(&mut self, now: Time) {
        self.generations.retain(|record| record.retired_at.is_none_or(|at| now < at + record.max_validity()));
        self.denied.retain(|(_, until)| now < *until);
    }

    /// What peers are told of the mesh.
    pub(crate) fn facts(&self, settings: &MeshSettings) -> Arc<MeshInfo> {
        Arc::new(MeshInfo {
            settings: settings.clone(),
            generations: self.generations.iter().map(|record| record.public.clone()).collect(),
            denied: self.denied.iter().map(|(right, _)| right.clone()).collect(),
        })
    }
}

impl GenerationRecord {
    /// A span that is longer than anything issued in this generation can last.
    fn max_validity(&self) -> Duration {
        3 * self.public.epoch + 2 * GRACE
    }
}
