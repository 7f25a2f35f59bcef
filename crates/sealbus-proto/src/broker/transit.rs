//! One subscription to another domain's stream, at the subscriber's own broker.
//!
//! The owner's broker sends all that the member may see, and the filters run here. So no filter leaves its domain, and
//! no hidden field leaves the owner's.
//!
//! A driver passes the subscriber's changes and the owner's messages to [`TransitSubscription`], whose output goes into
//! an [`Outbox`].

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_model::{Filter, FilterSlot, MatchIndex, ParsedEvent};

use super::outbox::{MAX_SHAPED_BYTES, Outbox};
use crate::wire::BadMessage;
use crate::wire::broker::{BrokerRequest, ControlMessage, FilterChange, ToSubscriber, filters_fit};
use crate::wire::data::RelayError;

/// The filters of one subscription that a broker passes on to another domain's broker.
pub struct TransitSubscription {
    outbox: Outbox,
    is_shaped: bool,
    /// Whether the owner's broker has sent everything.
    has_ended: bool,
    index: MatchIndex<()>,
    /// The length of each filter's text and its slot in the index, by its number.
    filters: BTreeMap<u32, (usize, FilterSlot)>,
}

impl TransitSubscription {
    /// Takes the filters out of an opening, and returns the rest to pass on to the owner's broker.
    pub fn open(mut opening: BrokerRequest, outbox: Outbox) -> (Self, BrokerRequest) {
        let mut this = Self {
            outbox,
            is_shaped: opening.shape.is_some(),
            has_ended: false,
            index: MatchIndex::default(),
            filters: BTreeMap::new(),
        };
        this.change(
            std::mem::take(&mut opening.filters).into_iter().map(|(number, filter)| (number, Some(filter))).collect(),
        );
        (this, opening)
    }

    pub fn handle_change(&mut self, change: FilterChange) {
        self.change(change.filters);
        self.outbox.push_control(&ControlMessage::Applied { request: change.request });
    }

    /// Takes a message from the owner's broker.
    pub fn handle_message(&mut self, message: Bytes) -> Result<(), BadMessage> {
        match ToSubscriber::decode(message.clone())? {
            ToSubscriber::Event(delivered) => {
                let (event, mut is_wanted) = (ParsedEvent::new(&delivered.event), self.filters.is_empty());
                let found = |_: &()| is_wanted = true;
                if self.is_shaped {
                    self.index.scan(&event, found)
                } else {
                    self.index.find(&event, found)
                }
                is_wanted.then(|| self.outbox.offer(message));
            }
            ToSubscriber::Control(ControlMessage::Refused(refusal)) => self.outbox.refuse(refusal),
            ToSubscriber::Control(ControlMessage::Notice(_) | ControlMessage::Withdrawn(_)) => {
                self.outbox.offer(message)
            }
            ToSubscriber::Control(ControlMessage::Load(load)) => self.outbox.expect(load),
            ToSubscriber::Control(
                report @ (ControlMessage::Progress(_) | ControlMessage::CaughtUp | ControlMessage::End),
            ) => {
                self.has_ended |= report == ControlMessage::End;
                // The subscriber has long stopped reading. It goes on from its place when it is back.
                if self.outbox.report_bytes() > MAX_SHAPED_BYTES {
                    self.outbox.refuse(RelayError::Changed);
                }
                self.outbox.pass_on_report(message)
            }
            ToSubscriber::Control(ControlMessage::Applied { .. }) => return Err(BadMessage),
            ToSubscriber::Control(ControlMessage::Subscribed { .. }) => self.outbox.push(message),
        }
        Ok(())
    }

    /// Takes the loss of the link to the owner's broker. That ends the subscription, unless all has been sent.
    pub fn handle_broken(&self, refusal: RelayError) {
        if !self.has_ended {
            self.outbox.refuse(refusal);
        }
    }

    fn change(&mut self, changes: BTreeMap<u32, Option<Filter>>) {
        for (_, slot) in changes.keys().filter_map(|number| self.filters.remove(number)) {
            self.index.remove(slot);
        }
        let put = changes.into_iter().filter_map(|(number, filter)| Some((number, filter?)));
        let put: Vec<_> = put.map(|(number, filter)| (number, filter.to_string().len(), filter)).collect();
        if !filters_fit(self.filters.values().map(|kept| kept.0).chain(put.iter().map(|(_, length, _)| *length))) {
            return self.outbox.refuse(RelayError::TooMany);
        }
        for (number, length, filter) in put {
            self.filters.insert(number, (length, self.index.insert(Some(&filter), ())));
        }
    }
}
