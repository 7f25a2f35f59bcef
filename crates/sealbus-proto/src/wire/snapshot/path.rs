//! TODO

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, NodeName, ViewId};
use serde::{Deserialize, Serialize};

/// One way to reach a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Path {
    /// Without an address, the relay shares the authority's port. A broker's certificate names its `process`.
    Relay { id: NodeId, name: NodeName, address: Option<String>, process: Option<NodeId> },
    /// The stream's carrier. A subscriber has one for each view, and with no log a second that `asks` publishers to
    /// send again. The `edition` changes with the carrier's settings and credentials.
    Carrier { id: NodeId, name: NodeName, view: ViewId, asks: bool, edition: Digest },
}

impl Path {
    pub fn relay(&self) -> NodeId {
        let (Self::Relay { id, .. } | Self::Carrier { id, .. }) = self;
        *id
    }

    pub fn name(&self) -> &NodeName {
        let (Self::Relay { name, .. } | Self::Carrier { name, .. }) = self;
        name
    }

    /// Whom the certificate at the far end must name.
    pub fn certified(&self) -> NodeId {
        if let Self::Relay { process: Some(process), .. } = self { *process } else { self.relay() }
    }
}
