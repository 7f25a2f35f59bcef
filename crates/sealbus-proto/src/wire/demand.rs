//! Demand: the parts of a stream that are wanted downstream of a link. A relay prunes all else before sending.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchKind, ChunkHeader, Keep};
use sealbus_model::{Rate, Time, ViewId, rate};
use serde::{Deserialize, Serialize};

use super::snapshot::{AccessInterval, Withdrawal, WithdrawnInterval};

/// The most entries in a demand. A larger one becomes a demand for everything, which costs bandwidth and loses nothing.
const MAX_ENTRIES: usize = 1024;

/// A set of views, rates and ranges of policy versions that subscribers want. Its entries are sorted, with overlapping
/// ranges joined.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<DemandEntry>")]
pub struct Demand(Vec<DemandEntry>);

/// One view, or with `None` every view, of what was sealed under the policy versions `from..to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct DemandEntry {
    view: Option<ViewId>,
    rate: Option<Rate>,
    /// Whether only the headers of the chunks are wanted.
    #[serde(default)]
    is_outline: bool,
    /// Of batches that were stored after this, only the headers are wanted. `None` for no such time.
    #[serde(default)]
    whole_until: Option<Time>,
    from: u64,
    to: u64,
}

impl Demand {
    pub fn everything() -> Self {
        Self(vec![DemandEntry { view: None, rate: None, is_outline: false, whole_until: None, from: 0, to: u64::MAX }])
    }

    /// The demand of one member with these rights. It includes every view under policy versions later than
    /// `known_policy`, since the member may have moved to any.
    pub(crate) fn of_reader(
        intervals: &[AccessInterval],
        withdrawn: &[WithdrawnInterval],
        known_policy: u64,
        rate: Option<Rate>,
    ) -> Self {
        let unknown = known_policy.saturating_add(1);
        // A publisher that goes on under a policy after a narrowing must not feed the reader that lost it.
        let held = |(interval, withdrawal): (&AccessInterval, Option<Withdrawal>)| DemandEntry {
            view: Some(interval.view),
            rate,
            is_outline: withdrawal.is_some_and(|one| !one.is_crossing),
            whole_until: withdrawal.filter(|one| one.is_crossing).map(|one| one.at + Withdrawal::SWITCH_TIME),
            from: interval.from,
            to: interval.to.unwrap_or(unknown),
        };
        let withdrawn = withdrawn.iter().map(|one| (&one.interval, Some(one.withdrawal)));
        let later = DemandEntry { view: None, rate, is_outline: false, whole_until: None, from: unknown, to: u64::MAX };
        intervals
            .iter()
            .map(|interval| (interval, None))
            .chain(withdrawn)
            .map(held)
            .chain([later])
            .collect::<Vec<_>>()
            .into()
    }

    pub fn union<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.flat_map(|demand| demand.0.iter().copied()).collect::<Vec<_>>().into()
    }

    /// Whether all that `other` wants is left in a stream that has been reduced to this.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|wanted| {
            let helps = |entry: &&DemandEntry| {
                rate::includes(entry.rate, wanted.rate) && wanted.last_whole() <= entry.last_whole()
            };
            let mut helping: Vec<&DemandEntry> = self.entries_for(wanted.view).filter(helps).collect();
            helping.sort_by_key(|entry| entry.from);
            let extend =
                |reach: u64, entry: &&DemandEntry| if entry.from <= reach { reach.max(entry.to) } else { reach };
            helping.iter().fold(wanted.from, extend) >= wanted.to
        })
    }

    /// Whether the events of this view under this policy version are wanted.
    pub fn wants(&self, view: ViewId, policy: u64) -> bool {
        self.entries_for(Some(view)).any(|entry| !entry.is_outline && (entry.from..entry.to).contains(&policy))
    }

    /// The views of which something is wanted, among batches up to this policy version. `None` if that may be any.
    pub(crate) fn views_up_to(&self, policy: u64) -> Option<impl Iterator<Item = ViewId>> {
        let mut views: Vec<_> = self.0.iter().filter(|entry| entry.from <= policy).map(|entry| entry.view).collect();
        views.dedup();
        views.into_iter().collect::<Option<Vec<_>>>().map(Vec::into_iter)
    }

    /// Prunes a batch to what is wanted. `None` if it has nothing that is. This only saves bandwidth: keys keep views
    /// apart.
    pub fn reduce(&self, batch: &Batch, stored_at: Time) -> Option<Bytes> {
        let header = batch.header();
        let previous = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        let keep = |chunk: &ChunkHeader| {
            let applies =
                |entry: &&DemandEntry| [header.policy, previous].iter().any(|at| (entry.from..entry.to).contains(at));
            let needed = |entry: &DemandEntry| match (chunk.ticks, entry.rate) {
                _ if entry.last_whole() < Some(stored_at) && chunk.count > 0 => Keep::Header,
                (Some(ticks), Some(rate)) if chunk.count > 0 => ticks.needed_at(rate),
                _ => Keep::All,
            };
            self.entries_for(Some(chunk.view)).filter(applies).map(needed).max().unwrap_or(Keep::Nothing)
        };
        batch.chunks().any(|chunk| keep(chunk.header()) != Keep::Nothing).then(|| batch.reduced(keep))
    }

    /// The entries that apply to every view, and then those for this one.
    fn entries_for(&self, view: Option<ViewId>) -> impl Iterator<Item = &DemandEntry> {
        let (general, particular) = self.0.split_at(self.0.partition_point(|entry| entry.view.is_none()));
        let from_view = &particular[particular.partition_point(|entry| entry.view < view)..];
        general.iter().chain(from_view.iter().take_while(move |entry| entry.view == view))
    }
}

impl DemandEntry {
    /// The last time of storing at which a batch is wanted whole. `None` if none is.
    fn last_whole(&self) -> Option<Time> {
        (!self.is_outline).then(|| self.whole_until.unwrap_or(Time::MAX))
    }
}

impl From<Vec<DemandEntry>> for Demand {
    fn from(mut entries: Vec<DemandEntry>) -> Self {
        entries.retain(|entry| entry.from < entry.to);
        entries.sort_unstable();
        entries.dedup_by(|next, kept| {
            let touches = (next.view, next.rate, next.last_whole()) == (kept.view, kept.rate, kept.last_whole())
                && next.from <= kept.to;
            kept.to = if touches { kept.to.max(next.to) } else { kept.to };
            touches
        });
        if entries.len() > MAX_ENTRIES { Self::everything() } else { Self(entries) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(view: u32, from: u64, known_policy: u64, rate: &str) -> Demand {
        Demand::of_reader(
            &[AccessInterval { view: ViewId(view), from, to: None }],
            &[],
            known_policy,
            rate.parse().ok(),
        )
    }

    #[test]
    fn a_demand_covers_only_what_it_leaves_in_the_stream() {
        let demand = reader(1, 3, 5, "30");
        assert!(demand.covers(&reader(1, 4, 5, "10")) && demand.covers(&reader(2, 6, 7, "30")));
        let others = [
            reader(1, 2, 5, "30"),
            reader(2, 3, 5, "30"),
            reader(1, 3, 4, "30"),
            reader(1, 3, 5, "20"),
            reader(1, 3, 5, ""),
        ];
        assert!(others.iter().all(|other| !demand.covers(other)));
        let union = Demand::union(others.iter());
        assert!(others.iter().all(|other| union.covers(other) && Demand::everything().covers(other)));
        assert_eq!(crate::wire::decode(&crate::wire::encode(&union)), Ok(union));
    }
}
