//! Comparing what a subscriber got with what its grants, applied to the plaintext, say that it should have.

use std::borrow::Cow;
use std::collections::BTreeMap;

use sealbus_model::{Event, ParsedEvent, View};
use sealbus_proto::subscribe::{Delivery, Notice};

use crate::run_record::{AcceptedEvent, RunRecord};

/// Counts of what one subscriber got and missed. One is made only if no event was false, repeated or out of order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DeliveryStats {
    pub delivered: usize,
    /// Acknowledged events that did not arrive.
    pub missing: usize,
    /// How many of the missing events have no notice at their place in their run.
    pub unnoticed: usize,
    /// The total size of the gap notices that gave sequence numbers.
    pub counted_in_gaps: usize,
    pub loss_notices: usize,
}

/// Compares a subscriber's deliveries with what the runs published. `views` is what its grants added up to under each
/// policy version. Fails on a false, repeated or reordered event.
pub(crate) fn check_deliveries<'a>(
    runs: impl Iterator<Item = &'a RunRecord>,
    views: &BTreeMap<u64, Option<View>>,
    deliveries: &[Delivery],
) -> Result<DeliveryStats, String> {
    let mut stats = DeliveryStats::default();
    for record in runs {
        let project = |(index, AcceptedEvent { event, policy, .. }): (usize, &AcceptedEvent)| {
            let view = views.range(..=policy).next_back()?.1.as_ref()?;
            let parsed = ParsedEvent::new(event);
            view.project(&parsed)?;
            // A reader that has had a gap, and has lost a grant meanwhile, may go on by those that it has kept.
            let later = views.range(policy..).filter_map(|(_, later)| later.as_ref());
            let is_fewer = |later: &&View| later.scopes().len() < view.scopes().len();
            let kept =
                later.filter(is_fewer).filter(|later| later.scopes().iter().all(|scope| view.scopes().contains(scope)));
            let each = [view].into_iter().chain(kept).map(|view| view.project(&parsed).map(Cow::into_owned));
            Some((Vec::from_iter(each), index < record.acknowledged))
        };
        let mut expected = record.events.iter().enumerate().filter_map(project);
        let (mut is_noticed, mut has_had_gap) = (false, false);
        // The gap that told it stands for the events that only the lost grant covered.
        let mut note_missing = |forms: &[Option<Event>], is_noticed: bool, has_had_gap: bool| {
            stats.missing += 1;
            stats.unnoticed += usize::from(!(is_noticed || (has_had_gap && forms.contains(&None))));
        };
        for delivery in deliveries {
            match delivery {
                Delivery::Event(received) if received.run == record.run => {
                    let is_it = |form: &Option<Event>| form.as_ref() == Some(&received.event);
                    loop {
                        let (forms, _) =
                            expected.next().ok_or_else(|| format!("false, repeated or reordered: {received:?}"))?;
                        if is_it(&forms[0]) || (has_had_gap && forms.iter().any(is_it)) {
                            // An event that only the wider view shows proves that the reader is still in it.
                            has_had_gap &= forms.len() == 1 || forms[1..].iter().any(is_it);
                            break;
                        }
                        note_missing(&forms, is_noticed, has_had_gap);
                    }
                    is_noticed = false;
                    stats.delivered += 1;
                }
                Delivery::Notice(Notice::AccessInterrupted { .. }) => (is_noticed, has_had_gap) = (true, true),
                Delivery::Notice(Notice::Gap { run, .. }) if run.is_none_or(|run| run == record.run) => {
                    (is_noticed, has_had_gap) = (true, true)
                }
                Delivery::Notice(Notice::CannotOpen { run, .. } | Notice::PublisherSilent { run, .. }) => {
                    is_noticed |= *run == record.run
                }
                _ => {}
            }
        }
        let owed = expected.filter(|(_, is_acknowledged)| *is_acknowledged);
        owed.for_each(|(forms, _)| note_missing(&forms, is_noticed, has_had_gap));
    }
    let mut events = 0;
    for delivery in deliveries {
        match delivery {
            Delivery::Event(_) => events += 1,
            Delivery::Notice(notice) => stats.loss_notices += usize::from(notice.is_loss()),
        }
        if let Delivery::Notice(Notice::Gap { missing: Some(range), .. }) = delivery {
            stats.counted_in_gaps += (range.end - range.start) as usize;
        }
    }
    if events == stats.delivered { Ok(stats) } else { Err("an event came from a run that no one began".into()) }
}
