//! Streams in mesh mode: their settings, and the grants that they can take.

use std::time::Duration;

use sealbus_crypto::Stack;
use sealbus_crypto::module::Stage;
use sealbus_model::mesh::{Attribute, Schema};
use sealbus_model::{Action, Grant, Principal, Scope};
use sealbus_proto::wire::mesh::{MeshSettings, Strategy};

use crate::policy::tables::{Stream, StreamSettings};
use crate::state::{Draft, PolicyError, State, require};

const DEFAULT_EPOCH: Duration = Duration::from_secs(600);
const MIN_EPOCH: Duration = Duration::from_secs(2);
const MAX_EPOCH: Duration = Duration::from_secs(7 * 86_400);

/// Changes to a stream's mesh settings. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MeshOptions {
    /// Whether the stream is to be in mesh mode.
    pub is_mesh: Option<bool>,
    pub index: Option<Vec<Attribute>>,
    pub depth: Option<u8>,
    pub epoch: Option<Duration>,
    pub strategy: Option<Strategy>,
    /// The most events that share one capsule. Zero for no limit.
    pub events_per_capsule: Option<u64>,
}

impl MeshOptions {
    /// Fills in what is left out with what a new stream has.
    pub(crate) fn or_defaults(self) -> Self {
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

/// Applies the options to `stream`, a copy that the caller then stores. `retain` and `retain_bytes` are the retention
/// that the same step asks for.
pub(crate) fn apply_mesh_options(
    draft: &mut Draft<'_>,
    stream: &mut Stream,
    options: &MeshOptions,
    retain: Option<Duration>,
    retain_bytes: Option<u64>,
) -> Result<(), PolicyError> {
    let before = stream.settings.mesh.clone();
    if let Some(is_mesh) = options.is_mesh.filter(|wanted| *wanted != before.is_some()) {
        require(!stream.has_had_runs, "a stream keeps its mode once it has been published on; add another")?;
        let (schema, strategy) = (Schema::default(), Strategy::Flooding);
        let fresh = MeshSettings { schema, epoch: DEFAULT_EPOCH, strategy, events_per_capsule: None };
        let usual = if is_mesh { Duration::ZERO } else { StreamSettings::default().retention.time };
        (stream.settings.mesh, stream.settings.retention.time) = (is_mesh.then_some(fresh), retain.unwrap_or(usual));
        (stream.key_server, stream.relay, stream.is_relay_fixed) = (None, None, false);
        draft.streams_to_rotate.insert(stream.id);
    }
    let StreamSettings { mesh: Some(settings), stack, retention, bandwidth, .. } = &mut stream.settings else {
        let is_unset = *options == MeshOptions { is_mesh: options.is_mesh, ..Default::default() };
        return require(is_unset, PolicyError::OnlyForMeshMode);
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
    require(retention.time.is_zero() && retain_bytes.is_none(), "a mesh has no log, so it retains nothing")?;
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
        draft.streams_to_rotate.insert(stream.id);
    }
    draft.state.grants_on(&stream.name, draft.now).try_for_each(|grant| {
        let refused = require_fit_for_mesh(&draft.state, &settings.schema, grant).err();
        refused.map_or(Ok(()), |refused| Err(PolicyError::GrantWouldNotFit(grant.id, refused.into())))
    })
}

/// Refuses a grant that a mesh with this schema could not enforce.
pub(crate) fn require_fit_for_mesh(state: &State, schema: &Schema, grant: &Grant) -> Result<(), PolicyError> {
    let is_partner = matches!(&grant.who, Principal::Member(name) if state.partner_named(name).is_some());
    require(
        grant.who.domain() == state.domain() && !is_partner,
        "a mesh has members of its own domain only; invite them as members, or use another mode",
    )?;
    require(!grant.history, "a mesh has no log, so a grant on it cannot include history")?;
    require_fit_scope(schema, &grant.scope, grant.action)
}

/// Refuses a scope whose filter the mesh's index cannot express exactly, or that hides an indexed field from a reader.
pub fn require_fit_scope(schema: &Schema, scope: &Scope, action: Action) -> Result<(), PolicyError> {
    // A template is tried with one value. A member whose own do not fit does not hold the grant.
    let sample = scope
        .filter
        .as_ref()
        .filter(|filter| filter.is_template())
        .and_then(|filter| filter.filled(&|_| Some("x".into())));
    let filter = sample.as_ref().or(scope.filter.as_ref());
    filter.iter().try_for_each(|filter| schema.check_types(filter))?;
    schema.exact_regions(filter)?;
    let hidden = Some(schema.hidden_by(scope)).filter(|hidden| action == Action::Subscribe && !hidden.is_empty());
    hidden.map_or(Ok(()), |hidden| Err(PolicyError::HidesIndexed(hidden)))
}
