//! Finding a subscription's start in the logs that it reads.

use std::time::Duration;

use sealbus_model::Time;

use super::route_readers::{RouteChange, RouteReader, RouteState};
use super::subscriber::SubscriberState;

/// How long a start from "now" waits for its other routes, once every publisher can be heard.
const OTHER_ROUTES_WAIT: Duration = Duration::from_secs(1);

impl SubscriberState {
    /// Whether the subscription has its place in the log, so that whatever is published from now on is delivered.
    pub fn is_placed(&self) -> bool {
        self.position.is_placed()
    }

    /// Fixes a start from "now" where the routes have come to. It happens by itself once every publisher can be heard;
    /// call it in order to go on without some.
    pub fn place(&mut self, now: Time) {
        let was_pending = !self.is_placed();
        self.position.place(self.rights.snapshot_at, now);
        // A route that has yet to answer was asked for a time, which this member's clock may have got wrong.
        let has_no_place = |reader: &&mut RouteReader| {
            was_pending
                && reader.state != RouteState::Closed
                && !self.position.bookmarks.contains_key(&reader.route.origin())
        };
        for reader in self.readers.all.values_mut().filter(has_no_place) {
            self.changes.extend([RouteChange::Close(reader.id), RouteChange::Open(reader.id)]);
        }
    }

    /// Ends the skipping of what came before the start, if the routes have got past that.
    pub(super) fn review_start(&mut self, now: Time) {
        if self.is_placed() {
            let is_skipping = self.position.accept_from != Time::MIN;
            if is_skipping
                && self.readers.each_source(|reader| reader.has_caught_up)
                && !self.readers.may_bring_more(now, now)
            {
                self.place(now);
            }
            return;
        }
        // A batch that waits for the authority is under a policy from after the start, as far as this member knows.
        let has_all = |reader: &RouteReader| reader.has_caught_up || reader.awaits_authority();
        if self.readers.each_source(has_all) {
            let has_waited = now.distance(*self.sources_heard_at.get_or_insert(now)) >= OTHER_ROUTES_WAIT;
            let is_settled =
                |reader: &RouteReader| has_all(reader) || reader.is_down() || reader.state == RouteState::Closed;
            (has_waited || self.readers.all.values().all(is_settled)).then(|| self.place(now));
        }
    }
}
