//! Cutting events down to what one reader may see. It happens before any filter of that reader's runs.

use std::borrow::Cow;
use std::collections::BTreeSet;

use bytes::Bytes;
use sealbus_crypto::batch::BatchHeader;
use sealbus_model::rate::{Thinning, tick_at};
use sealbus_model::{Event, NodeName, Parsed, Rate, RoleName, Time, View, ViewId, share};

use crate::subscribe::{Notice, Received};
use crate::wire::broker::{Delivered, Mandate};

/// For the events of one batch, in their order.
pub(super) struct Transformer<'a> {
    mandate: &'a Mandate,
    header: BatchHeader,
    view: &'a View,
    foreign: Option<&'a (NodeName, BTreeSet<RoleName>)>,
    granted: u32,
}

pub(super) struct Granted<'a> {
    pub(super) event: Cow<'a, Event>,
    pub(super) sealed_at: Time,
    original: &'a Received,
    order: (u64, u32),
    is_from_whole_run: bool,
    declared_rate: Option<Rate>,
}

impl<'a> Transformer<'a> {
    pub(super) fn new(
        mandate: &'a Mandate,
        header: BatchHeader,
        view: ViewId,
        foreign: Option<&'a (NodeName, BTreeSet<RoleName>)>,
    ) -> Option<Self> {
        Some(Self { mandate, header, view: mandate.views.get(&view)?, foreign, granted: 0 })
    }

    pub(super) fn project(&mut self, original: &'a Received) -> Option<Granted<'a>> {
        let stream = &self.mandate.stream;
        let parsed = Parsed::new(&original.event).in_stream(stream.rate, &self.mandate.pseudonym_keys);
        let needs_share = stream.broker.is_some_and(|mode| mode.shares_per_event);
        let reader = self.foreign.map(|(name, roles)| (name, roles));
        let event = share::apply(&original.event, self.view.project(&parsed)?, reader, needs_share)?;
        self.granted += 1;
        Some(Granted {
            event,
            sealed_at: self.header.sealed_at,
            original,
            order: (self.header.number, self.granted - 1),
            is_from_whole_run: self.foreign.is_none() && self.view.is_full(),
            declared_rate: stream.rate,
        })
    }
}

impl Granted<'_> {
    pub(super) fn is_selected_at(&self, rate: Rate) -> bool {
        let selects = |(declared, time)| Thinning::new(declared, rate).selects(tick_at(declared, time));
        self.declared_rate.zip(self.original.event.time()).is_some_and(selects)
    }

    pub(super) fn encode(&self) -> Bytes {
        let Received { publisher, run, seq, .. } = self.original;
        let (seq, event) = (self.is_from_whole_run.then_some(*seq), self.event.clone().into_owned());
        Delivered { publisher: publisher.clone(), run: *run, order: self.order, seq, event }.encode()
    }
}

/// Without the numbers, which count events that the reader may not be granted.
pub(super) fn blurred(notice: &Notice) -> Notice {
    match notice.clone() {
        Notice::Gap { publisher, run, .. } => Notice::Gap { publisher, run, missing: None },
        Notice::CannotOpen { fault, .. } => Notice::Rejected { fault },
        other => other,
    }
}
