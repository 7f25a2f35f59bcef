//! The authority's end of a node's management link: the pads, which are loaded only to be changed, and their summary.

use sealbus_crypto::stack::Layer;
use sealbus_model::NodeId;
use sealbus_proto::pad::ParentLink;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::pad::{ChannelKeys, Receipt};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Row;

/// One node's pads. They are most of what is stored of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pads {
    pub link: ParentLink,
    /// The pad of a join that has been answered but not yet confirmed.
    pub(in crate::identity) candidate: Option<LinkPad>,
}

impl Stored for Pads {
    const KIND: [u8; 4] = *b"pads";
}

impl Pads {
    /// The key of a node's row.
    pub fn key(node: NodeId) -> String {
        format!("{}{node}", Row::PADS)
    }

    pub(in crate::identity) fn new(pad: LinkPad) -> Self {
        Self { link: ParentLink::new(pad), candidate: None }
    }
}

/// All that is needed of a link in order to admit a connection, or to describe it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LinkSummary {
    /// The keys and the module of the present generation.
    pub keys: ChannelKeys,
    pub generation: u32,
    /// The generation with which the present pad began.
    pub first_generation: u32,
    /// The outcome of the last switch. `None` until the first.
    pub receipt: Option<Receipt>,
    /// Whether no switch is wanted or under way.
    pub is_settled: bool,
    pub is_refilling: bool,
    pub is_low: bool,
    pub switches_left: u32,
    /// The module that the link will have once it is settled.
    pub intended_module: Layer,
}

impl LinkSummary {
    pub fn of(link: &ParentLink) -> Self {
        Self {
            keys: link.current.keys(),
            generation: link.current.pad.generation(),
            first_generation: link.current.first_generation(),
            receipt: link.current.receipt,
            is_settled: link.is_settled(),
            is_refilling: link.is_refilling(),
            is_low: link.is_low(),
            switches_left: link.switches_left(),
            intended_module: link.intended_module().clone(),
        }
    }

    /// Whether the node may connect with this generation's key.
    pub(crate) fn admits(&self, generation: u32) -> bool {
        self.is_settled && self.generation == generation
    }
}
