//! Who should see what. It shares no code with the filters, projections and views that it is there to check.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use fastrand::Rng;
use sealbus_model::{Event, RunId, Scope};

use super::choices::pick;

/// Every event has this in it.
const MARKER: &str = "in the clear";
const FIELDS: [&str; 5] = ["id", "kv", "site", "at", "note"];
const SITES: [&[&str]; 5] = [&["north"], &["south"], &["north"], &["north", "south"], &["north", "north"]];
pub(super) const KV: Range<u8> = 0..4;
/// Of one day, in UTC.
const HOURS: Range<u8> = 6..10;

/// Which of `FIELDS`, and last whether the time.
type Shown = [bool; 6];
const ALL: Shown = [true; 6];

/// A filter.
#[derive(Debug, Clone, Default)]
pub(super) struct Rows {
    pub(super) kv: Option<Range<u8>>,
    /// A site, and whether the reading must have it or must not.
    site: Option<(&'static str, bool)>,
    from_hour: Option<u8>,
}

/// A grant to subscribe.
#[derive(Debug, Clone)]
pub(super) struct Limit {
    pub(super) rows: Rows,
    shown: Shown,
}

#[derive(Debug)]
pub(super) struct Reading {
    pub(super) id: usize,
    pub(super) kv: u8,
    is_kv_text: bool,
    /// Several are written as an array.
    sites: &'static [&'static str],
    hour: u8,
    /// Of the zone in which the hour is written.
    offset: i8,
}

/// All that a subscriber learns of an event: its content, and whether its time.
pub(super) type Sight = (String, bool);

#[derive(Debug)]
pub(super) struct Published {
    pub(super) reading: Reading,
    pub(super) run: RunId,
    /// The grants of any of these policy versions may have been applied to it.
    pub(super) policies: RangeInclusive<u64>,
    /// It was acknowledged while its publisher had a grant.
    pub(super) is_owed: bool,
}

#[derive(Default)]
pub(super) struct Model {
    /// By id.
    pub(super) published: Vec<Published>,
    /// Each member's, from each policy version on.
    grants: BTreeMap<String, BTreeMap<u64, Vec<Limit>>>,
}

impl Rows {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let low = rng.u8(KV);
        Self {
            kv: (rng.u8(..3) == 0).then(|| low..rng.u8(low..KV.end) + 1),
            site: (rng.u8(..3) == 0).then(|| (pick(rng, &["north", "south"]), rng.bool())),
            from_hour: (rng.u8(..4) == 0).then(|| rng.u8(HOURS)),
        }
    }

    pub(super) fn text(&self) -> String {
        let kv = self.kv.as_ref().map(|kv| format!("kv >= {} AND kv < {}", kv.start, kv.end));
        let site = self.site.map(|(site, has)| format!("site {} '{site}'", if has { "=" } else { "NOT LIKE" }));
        let hour = self.from_hour.map(|hour| format!("at >= '2024-03-01T{hour:02}:00:00Z'"));
        kv.into_iter().chain(site).chain(hour).collect::<Vec<_>>().join(" AND ")
    }

    /// A test of a field that is not shown fails.
    fn admit(&self, reading: &Reading, [_, shows_kv, shows_site, shows_hour, ..]: Shown) -> bool {
        self.kv.as_ref().is_none_or(|kv| shows_kv && kv.contains(&reading.kv))
            && self.site.is_none_or(|(site, has)| shows_site && reading.sites.contains(&site) == has)
            && self.from_hour.is_none_or(|hour| shows_hour && reading.hour >= hour)
    }

    fn include(&self, other: &Self) -> bool {
        let has_range =
            |own: &Range<u8>| other.kv.as_ref().is_some_and(|kv| own.start <= kv.start && kv.end <= own.end);
        self.kv.as_ref().is_none_or(has_range)
            && self.site.is_none_or(|site| other.site == Some(site))
            && self.from_hour <= other.from_hour
    }
}

impl Limit {
    pub(super) fn none() -> Self {
        Self { rows: Rows::default(), shown: ALL }
    }

    /// Each shows the id, by which deliveries are known.
    pub(super) fn random(rng: &mut Rng) -> Self {
        let shown = if rng.bool() { ALL } else { [true, rng.bool(), rng.bool(), rng.bool(), rng.bool(), false] };
        Self { rows: Rows::random(rng), shown }
    }

    /// One that a mesh indexed on `kv` can express.
    pub(super) fn indexable(rng: &mut Rng) -> Self {
        let mut limit = Self::random(rng);
        (limit.rows.site, limit.rows.from_hour, limit.shown[1]) = (None, None, true);
        limit
    }

    pub(super) fn scope(&self) -> Scope {
        let listed = FIELDS.iter().zip(self.shown).filter(|(_, is_shown)| *is_shown && self.shown != ALL);
        crate::scope(&self.rows.text(), &listed.map(|(name, _)| *name).collect::<Vec<_>>().join(","))
    }

    fn includes(&self, other: &Self) -> bool {
        self.rows.include(&other.rows) && self.shown.iter().zip(other.shown).all(|(own, other)| *own || !other)
    }
}

fn include(wide: &[Limit], narrow: &[Limit]) -> bool {
    narrow.iter().all(|limit| wide.iter().any(|own| own.includes(limit)))
}

impl Reading {
    pub(super) fn event(&self) -> Event {
        Event::json(self.json(ALL)).expect("valid JSON")
    }

    pub(super) fn is_only_at(&self, site: &str) -> bool {
        self.sites.iter().all(|own| *own == site)
    }

    fn json(&self, shown: Shown) -> String {
        let values = [
            self.id.to_string(),
            if self.is_kv_text { format!("\"{}\"", self.kv) } else { self.kv.to_string() },
            if let [site] = self.sites { format!("{site:?}") } else { format!("{:?}", self.sites).replace(' ', "") },
            format!("\"2024-03-01T{:02}:30:00{:+03}:00\"", self.hour as i8 + self.offset, self.offset),
            format!("{MARKER:?}"),
        ];
        let fields = FIELDS.iter().zip(values).zip(shown).filter(|(_, is_shown)| *is_shown);
        format!("{{{}}}", fields.map(|((name, value), _)| format!("{name:?}:{value}")).collect::<Vec<_>>().join(","))
    }

    fn shown_by(&self, limits: &[Limit]) -> Option<Shown> {
        let matching = limits.iter().filter(|limit| limit.rows.admit(self, ALL)).map(|limit| limit.shown);
        matching.reduce(|one, other| std::array::from_fn(|index| one[index] || other[index]))
    }

    fn through(&self, limits: &[Limit], filter: &Rows) -> Option<Sight> {
        let shown = self.shown_by(limits)?;
        filter.admit(self, shown).then(|| (self.json(shown), shown[5]))
    }
}

impl Model {
    pub(super) fn next_reading(&self, rng: &mut Rng) -> Reading {
        let (kv, is_kv_text, sites) = (rng.u8(KV), rng.u8(..4) == 0, pick(rng, &SITES));
        Reading { id: self.published.len(), kv, is_kv_text, sites, hour: rng.u8(HOURS), offset: rng.i8(-5..6) }
    }

    pub(super) fn grant(&mut self, member: &str, policy: u64, limit: Limit, replace: bool) {
        let history = self.grants.entry(member.into()).or_default();
        let kept = history.values().next_back().filter(|_| !replace).cloned().unwrap_or_default();
        history.insert(policy, [kept, vec![limit]].concat());
    }

    pub(super) fn revoke(&mut self, member: &str, policy: u64) {
        self.grants.entry(member.into()).or_default().insert(policy, Vec::new());
    }

    pub(super) fn has_grant(&self, member: &str) -> bool {
        self.grants.get(member).and_then(|history| history.values().next_back()).is_some_and(|now| !now.is_empty())
    }

    pub(super) fn was_narrowed(&self, member: &str) -> bool {
        let all = || self.grants.get(member).into_iter().flat_map(BTreeMap::values);
        all().zip(all().skip(1)).any(|(earlier, later)| !include(later, earlier))
    }

    /// Whether the member's grants have been narrowed since the event was published.
    pub(super) fn is_withdrawn(&self, member: &str, published: &Published) -> bool {
        self.applied(member, published).any(|then| self.later(member, published).any(|later| !include(later, then)))
    }

    /// Whether the event is not in some view that the member may have been given in place of a withdrawn one.
    pub(super) fn is_outside_narrower_view(&self, member: &str, filter: &Rows, published: &Published) -> bool {
        self.narrower(member, published).any(|limits| published.reading.through(limits, filter).is_none())
    }

    /// Whether the member's last grants show all of `event`, which is some sight of `published`.
    pub(super) fn is_still_granted(&self, member: &str, published: &Published, event: &Event) -> bool {
        let last = self.grants.get(member).and_then(|history| history.values().next_back());
        let content = String::from_utf8_lossy(event.content());
        let is_in = |index: usize| {
            FIELDS.get(index).map_or(event.time().is_some(), |name| content.contains(&format!("{name:?}:")))
        };
        last.and_then(|limits| published.reading.shown_by(limits))
            .is_some_and(|shown| (0..shown.len()).all(|index| shown[index] || !is_in(index)))
    }

    /// What the member may have got of it, under each policy that may apply. `None` is nothing.
    pub(super) fn sights(&self, member: &str, filter: &Rows, published: &Published) -> Vec<Option<Sight>> {
        self.applied(member, published).map(|limits| published.reading.through(limits, filter)).collect()
    }

    /// The member's grants under each policy that may apply to the event.
    fn applied(&self, member: &str, published: &Published) -> impl Iterator<Item = &[Limit]> {
        let history = self.grants.get(member);
        let first = history.and_then(|history| history.range(..=published.policies.start()).next_back());
        let policies = published.policies.clone();
        let others = history.into_iter().flat_map(move |history| history.range(policies.clone()));
        [first.map_or(&[][..], |(_, limits)| limits)].into_iter().chain(others.map(|(_, limits)| &limits[..]))
    }

    fn later(&self, member: &str, published: &Published) -> impl Iterator<Item = &[Limit]> {
        let from = *published.policies.start();
        self.grants
            .get(member)
            .into_iter()
            .flat_map(move |history| history.range(from..))
            .map(|(_, limits)| &limits[..])
    }

    /// The member's later grants that lie within those that it had for the event.
    fn narrower(&self, member: &str, published: &Published) -> impl Iterator<Item = &[Limit]> {
        let is_within = move |later: &&[Limit]| self.applied(member, published).any(|then| include(then, later));
        self.later(member, published).filter(|limits| !limits.is_empty()).filter(is_within)
    }

    /// The one of which this is a permitted sight.
    pub(super) fn identify(&self, member: &str, filter: &Rows, event: &Event) -> Result<&Published, String> {
        let sight = (String::from_utf8_lossy(event.content()).into_owned(), event.time().is_some());
        let id = sight.0.strip_prefix("{\"id\":").and_then(|rest| rest.split([',', '}']).next()?.parse::<usize>().ok());
        let published = id.and_then(|id| self.published.get(id)).ok_or_else(|| format!("{sight:?} is forged"))?;
        let mut sights = self.sights(member, filter, published);
        sights.extend(self.narrower(member, published).map(|limits| published.reading.through(limits, filter)));
        match sights.iter().flatten().any(|permitted| *permitted == sight) {
            true => Ok(published),
            false => Err(format!("{sight:?} was not granted, or not asked for: {published:?} allows {sights:?}")),
        }
    }
}

/// For what infrastructure holds.
pub(super) fn require_sealed(bytes: &[u8]) -> Result<(), String> {
    let is_readable = bytes.windows(MARKER.len()).any(|window| window[0] == b'i' && window == MARKER.as_bytes());
    if is_readable { Err("infrastructure holds plaintext".into()) } else { Ok(()) }
}
