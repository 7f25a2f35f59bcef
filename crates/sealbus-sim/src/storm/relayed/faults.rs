//! The faults of a storm in relay mode, both accidents and attacks, and the recovery from them.

use std::time::Duration;

use sealbus_model::Bandwidth;
use sealbus_proto::wire::snapshot::Expiry;

use super::state::{AUDITOR, COLLUDER, LATECOMERS, READERS, RelayStorm, SPARE};
use crate::Attack;
use crate::adversary::Adversary;
use crate::member::HomeCopy;
use crate::storm::choices::pick;
use crate::storm::deliveries::Guarantee;
use crate::world::RELAY;

impl RelayStorm<'_> {
    /// Injects a random fault that must not cost any event.
    pub(super) fn inject_lossless_fault(&mut self) {
        let (publisher, reader) = (self.any_publisher(), pick(self.world.rng(), &READERS));
        let (member, coin) = (pick(self.world.rng(), &[publisher, reader]), self.world.rng().bool());
        let relay = pick(self.world.rng(), &[self.relays, &["relay@clinic"]].concat());
        let world = &mut self.world;
        let kind = match world.rng().u8(..23) {
            0..3 => {
                world.crash_relay_named(relay, coin);
                self.publish_burst();
                self.world.rng().bool().then(|| self.world.restart_relay());
                if coin { "power cut" } else { "relay crash" }
            }
            3 => {
                world.crash_authority();
                "authority crash"
            }
            4 => {
                let peer_domain = world.peer_domain.as_mut().expect("it has members");
                if coin {
                    peer_domain.authority.crash()
                } else {
                    peer_domain.uplink.is_cut_off = true
                }
                "peer away"
            }
            5 | 6 => {
                world.restart_member(member);
                "member crash"
            }
            7 => {
                world.exit(publisher);
                return self.note("new run", publisher);
            }
            8 => {
                world.drop_connections(member);
                "lost connection"
            }
            9 => {
                world.set_stopped(member, true);
                "frozen member"
            }
            10 => {
                world.set_cut_off(if coin { relay } else { member }, true);
                "cut off from the authority"
            }
            11 => {
                world.cut(if coin { self.relays[0] } else { member }, relay);
                "cut off from a relay"
            }
            12 => {
                world.relay(relay).disk.0.borrow_mut().is_full = true;
                "full disk"
            }
            13 if coin => {
                world.lose_delta(member);
                world.agent(member).refresh();
                "lost delta"
            }
            13 => {
                world.agent(member).gets_outdated_snapshot = true;
                "outdated snapshot"
            }
            14 | 15 => {
                let Some((member, copy)) = self.copies.home.take() else {
                    return self.copies.home = Some((member, world.member(member).copy_home()));
                };
                return self.restore_home(member, copy);
            }
            16 => {
                world.member(reader).dies_before_notice = true;
                return self.note("crash before the next notice", reader);
            }
            17 => {
                world.slow_relay(relay, Bandwidth(100_000), Duration::from_secs(3));
                world.spend_allowances(relay);
                "busy relay"
            }
            18 if coin => {
                world.stall_extra_paths(reader, Duration::from_secs(6));
                return self.note("stalled path", reader);
            }
            18 => {
                world.stall_disk(relay, Duration::from_secs(2));
                "stalled disk"
            }
            _ => {
                self.world.heal();
                "mended"
            }
        };
        self.note(kind, (member, relay, coin));
    }

    /// Puts back a copy of a home. A publisher may then give a number twice, which is a notice. If a relay also hid the
    /// runs that the home has forgotten, no one would be left who knew of them.
    fn restore_home(&mut self, member: &'static str, copy: HomeCopy) {
        if self.world.members[member].invite.is_some() || self.is_shut_out(member, &copy) {
            return;
        }
        if READERS.contains(&member) || (self.weakest == Guarantee::Complete && self.weaken_to(Guarantee::Complete)) {
            self.world.member(member).restore_home(copy);
            self.world.restart_member(member);
            self.note("restored home", member);
        }
    }

    /// Injects a random fault that may cost events, if this storm allows such faults.
    pub(super) fn inject_lossy_fault(&mut self) {
        match self.world.rng().u8(..4) {
            0 | 1 if self.weaken_to(Guarantee::LossReported) => {
                let (kind, attack) = match self.world.rng().u8(..9) {
                    0 => ("relay alters", Attack::Alter),
                    1 => ("relay replays", Attack::Replay),
                    2 => ("relay reorders", Attack::Reorder),
                    3 => ("relay drops", Attack::Drop),
                    4 => ("relay prunes", Attack::PruneChunks),
                    5 => ("relay strips", Attack::StripCiphertext),
                    6 => ("relay withholds the rest", Attack::WithholdTail),
                    7 => ("relay withholds all", Attack::WithholdAll),
                    _ => ("relay forges", Attack::Forge(self.world.forger(COLLUDER, COLLUDER))),
                };
                let relay = pick(self.world.rng(), &[self.relays, &[RELAY, "relay@clinic"]].concat());
                self.world.relay(relay).adversary = Some(Adversary::new(attack));
                self.note(kind, relay);
            }
            2 | 3 if self.copies.disk.is_none() => self.copies.disk = Some(Box::new(self.world.copy_disk())),
            2 | 3 if self.weaken_to(Guarantee::LossReported) => {
                self.world.crash_relay(false);
                self.copies.disk.take().into_iter().for_each(|restore| restore());
                self.world.restart_relay();
                self.note("restored log", ());
            }
            _ => {}
        }
    }

    /// Heals everything, and starts the publishers that are idle, so that every node is heard from.
    pub(super) fn wake_all(&mut self) {
        self.world.heal();
        for publisher in self.publishers.keys() {
            self.world.members[*publisher].is_idle.then(|| self.world.restart_member(publisher));
        }
        self.world.run_for(Duration::from_secs(2));
    }

    /// Heals everything, ends the runs, and waits until whatever has not arrived is overdue.
    pub(super) fn quiesce(&mut self) {
        self.note("calm", ());
        self.wake_all();
        self.lost_state.is_some().then(|| self.end_recovery());
        self.world.run_for(Duration::from_secs(3));
        for reader in READERS.into_iter().chain(LATECOMERS).chain([SPARE]) {
            if self.world.expiry(reader) == Some(Expiry::Revoked) {
                self.world.restart_member(reader);
            }
        }
        self.publishers.keys().for_each(|publisher| self.world.end_run(publisher));
        self.subscribe(AUDITOR);
        self.world.run_for(Duration::from_secs(8));
        (0..3).for_each(|_| self.world.run_for(Duration::from_secs(40)));
        // A peer's members judge the owner's times by their own authority's clock, so to them all falls due later.
        self.world.run_for(Duration::from_nanos(self.world.authority.clock_error.max(0).unsigned_abs()));
    }
}
