//! Dropping messages that the gateway's grants to subscribe may have stopped covering, or that have been erased.
//!
//! When its grants are narrowed, the gateway keeps only the messages that it knows they still cover. A reader is not
//! told a filter that would reveal something hidden, so what only such a grant covers is dropped too.

use sealbus_model::{Event, ParsedEvent, Time, ViewId};
use sealbus_proto::wire::snapshot::ReadRights;

use super::coverage::Coverage;
use super::state::Hub;
use crate::mqtt::message::{Message, is_reserved};

impl Hub {
    /// Takes up the gateway's present grants. `None` means that it may not subscribe. Returns whether it dropped any
    /// message.
    pub(crate) fn set_coverage(&mut self, coverage: Option<Coverage>, now: Time) -> bool {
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
    pub(crate) fn admits(&mut self, view: ViewId, event: &Event, now: Time) -> bool {
        let is_covered = self.coverage.as_ref().is_some_and(|own| !own.wider_views.contains(&view) || own.shows(event));
        if !is_covered {
            self.report_loss("passed over messages from before the gateway's grant was narrowed or ended", now);
        }
        is_covered
    }

    /// Drops the messages of any partition whose erasure is new in these rights.
    pub(crate) fn apply_erasures(&mut self, rights: &ReadRights) {
        let latest = rights.erasures.last().map_or(0, |order| order.policy);
        let Some(partitions) = rights.partitions.as_ref().filter(|_| latest > self.erased_through) else { return };
        let done = std::mem::replace(&mut self.erased_through, latest);
        let erased =
            rights.erasures.iter().filter(|order| order.policy > done).map(|order| order.seen.clone()).collect();
        let default_topic = self.default_topic.clone();
        self.drop_messages(|message| {
            // Such a topic may stand in for one that the grant hides.
            let bare = (*message.topic == *default_topic).then(|| Event::json(message.payload.to_vec()).ok()).flatten();
            let event = bare.map_or_else(|| message.to_plain_event(), Ok);
            event.ok().is_none_or(|event| partitions.fields.may_lie_under(&erased, &ParsedEvent::new(&event)))
        });
    }

    /// Has every erasure applied again, since events from before one may have been on their way.
    pub(crate) fn repeat_erasures(&mut self) {
        self.erased_through = 0;
    }

    fn drop_uncovered(&mut self) -> bool {
        let coverage = self.coverage.clone();
        self.drop_messages(|message| {
            !coverage.as_ref().is_some_and(|own| message.to_plain_event().is_ok_and(|event| own.shows(&event)))
        })
    }

    /// Drops the retained and queued messages that are unwanted, except the gateway's own notices. Returns whether
    /// there were any.
    fn drop_messages(&mut self, is_unwanted: impl Fn(&Message) -> bool) -> bool {
        let is_forbidden = |message: &Message| !is_reserved(&message.topic) && is_unwanted(message);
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
