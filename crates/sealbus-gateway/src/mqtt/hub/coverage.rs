//! Dropping messages that the gateway's grant to subscribe may no longer cover.
//!
//! When anything is taken from its grants, it keeps only what it knows that they still cover. A reader is not told a
//! filter that would reveal something hidden, so what only such a grant covers goes too.

use sealbus_model::{Event, Parsed, Time, View, ViewId};
use sealbus_proto::wire::snapshot::ReadRights;

use super::Hub;
use super::publish::is_reserved;
use crate::mqtt::message::Message;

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
    /// As much of the present grants as the gateway is told.
    pub(super) still_granted: Option<View>,
}

impl Coverage {
    pub(in crate::mqtt) fn of(rights: &ReadRights) -> Option<Self> {
        let present = rights.intervals.iter().find(|hold| hold.to.is_none())?;
        let (changed_at, granted_since) = (present.from, rights.granted_since);
        // In a mesh, members with different filters share the full view.
        if present.view == ViewId::FULL
            && rights.entitlements.iter().filter(|one| one.interval.is(present)).all(|one| one.granted.is_full())
        {
            return Some(Self {
                since: granted_since,
                changed_at,
                granted_since,
                wider_views: Vec::new(),
                still_granted: None,
            });
        }
        let wider = || rights.withdrawn.iter().map(|one| one.interval);
        // Nothing is known of holds so old that the authority has forgotten them.
        let first = rights.intervals.iter().map(|hold| hold.from).fold(changed_at, u64::min);
        let since = wider().filter_map(|hold| hold.to).fold(first, u64::max);
        let wider_views =
            wider().map(|hold| hold.view).filter(|view| rights.intervals.iter().all(|hold| hold.view != *view));
        Some(Self {
            since,
            changed_at,
            granted_since,
            wider_views: wider_views.collect(),
            still_granted: rights.still_granted.clone(),
        })
    }

    /// Whether the present grants are known to show all of the event.
    fn shows(&self, event: &Event) -> bool {
        let seen = self.still_granted.as_ref().and_then(|view| view.project(&Parsed::new(event)));
        seen.is_some_and(|seen| {
            (seen.content(), seen.topic(), seen.metadata()) == (event.content(), event.topic(), event.metadata())
        })
    }
}

impl Hub {
    /// Takes up the gateway's present grants. `None` means that it may not subscribe. Returns whether it dropped any
    /// message.
    pub(in crate::mqtt) fn set_coverage(&mut self, coverage: Option<Coverage>, now: Time) -> bool {
        // State that names no version may hold messages from any time since the gateway was first granted.
        let is_covered = coverage.as_ref().is_some_and(|new| new.since <= self.checked_at.unwrap_or(new.granted_since));
        let checked_at = coverage.as_ref().map(|new| new.changed_at);
        self.is_dirty |= checked_at != self.checked_at;
        (self.checked_at, self.coverage) = (checked_at, coverage);
        let has_dropped = !is_covered && self.drop_uncovered();
        if has_dropped {
            let text = "the gateway's grant was narrowed or ended, so it dropped retained and queued messages";
            tracing::warn!("{text}");
            self.notify(text, now);
        }
        has_dropped
    }

    /// Whether an event that was read in this view may go to clients.
    pub(in crate::mqtt) fn admits(&mut self, view: ViewId, event: &Event, now: Time) -> bool {
        let is_covered = self.coverage.as_ref().is_some_and(|own| !own.wider_views.contains(&view) || own.shows(event));
        if !is_covered {
            self.report_loss("passed over messages from before the gateway's grant was narrowed or ended", now);
        }
        is_covered
    }

    /// The gateway's own notices stay.
    fn drop_uncovered(&mut self) -> bool {
        let is_forbidden = |message: &Message| {
            let is_shown = |own: &Coverage| message.to_plain_event().is_ok_and(|event| own.shows(&event));
            !is_reserved(&message.topic) && !self.coverage.as_ref().is_some_and(is_shown)
        };
        let had_retained = self.retained.discard(is_forbidden);
        let freed: usize = self.sessions.values_mut().map(|session| session.outbox.withdraw(is_forbidden)).sum();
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
