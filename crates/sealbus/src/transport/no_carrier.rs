//! What stands in for `carrier.rs` when the features `nats` and `mqtt` are both off.

use std::io;

use async_trait::async_trait;
use sealbus_model::StreamId;
use sealbus_node::Agent;
use sealbus_proto::wire::data::Request;
use sealbus_proto::wire::snapshot::Path;

use super::channel::{Channel, Transport};

/// A transport that opens nothing. A connection names the missing feature before it gets this far.
pub(super) struct CarrierTransport;

impl CarrierTransport {
    pub(super) fn new(_: Agent, _: StreamId) -> Self {
        Self
    }

    pub(super) fn foreign_messages(&self) -> u64 {
        0
    }
}

#[async_trait]
impl Transport for CarrierTransport {
    async fn open(&self, _: &Path, _: Request) -> io::Result<Channel> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn address(&self, _: &Path) -> String {
        String::new()
    }
}
