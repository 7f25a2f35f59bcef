//! The first hop from a node to a stream.

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, NodeName, ViewId};
use serde::{Deserialize, Serialize};

/// A relay, broker or carrier that a node can dial to reach a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Path {
    /// A relay or a broker. Without an address, it shares the authority's port. A broker's certificate names its
    /// `process`.
    Relay { id: NodeId, name: NodeName, address: Option<String>, process: Option<NodeId> },
    /// The stream's carrier. A subscriber has one for each view, and with no log a second that `asks` publishers to
    /// send again. The `edition` changes with the carrier's settings and credentials.
    Carrier { id: NodeId, name: NodeName, view: ViewId, asks: bool, edition: Digest },
}

impl Path {
    /// The id of the relay, or the id that stands for a carrier's path.
    pub fn relay(&self) -> NodeId {
        let (Self::Relay { id, .. } | Self::Carrier { id, .. }) = self;
        *id
    }

    pub fn name(&self) -> &NodeName {
        let (Self::Relay { name, .. } | Self::Carrier { name, .. }) = self;
        name
    }

    /// The id that the certificate at the far end must name.
    pub fn certified(&self) -> NodeId {
        if let Self::Relay { process: Some(process), .. } = self { *process } else { self.relay() }
    }
}
