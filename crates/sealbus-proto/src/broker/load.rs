//! The most that one step of a scan can add to any subscription's outbox, whatever its grant and its filters.

use sealbus_crypto::batch::{Batch, Payload};
use sealbus_model::Event;

use super::project::Projector;
use super::scan::ScanOutput;
use crate::subscribe::{Delivery, Received};
use crate::wire::broker::{BrokerPolicy, ControlMessage, Load};

/// What a message adds to an event, but for its publisher's name.
const EVENT_HEAD_BYTES: usize = 42;
/// The room for a label in place of a publisher's name.
const LABEL_BYTES: usize = 32;
/// The room for one message about a withdrawn view.
const WITHDRAWN_BYTES: usize = 128;
/// The least that the largest message is taken to be. It is rounded up, so that it says little of an event's length.
const LEAST_LARGEST: u32 = 4096;

/// The load of `output`. `withdrawn` is the most withdrawn intervals that any reader has.
///
/// It follows from the sealed batch, whose size the host knows anyway, unless pseudonyms or a module that compresses
/// make the events larger than that.
pub(super) fn worst_case(policy: &BrokerPolicy, withdrawn: usize, output: &ScanOutput) -> Load {
    let (mut events, mut notices) = (Vec::<&Received>::new(), Load::default());
    for delivery in &output.deliveries {
        match delivery {
            Delivery::Event(received) => events.push(received),
            Delivery::Notice(notice) => {
                notices = notices.and(Load::of(ControlMessage::Notice(notice.clone()).encode().len() + LABEL_BYTES));
            }
        }
    }
    let head = EVENT_HEAD_BYTES + events.first().map_or(0, |one| one.publisher.len()).max(LABEL_BYTES);
    let add = |sum: Load, event: &Event| {
        let mut payload = Payload::default();
        payload.push(event);
        sum.and(Load::of(head + payload.size()))
    };
    let mut most = events.iter().fold(Load::default(), |sum, one| add(sum, &one.event));
    let enlarging = policy.views.iter().filter(|(_, view)| view.scopes().iter().any(|one| one.pseudonyms.is_some()));
    for mut projector in enlarging.filter_map(|(id, _)| Projector::new(policy, output.header?, (*id, *id), None)) {
        let projected = events.iter().filter_map(|one| projector.project(one));
        most = most.or(projected.fold(Load::default(), |sum, one| add(sum, &one.event)));
    }
    if let Some(batch) = output.sealed.clone().and_then(|sealed| Batch::decode(sealed).ok()) {
        let count = batch.chunks().fold(0_usize, |count, chunk| count.saturating_add(chunk.header().count as usize));
        let sealed = Load::of(count.saturating_mul(head).saturating_add(batch.encoded().len()));
        most.bytes = most.bytes.max(if count > 0 { sealed.bytes } else { 0 });
    }
    let narrowings = if most.bytes > 0 { withdrawn * WITHDRAWN_BYTES } else { 0 };
    let Load { bytes, largest } = most.and(notices).and(Load::of(narrowings));
    Load { bytes, largest: if bytes > 0 { largest.max(LEAST_LARGEST).next_power_of_two() } else { 0 } }
}
