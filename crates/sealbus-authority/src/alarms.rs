//! What has gone wrong at each node, kept until an operator clears it.

use std::sync::Arc;

use sealbus_crypto::module::Misbehaviour;
use sealbus_model::{NodeId, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::draft::Draft;
use super::records::Node;
use super::state::State;
use sealbus_proto::wire::management::ALARM_INTERVAL;
use sealbus_proto::wire::pad::ModuleRefusal;
use sealbus_proto::wire::stored::Stored;

/// Alarms about modules for one node. It chooses what they say, so later ones are dropped.
const MAX_MODULE_ALARMS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Trouble {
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
    #[error("the authority was restored from a backup; repeat each revocation and change of root, stack or key since")]
    AuthorityRestored,
    #[error("after the restore: {0}")]
    BackupLacks(String),
    #[error("its pad is out of step, and has no slice left to mend that; revoke it and invite it again")]
    PadExhausted,
    #[error("the parent authority has banned {module}, so nothing is published on {} until its \
     stack changes", .stream.local())]
    BannedAbove { module: String, stream: StreamName },
}

impl Trouble {
    /// A name for programs to match on.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Module { .. } => "module",
            Self::LinkModule { .. } => "link-module",
            Self::SwitchLate => "switch-late",
            Self::SwitchRefused { .. } => "switch-refused",
            Self::NodeRestored => "node-restored",
            Self::HomeCopied => "home-copied",
            Self::AuthorityRestored => "authority-restored",
            Self::BackupLacks(_) => "backup-lacks",
            Self::PadExhausted => "pad-exhausted",
            Self::BannedAbove { .. } => "banned-above",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub trouble: Trouble,
    pub first_at: Time,
    pub last_at: Time,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Alarms(Vec<Alarm>);

impl Stored for Alarms {
    const KIND: [u8; 4] = *b"alrm";
}

impl State {
    pub fn alarms(&self) -> impl Iterator<Item = (&Node, &Alarm)> {
        let of_nodes = self.alarms.iter().filter_map(|(id, alarms)| Some((self.node(*id)?, alarms)));
        of_nodes.flat_map(|(node, alarms)| alarms.0.iter().map(move |alarm| (node, alarm)))
    }
}

impl Draft<'_> {
    pub fn raise(&mut self, id: NodeId, trouble: Trouble) {
        let Some(name) = self.state.node(id).filter(|node| node.revoked_at.is_none()).map(|node| node.name.clone())
        else {
            return;
        };
        let alarms = &mut Arc::make_mut(self.state.alarms.entry(id).or_default()).0;
        let is_full = matches!(trouble, Trouble::Module { .. }) && alarms.len() >= MAX_MODULE_ALARMS;
        match alarms.iter_mut().find(|alarm| alarm.trouble == trouble) {
            Some(alarm) if self.now.distance(alarm.last_at) >= ALARM_INTERVAL => alarm.last_at = self.now,
            None if !is_full => {
                alarms.push(Alarm { trouble: trouble.clone(), first_at: self.now, last_at: self.now });
                self.changes.push(Change::AlarmRaised { name, trouble });
            }
            _ => {}
        }
    }

    /// Only those that the operator has `seen`, so that none is lost by being raised in between.
    pub fn clear_alarms(&mut self, seen: &State) {
        let count = self.state.alarms().count();
        for (id, alarms) in &mut self.state.alarms {
            Arc::make_mut(alarms).0.retain(|alarm| !seen.alarms.get(id).is_some_and(|seen| seen.0.contains(alarm)));
        }
        self.state.alarms.retain(|_, alarms| !alarms.0.is_empty());
        if self.state.alarms().count() < count {
            self.changes.push(Change::AlarmsCleared);
        }
    }
}
