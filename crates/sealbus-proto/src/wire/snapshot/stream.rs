//! The settings of a stream.

use std::fmt;
use std::time::Duration;

use sealbus_model::{Bandwidth, Rate, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use crate::wire::broker::BrokerMode;
#[cfg(feature = "full")]
use crate::wire::mesh::MeshInfo;

/// The settings of a stream that everyone on it knows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamInfo {
    pub id: StreamId,
    pub name: StreamName,
    /// The policy version. It rises with every change of views, keys, readers or publishers.
    pub policy: u64,
    /// How long a node may use the stream without hearing from the authority.
    pub lease: Duration,
    /// A longer lease that the stream has had, for as long as what was sealed under it may be retained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_lease: Option<Duration>,
    pub retention: Retention,
    /// The declared rate of its events, if it has one.
    pub rate: Option<Rate>,
    /// The limit on each publisher, if there is one.
    pub bandwidth: Option<Bandwidth>,
    /// The settings of broker mode. At most one of `broker` and `mesh` is set, and neither in relay mode.
    pub broker: Option<BrokerMode>,
    #[cfg(feature = "full")]
    pub mesh: Option<std::sync::Arc<MeshInfo>>,
    /// When the stream's authority was last heard from. `None` for a stream of the node's own domain.
    pub leased_at: Option<Time>,
}

impl StreamInfo {
    /// When the lease ends, if these facts came in a snapshot of `issued_at`.
    pub fn lease_end(&self, issued_at: Time) -> Time {
        self.known_at(issued_at) + self.lease
    }

    /// When the stream's own authority last vouched for it.
    pub(crate) fn known_at(&self, issued_at: Time) -> Time {
        self.leased_at.map_or(issued_at, |at| at.min(issued_at))
    }

    /// The longest lease under which anything that is retained can have been sealed.
    pub fn longest_lease(&self) -> Duration {
        self.lease.max(self.former_lease.unwrap_or_default())
    }

    /// How long after a change something sealed before it can still turn up: a publisher that was cut off goes on
    /// for its lease, and the relay then keeps what it sent, for up to an eighth longer than it must.
    pub fn late_arrival_window(&self) -> Duration {
        self.longest_lease() + self.retention.time + self.retention.time / 8 + Duration::from_secs(120)
    }
}

/// The limits on how much of a stream a relay keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// How long batches are kept. Zero for a stream with no log.
    pub time: Duration,
    /// The most that is kept. [`Self::NO_CAP`] for a stream that keeps all until its time is up.
    pub bytes: u64,
    pub overflow: Overflow,
}

impl Retention {
    pub const NO_CAP: u64 = u64::MAX;

    /// The most that is kept, if there is a limit.
    pub fn cap(&self) -> Option<u64> {
        Some(self.bytes).filter(|bytes| *bytes != Self::NO_CAP)
    }
}

/// The policy for a full queue, in a stream with no log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overflow {
    /// The oldest batches are dropped, and slow subscribers are told of a gap.
    Gap,
    /// Publishers wait for the slowest subscriber.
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
