//! The figures of a running relay or broker, for its metrics.

use std::sync::Arc;

use sealbus_node::Agent;
use sealbus_proto::wire::management::LinkReport;

use super::service::Service;

/// A handle for reading the figures of a running relay or broker.
#[derive(Clone)]
pub struct Monitor(pub(super) Arc<Service>);

/// The size of one stream's log.
pub(crate) struct LogStats {
    pub(crate) stream: String,
    /// The offset of the log's end, which counts expired bytes too.
    pub(crate) bytes: u64,
    pub(crate) unsynced_bytes: u64,
}

impl Monitor {
    pub(crate) fn agent(&self) -> &Agent {
        &self.0.agent
    }

    pub(crate) fn links(&self) -> Vec<LinkReport> {
        self.0.link_reports()
    }

    /// The size of each log. It may block, since a log is locked while it waits for the disk.
    pub(crate) fn logs(&self) -> Vec<LogStats> {
        let all: Vec<_> = self.0.streams.lock().values().map(|(carried, _)| carried.clone()).collect();
        let mut figures = Vec::new();
        for carried in all {
            let machine = carried.machine.lock();
            let (stream, bytes) = (carried.name.clone(), machine.end().offset);
            figures.push(LogStats { stream, bytes, unsynced_bytes: bytes.saturating_sub(machine.secured()) });
        }
        figures
    }
}
