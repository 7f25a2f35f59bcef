//! What every connection of one carrier session needs to know.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::StreamId;
use sealbus_net::Clock;
use sealbus_proto::carrier::{CarrierCodec, ResendBuffer};
use sealbus_proto::wire::carrier::CarrierAccess;

/// The prefix of JetStream's API, in the domain of the server that is dialled.
pub(crate) const LOCAL_API: &str = "$JS.API";

/// A stream, its carrier, and the key under which its messages are wrapped there.
#[derive(Clone)]
pub(crate) struct StreamContext {
    pub(crate) stream: StreamId,
    pub(crate) via: Arc<CarrierAccess>,
    pub(crate) wrapping: Arc<CarrierCodec>,
    pub(crate) state: Arc<SessionState>,
}

/// The part of a carrier session that outlasts connections and changes of credentials.
#[derive(Default)]
pub struct SessionState {
    pub(crate) clock: Arc<Clock>,
    /// A publisher's latest batches, for subscribers that ask for them again.
    pub(crate) sent: Mutex<ResendBuffer>,
    foreign_messages: AtomicU64,
}

impl StreamContext {
    /// The name of the stream's log in JetStream.
    pub(crate) fn log_name(&self) -> String {
        format!("sealbus-{}", self.stream)
    }

    /// The name in JetStream of the stream that keeps publishers' policies.
    pub(crate) fn policy_log_name(&self) -> String {
        format!("{}-policy", self.log_name())
    }

    /// The start of the subjects of JetStream's API.
    pub(crate) fn api_prefix(&self) -> String {
        self.via.carrier.jetstream_domain.as_ref().map_or(LOCAL_API.into(), |domain| format!("$JS.{domain}.API"))
    }

    /// The start of the subjects on which NATS answers. It names the stream, so that permissions can.
    pub(crate) fn inbox_prefix(&self) -> String {
        format!("_INBOX.{}", self.stream)
    }

    /// Unwraps a message into its parts. One that no member of the stream sent is counted, and has none.
    pub(crate) fn unpack(&self, topic: &str, payload: &[u8]) -> Vec<Bytes> {
        self.wrapping.unpack(topic, payload).unwrap_or_else(|| {
            let count = self.state.foreign_messages.fetch_add(1, Relaxed) + 1;
            if count == 10_u64.pow(count.ilog10()) {
                tracing::warn!("dropped a foreign or garbled message from {} ({count} so far)", self.via.carrier.url);
            }
            Vec::new()
        })
    }
}

impl SessionState {
    pub fn new(clock: Arc<Clock>) -> Self {
        Self { clock, ..Self::default() }
    }

    /// How many messages were dropped because they did not unwrap.
    pub fn foreign_messages(&self) -> u64 {
        self.foreign_messages.load(Relaxed)
    }
}
