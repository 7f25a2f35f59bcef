//! Demand: the parts of a stream that are wanted downstream of a link. A relay prunes all else before sending.

mod reduce;

use sealbus_model::{Rate, TagPath, Time, ViewId, rate};
use serde::{Deserialize, Serialize};

use super::snapshot::{AccessInterval, CarriedReader, Withdrawal};

/// A lane that a subscriber reads: a prefix that it is granted, or one below that which its own filter names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    pub view: ViewId,
    pub granted: TagPath,
    pub path: TagPath,
}

/// The most entries that a relay asks another for, where one with a path counts twice. Past that it asks for
/// everything, which costs bandwidth and loses nothing.
const MAX_ENTRIES: usize = 1024;

/// A set of views, lanes, rates and ranges of policy versions that subscribers want. Its entries are sorted, with
/// overlapping ranges joined.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<DemandEntry>")]
pub struct Demand(Vec<DemandEntry>);

/// One view, or with `None` every view, of what was sealed under the policy versions `from..to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct DemandEntry {
    view: Option<ViewId>,
    /// The lane whose chunks and proofs are wanted, and how many of its tags are the prefix that is granted.
    #[serde(default, skip_serializing_if = "TagPath::is_empty")]
    lane: TagPath,
    #[serde(default, skip_serializing_if = "is_default")]
    granted_depth: usize,
    /// Whether the proofs of all lanes are wanted.
    #[serde(default, skip_serializing_if = "is_default")]
    has_all_lanes: bool,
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
        Self(vec![DemandEntry { has_all_lanes: true, ..DemandEntry::ALL_VIEWS }])
    }

    /// The demand of one member with these rights, which has asked for these lanes.
    ///
    /// Under policy versions later than `known_policy` it may have moved. So it is then sent every view, or if it reads
    /// lanes, those that it has now and those that it has asked for.
    pub(crate) fn of_reader(reader: &CarriedReader, asked: &[Lane], known_policy: u64, rate: Option<Rate>) -> Self {
        let later = DemandEntry { rate, from: known_policy.saturating_add(1), ..DemandEntry::ALL_VIEWS };
        let mut entries = Vec::from_iter(asked.iter().map(|lane| later.of_lane(lane)));
        let withdrawn = reader.withdrawn.iter().map(|one| (&one.interval, Some(one.withdrawal)));
        for (interval, withdrawal) in reader.intervals.iter().map(|interval| (interval, None)).chain(withdrawn) {
            // A publisher that goes on under a policy after a narrowing must not feed the reader that lost it.
            let held = DemandEntry {
                is_outline: withdrawal.is_some_and(|one| !one.is_crossing),
                whole_until: withdrawal.filter(|one| one.is_crossing).map(|one| one.at + Withdrawal::SWITCH_TIME),
                from: interval.from,
                to: interval.to.unwrap_or(u64::MAX),
                ..later
            };
            for lane in lanes_of(reader, interval, asked) {
                entries.push(held.of_lane(&lane));
                entries.extend((interval.to.is_none() && lane.path.is_empty()).then_some(later));
            }
        }
        entries.into()
    }

    /// What a relay asks another for, on behalf of all these.
    pub fn union<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        let union = Self::from(all.flat_map(|demand| demand.0.iter().copied()).collect::<Vec<_>>());
        let size: usize = union.0.iter().map(|entry| if entry.lane.is_empty() { 1 } else { 2 }).sum();
        if size > MAX_ENTRIES { Self::everything() } else { union }
    }

    /// Whether all that `other` wants is left in a stream that has been reduced to this.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|wanted| {
            let has_lane = |entry: &DemandEntry| {
                let is_same = (entry.lane, entry.granted_depth) == (wanted.lane, wanted.granted_depth);
                entry.has_all_lanes || (is_same && !wanted.has_all_lanes)
            };
            let helps = |entry: &&DemandEntry| {
                has_lane(entry) && rate::includes(entry.rate, wanted.rate) && wanted.last_whole() <= entry.last_whole()
            };
            let mut helping: Vec<&DemandEntry> = self.entries_for(wanted.view).filter(helps).collect();
            helping.sort_by_key(|entry| entry.from);
            let extend =
                |reach: u64, entry: &&DemandEntry| if entry.from <= reach { reach.max(entry.to) } else { reach };
            helping.iter().fold(wanted.from, extend) >= wanted.to
        })
    }

    /// Whether all the events of this view under this policy version are wanted.
    pub fn wants(&self, view: ViewId, policy: u64) -> bool {
        let mut whole = self.entries_for(Some(view)).filter(|entry| !entry.is_outline && entry.lane.is_empty());
        whole.any(|entry| (entry.from..entry.to).contains(&policy))
    }

    /// The views of which something is wanted, among batches up to this policy version. `None` if that may be any, or
    /// if some lane is wanted, whose proofs are in no view.
    pub(crate) fn views_up_to(&self, policy: u64) -> Option<impl Iterator<Item = ViewId>> {
        let whole_view = |entry: &DemandEntry| entry.view.filter(|_| entry.lane.is_empty());
        let mut views: Vec<_> = self.0.iter().filter(|entry| entry.from <= policy).map(whole_view).collect();
        views.dedup();
        views.into_iter().collect::<Option<Vec<_>>>().map(Vec::into_iter)
    }

    /// Each lane that is wanted, after the prefix that is granted. `None` if some whole view is.
    pub(crate) fn only_lanes(&self) -> Option<Vec<(TagPath, TagPath)>> {
        self.0.iter().map(|entry| (!entry.lane.is_empty()).then(|| (entry.granted(), entry.lane))).collect()
    }

    /// The entries that apply to every view, and then those for this one.
    fn entries_for(&self, view: Option<ViewId>) -> impl Iterator<Item = &DemandEntry> {
        let (general, particular) = self.0.split_at(self.0.partition_point(|entry| entry.view.is_none()));
        let from_view = &particular[particular.partition_point(|entry| entry.view < view)..];
        general.iter().chain(from_view.iter().take_while(move |entry| entry.view == view))
    }
}

impl DemandEntry {
    const ALL_VIEWS: Self = Self {
        view: None,
        lane: TagPath::EMPTY,
        granted_depth: 0,
        has_all_lanes: false,
        rate: None,
        is_outline: false,
        whole_until: None,
        from: 0,
        to: u64::MAX,
    };

    fn of_lane(self, lane: &Lane) -> Self {
        Self { view: Some(lane.view), lane: lane.path, granted_depth: lane.granted.depth(), ..self }
    }

    fn granted(&self) -> TagPath {
        self.lane.truncated(self.granted_depth)
    }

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
            let touches = DemandEntry { from: kept.from, to: kept.to, ..*next } == *kept && next.from <= kept.to;
            kept.to = if touches { kept.to.max(next.to) } else { kept.to };
            touches
        });
        Self(entries)
    }
}

/// The lanes to send of one interval: for each of its prefixes, those that were asked for below it, or else itself.
fn lanes_of(reader: &CarriedReader, interval: &AccessInterval, asked: &[Lane]) -> Vec<Lane> {
    let listed = reader.parts.iter().find(|(id, _)| *id == interval.part).map_or(&[][..], |(_, paths)| paths);
    let mut lanes = Vec::new();
    for &granted in if interval.part == 0 { &[TagPath::EMPTY] } else { listed } {
        let (view, before) = (interval.view, lanes.len());
        lanes.extend(
            asked.iter().filter(|one| (one.view, one.granted) == (view, granted) && granted.contains(&one.path)),
        );
        lanes.extend((lanes.len() == before).then_some(Lane { view, granted, path: granted }));
    }
    lanes
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(view: u32, from: u64, known_policy: u64, rate: &str) -> Demand {
        let (intervals, withdrawn) = (vec![AccessInterval::whole(ViewId(view), from, None)], Vec::new());
        let id = sealbus_model::NodeId::from_bytes([0; 16]);
        let reader = CarriedReader { id, until: None, intervals, withdrawn, is_owner: false, parts: Vec::new() };
        Demand::of_reader(&reader, &[], known_policy, rate.parse().ok())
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
