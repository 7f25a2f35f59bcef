//! What happens to relays, disks and publishers in a storm for logs that must last.

use std::time::Duration;

use sealbus_authority::{Stream, StreamOptions};
use sealbus_model::{Action, Principal};

use super::{LastingStorm, PLAIN, READERS, RELAYS, SPOOLED, VISITOR};
use crate::names::name;
use crate::storm::choices::pick;

/// How long before a kill a spool must have had an event, for it to be safe.
const SPOOL_TIME: Duration = Duration::from_secs(1);

impl LastingStorm<'_> {
    pub(super) fn inject_fault(&mut self) -> Result<(), String> {
        let (relay, other, coin) =
            (pick(self.world.rng(), &RELAYS), pick(self.world.rng(), &RELAYS), self.world.rng().bool());
        let (reader, _) = pick(self.world.rng(), &READERS);
        if self.world.rng().u8(..8) == 0 {
            let node = pick(self.world.rng(), &[SPOOLED, SPOOLED, PLAIN, relay]);
            if coin {
                self.world.rekey(node)
            } else {
                self.world.refill_pad(node)
            }
            self.note(if coin { "new keys" } else { "refilled pad" }, node);
        }
        let kind = match self.world.rng().u8(..20) {
            0..3 => {
                self.world.crash_relay_named(relay, coin);
                if coin { "power cut" } else { "relay crash" }
            }
            3..6 if self.stream().copy_relays.len() > 1 => return self.harm_copy(),
            6 => {
                self.world.crash_authority();
                "authority crash"
            }
            7 => {
                let node = pick(self.world.rng(), &[SPOOLED, PLAIN, other]);
                self.world.cut(node, relay);
                "cut off from a relay"
            }
            8 | 9 => {
                RELAYS.into_iter().for_each(|relay| self.world.cut(SPOOLED, relay));
                self.world.set_cut_off(SPOOLED, true);
                "spool offline"
            }
            10 if self.kills => self.kill(coin),
            11 if self.kills => self.kill_while_delivering(),
            12 => {
                self.world.relay(relay).disk.0.borrow_mut().is_full = true;
                "full disk"
            }
            13 => {
                self.world.restart_member(reader);
                "member crash"
            }
            14 => self.change_policy(),
            15 => {
                self.change_stream(StreamOptions { relay: Some(name(relay)), ..StreamOptions::default() }, "moved log")
            }
            16 => {
                let copies = Some(self.world.rng().u8(1..=3));
                self.change_stream(StreamOptions { copies, ..StreamOptions::default() }, "changed copies")
            }
            17 => {
                // It is refused if too few relays would be left.
                self.world
                    .try_change(|draft, _| draft.drain(&name(relay), coin.then(|| name(other)).as_ref()).map(drop));
                self.successors.extend(self.world.state().successor_of(self.world.relays[relay].id()));
                "drained relay"
            }
            18 => {
                self.world.end_run(PLAIN);
                "new run"
            }
            _ => {
                self.heal();
                "mended"
            }
        };
        self.note(kind, (relay, other, reader, coin));
        Ok(())
    }

    pub(super) fn stream(&self) -> &Stream {
        self.world.state().stream(self.world.stream.0).expect("the stream")
    }

    /// The names of the relays that are each to have the whole stream.
    pub(super) fn copy_relays(&self) -> Vec<&'static str> {
        let stream = self.stream();
        let has_copy = |id| stream.copy_relays.contains(&id) || stream.relay == Some(id);
        RELAYS.into_iter().filter(|relay| has_copy(self.world.relays[*relay].id())).collect()
    }

    fn change_stream(&mut self, options: StreamOptions, kind: &'static str) -> &'static str {
        // More copies are refused if too few relays are left.
        self.world.try_change(|draft, stream| draft.set_stream(stream, &options).map(drop));
        kind
    }

    fn change_policy(&mut self) -> &'static str {
        let who = Principal::Member(name(VISITOR));
        let has_grant = self.world.state().grants(self.world.now()).any(|grant| grant.who == who);
        match has_grant {
            true => self.world.change(|draft, _| draft.revoke_grants_of(&who, None).map(drop)),
            false => self.world.grant(VISITOR, Action::Subscribe, crate::scope("third = 1", "id")),
        }
        "grant"
    }

    /// Kills a publisher. The one with a spool may lose its power too.
    fn kill(&mut self, is_spooled: bool) -> &'static str {
        self.may_have_gaps = true;
        if !is_spooled {
            let acknowledged = self.world.members[PLAIN].runs.last().map_or(0, |run| run.acknowledged);
            self.excused.extend(self.in_run.drain(..).skip(acknowledged));
            self.world.restart_member(PLAIN);
            return "publisher killed";
        }
        let since = self.world.now() - SPOOL_TIME;
        let recent =
            self.published.iter().enumerate().filter(|(_, (publisher, at))| *publisher == SPOOLED && *at >= since);
        self.excused.extend(recent.map(|(id, _)| id));
        if self.world.relays.values().any(|relay| relay.is_down) {
            let taken = (0..self.published.len()).rev().filter(|id| self.published[*id].0 == SPOOLED);
            let (pending, excused) = (self.world.members[SPOOLED].pending_events(), &self.excused);
            let last_safe = taken.filter(|id| !excused.contains(id)).nth(pending);
            self.repeatable.extend(last_safe.map_or(0, |id| id + 1)..self.published.len());
        }
        let has_power_cut = self.world.rng().bool();
        self.world.kill_spooled(SPOOLED, has_power_cut);
        if has_power_cut { "spool power cut" } else { "spool killed" }
    }

    /// Lets a spool gather a backlog, and kills it just after relays have stored some of that.
    fn kill_while_delivering(&mut self) -> &'static str {
        RELAYS.into_iter().for_each(|relay| self.world.cut(SPOOLED, relay));
        self.publish_burst();
        self.world.run_for(SPOOL_TIME);
        self.world.heal();
        let pending = self.world.members[SPOOLED].pending_events();
        self.world.run_until(Duration::from_secs(3), |world| world.members[SPOOLED].pending_events() < pending);
        self.kill(true)
    }

    /// Once every copy is whole, wipes or damages one, with events flowing while it is repaired.
    fn harm_copy(&mut self) -> Result<(), String> {
        self.await_whole_copies()?;
        let (copies, is_wiped) = (self.copy_relays(), self.world.rng().bool());
        let relay = pick(self.world.rng(), &copies);
        self.world.crash_relay_named(relay, false);
        let disk = self.world.relay(relay).disk.clone();
        if is_wiped {
            disk.0.borrow_mut().files.clear()
        } else {
            disk.damage(self.world.rng())
        }
        self.note(if is_wiped { "wiped disk" } else { "damaged log" }, relay);
        self.world.restart_relay();
        self.publish_burst();
        if self.world.rng().bool() {
            self.world.crash_relay_named(relay, true);
            self.note("power cut in a repair", relay);
        }
        self.await_whole_copies()
    }

    /// Heals everything, and waits until the authority has no alarm about copies, and no log is being moved.
    pub(super) fn await_whole_copies(&mut self) -> Result<(), String> {
        self.heal();
        self.world.run_for(Duration::from_secs(4));
        let stream = self.world.stream.0;
        let is_whole = self.world.run_until(Duration::from_secs(60), |world| {
            let state = world.state();
            state.alarms().all(|(_, alarm)| !alarm.cause.ends_by_itself())
                && state.stream(stream).is_some_and(|one| one.moves.is_empty())
        });
        self.healed_at = self.world.now();
        let alarms = || Vec::from_iter(self.world.state().alarms().map(|(node, alarm)| (&node.name, &alarm.cause)));
        is_whole
            .then_some(())
            .ok_or_else(|| format!("the copies never became whole: {:?} {:?}", alarms(), self.stream().moves))
    }

    /// Ends every outage and partition, and gives subscribers time to notice.
    pub(super) fn heal(&mut self) {
        self.world.heal();
        self.world.run_for(Duration::from_secs(2));
        self.healed_at = self.world.now();
    }
}
