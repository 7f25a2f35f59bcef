//! Changes that time brings about.

use sealbus_model::Time;

use crate::federation::forget_departed_members;
use crate::identity::{flag_late_switches, renew_certificates, renewal_times};
use crate::modes::attestation_deadlines;
use crate::policy::{maintain_streams, policy_deadlines};
use crate::routing::forget_old_routes;
use crate::state::{Draft, State};

impl State {
    /// When [`Draft::upkeep`] next has something to do that cannot wait.
    pub fn next_deadline(&self) -> Time {
        policy_deadlines(self)
            .chain(attestation_deadlines(self))
            .chain(renewal_times(self, Time::MAX..Time::MAX).map(|(.., due)| due))
            .chain(self.nodes().filter_map(|node| node.switch_due))
            .chain(self.settings.retiring_root.as_ref().map(|old| old.until()))
            .min()
            .unwrap_or(Time::MAX)
    }
}

impl Draft<'_> {
    /// Does what has fallen due, and forgets what nothing retained can need any more.
    pub fn upkeep(&mut self) {
        self.drop_recovery_keys();
        renew_certificates(self);
        flag_late_switches(self);
        forget_old_routes(self);
        forget_departed_members(self);
        maintain_streams(self);
        self.needs_reconcile |= attestation_deadlines(&self.state).any(|due| due <= self.now);
    }
}
