//! Comparing what a subscriber got with what its grants, applied to the plaintext, say that it should have.

use std::collections::BTreeMap;

use sealbus_model::{Event, Parsed, View};
use sealbus_proto::subscribe::{Delivery, Notice};

use crate::member::RunRecord;

/// What one subscriber got. Making one has already checked that it got nothing false, repeated or out of order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub delivered: usize,
    /// Acknowledged events that did not arrive.
    pub missing: usize,
    /// Those among them, counted again, at whose place in their run no notice stands.
    pub unnoticed: usize,
    /// The sum of the gaps that gave their sequence numbers.
    pub counted_in_gaps: usize,
    pub loss_notices: usize,
}

/// `views` is what the subscriber's grants added up to under each policy version.
pub(crate) fn judge<'a>(
    runs: impl Iterator<Item = &'a RunRecord>,
    views: &BTreeMap<u64, Option<View>>,
    deliveries: &[Delivery],
) -> Result<Verdict, String> {
    let mut verdict = Verdict::default();
    for record in runs {
        let project = |(index, (event, policy)): (usize, &(Event, u64))| {
            let view = views.range(..=policy).next_back()?.1.as_ref()?;
            Some((view.project(&Parsed::new(event))?.into_owned(), index < record.acknowledged))
        };
        let mut expected = record.events.iter().enumerate().filter_map(project);
        let mut is_noticed = false;
        let mut note_missing = |missing: usize, is_noticed: bool| {
            verdict.missing += missing;
            verdict.unnoticed += if is_noticed { 0 } else { missing };
        };
        for delivery in deliveries {
            match delivery {
                Delivery::Event(received) if received.run == record.run => {
                    let mut skipped = 0;
                    let mut next = expected.by_ref().inspect(|_| skipped += 1);
                    next.find(|(event, _)| *event == received.event)
                        .ok_or_else(|| format!("false, repeated or reordered: {received:?}"))?;
                    note_missing(skipped - 1, std::mem::take(&mut is_noticed));
                    verdict.delivered += 1;
                }
                Delivery::Notice(Notice::AccessInterrupted { .. }) => is_noticed = true,
                Delivery::Notice(Notice::Gap { run, .. }) => is_noticed |= run.is_none_or(|run| run == record.run),
                Delivery::Notice(Notice::CannotOpen { run, .. } | Notice::PublisherSilent { run, .. }) => {
                    is_noticed |= *run == record.run
                }
                _ => {}
            }
        }
        note_missing(expected.filter(|(_, is_acknowledged)| *is_acknowledged).count(), is_noticed);
    }
    let mut events = 0;
    for delivery in deliveries {
        match delivery {
            Delivery::Event(_) => events += 1,
            Delivery::Notice(notice) => verdict.loss_notices += usize::from(notice.is_loss()),
        }
        if let Delivery::Notice(Notice::Gap { missing: Some(range), .. }) = delivery {
            verdict.counted_in_gaps += (range.end - range.start) as usize;
        }
    }
    if events == verdict.delivered { Ok(verdict) } else { Err("an event came from a run that no one began".into()) }
}
