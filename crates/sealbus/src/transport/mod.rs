//! How batches move. Sealing, verifying, ordering and de-duplicating all happen above this, so a transport is trusted
//! for nothing and may lose or repeat what it likes.

mod carrier;
mod leg;
mod relay;

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
pub(crate) use leg::{FIRST_CONNECTION_LIMIT, Leg, OUTAGE_LIMIT, Target, outage};
use sealbus_proto::wire::data::{Down, Request, Signal};
use sealbus_proto::wire::snapshot::Path;

#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// Makes one request on one path. The answer may be a refusal.
    async fn open(&self, path: &Path, request: Request) -> io::Result<Connection>;

    /// The path, for messages to people.
    fn describe(&self, path: &Path) -> String;
}

pub(crate) struct Connection {
    pub(crate) answer: Signal,
    pub(crate) outbound: Box<dyn Outbound>,
    pub(crate) inbound: Box<dyn Inbound>,
}

#[async_trait]
pub(crate) trait Outbound: Send {
    /// Waits while the path has no room.
    async fn send(&mut self, batches: &[Bytes]) -> io::Result<()>;

    /// Small batches are gathered into one send of up to this many bytes.
    fn appetite(&self) -> usize {
        128 << 10
    }
}

#[async_trait]
pub(crate) trait Inbound: Send {
    /// Fails within a bounded time if the path has died.
    async fn receive(&mut self) -> io::Result<Down>;
}
