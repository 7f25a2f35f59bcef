//! Streams in mesh mode: their settings, the grants that they can take, and their key server's lasting state.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::mesh::{Master, Signer};
use sealbus_crypto::module::Stage;
use sealbus_crypto::{Entropy, Secret, SigningKeys, Stack};
use sealbus_model::mesh::{Attribute, Schema};
use sealbus_model::{Action, Grant, NodeId, Principal, Scope, Time};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::policy::StreamOptions;
use super::records::{Stream, StreamSettings};
use super::refused::{PolicyError, require};
use super::state::State;
use sealbus_proto::wire::mesh::{GRACE, Generation, MeshFacts, MeshSettings, Strategy};

const DEFAULT_EPOCH: Duration = Duration::from_secs(600);
const MIN_EPOCH: Duration = Duration::from_secs(2);
const MAX_EPOCH: Duration = Duration::from_secs(7 * 86_400);
/// Past this many, the oldest is dropped before its epochs have ended.
const MAX_GENERATIONS: usize = 32;

/// Settings to change. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MeshOptions {
    pub is_mesh: Option<bool>,
    pub index: Option<Vec<Attribute>>,
    pub depth: Option<u8>,
    pub epoch: Option<Duration>,
    pub strategy: Option<Strategy>,
    /// Zero for no limit.
    pub events_per_capsule: Option<u64>,
}

impl MeshOptions {
    pub(super) fn or_defaults(self) -> Self {
        if self.is_mesh != Some(true) {
            return Self { is_mesh: Some(false), ..self };
        }
        Self {
            index: Some(self.index.unwrap_or_default()),
            depth: self.depth.or(Some(Schema::default().depth())),
            epoch: self.epoch.or(Some(DEFAULT_EPOCH)),
            strategy: self.strategy.or(Some(Strategy::Flooding)),
            events_per_capsule: self.events_per_capsule.or(Some(0)),
            ..self
        }
    }
}

/// It holds nothing for any event, and nothing for any peer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct KeyServer {
    /// Behind every mark.
    seed: Secret,
    generations: Vec<GenerationRecord>,
    /// Each with when all that it marked will have expired.
    denied: Vec<(Secret, Time)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct GenerationRecord {
    pub(super) public: Generation,
    pub(super) master: Secret,
    pub(super) signing: SigningKeys,
    pub(super) made_at: Time,
    retired_at: Option<Time>,
}

impl KeyServer {
    pub(super) fn new(entropy: &mut dyn Entropy) -> Self {
        Self { seed: Secret::generate(entropy), generations: Vec::new(), denied: Vec::new() }
    }

    pub(super) fn generations(&self) -> &[GenerationRecord] {
        &self.generations
    }

    /// A new master secret and a new signing key.
    pub(super) fn renew(&mut self, least: u32, epoch: Duration, now: Time, entropy: &mut dyn Entropy) {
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

    /// Stands for a right that a member has had without a break since that policy version.
    pub(super) fn right(&self, member: NodeId, action: Action, since: u64) -> Secret {
        self.seed.derive("sealbus/v1/mesh/right", &[member.as_bytes(), &[action as u8], &since.to_be_bytes()])
    }

    pub(super) fn deny(&mut self, member: NodeId, action: Action, since: u64, now: Time) {
        let longest = self.generations.iter().map(GenerationRecord::reach).max().unwrap_or_default();
        self.denied.push((self.right(member, action, since), now + longest));
    }

    pub(super) fn forget_expired(&mut self, now: Time) {
        self.generations.retain(|record| record.retired_at.is_none_or(|at| now < at + record.reach()));
        self.denied.retain(|(_, until)| now < *until);
    }

    pub(super) fn facts(&self, settings: &MeshSettings) -> Arc<MeshFacts> {
        Arc::new(MeshFacts {
            settings: settings.clone(),
            generations: self.generations.iter().map(|record| record.public.clone()).collect(),
            denied: self.denied.iter().map(|(right, _)| right.clone()).collect(),
        })
    }
}

impl GenerationRecord {
    /// Longer than anything that it issues can last.
    fn reach(&self) -> Duration {
        3 * self.public.epoch + 2 * GRACE
    }
}

impl Draft<'_> {
    pub(super) fn set_mesh(&mut self, stream: &mut Stream, all: &StreamOptions) -> Result<(), PolicyError> {
        let (options, before) = (&all.mesh, stream.settings.mesh.clone());
        if let Some(is_mesh) = options.is_mesh.filter(|wanted| *wanted != before.is_some()) {
            require(!stream.has_had_runs, "a stream keeps its mode once it has been published on; add another")?;
            let (schema, strategy) = (Schema::default(), Strategy::Flooding);
            let fresh = MeshSettings { schema, epoch: DEFAULT_EPOCH, strategy, events_per_capsule: None };
            let usual = if is_mesh { Duration::ZERO } else { StreamSettings::default().retention.time };
            (stream.settings.mesh, stream.settings.retention.time) =
                (is_mesh.then_some(fresh), all.retain.unwrap_or(usual));
            (stream.key_server, stream.relay, stream.is_relay_settled) = (None, None, false);
            self.rotate.insert(stream.id);
        }
        let StreamSettings { mesh: Some(settings), stack, retention, bandwidth, .. } = &mut stream.settings else {
            let is_unset = *options == MeshOptions { is_mesh: options.is_mesh, ..Default::default() };
            return require(
                is_unset,
                "an index, an epoch, routing and capsules are only for a stream with --mode mesh",
            );
        };
        let attributes = options.index.clone().unwrap_or_else(|| settings.schema.attributes().to_vec());
        let schema = Schema::new(attributes, options.depth.unwrap_or(settings.schema.depth()))?;
        require(
            schema == settings.schema || !stream.has_had_runs,
            "a stream keeps its index and its routing depth once it has been published on; add another",
        )?;
        *settings = MeshSettings {
            schema,
            epoch: options.epoch.unwrap_or(settings.epoch),
            strategy: options.strategy.unwrap_or(settings.strategy),
            events_per_capsule: options.events_per_capsule.or(settings.events_per_capsule).filter(|most| *most > 0),
        };
        require((MIN_EPOCH..=MAX_EPOCH).contains(&settings.epoch), "an epoch is from 2s to 7d")?;
        require(retention.time.is_zero() && all.retain_bytes.is_none(), "a mesh has no log, so it retains nothing")?;
        require(bandwidth.is_none(), "a mesh has no relay to hold publishers to a bandwidth; set it to 0")?;
        require(
            stack.at(Stage::Events).next().is_none(),
            "a mesh can have no filter module, since what it dropped would depend on events outside a reader's grant",
        )?;
        require(
            stack.at(Stage::Batches).eq(Stack::default().at(Stage::Batches)),
            "a mesh's tickets are for ed25519 keys, so its stack can have no other authenticator",
        )?;
        if before.as_ref() != Some(settings) {
            self.rotate.insert(stream.id);
        }
        self.state.grants(self.now).filter(|grant| grant.stream == stream.name).try_for_each(|grant| {
            let refused = self.state.require_fit_for_mesh(&settings.schema, grant).err();
            refused.map_or(Ok(()), |refused| Err(PolicyError::GrantWouldNotFit(grant.id, refused.into())))
        })
    }
}

impl State {
    pub(super) fn require_fit_for_mesh(&self, schema: &Schema, grant: &Grant) -> Result<(), PolicyError> {
        let is_partner = matches!(&grant.who, Principal::Member(name) if self.partner_named(name).is_some());
        require(
            grant.who.domain() == self.domain() && !is_partner,
            "a mesh has members of its own domain only; invite them as members, or use another mode",
        )?;
        require(!grant.history, "a mesh has no log, so a grant on it cannot include history")?;
        require_fit_scope(schema, &grant.scope, grant.action)
    }
}

pub fn require_fit_scope(schema: &Schema, scope: &Scope, action: Action) -> Result<(), PolicyError> {
    scope.filter.iter().try_for_each(|filter| schema.check_types(filter))?;
    schema.exactly(scope.filter.as_ref())?;
    let hidden = Some(schema.hidden_by(scope)).filter(|hidden| action == Action::Subscribe && !hidden.is_empty());
    hidden.map_or(Ok(()), |hidden| Err(PolicyError::HidesIndexed(hidden)))
}
