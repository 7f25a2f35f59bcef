//! What every connection of one carrier session needs to know.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::StreamId;
use sealbus_net::Clock;
use sealbus_proto::carrier::{CarrierCodec, ResendBuffer};
use sealbus_proto::wire::carrier::CarrierAccess;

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
