//! Dropping messages that the gateway's grant to subscribe may no longer cover.
//!
//! A reader is not told its grants' filters, so it cannot judge messages one by one. When anything is taken from its
//! grants, all that it read before goes.

use sealbus_model::{Time, ViewId};
use sealbus_proto::wire::snapshot::{Hold, ReadRights};

use super::Hub;
use super::publish::is_reserved;

/// What the gateway's present grants cover of what it could read before. Numbers are versions of the stream's policy.
#[derive(Debug, Clone, PartialEq)]
pub(in crate::mqtt) struct Coverage {
    /// They cover all that the gateway could read under this version and later ones.
    pub(super) since: u64,
    /// The version that last changed them.
    pub(super) changed_at: u64,
    /// The version since which it has held some grant without a break.
    pub(super) granted_since: u64,
    /// Earlier views that show more than they do. Events of those may still be on their way.
    pub(super) wider_views: Vec<ViewId>,
}

impl Coverage {
    pub(in crate::mqtt) fn of(rights: &ReadRights) -> Option<Self> {
        let present = rights.holds.iter().find(|hold| hold.to.is_none())?;
        let (changed_at, granted_since) = (present.from, rights.granted_since);
        // In a mesh, members with different filters share the full view.
        if present.view == ViewId::FULL
            && rights.entitlements.iter().filter(|one| one.hold.is(present)).all(|one| one.granted.is_full())
        {
            return Some(Self { since: granted_since, changed_at, granted_since, wider_views: Vec::new() });
        }
        let (covered, wider): (Vec<Hold>, Vec<Hold>) =
            rights.holds.iter().partition(|hold| is_covered(rights, present, hold));
        // Nothing is known of holds so old that the authority has forgotten them.
        let first = covered.iter().map(|hold| hold.from).fold(changed_at, u64::min);
        let since = wider.iter().filter_map(|hold| hold.to).fold(first, u64::max);
        let wider_views =
            wider.iter().map(|hold| hold.view).filter(|view| covered.iter().all(|hold| hold.view != *view));
        Some(Self { since, changed_at, granted_since, wider_views: wider_views.collect() })
    }
}

/// Outside a mesh, only the present view itself is known to lie within the present grants.
fn is_covered(rights: &ReadRights, present: &Hold, hold: &Hold) -> bool {
    let granted = |hold: &Hold| rights.entitlements.iter().find(|one| one.hold.is(hold)).map(|one| &one.granted);
    granted(present)
        .zip(granted(hold))
        .map_or(hold.view == present.view, |(present, earlier)| present.includes(earlier))
}

impl Hub {
    /// Takes up the gateway's present grants. `None` means that it may not subscribe. Returns whether it dropped any
    /// message.
    pub(in crate::mqtt) fn set_coverage(&mut self, coverage: Option<Coverage>, now: Time) -> bool {
        // State that names no version may hold messages from any time since the gateway was first granted.
        let is_covered = coverage.as_ref().is_some_and(|new| new.since <= self.checked_at.unwrap_or(new.granted_since));
        let checked_at = coverage.as_ref().map(|new| new.changed_at);
        self.is_dirty |= checked_at != self.checked_at;
        (self.checked_at, self.wider_views) = (checked_at, coverage.map(|new| new.wider_views).unwrap_or_default());
        let has_dropped = !is_covered && self.drop_all();
        if has_dropped {
            let text = "the gateway's grant was narrowed or ended, so it dropped its retained and queued messages";
            tracing::warn!("{text}");
            self.notify(text, now);
        }
        has_dropped
    }

    /// Whether an event that was read in this view may go to clients.
    pub(in crate::mqtt) fn admits(&mut self, view: Option<ViewId>, now: Time) -> bool {
        let is_covered = self.checked_at.is_some() && view.is_none_or(|view| !self.wider_views.contains(&view));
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
