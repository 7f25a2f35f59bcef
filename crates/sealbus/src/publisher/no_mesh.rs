//! What stands in for `mesh.rs` when the `mesh` feature is off.

use sealbus_model::Event;

use super::progress::{RunProgress, RunTally};
use crate::error::Error;
use crate::features::Feature;
use crate::handle::StreamHandle;

/// A run in a mesh, of which there can be none.
pub(super) enum MeshPublisher {}

impl MeshPublisher {
    pub(super) async fn start(handle: StreamHandle) -> Result<Self, Error> {
        Err(handle.usage.needs(Feature::Mesh))
    }

    pub(super) async fn publish(&self, _: Event) -> Result<(), Error> {
        match *self {}
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        match *self {}
    }

    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        match *self {}
    }

    pub(super) fn disconnect(&self) {
        match *self {}
    }

    pub(super) async fn lapsed(&self) -> Error {
        match *self {}
    }

    pub(super) fn progress(&self) -> RunProgress {
        match *self {}
    }
}
