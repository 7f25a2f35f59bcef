//! Reusable invites: making one, admitting its nodes, and counting them. A join stores nothing but the count.

use std::time::Duration;

use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::exchange::{self, Mailbox};
use sealbus_crypto::{InstanceCertificates, Pad, Secret, SigningKeys};
use sealbus_model::{NodeId, SignerId, Time};
use sealbus_proto::wire::enrol::{Admission, Invite, JoinTranscript, LinkPad, NodeKeys, SharedKeys};
use sealbus_proto::wire::management::{HandshakeError, JoinReply, JoinRequest};

use super::certificates::certify_node;
use super::tables::{Enrolment, Node, OWNER, Reusable};
use crate::state::{Change, Draft, State};

/// The least time between two audit entries that count one invite's joins.
const LOG_INTERVAL: Duration = Duration::from_secs(3600);

impl State {
    /// The invite and the number of the node in memory that has this id. `None` for any other id.
    pub fn instance(&self, id: NodeId) -> Option<SignerId> {
        let (whole, instance) = (u128::from_be_bytes(*id.as_bytes()), u128::from_be_bytes(*id.as_bytes()) as u64);
        let [first, last] =
            [whole >> 64 << 64, whole | u128::from(u64::MAX)].map(|end| NodeId::from_bytes(end.to_be_bytes()));
        let (node, _) = self.nodes.range(first..=last).find(|(own, node)| node.reusable.is_some() && **own != id)?;
        (instance > 0).then_some(SignerId { node: *node, instance })
    }

    /// Answers a join with a reusable invite. `signer` must have a number that no node of that invite has had.
    pub fn admit(&self, signer: SignerId, request: &JoinRequest) -> Result<JoinReply, HandshakeError> {
        let reusable = self.node(signer.node).and_then(|node| node.reusable.as_ref()).ok_or(HandshakeError::Unknown)?;
        let (share, secret) = exchange::respond(&request.share).map_err(|_| HandshakeError::Version)?;
        let certificates = InstanceCertificates::issue(&reusable.keys, signer, &request.keys.signing)
            .ok_or(HandshakeError::Version)?;
        let admission = Admission { number: signer.instance, certificates, pad: reusable.pad_of(signer.instance).pad };
        let transcript = JoinTranscript { invite: signer.node, keys: &request.keys, shares: [&request.share, &share] };
        Ok(JoinReply { admission: Some(admission.seal(transcript, &secret, &reusable.keys)), share })
    }

    /// How many nodes have joined with a reusable invite.
    pub fn joins_with(&self, invite: NodeId) -> u64 {
        self.joins.get(&invite).map_or(0, |count| count.total)
    }
}

impl Reusable {
    pub(super) fn pad_of(&self, instance: u64) -> LinkPad {
        LinkPad::new(Pad::derive(&self.pad_seed.derive("sealbus/v1/instance-pad", &[&instance.to_be_bytes()])))
    }
}

/// Turns an invite that has just been made into a reusable one. Its record counts as joined from now on.
pub(crate) fn make_reusable(draft: &mut Draft<'_>, invite: &mut Invite, max_nodes: u32) {
    let entropy = &mut *draft.entropy;
    let expires_at = Some(invite.expires_at).filter(|time| *time < Time::MAX);
    let reusable =
        Reusable { max_nodes, expires_at, keys: SigningKeys::generate(entropy), pad_seed: Secret::generate(entropy) };
    let shared = SharedKeys {
        authority: reusable.keys.public(),
        certificate_key: CertificateKey::generate(entropy),
        mailbox: Mailbox::generate(entropy),
        module_keys: SigningKeys::generate(entropy),
    };
    let (signing, mailbox) = (shared.authority.clone(), shared.mailbox.address().clone());
    let keys = NodeKeys { certified: shared.certificate_key.public(), signing, mailbox };
    let node = Node::clone(&draft.state.nodes[&invite.id]);
    let enrolment = Enrolment::Joined { certificate: certify_node(&draft.state, &node, &keys, draft.now), keys };
    draft.state.nodes.edit(OWNER).insert(invite.id, Node { enrolment, reusable: Some(reusable.into()), ..node });
    invite.reusable = Some(shared.into());
}

pub(crate) fn count_joins(draft: &mut Draft<'_>, invite: NodeId, count: u64) -> Option<()> {
    draft.state.node(invite)?.reusable.as_ref()?;
    draft.state.joins.edit(OWNER).update_or_default(invite, |known| known.total = known.total.saturating_add(count));
    Some(())
}

/// Writes an audit entry for each invite with new joins, unless it is in use and had one within the hour.
pub(crate) fn log_joins(draft: &mut Draft<'_>) {
    let (state, now) = (draft.state.clone(), draft.now);
    for (node, count) in state.joins.iter().filter_map(|(id, count)| Some((state.node(*id)?, count))) {
        let is_due = node.revoked_at.is_some() || count.logged_at.is_none_or(|at| now.distance(at) >= LOG_INTERVAL);
        if is_due && count.logged < count.total {
            draft.changes.push(Change::JoinsCounted {
                name: node.name.clone(),
                invite: node.id,
                count: count.total - count.logged,
            });
            draft
                .state
                .joins
                .edit(OWNER)
                .update(&node.id, |count| (count.logged, count.logged_at) = (count.total, Some(now)));
        }
    }
}
