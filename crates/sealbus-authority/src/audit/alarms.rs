//! Raising alarms, which are kept until an operator clears them. Those about disks and copies end with their cause.

use sealbus_model::NodeId;
use sealbus_proto::wire::management::ALARM_INTERVAL;

use super::tables::{Alarm, AlarmCause, Alarms, OWNER};
use crate::identity::tables::Node;
use crate::policy::tables::Stream;
use crate::state::{Change, Draft, State, Touched};

/// How many alarms a node may have before further ones about modules are dropped. The node chooses what those say.
const MAX_MODULE_ALARMS: usize = 16;

impl State {
    pub fn has_alarm(&self, node: NodeId, cause: &AlarmCause) -> bool {
        self.alarms.get(&node).is_some_and(|alarms| alarms.0.iter().any(|alarm| alarm.cause == *cause))
    }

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
        self.state.alarms.edit(OWNER).update_or_default(id, |Alarms(alarms)| {
            let is_full = matches!(cause, AlarmCause::Module { .. }) && alarms.len() >= MAX_MODULE_ALARMS;
            match alarms.iter_mut().find(|alarm| alarm.cause == cause) {
                Some(alarm) if self.now.distance(alarm.last_at) >= ALARM_INTERVAL => alarm.last_at = self.now,
                None if !is_full => {
                    alarms.push(Alarm { cause: cause.clone(), first_at: self.now, last_at: self.now });
                    self.changes.push(Change::AlarmRaised { name, cause });
                }
                _ => {}
            }
        });
    }

    /// Ends an alarm whose cause has passed.
    pub(crate) fn end_alarm(&mut self, id: NodeId, cause: AlarmCause) {
        let Some(name) = self.state.node(id).filter(|_| self.state.has_alarm(id, &cause)).map(|node| node.name.clone())
        else {
            return;
        };
        let all = self.state.alarms.edit(OWNER);
        all.update(&id, |alarms| alarms.0.retain(|alarm| alarm.cause != cause));
        all.retain(|_, alarms| !alarms.0.is_empty());
        self.changes.push(Change::AlarmEnded { name, cause });
    }

    /// Raises an alarm for each copy whose relay is away or missing, and ends those about copies that are no longer kept.
    pub(crate) fn review_copy_alarms(&mut self, touched: &Touched) {
        let state = self.state.clone();
        let lacks_relays =
            |stream: &Stream| stream.settings.copies > 1 && stream.copy_relays.len() < stream.settings.copies.into();
        for stream in touched.streams().filter_map(|id| state.stream(id)) {
            let away = stream.copy_relays.iter().filter(|id| state.node(**id).is_some_and(|node| node.health.is_away));
            let away = away.map(|relay| (*relay, AlarmCause::FewCopies { stream: stream.name.clone() }));
            let admin = state.admin().filter(|_| lacks_relays(stream));
            let missing = admin.map(|admin| (admin.id, AlarmCause::FewRelays { stream: stream.name.clone() }));
            let new = away.chain(missing).filter(|(node, cause)| !state.has_alarm(*node, cause));
            new.for_each(|(node, cause)| self.raise(node, cause));
        }
        let is_over = |(node, alarm): &(&Node, &Alarm)| match &alarm.cause {
            AlarmCause::FewCopies { stream } => {
                state.stream_named(stream).is_none_or(|one| !one.copy_relays.contains(&node.id))
            }
            AlarmCause::FewRelays { stream } => !state.stream_named(stream).is_some_and(lacks_relays),
            AlarmCause::DiskLow => node.revoked_at.is_some(),
            _ => false,
        };
        state.alarms().filter(is_over).for_each(|(node, alarm)| self.end_alarm(node.id, alarm.cause.clone()));
    }

    /// Notes that the alarms about copies still stand.
    pub(crate) fn repeat_copy_alarms(&mut self) {
        let state = self.state.clone();
        let is_about_copies = |cause| matches!(cause, &AlarmCause::FewCopies { .. } | &AlarmCause::FewRelays { .. });
        let standing = state.alarms().filter(|(_, alarm)| is_about_copies(&alarm.cause));
        standing.for_each(|(node, alarm)| self.raise(node.id, alarm.cause.clone()));
    }

    /// Raises an alarm about the authority itself, which `admin` stands for.
    pub(crate) fn raise_at_authority(&mut self, cause: AlarmCause) {
        let admin = self.state.admin().expect("admin cannot be revoked").id;
        self.raise(admin, cause);
    }

    /// Clears the alarms that the operator has `seen`. One that was raised since then stays.
    pub fn clear_alarms(&mut self, seen: &State) {
        let count = self.state.alarms().count();
        self.state.alarms.edit(OWNER).update_where(
            |_| true,
            |id, alarms| {
                let is_seen = |alarm: &Alarm| seen.alarms.get(id).is_some_and(|seen| seen.0.contains(alarm));
                alarms.0.retain(|alarm| alarm.cause.ends_by_itself() || !is_seen(alarm));
            },
        );
        self.state.alarms.edit(OWNER).retain(|_, alarms| !alarms.0.is_empty());
        if self.state.alarms().count() < count {
            self.changes.push(Change::AlarmsCleared);
        }
    }
}
