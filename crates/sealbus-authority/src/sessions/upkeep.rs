//! Changes that time brings about.

use sealbus_model::Time;

use crate::federation::forget_departed_members;
use crate::identity::{flag_late_switches, log_joins, next_renewal, switch_deadlines};
use crate::modes::attestation_deadlines;
use crate::policy::{meet_stream_deadlines, policy_deadlines, sweep_streams};
use crate::routing::forget_old_routes;
use crate::state::{Draft, State};

impl State {
    /// When [`Draft::meet_deadlines`] next has something to do.
    pub fn next_deadline(&self) -> Time {
        policy_deadlines(self)
            .chain(attestation_deadlines(self))
            .chain(next_renewal(self))
            .chain(switch_deadlines(self).next().map(|(_, due)| due))
            .chain(self.settings.retiring_root.as_ref().map(|old| old.until()))
            .min()
            .unwrap_or(Time::MAX)
    }
}

impl Draft<'_> {
    /// Does what has fallen due. The end of any draft sees to rights, certificates and attestations.
    pub fn meet_deadlines(&mut self) {
        flag_late_switches(self);
        meet_stream_deadlines(self);
    }

    /// The same, and forgets what nothing retained can need any more. It looks at the whole domain.
    pub fn upkeep(&mut self) {
        self.meet_deadlines();
        self.drop_recovery_keys();
        self.repeat_copy_alarms();
        log_joins(self);
        forget_old_routes(self);
        forget_departed_members(self);
        sweep_streams(self);
    }
}
