//! What the administrator does during a storm in relay mode.

use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::Principal;

use super::state::{AUDITOR, PUBLISHERS, READERS, RelayStorm, Revoked};
use crate::names::{is_foreign, name};
use crate::storm::choices::{STACKS, pick, with_stack};
use crate::storm::deliveries::Guarantee;

impl RelayStorm<'_> {
    /// Makes one random change of grants, keys, stack or retention.
    pub(super) fn do_upkeep(&mut self) {
        if self.lost_state.is_some() {
            return self.end_recovery();
        }
        self.follow_grants();
        let reader = pick(self.world.rng(), &[&READERS[..], &[AUDITOR]].concat());
        match self.world.rng().u8(..17) {
            0..5 if self.model.has_grant(reader) || !is_foreign(reader) => {
                let (grant, replace) = (self.model.random_grant(self.world.rng()), self.world.rng().u8(..3) > 0);
                self.grant(reader, grant, replace);
            }
            5 | 6 if reader != AUDITOR && self.model.has_grant(reader) => {
                let who = Principal::Member(name(reader));
                self.narrow(|world| world.try_change(|draft, _| draft.revoke_grants_of(&who, None).map(drop)));
                self.note("revoked reader", (reader, self.policy()));
            }
            7 => {
                self.world.rotate();
                self.note("rotation", self.policy());
            }
            8 | 9 => {
                let stack = pick(self.world.rng(), &STACKS);
                self.set_stream("stack", &with_stack(stack));
            }
            // Subscribers get notices about what a revoked publisher still sends, so the guarantee weakens.
            10 if self.publishers.len() < PUBLISHERS.len() && self.weaken_to(Guarantee::Complete) => {
                let publisher = self.any_publisher();
                if self.publishers[publisher].is_none() {
                    self.model.take_acknowledgements(&self.world.members[publisher].runs);
                    self.world.revoke(publisher);
                    self.note_revoked(Revoked::Member(publisher));
                    self.publishers.insert(publisher, Some(self.world.now()));
                    self.note("revoked publisher", (publisher, self.policy()));
                    self.add_publisher();
                }
            }
            11 if self.weaken_to(Guarantee::LossReported) => {
                let (retain, retain_bytes) =
                    pick(self.world.rng(), &[(Some(Duration::ZERO), None), (None, Some(32 << 10))]);
                self.has_dropped_log |= retain.is_some();
                self.set_stream("short retention", &StreamOptions { retain, retain_bytes, ..StreamOptions::default() });
            }
            12 if !is_foreign(reader) => self.attach(reader),
            13 if self.weaken_to(Guarantee::Complete) => {
                let publisher = self.any_publisher();
                // A run that moves is split between two logs, and a reader waits only so long for the first.
                (!self.weaken_to(Guarantee::LossReported)).then(|| self.world.exit(publisher));
                self.publishers[publisher].is_none().then(|| self.attach(publisher));
            }
            14 | 15 if self.relays.len() > 1 && self.has_log() => {
                let copies = Some(self.world.rng().u8(1..=self.relays.len() as u8));
                self.move_logs("changed copies", &StreamOptions { copies, ..StreamOptions::default() });
            }
            16 if self.relays.len() > 1 && self.has_log() => {
                let relay = Some(name(pick(self.world.rng(), self.relays)));
                self.move_logs("moved log", &StreamOptions { relay, ..StreamOptions::default() });
            }
            _ => {}
        }
    }

    fn has_log(&self) -> bool {
        self.world.state().stream(self.world.stream.0).expect("the stream").settings.has_log_on_relays()
    }

    /// Changes where the stream is kept, if the storm allows what a change of a publisher's relays can lead to.
    fn move_logs(&mut self, kind: &'static str, options: &StreamOptions) {
        if self.weaken_to(Guarantee::Complete) {
            let idlers: Vec<&str> = self.publishers.keys().copied().filter(|_| !self.may_lose()).collect();
            idlers.into_iter().for_each(|publisher| self.world.exit(publisher));
            self.weaken_to(self.weakest);
            // A relay that joined after a backup is lost with it, and copies may then be refused.
            self.world.try_change(|draft, stream| draft.set_stream(stream, options).map(drop));
            self.note(kind, (options.copies, &options.relay));
        }
    }
}
