//! The figures of a running relay or broker, for its metrics.

use std::sync::Arc;

use sealbus_node::Agent;
use sealbus_proto::wire::management::{LinkReport, LogReport, StorageReport};

use super::carried::CarriedStream;
use super::service::Service;

/// A handle for reading the figures of a running relay or broker.
#[derive(Clone)]
pub struct Monitor(pub(super) Arc<Service>);

/// The figures of one stream's log.
pub struct LogStats {
    pub stream: String,
    /// All the bytes that the log has ever had, and those of them that are not durable.
    pub received_bytes: u64,
    pub unsynced_bytes: u64,
    /// `None` for a stream with no log here.
    pub report: Option<LogReport>,
}

impl Monitor {
    pub fn agent(&self) -> &Agent {
        &self.0.agent
    }

    pub fn links(&self) -> Vec<LinkReport> {
        self.0.link_reports()
    }

    pub fn storage(&self) -> StorageReport {
        self.0.measure_storage()
    }

    /// Why each log that cannot be opened cannot.
    pub fn unusable_logs(&self) -> Vec<String> {
        self.0.unusable.lock().values().cloned().collect()
    }

    pub fn logs(&self) -> Vec<LogStats> {
        let describe = |(carried, _): &(Arc<CarriedStream>, _)| {
            let machine = carried.machine.lock();
            let (received_bytes, report) = (machine.received(), machine.report(self.0.agent.clock().now()));
            LogStats {
                stream: carried.name(),
                received_bytes,
                unsynced_bytes: received_bytes - machine.secured(),
                report,
            }
        };
        self.0.streams.lock().values().map(describe).collect()
    }
}
