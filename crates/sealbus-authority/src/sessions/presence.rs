//! What is known of each process that has connected.

use std::sync::Arc;

use sealbus_model::{NodeId, SignerId, Time};
use sealbus_proto::wire::management::{LinkReport, Report, SubscriptionReport};
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

/// The number of one management connection.
pub type SessionId = u64;

/// What is known of one process. It is stored, so that commands can see whether a change has taken effect.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    pub node: NodeId,
    /// Which of a reusable invite's nodes it is. Zero for a process in a home.
    #[serde(default)]
    pub instance: u64,
    pub is_connected: bool,
    /// When it was last sent a snapshot or a delta. Its leases count from here.
    pub leased_at: Time,
    /// The last revision of which it has put into effect all that concerns it.
    #[serde(default)]
    pub confirmed: u64,
    pub report: Arc<Report>,
}

impl Stored for Presence {
    const KIND: [u8; 4] = *b"pres";
}

impl Presence {
    pub fn signer_id(&self) -> SignerId {
        SignerId { node: self.node, instance: self.instance }
    }

    /// Whether the process may be sealing events, or about to.
    pub fn may_be_publishing(&self) -> bool {
        let has_run = self.report.publishing.iter().any(|run| !run.stage.is_finished());
        has_run || (self.is_connected && self.report.subscribing.is_empty())
    }

    /// Whether it is to be kept. A process that has gone is remembered only if it may still be publishing on its lease.
    pub fn is_worth_keeping(&self) -> bool {
        self.is_connected || self.may_be_publishing()
    }

    /// The part that the authority's other servers need, without the figures that change all the time. `None` if they
    /// need none of it.
    pub(super) fn for_other_servers(&self) -> Option<Self> {
        let Report { links, subscribing, peers, .. } = &*self.report;
        let reserving = subscribing.iter().filter(|one| one.need != RouteRequirements::default());
        let bare = |one: &SubscriptionReport| SubscriptionReport {
            stack: None,
            key: None,
            paths: Vec::new(),
            foreign_messages: 0,
            ..*one
        };
        let bare_link = |link: &LinkReport| LinkReport { round_trip: None, bytes_sent: 0, ..*link };
        let report = Report {
            subscribing: reserving.map(bare).collect(),
            links: links.as_ref().map(|links| links.iter().map(bare_link).collect()),
            peers: peers.clone(),
            ..Report::default()
        };
        (report != Report::default()).then(|| Self {
            leased_at: Time::MIN,
            confirmed: 0,
            report: report.into(),
            ..*self
        })
    }
}
