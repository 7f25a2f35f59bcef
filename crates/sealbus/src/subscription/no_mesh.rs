//! What stands in for `mesh.rs` when the `mesh` feature is off.

use std::task::{Context, Poll};

use sealbus_model::Filter;
use sealbus_proto::subscribe::Delivery;

use super::options::SubscribeOptions;
use crate::error::Error;
use crate::features::Feature;
use crate::handle::StreamHandle;

/// A subscription in a mesh, of which there can be none.
pub(super) enum MeshSubscription {}

impl MeshSubscription {
    pub(super) async fn start(handle: StreamHandle, _: SubscribeOptions) -> Result<Self, Error> {
        Err(handle.usage.needs(Feature::Mesh))
    }

    pub(super) async fn set_filters(&mut self, _: Vec<Filter>) -> Result<(), Error> {
        match *self {}
    }

    pub(super) fn is_caught_up(&self) -> bool {
        match *self {}
    }

    pub(super) fn poll_delivery(&mut self, _: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        match *self {}
    }
}
