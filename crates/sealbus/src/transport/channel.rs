//! The interface that relays, brokers and carriers all present.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use sealbus_proto::wire::data::{RelayFrame, Request, Signal};
use sealbus_proto::wire::snapshot::Path;

/// A way to reach a stream: through a relay or a broker, or through a carrier.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// Makes one request on one path. The answer may be a refusal.
    async fn open(&self, path: &Path, request: Request) -> io::Result<Channel>;

    /// Where the path leads, for errors and logs.
    fn address(&self, path: &Path) -> String;
}

/// The two directions of an open connection, and the server's answer to its request.
pub(crate) struct Channel {
    pub(crate) answer: Signal,
    pub(crate) outbound: Box<dyn Outbound>,
    pub(crate) inbound: Box<dyn Inbound>,
}

/// The sending side of a channel.
#[async_trait]
pub(crate) trait Outbound: Send {
    /// Sends batches, and waits while the path has no room.
    async fn send(&mut self, batches: &[Bytes]) -> io::Result<()>;

    /// The size up to which small batches are gathered into one send.
    fn max_send_bytes(&self) -> usize {
        128 << 10
    }
}

/// The receiving side of a channel.
#[async_trait]
pub(crate) trait Inbound: Send {
    /// Waits for the next frame. Fails within a bounded time if the path has died.
    async fn receive(&mut self) -> io::Result<RelayFrame>;
}
