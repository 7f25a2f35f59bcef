//! Alarms: what has gone wrong at a node.

use sealbus_crypto::module::Misbehaviour;
use sealbus_model::{StreamName, Time};
use sealbus_proto::wire::pad::ModuleRefusal;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

/// The cause of an alarm.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum AlarmCause {
    #[error("the module {module} {misbehaviour}")]
    Module { module: String, misbehaviour: Misbehaviour },
    #[error("its link is down, as the module {module} {misbehaviour}; `pad remodule` replaces it")]
    LinkModule { module: String, misbehaviour: Misbehaviour },
    #[error("its link did not switch by the deadline; the node was away, or someone held the switch up")]
    SwitchLate,
    #[error("it refused the link module {module}: {refusal}")]
    SwitchRefused { module: String, refusal: ModuleRefusal },
    #[error("its pad was behind the authority's; its home was restored from a backup, or copied")]
    NodeRestored,
    #[error("its pad keeps falling behind, so its home seems to be in use twice; `pad rekey` admits one copy again")]
    HomeCopied,
    #[error(
        "a copy of its home from before a `rekey` is in use; `rekey NAME --admit-copy` admits it; to shut it out, \
         stop it and run `pad refill`, or `revoke` the node if you cannot stop it"
    )]
    KeysLost,
    #[error("it has shown new keys that this authority has no order for; `rekey` accepts them")]
    KeysUnordered,
    #[error("the authority was restored from a backup; repeat each revocation and change of root, stack or key since")]
    AuthorityRestored,
    #[error("in the recovery: {0}")]
    BackupLacks(String),
    #[error("the authority's store was rolled back, as a node's later policy showed; see `sealbus recover`")]
    RolledBack,
    #[error(
        "the authority's clock jumped {}; nodes follow it, so check it, and then clear this alarm",
        if *.is_forward { "forward, and no old key is deleted while this alarm stands" } else { "back" }
    )]
    ClockJumped { is_forward: bool },
    #[error("its link has no generation left for a new pad; revoke it and invite it again")]
    PadExhausted,
    #[error("the parent authority has banned {module}, so nothing is published on {} until its \
     stack changes", .stream.local())]
    BannedAbove { module: String, stream: StreamName },
    #[error("the size cap of {} has removed events before their time, read or not; \
        raise its --retain-size", .stream.local())]
    RetentionCut { stream: StreamName },
    #[error("part of its log of {} was damaged; another copy mends that, if there is one", .stream.local())]
    LogDamaged { stream: StreamName },
    #[error("its disk is nearly full or cannot be written, so it refuses events; make room, or shorten --retain")]
    DiskLow,
    #[error("{} has fewer copies than it should, since this one is away, incomplete or cut off \
        from another", .stream.local())]
    FewCopies { stream: StreamName },
    #[error("{} has fewer copies than it should, since the domain has too few relays", .stream.local())]
    FewRelays { stream: StreamName },
}

impl AlarmCause {
    /// Whether the alarm lasts for as long as its cause, and so cannot be cleared.
    pub fn ends_by_itself(&self) -> bool {
        matches!(self, Self::DiskLow | Self::FewCopies { .. } | Self::FewRelays { .. })
    }

    /// A name for programs to match on.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Module { .. } => "module",
            Self::LinkModule { .. } => "link-module",
            Self::SwitchLate => "switch-late",
            Self::SwitchRefused { .. } => "switch-refused",
            Self::NodeRestored => "node-restored",
            Self::KeysLost => "keys-lost",
            Self::KeysUnordered => "keys-unordered",
            Self::HomeCopied => "home-copied",
            Self::AuthorityRestored => "authority-restored",
            Self::BackupLacks(_) => "backup-lacks",
            Self::RolledBack => "rolled-back",
            Self::ClockJumped { .. } => "clock-jumped",
            Self::PadExhausted => "pad-exhausted",
            Self::BannedAbove { .. } => "banned-above",
            Self::RetentionCut { .. } => "retention-cut",
            Self::LogDamaged { .. } => "log-damaged",
            Self::DiskLow => "disk-low",
            Self::FewCopies { .. } | Self::FewRelays { .. } => "few-copies",
        }
    }
}

/// One cause of trouble at a node, with when it was first and last raised.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    #[serde(rename = "trouble")]
    pub cause: AlarmCause,
    pub first_at: Time,
    pub last_at: Time,
}

/// One node's alarms, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Alarms(pub(in crate::audit) Vec<Alarm>);

impl Record for Alarms {
    type Tag = ();
}

impl Stored for Alarms {
    const KIND: [u8; 4] = *b"alrm";
}
