//! The check of one subscriber's deliveries against the promises.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sealbus_model::RunId;
use sealbus_proto::subscribe::{Delivery, Notice};

use super::model::{Model, ModelFilter, Published};
use super::report::StormReport;

/// What a subscriber can expect after the faults so far, from strongest to weakest. At every level it gets only what
/// was published, granted and asked for, once and in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Guarantee {
    /// All that it is owed, and no notice of loss.
    CompleteWithoutNotices,
    /// All that it is owed.
    Complete,
    /// A notice wherever something is missing.
    LossReported,
    /// Nothing beyond what holds at every level, as when it has lost its grant.
    SafetyOnly,
}

/// One subscriber's deliveries, with all that is needed to check them.
pub(super) struct DeliveryCheck<'a> {
    pub(super) member: &'a str,
    pub(super) filter: &'a ModelFilter,
    pub(super) deliveries: &'a [Delivery],
    pub(super) guarantee: Guarantee,
    /// The ids that were published while it was subscribed.
    pub(super) span: Range<usize>,
    /// Whether order holds only within a cell, and a notice may come at any place, as in a mesh.
    pub(super) is_by_cell: bool,
    /// Whether it subscribed after the last change of its grants, and so is owed nothing that they took back.
    pub(super) is_late: bool,
}

impl DeliveryCheck<'_> {
    /// Checks the deliveries, adds their counts to the report, and returns the ids that were delivered.
    pub(super) fn check(&self, model: &Model, report: &mut StormReport) -> Result<BTreeSet<usize>, String> {
        let mut check = || {
            let places = self.check_events(model)?;
            report.missing += self.check_losses(model, &places)?;
            report.delivered += places.len();
            Ok(places.into_keys().collect())
        };
        check().map_err(|failure: String| {
            let notices = self.deliveries.iter().enumerate().filter(|(_, one)| matches!(one, Delivery::Notice(_)));
            format!("{:?}\n{} ({:?}): {failure}", notices.collect::<Vec<_>>(), self.member, self.guarantee)
        })
    }

    /// The key of the sequence within which an event must be in order.
    fn sequence(&self, published: &Published) -> (RunId, u8) {
        (published.run, if self.is_by_cell { published.reading.kv } else { 0 })
    }

    /// Checks that each event is permitted and in order. Returns each id's index among the deliveries.
    fn check_events(&self, model: &Model) -> Result<BTreeMap<usize, usize>, String> {
        let (mut places, mut last_ids) = (BTreeMap::new(), BTreeMap::new());
        for (place, delivery) in self.deliveries.iter().enumerate() {
            match delivery {
                Delivery::Event(received) => {
                    let published = model.identify(self.member, self.filter, &received.event)?;
                    let id = published.reading.id;
                    if received.run != published.run {
                        return Err(format!("event {id} came as another run's"));
                    } else if last_ids.insert(self.sequence(published), id) >= Some(id) {
                        return Err(format!("event {id} was repeated or out of order"));
                    }
                    places.insert(id, place);
                }
                Delivery::Notice(notice) if self.reports_narrowing(model, notice) => {}
                Delivery::Notice(notice) if notice.is_loss() && self.guarantee == Guarantee::CompleteWithoutNotices => {
                    return Err(format!("a false alarm: {notice}"));
                }
                Delivery::Notice(_) => {}
            }
        }
        Ok(places)
    }

    /// Whether a notice is about events that a narrowing took back. It is a gap if the relay heard of that first.
    fn reports_narrowing(&self, model: &Model, notice: &Notice) -> bool {
        match notice {
            Notice::AccessInterrupted { .. } => model.was_narrowed(self.member),
            Notice::Gap { run: Some(run), .. } => {
                model.published.iter().any(|one| one.run == *run && model.is_withdrawn(self.member, one))
            }
            _ => false,
        }
    }

    /// Checks that the guarantee allows each missing event, and returns how many there are.
    fn check_losses(&self, model: &Model, places: &BTreeMap<usize, usize>) -> Result<usize, String> {
        let is_missing = |one: &&Published| {
            let is_due = one.is_owed && self.guarantee != Guarantee::SafetyOnly && self.span.contains(&one.reading.id);
            is_due
                && !model.is_erased(&one.reading)
                && !places.contains_key(&one.reading.id)
                && model.projections(self.member, self.filter, one).iter().all(Option::is_some)
        };
        let missing: Vec<&Published> = model.published.iter().filter(is_missing).collect();
        let is_told = self
            .deliveries
            .iter()
            .any(|one| matches!(one, Delivery::Notice(notice) if self.reports_narrowing(model, notice)));
        for lost in &missing {
            // A mesh has no backlog that a narrowing could take back.
            let is_excused = is_told || self.is_late || model.is_outside_narrower_view(self.member, self.filter, lost);
            if !self.is_by_cell && model.is_withdrawn(self.member, lost) && is_excused {
                continue;
            }
            let place = |(id, place): (&usize, &usize)| (model.published[*id].run == lost.run).then_some(*place);
            let before = places.range(..lost.reading.id).rev().find_map(place);
            let after = places.range(lost.reading.id..).find_map(place);
            let between = match self.is_by_cell {
                true => self.deliveries,
                false => &self.deliveries[before.unwrap_or(0)..after.unwrap_or(self.deliveries.len())],
            };

            if self.guarantee < Guarantee::LossReported {
                return Err(format!("{lost:?} was lost"));
            } else if !between.iter().any(|delivery| reports_loss(delivery, lost.run)) {
                return Err(format!("{lost:?} was lost with no notice between deliveries {before:?} and {after:?}"));
            }
        }
        Ok(missing.len())
    }
}

/// Whether a delivery is a notice that covers a loss in this run.
fn reports_loss(delivery: &Delivery, lost: RunId) -> bool {
    match delivery {
        Delivery::Notice(Notice::AccessInterrupted { .. }) => true,
        Delivery::Notice(Notice::Gap { run, .. }) => run.is_none_or(|run| run == lost),
        Delivery::Notice(
            Notice::CannotOpen { run, .. } | Notice::PublisherSilent { run, .. } | Notice::PublisherRevoked { run, .. },
        ) => *run == lost,
        _ => false,
    }
}
