//! A running relay's or broker's own figures.

use std::sync::Arc;

use sealbus_node::Agent;
use sealbus_proto::wire::management::LinkReport;

use super::service::Service;

#[derive(Clone)]
pub struct Monitor(pub(super) Arc<Service>);

pub(crate) struct LogStats {
    pub(crate) stream: String,
    /// The offset of its end.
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

    /// It may wait for a disk.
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
