//! A node's row in format versions 1 and 2, which holds its pads.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_crypto::certificate::Certificate;
use sealbus_model::{NodeId, NodeName, RoleName, Time};
use sealbus_proto::pad::ParentLink;
use sealbus_proto::wire::enrol::{LinkPad, NodeKeys, NodeKind};
use sealbus_proto::wire::partner::RelayHealth;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::pads::Pads;
use super::{Enrolment, KeyHistory, Node};

/// A [`Node`] together with its [`Pads`].
#[derive(Serialize, Deserialize)]
pub(crate) struct NodeWithPads {
    id: NodeId,
    name: NodeName,
    kind: NodeKind,
    roles: Arc<BTreeSet<RoleName>>,
    enrolment: EnrolmentWithPad,
    revoked_at: Option<Time>,
    address: Option<String>,
    health: RelayHealth,
    at: BTreeSet<NodeId>,
    link: ParentLink,
    switch_due: Option<Time>,
    #[serde(default)]
    key_history: KeyHistory,
}

#[derive(Serialize, Deserialize)]
enum EnrolmentWithPad {
    Invited { expires_at: Time, candidate: Option<(LinkPad, NodeKeys)> },
    Joined { keys: NodeKeys, certificate: Certificate },
}

impl Stored for NodeWithPads {
    const KIND: [u8; 4] = Node::KIND;
    const VERSION: u16 = 2;
}

impl NodeWithPads {
    pub(crate) fn split(self) -> (Node, Pads) {
        let Self { id, name, kind, roles, enrolment, revoked_at, address, health, at, link, switch_due, key_history } =
            self;
        let (enrolment, candidate) = match enrolment {
            EnrolmentWithPad::Joined { keys, certificate } => (Enrolment::Joined { keys, certificate }, None),
            EnrolmentWithPad::Invited { expires_at, candidate } => {
                let (pad, keys) = candidate.unzip();
                (
                    Enrolment::Invited {
                        expires_at,
                        candidate: pad.as_ref().map(LinkPad::keys).zip(keys).map(Box::new),
                    },
                    pad,
                )
            }
        };
        let pads = Pads { link, candidate };
        let node = Node::new(id, name, kind, enrolment, &pads);
        (Node { roles, revoked_at, address, health, at, switch_due, key_history, ..node }, pads)
    }
}
