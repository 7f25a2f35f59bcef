//! A running relay's or broker's own figures.

use std::sync::Arc;

use sealbus_node::Agent;
use sealbus_proto::wire::management::LinkReport;

use super::{Relay, Service};

#[derive(Clone)]
pub struct Monitor(Arc<Service>);

pub struct LogFigures {
    pub stream: String,
    /// The offset of its end.
    pub bytes: u64,
    pub unsynced_bytes: u64,
}

impl Relay {
    pub fn monitor(&self) -> Monitor {
        Monitor(self.service())
    }
}

impl Monitor {
    pub fn agent(&self) -> &Agent {
        &self.0.agent
    }

    pub fn links(&self) -> Vec<LinkReport> {
        self.0.link_reports()
    }

    /// It may wait for a disk.
    pub fn logs(&self) -> Vec<LogFigures> {
        let all: Vec<_> = self.0.streams.lock().values().map(|(carried, _)| carried.clone()).collect();
        let mut figures = Vec::new();
        for carried in all {
            let machine = carried.machine.lock();
            let (stream, bytes) = (carried.name.clone(), machine.end().offset);
            figures.push(LogFigures { stream, bytes, unsynced_bytes: bytes.saturating_sub(machine.secured()) });
        }
        figures
    }
}
