//! Dropping messages that the gateway's grant to subscribe may no longer cover.
//!
//! A reader is not told its grants' filters, so it cannot judge messages one by one. When anything is taken from its
//! grants, all that it read before goes.

use sealbus_model::{Time, ViewId};
use sealbus_proto::wire::snapshot::{Hold, ReadRights};

use super::Hub;
use super::publish::is_reserved;

/// How far back the gateway's present grants reach, in versions of the stream's policy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::mqtt) struct Coverage {
    /// They cover all that the gateway could read under this version and later ones.
    pub(super) since: u64,
    /// The version that last changed them.
    pub(super) changed_at: u64,
    /// The version since which it has held some grant without a break.
    pub(super) granted_since: u64,
}

impl Coverage {
    pub(in crate::mqtt) fn of(rights: &ReadRights) -> Option<Self> {
        let present = rights.holds.iter().find(|hold| hold.to.is_none())?;
        Some(Self {
            since: covered_since(rights, present),
            changed_at: present.from,
            granted_since: rights.granted_since,
        })
    }
}

/// Only the present view, and the full one, are known to include an earlier view.
fn covered_since(rights: &ReadRights, present: &Hold) -> u64 {
    let first = rights.holds.iter().map(|hold| hold.from).min().unwrap_or(present.from);
    let granted = |hold: &Hold| rights.entitlements.iter().find(|one| one.hold.is(hold)).map(|one| &one.granted);
    if granted(present).map_or(present.view == ViewId::FULL, |view| view.is_full()) {
        return first.min(rights.granted_since);
    }
    let is_included = |hold: &Hold| match granted(present).zip(granted(hold)) {
        Some((present, earlier)) => present.includes(earlier),
        None => hold.view == present.view,
    };
    rights.holds.iter().filter(|hold| !is_included(hold)).filter_map(|hold| hold.to).fold(first, u64::max)
}

impl Hub {
    /// Takes up the gateway's present grants. `None` means that it may not subscribe. Returns whether it dropped any
    /// message.
    pub(in crate::mqtt) fn set_coverage(&mut self, coverage: Option<Coverage>, now: Time) -> bool {
        // State that names no version may hold messages from any time since the gateway was first granted.
        let is_covered = coverage.is_some_and(|new| new.since <= self.checked_at.unwrap_or(new.granted_since));
        let checked_at = coverage.map(|new| new.changed_at);
        self.is_dirty |= checked_at != self.checked_at;
        (self.checked_at, self.covered_since) = (checked_at, coverage.map_or(u64::MAX, |new| new.since));
        let has_dropped = !is_covered && self.drop_all();
        if has_dropped {
            let text = "the gateway's grant was narrowed or ended, so it dropped its retained and queued messages";
            tracing::warn!("{text}");
            self.notify(text, now);
        }
        has_dropped
    }

    /// Whether an event that was sealed under this version of the policy may go to clients.
    pub(in crate::mqtt) fn admits(&mut self, policy: Option<u64>, now: Time) -> bool {
        let is_covered = self.checked_at.is_some() && policy.is_none_or(|policy| policy >= self.covered_since);
        if !is_covered {
            self.report_loss("passed over messages from before the gateway's grant was narrowed or ended", now);
        }
        is_covered
    }

    /// The gateway's own notices stay.
    fn drop_all(&mut self) -> bool {
        let had_retained = std::mem::take(&mut self.retained).all().next().is_some();
        let outboxes = self.sessions.values_mut().map(|session| &mut session.outbox);
        let freed: usize = outboxes.map(|outbox| outbox.withdraw(|message| !is_reserved(&message.topic))).sum();
        self.queued_bytes -= freed;
        let has_dropped = had_retained || freed > 0;
        if has_dropped {
            self.is_dirty = true;
            // A link may have been waiting for room among its messages in flight.
            self.links.values_mut().for_each(|link| link.wake_up());
        }
        has_dropped
    }
}
