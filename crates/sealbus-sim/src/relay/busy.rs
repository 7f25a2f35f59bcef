//! Faults that make a relay's members compete for it.

use std::time::Duration;

use sealbus_model::Bandwidth;

use crate::world::World;

impl World {
    /// Lets a relay receive and send only this fast, for a while.
    pub fn slow_relay(&mut self, relay: &str, speed: Bandwidth, duration: Duration) {
        let until = self.now() + duration;
        self.relay(relay).turns.slow_down(speed, until);
    }

    /// Has even the smallest work wait for a turn while the relay is slow, as if every member sent a great deal of it.
    pub fn spend_allowances(&mut self, relay: &str) {
        self.relay(relay).turns.are_allowances_spent = true;
    }

    /// Lets no write of a relay's that begins in this time end before it is over.
    pub fn stall_disk(&mut self, relay: &str, duration: Duration) {
        self.relay(relay).disk_stalled_until = self.now() + duration;
    }
}
