//! What nodes tell the authority, and the step that each such thing leads to.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::KeyId;
use sealbus_crypto::module::Misbehaviour;
use sealbus_model::{FixedBytes, NodeId, check_label};
use sealbus_proto::wire::attest::{AttestationClaim, Evidence, VerifiedEvidence};
use sealbus_proto::wire::enrol::KeyChange;
use sealbus_proto::wire::partner::{FederationUpdate, RelayHealth, Reservation, StreamReport};
use sealbus_proto::wire::snapshot::PolicyHead;

use crate::audit::tables::AlarmCause;
use crate::federation::forward_stream_report;
use crate::identity::{count_joins, note_address, note_health, note_keys_in_use, take_key_change};
use crate::modes::{issue_challenge, record_attestation};
use crate::policy::apply_stream_report;
use crate::recovery::{take_head, take_recovery_copy};
use crate::routing::set_reservations;
use crate::state::Draft;

/// Something that a node told the authority. Whether that node may say so is checked when it is applied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observation {
    /// Where a relay or a broker listens.
    Listening {
        relay: NodeId,
        address: Option<String>,
    },
    Health {
        relay: NodeId,
        health: RelayHealth,
    },
    StreamReport(StreamReport),
    /// Whether there is cause for an alarm about a relay's disk or logs.
    Storage {
        relay: NodeId,
        cause: AlarmCause,
        holds: bool,
    },
    Alarm {
        node: NodeId,
        module: String,
        misbehaviour: Misbehaviour,
    },
    /// A broker's request for an attestation challenge.
    Challenge {
        broker: NodeId,
        token: FixedBytes<16>,
    },
    /// A broker's answer to a challenge. The driver has a verifier turn it into `Verified`; as it is, it changes
    /// nothing.
    Evidence {
        broker: NodeId,
        claim: Arc<AttestationClaim>,
        evidence: Option<Evidence>,
    },
    /// What a verifier made of a broker's evidence.
    Verified {
        broker: NodeId,
        claim: Arc<AttestationClaim>,
        proof: Result<Option<VerifiedEvidence>, String>,
    },
    /// A node's newest keys.
    KeyChange {
        node: NodeId,
        change: Arc<KeyChange>,
    },
    /// A node has saved a certificate for these keys.
    KeysInUse {
        node: NodeId,
        keys: KeyId,
    },
    /// The latest head that a node holds.
    Head {
        node: NodeId,
        head: Option<PolicyHead>,
    },
    RecoveryCopy {
        node: NodeId,
        sealed: Bytes,
    },
    /// Nodes have joined with a reusable invite.
    Joins {
        invite: NodeId,
        count: u64,
    },
    /// The authority's own clock has been set.
    ClockJumped {
        is_forward: bool,
    },
    /// All the reservations that the domain's connected members are using.
    Reservations(BTreeSet<Reservation>),
    /// A partner's federation update, or with `None` only a sign of life.
    Partner {
        link: NodeId,
        federation_update: Option<Arc<FederationUpdate>>,
    },
}

impl Draft<'_> {
    /// Takes the step that an observation calls for. One that the node was not entitled to make changes nothing.
    pub fn observe(&mut self, observation: &Observation) {
        match observation {
            Observation::Listening { relay, address } => note_address(self, *relay, address.as_deref()),
            Observation::Health { relay, health } => note_health(self, *relay, health),
            Observation::StreamReport(report) if self.state.streams.contains_key(&report.stream) => {
                apply_stream_report(self, report)
            }
            Observation::StreamReport(report) => forward_stream_report(self, report),
            Observation::Challenge { broker, token } => issue_challenge(self, *broker, *token),
            Observation::Storage { relay, cause, holds } => {
                if *holds {
                    self.raise(*relay, cause.clone())
                } else {
                    self.end_alarm(*relay, cause.clone())
                };
                None
            }
            Observation::Evidence { .. } => None,
            Observation::Joins { invite, count } => count_joins(self, *invite, *count),
            Observation::KeyChange { node, change } => take_key_change(self, *node, change),
            Observation::KeysInUse { node, keys } => note_keys_in_use(self, *node, *keys),
            Observation::Head { node, head } => {
                take_head(self, *node, head);
                None
            }
            Observation::RecoveryCopy { node, sealed } => take_recovery_copy(self, *node, sealed),
            &Observation::ClockJumped { is_forward } => {
                self.reviews_all = true;
                self.raise_at_authority(AlarmCause::ClockJumped { is_forward });
                None
            }
            Observation::Verified { broker, claim, proof } => record_attestation(self, *broker, claim, proof),
            Observation::Reservations(in_use) => {
                set_reservations(self, in_use, |state, id| state.node(id).is_some());
                None
            }
            Observation::Partner { link, federation_update } => {
                self.state.node(*link).map(drop).and_then(|()| self.import_update(*link, federation_update.as_deref()))
            }
            Observation::Alarm { node, module, misbehaviour } => {
                let cause = AlarmCause::Module { module: module.clone(), misbehaviour: *misbehaviour };
                check_label("module", module).ok().map(|()| self.raise(*node, cause))
            }
        };
    }
}
