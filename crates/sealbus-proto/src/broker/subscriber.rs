//! A subscriber's side of broker mode. It trusts the broker, and only drops what a reconnection brings again.
//!
//! A driver sends [`BrokerSubscriber::place`] in each opening (a `BrokerRequest`), and passes each of the broker's
//! messages to [`BrokerSubscriber::handle`], which returns what to deliver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use sealbus_model::{Domain, NodeName, RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

use crate::subscribe::{Delivery, Notice, Position, Received};
use crate::wire::BadMessage;
use crate::wire::broker::{BrokerPosition, ControlMessage, Numbering, ToSubscriber, WithdrawnBatch};
use crate::wire::notice::StoredNotice;
use crate::wire::snapshot::{ListedRun, ReadRights};
use crate::wire::stored::Stored;

/// The most runs in `delivered`, past which those that the place has forgotten are dropped. A broker could otherwise
/// add runs for ever.
const MAX_RUNS: usize = 65_536;

/// The state of a subscription to a broker. A durable subscription saves it as its position.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerSubscriber {
    place: BrokerPosition,
    /// For each run, the order of the last event that was delivered, and the number of the next.
    delivered: BTreeMap<RunId, ((u64, u32), u64)>,
    /// For each run, the view of the last event that was delivered.
    #[serde(default)]
    views: BTreeMap<RunId, ViewId>,
    /// The notices from `review` that `next_notice` has yet to return.
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    unreported: VecDeque<StoredNotice>,
    /// The policy version of the last narrowing that it has reported.
    #[serde(skip)]
    #[serde(rename = "told_of_narrowing")]
    reported_narrowing: Option<u64>,
}

impl Stored for BrokerSubscriber {
    const KIND: [u8; 4] = *b"folw";
    const VERSION: u16 = 2;
}

impl BrokerSubscriber {
    pub fn new(start: Position) -> Self {
        Self {
            place: BrokerPosition::new(start),
            delivered: BTreeMap::new(),
            views: BTreeMap::new(),
            unreported: VecDeque::new(),
            reported_narrowing: None,
        }
    }

    /// Where to ask the broker to go on from. It may lie before events that have been delivered.
    pub fn place(&self) -> &BrokerPosition {
        &self.place
    }

    /// Applies the messages up to the one that gives a start from "now" its place, and returns whether it has one. The
    /// others stay in `pending`. On a shaped connection they may include events that have overtaken that message.
    pub fn take_place(&mut self, pending: &mut VecDeque<ToSubscriber>) -> bool {
        let mut kept = VecDeque::new();
        while let Some(message) = pending.pop_front_if(|_| !self.place.is_placed()) {
            match message {
                ToSubscriber::Control(ControlMessage::Progress(progress)) => _ = self.place.apply(progress),
                // The new connection has a later "now", and would leave a hole after the events of the last.
                ToSubscriber::Control(ControlMessage::Subscribed { .. }) => {
                    kept.retain(|one| matches!(one, ToSubscriber::Control(ControlMessage::Notice(_))))
                }
                other => kept.push_back(other),
            }
        }
        kept.into_iter().rev().for_each(|message| pending.push_front(message));
        self.place.is_placed()
    }

    /// Makes notices for the runs that ended before `due`, and of which the broker has said nothing. The broker's own
    /// list of runs comes through its host, which can withhold it. `has_all` says that the broker has claimed to have
    /// sent all.
    pub fn review(&mut self, rights: &ReadRights, home: &Domain, due: Time, has_all: bool) {
        let notice = |listed: &ListedRun| {
            let is_owed = listed.ended_at.is_some_and(|at| at < due) && self.place.lacks(listed);
            let signer = rights.signers.iter().find(|signer| is_owed && signer.id == listed.publisher.node)?;
            let (publisher, run) = (signer.name.seen_from(home).into(), listed.run);
            self.place.note_absent(listed, has_all).then_some(match has_all {
                true => Notice::Gap { publisher: Some(publisher), run: Some(run), missing: None },
                false => Notice::PublisherSilent { publisher, run, last_heard: None },
            })
        };
        self.unreported.extend(rights.runs.iter().filter_map(notice).map(StoredNotice));
    }

    /// Returns the next notice that `review` has made.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.unreported.pop_front().map(|kept| kept.0)
    }

    /// Takes a message from the broker, and returns what to deliver, if anything. `owner` is the stream's domain, from
    /// which the broker names publishers, and `home` is this member's.
    pub fn handle(
        &mut self,
        message: ToSubscriber,
        owner: &Domain,
        home: &Domain,
    ) -> Result<Option<Delivery>, BadMessage> {
        // Parsing also keeps out of a terminal whatever is not a name.
        let rename = |publisher: &mut Arc<str>| {
            NodeName::parse_in(publisher, owner)
                .map(|name| *publisher = name.seen_from(home).into())
                .map_err(|_| BadMessage)
        };
        match message {
            ToSubscriber::Event(mut one) => {
                let last = self.delivered.get(&one.run).copied();
                let view = one.numbering.view();
                let seq = if let Numbering::Whole(seq) = one.numbering { Some(seq) } else { None };
                if let Some(((batch, index), next)) = last.filter(|((batch, _), _)| *batch == one.order.0)
                    && index < u32::MAX
                    && self.views.get(&one.run).is_some_and(|earlier| *earlier != view)
                {
                    // The batch has come again in another view, whose event indexes say nothing of what was delivered.
                    self.delivered.insert(one.run, ((batch, u32::MAX), next));
                    return Ok(Some(Delivery::Notice(Notice::AccessInterrupted {})));
                }
                if last.is_some_and(|(order, _)| one.order <= order) {
                    return Ok(None);
                }
                if last.is_none() && self.delivered.len() >= MAX_RUNS {
                    self.delivered.retain(|run, _| self.place.remembers(*run));
                    self.views.retain(|run, _| self.place.remembers(*run));
                }
                rename(&mut one.publisher)?;
                self.place.note_event(&one);
                let (order, seq) =
                    (seq.is_none().then_some(one.order), seq.or(last.map(|(_, next)| next)).unwrap_or(0));
                self.delivered.insert(one.run, (one.order, seq.saturating_add(1)));
                self.views.insert(one.run, view);
                let (publisher, run, event) = (one.publisher, one.run, one.event);
                Ok(Some(Delivery::Event(Received { publisher, run, seq, event, view, order, number: seq })))
            }
            ToSubscriber::Control(ControlMessage::Notice(mut notice)) => {
                match &mut notice {
                    Notice::Gap { missing: Some(range), .. } | Notice::CannotOpen { events: range, .. }
                        if range.is_empty() =>
                    {
                        Err(BadMessage)
                    }
                    Notice::PathFaulty { .. } => Err(BadMessage),
                    other => other.publisher_mut().map_or(Ok(()), rename),
                }?;
                // The broker's gap begins at the place, and events beyond that may have been delivered.
                if let Notice::Gap { run: Some(run), missing: Some(missing), .. } = &mut notice
                    && let Some((_, next)) =
                        self.delivered.get(run).filter(|_| self.views.get(run) == Some(&ViewId::FULL))
                {
                    missing.start = missing.start.max(*next);
                    if missing.is_empty() {
                        return Ok(None);
                    }
                }
                Ok(Some(Delivery::Notice(notice)))
            }
            ToSubscriber::Control(ControlMessage::Progress(progress)) => {
                let (forgotten, may_skip) = self.place.apply(progress);
                forgotten.iter().for_each(|run| _ = (self.delivered.remove(run), self.views.remove(run)));
                Ok(may_skip.then_some(Delivery::Notice(Notice::Gap { publisher: None, run: None, missing: None })))
            }
            ToSubscriber::Control(ControlMessage::Withdrawn(batch)) => {
                Ok(self.skip_withdrawn(batch).map(Delivery::Notice))
            }
            ToSubscriber::Control(_) => Ok(None),
        }
    }

    /// Handles a batch in a withdrawn view. If it was delivered whole, it is not wanted again in another view.
    /// Otherwise it may be a loss, and this returns the notice.
    fn skip_withdrawn(&mut self, batch: WithdrawnBatch) -> Option<Notice> {
        let is_same_view = self.views.get(&batch.run) == Some(&batch.view);
        if let Some(((number, index), _)) = self.delivered.get_mut(&batch.run) {
            if *number == batch.last.0 && is_same_view && *index >= batch.last.1 {
                *index = u32::MAX;
            }
            if (*number, *index) >= (batch.last.0, u32::MAX) {
                return None;
            }
        }
        let policy = batch.lost_to?;
        (self.reported_narrowing.replace(policy) != Some(policy)).then_some(Notice::AccessInterrupted {})
    }
}
