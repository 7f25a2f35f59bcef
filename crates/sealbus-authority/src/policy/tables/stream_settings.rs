//! What an operator sets for a stream.

use std::time::Duration;

use sealbus_crypto::Stack;
use sealbus_model::{Bandwidth, Partitioning, Prefix, Rate, SplitView, View};
use sealbus_proto::wire::carrier::Carrier;
use sealbus_proto::wire::mesh::MeshSettings;
use sealbus_proto::wire::snapshot::{Overflow, Retention};
use serde::{Deserialize, Serialize};

use super::view::MAX_VIEWS;
use crate::modes::tables::BrokerSettings;

/// The settings of one stream. They go into the audit log, so they hold no secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamSettings {
    pub stack: Stack,
    /// How long nodes go on without hearing from the authority.
    pub lease: Duration,
    pub retention: Retention,
    /// How many relays each keep the whole log.
    #[serde(default = "one_copy")]
    pub copies: u8,
    /// How often keys change on a schedule, if they do.
    pub rotate_every: Option<Duration>,
    /// The rate at which each publisher is declared to publish, if there is one.
    pub rate: Option<Rate>,
    /// The most that each publisher may send, if it is limited.
    pub bandwidth: Option<Bandwidth>,
    /// Set in broker mode, and never together with `mesh`.
    pub broker: Option<BrokerSettings>,
    /// Set in mesh mode.
    pub mesh: Option<MeshSettings>,
    /// Set if a stream in relay mode travels on NATS or MQTT in place of relays.
    pub carrier: Option<Carrier>,
    /// Whether other domains' publishers may be told readers' filters and pseudonym keys.
    #[serde(default)]
    pub trusts_foreign_publishers: bool,
    /// The fields that its keys follow. Only a stream on relays can have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_by: Option<Partitioning>,
}

impl StreamSettings {
    /// Whether the stream travels on relays, and not through a broker, a mesh or a carrier.
    pub fn is_relayed(&self) -> bool {
        self.broker.is_none() && self.mesh.is_none() && self.carrier.is_none()
    }

    pub fn has_log_on_relays(&self) -> bool {
        self.is_relayed() && !self.retention.time.is_zero()
    }

    /// The mode's name, as users see it.
    pub fn mode(&self) -> &'static str {
        match (&self.broker, &self.mesh) {
            (Some(_), _) => "broker",
            (_, Some(_)) => "mesh",
            _ => "relay",
        }
    }

    /// The view that publishers seal for a reader who is granted this one.
    pub fn sealed_view(&self, granted: &View) -> View {
        self.split(granted).view
    }

    /// The same, with the prefixes to which the reader is limited. There are none if it reads all of the view.
    pub(in crate::policy) fn split(&self, granted: &View) -> SplitView {
        let whole = |view| SplitView { view, prefixes: Vec::new() };
        match self.partition_by.as_ref().map(|fields| fields.split(granted)) {
            Some(split) if split.prefixes.iter().any(Prefix::is_empty) => whole(split.view),
            Some(split) => split,
            None if self.mesh.is_some() => whole(granted.sealed_in_mesh()),
            None => whole(granted.clone()),
        }
    }

    /// The most views that grants may call for. A broker's views cost publishers nothing.
    pub(in crate::policy) fn max_views(&self) -> usize {
        if self.broker.is_some() { usize::MAX } else { MAX_VIEWS }
    }
}

impl Default for StreamSettings {
    fn default() -> Self {
        let day = Duration::from_secs(86_400);
        Self {
            stack: Stack::default(),
            lease: day,
            retention: Retention { time: day, bytes: Retention::NO_CAP, overflow: Overflow::Gap },
            copies: one_copy(),
            rotate_every: None,
            rate: None,
            bandwidth: None,
            broker: None,
            mesh: None,
            carrier: None,
            trusts_foreign_publishers: false,
            partition_by: None,
        }
    }
}

fn one_copy() -> u8 {
    1
}
