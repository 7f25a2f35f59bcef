//! Raising alarms, which are kept until an operator clears them.

use std::sync::Arc;

use sealbus_model::NodeId;
use sealbus_proto::wire::management::ALARM_INTERVAL;

use super::tables::{Alarm, AlarmCause, OWNER};
use crate::identity::tables::Node;
use crate::state::{Change, Draft, State};

/// How many alarms a node may have before further ones about modules are dropped. The node chooses what those say.
const MAX_MODULE_ALARMS: usize = 16;

impl State {
    /// Every alarm, with the node that it is about.
    pub fn alarms(&self) -> impl Iterator<Item = (&Node, &Alarm)> {
        let of_nodes = self.alarms.iter().filter_map(|(id, alarms)| Some((self.node(*id)?, alarms)));
        of_nodes.flat_map(|(node, alarms)| alarms.0.iter().map(move |alarm| (node, alarm)))
    }
}

impl Draft<'_> {
    /// Raises an alarm about a node, unless the node is revoked. Raising the same one again only updates its time.
    pub fn raise(&mut self, id: NodeId, cause: AlarmCause) {
        let Some(name) = self.state.node(id).filter(|node| node.revoked_at.is_none()).map(|node| node.name.clone())
        else {
            return;
        };
        let alarms = &mut Arc::make_mut(self.state.alarms.edit(OWNER).entry(id).or_default()).0;
        let is_full = matches!(cause, AlarmCause::Module { .. }) && alarms.len() >= MAX_MODULE_ALARMS;
        match alarms.iter_mut().find(|alarm| alarm.cause == cause) {
            Some(alarm) if self.now.distance(alarm.last_at) >= ALARM_INTERVAL => alarm.last_at = self.now,
            None if !is_full => {
                alarms.push(Alarm { cause: cause.clone(), first_at: self.now, last_at: self.now });
                self.changes.push(Change::AlarmRaised { name, cause });
            }
            _ => {}
        }
    }

    /// Raises an alarm about the authority itself, which `admin` stands for.
    pub(crate) fn raise_at_authority(&mut self, cause: AlarmCause) {
        let admin = self.state.members().find(|node| node.is_admin()).expect("admin cannot be revoked").id;
        self.raise(admin, cause);
    }

    /// Clears the alarms that the operator has `seen`. One that was raised since then stays.
    pub fn clear_alarms(&mut self, seen: &State) {
        let count = self.state.alarms().count();
        for (id, alarms) in self.state.alarms.edit(OWNER) {
            Arc::make_mut(alarms).0.retain(|alarm| !seen.alarms.get(id).is_some_and(|seen| seen.0.contains(alarm)));
        }
        self.state.alarms.edit(OWNER).retain(|_, alarms| !alarms.0.is_empty());
        if self.state.alarms().count() < count {
            self.changes.push(Change::AlarmsCleared);
        }
    }
}
