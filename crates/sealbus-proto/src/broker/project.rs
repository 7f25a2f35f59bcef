//! Cutting events down to what one reader may see. It happens before any filter of that reader's runs.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::BatchHeader;
use sealbus_model::rate::{Thinning, tick_at};
use sealbus_model::{Event, NodeName, ParsedEvent, Rate, RoleName, Time, View, ViewId, share};

use crate::subscribe::{Notice, Received};
use crate::wire::broker::{BrokerPolicy, DeliveredEvent, Numbering};

/// The projection of one batch's events into one view. It must be given them in their order.
pub(super) struct Projector<'a> {
    policy: &'a BrokerPolicy,
    header: BatchHeader,
    view: (ViewId, &'a View),
    /// The view that the reader holds now, which decides what it calls publishers.
    present: ViewId,
    /// What the reader calls this batch's publisher, once an event has needed that.
    publisher: Option<Arc<str>>,
    foreign: Option<&'a (NodeName, BTreeSet<RoleName>)>,
    /// How many of the batch's events the reader has been granted so far.
    granted: u32,
}

/// An event as one reader may see it.
pub(super) struct ProjectedEvent<'a> {
    pub(super) event: Cow<'a, Event>,
    pub(super) sealed_at: Time,
    pub(super) original: &'a Received,
    publisher: Arc<str>,
    pub(super) order: (u64, u32),
    pub(super) numbering: Numbering,
    declared_rate: Option<Rate>,
}

impl<'a> Projector<'a> {
    pub(super) fn new(
        policy: &'a BrokerPolicy,
        header: BatchHeader,
        (present, view): (ViewId, ViewId),
        foreign: Option<&'a (NodeName, BTreeSet<RoleName>)>,
    ) -> Option<Self> {
        Some(Self {
            policy,
            header,
            view: (view, policy.views.get(&view)?),
            present,
            publisher: None,
            foreign,
            granted: 0,
        })
    }

    /// Returns what the reader may see of the event. `None` if that is nothing.
    pub(super) fn project(&mut self, original: &'a Received) -> Option<ProjectedEvent<'a>> {
        let stream = &self.policy.stream;
        let parsed = ParsedEvent::new(&original.event).in_stream(stream.rate, &self.policy.pseudonym_keys);
        let needs_share = stream.broker.is_some_and(|mode| mode.shares_per_event);
        let reader = self.foreign.map(|(name, roles)| (name, roles));
        let (id, view) = self.view;
        let event = share::apply(&original.event, view.project(&parsed)?, reader, needs_share)?;
        self.granted += 1;
        let publisher = self.publisher.get_or_insert_with(|| label(self.policy, self.present, &original.publisher));
        let is_whole = self.foreign.is_none() && view.is_full();
        Some(ProjectedEvent {
            publisher: publisher.clone(),
            event,
            sealed_at: self.header.sealed_at,
            original,
            order: (self.header.number, self.granted - 1),
            numbering: if is_whole { Numbering::Whole(original.seq) } else { Numbering::InView(id) },
            declared_rate: stream.rate,
        })
    }
}

impl ProjectedEvent<'_> {
    /// Whether a subscription at this lower rate gets the event.
    pub(super) fn is_selected_at(&self, rate: Rate) -> bool {
        let selects = |(declared, time)| Thinning::new(declared, rate).selects(tick_at(declared, time));
        self.declared_rate.zip(self.original.event.time()).is_some_and(selects)
    }

    pub(super) fn encode(&self) -> Bytes {
        let (publisher, event) = (self.publisher.clone(), self.event.clone().into_owned());
        DeliveredEvent { publisher, run: self.original.run, order: self.order, numbering: self.numbering, event }
            .encode()
    }
}

/// What a reader of this view calls the publisher.
pub(super) fn label(policy: &BrokerPolicy, view: ViewId, publisher: &Arc<str>) -> Arc<str> {
    match policy.views.get(&view).and_then(View::labelling_grant) {
        Some(grant) => policy.pseudonym_keys.label(grant, publisher).into(),
        None => publisher.clone(),
    }
}

/// The notice without its sequence numbers, which count events that the reader may not be granted.
pub(super) fn without_numbers(notice: &Notice) -> Notice {
    match notice.clone() {
        Notice::Gap { publisher, run, .. } => Notice::Gap { publisher, run, missing: None },
        Notice::CannotOpen { fault, .. } => Notice::Rejected { fault },
        other => other,
    }
}
