//! The steps that a draft records for the audit log.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::{Approver, ModuleId};
use sealbus_crypto::stack::Layer;
use sealbus_model::{Bandwidth, Domain, Grant, NodeId, NodeName, RoleName, StreamName, Time};
use sealbus_proto::wire::attest::{Measurement, Platform};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::partner::Limits;

use crate::audit::tables::AlarmCause;
use crate::federation::tables::Relation;
use crate::identity::tables::Profile;
use crate::modes::tables::Allowance;
use crate::policy::tables::StreamSettings;

/// One step of a draft. `audit/facts.rs` has the words in which the log tells of each.
#[derive(Debug, Clone)]
pub(crate) enum Change {
    DomainCreated {
        domain: Domain,
    },
    ServerConfigured {
        listen: String,
        advertise: Option<String>,
        has_relay: bool,
    },
    ServerAdded {
        address: String,
    },
    ServerForgotten {
        address: String,
    },
    Invited {
        name: NodeName,
        kind: NodeKind,
        node: NodeId,
        terms: Option<(BTreeSet<RoleName>, Profile)>,
        is_reusable: bool,
    },
    Joined {
        name: NodeName,
        node: NodeId,
    },
    JoinsCounted {
        name: NodeName,
        invite: NodeId,
        count: u64,
    },
    MemberSet {
        name: NodeName,
        roles: BTreeSet<RoleName>,
        profile: Profile,
    },
    NodeRevoked {
        name: NodeName,
        node: NodeId,
        is_reusable: bool,
    },
    Revoked {
        name: NodeName,
    },
    Excluded {
        name: NodeName,
        stream: Option<StreamName>,
    },
    Readmitted {
        name: NodeName,
    },
    CertificateRenewed {
        name: NodeName,
        expires_at: Time,
    },
    KeysOrdered {
        name: NodeName,
        admits_copy: bool,
    },
    KeysReplaced {
        name: NodeName,
        fingerprint: Digest,
        is_signed: bool,
    },
    OldKeysRefused {
        name: NodeName,
    },
    RelayListening {
        name: NodeName,
        address: Option<String>,
    },
    StreamSet {
        name: StreamName,
        settings: StreamSettings,
    },
    StreamMoved {
        name: StreamName,
        relay: Option<NodeName>,
    },
    StreamRemoved {
        name: StreamName,
    },
    CopiesPlaced {
        name: StreamName,
        relays: Vec<NodeName>,
    },
    LogMoved {
        name: StreamName,
        from: NodeName,
        to: Vec<NodeName>,
    },
    Drained {
        name: NodeName,
        to: NodeName,
    },
    Rotated {
        stream: StreamName,
    },
    Erased {
        stream: StreamName,
        prefixes: u64,
    },
    Granted(Grant),
    GrantRevoked(Grant),
    GrantExpired(Grant),
    RunsCutOff {
        stream: StreamName,
        publisher: NodeName,
        runs: u64,
    },
    ModuleAdded {
        name: String,
        version: u32,
        hash: Digest,
    },
    ModuleBanSet {
        name: String,
        module: ModuleId,
        is_banned: bool,
    },
    ApproverReplaced(Approver),
    SwitchRequested {
        name: NodeName,
        module: Option<Layer>,
    },
    Switched {
        name: NodeName,
        generation: u32,
        module: Layer,
    },
    RefillRequested {
        name: NodeName,
    },
    Refilled {
        name: NodeName,
        generation: u32,
    },
    RootReplaced {
        algorithm: Algorithm,
        fingerprint: Digest,
    },
    AlarmRaised {
        name: NodeName,
        cause: AlarmCause,
    },
    AlarmEnded {
        name: NodeName,
        cause: AlarmCause,
    },
    AlarmsCleared,
    Linked {
        ends: [NodeName; 2],
        latency: Duration,
        bandwidth: Option<Bandwidth>,
    },
    Unlinked {
        ends: [NodeName; 2],
    },
    Attached {
        name: NodeName,
        at: Vec<NodeName>,
    },
    Partnered {
        domain: Domain,
        relation: Relation,
        fingerprint: Digest,
    },
    PartnershipEnded {
        domain: Domain,
    },
    Limited {
        domain: Domain,
        limits: Limits,
    },
    MeasurementAllowed(Allowance),
    MeasurementDenied(Measurement),
    AttestationPeriodSet(Duration),
    Attested {
        name: NodeName,
        platform: Platform,
        measurement: Option<Measurement>,
    },
    AttestationFailed {
        name: NodeName,
        reason: String,
    },
    AttestationExpired {
        name: NodeName,
        reason: String,
    },
    BackupKeySet,
    BackedUp,
    InviteVoided {
        name: NodeName,
    },
    Restored {
        backed_up_at: Time,
    },
    RollbackFound,
    LostHeadShown {
        name: NodeName,
    },
    CopyMerged {
        made_at: Time,
    },
    RecoveryConfirmed,
}

impl Change {
    /// Whether the step drops a pad's slices, or a root's or a stream's keys, of which the store should then keep no
    /// trace.
    pub(crate) fn erases_secrets(&self) -> bool {
        matches!(
            self,
            Self::Switched { .. } | Self::Refilled { .. } | Self::RootReplaced { .. } | Self::StreamRemoved { .. }
        )
    }
}
