//! TODO

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{Bandwidth, Rate, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use crate::wire::broker::BrokerMode;
use crate::wire::mesh::MeshFacts;

/// What everyone on a stream knows of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamFacts {
    pub id: StreamId,
    pub name: StreamName,
    /// Rises with every change of views, keys, readers or publishers.
    pub policy: u64,
    pub lease: Duration,
    pub retention: Retention,
    pub rate: Option<Rate>,
    /// What each publisher is held to.
    pub bandwidth: Option<Bandwidth>,
    /// At most one of these two is set, and neither in relay mode.
    pub broker: Option<BrokerMode>,
    pub mesh: Option<Arc<MeshFacts>>,
    /// For another domain's stream: when its authority was last heard from.
    pub leased_at: Option<Time>,
}

impl StreamFacts {
    /// `issued_at` is that of the snapshot in which these came.
    pub fn lease_end(&self, issued_at: Time) -> Time {
        self.known_at(issued_at) + self.lease
    }

    /// When the stream's own authority last vouched for it.
    pub(crate) fn known_at(&self, issued_at: Time) -> Time {
        self.leased_at.map_or(issued_at, |at| at.min(issued_at))
    }

    /// How long after a change something sealed before it can still turn up: a publisher that was cut off goes on
    /// for its lease, and the relay then keeps what it sent, for up to an eighth longer than it must.
    pub fn afterlife(&self) -> Duration {
        self.lease + self.retention.time + self.retention.time / 8 + Duration::from_secs(120)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// Zero for a stream with no log.
    pub time: Duration,
    pub bytes: u64,
    pub overflow: Overflow,
}

/// What happens when the queue of a stream with no log is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overflow {
    Gap,
    Block,
}

impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gap => "gap",
            Self::Block => "block",
        })
    }
}
