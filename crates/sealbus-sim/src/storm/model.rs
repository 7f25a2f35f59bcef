//! A model in plaintext of who should see what. It shares no code with the filters, projections and views that it
//! checks.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use fastrand::Rng;
use sealbus_model::{Event, RunId, Scope};

use super::choices::pick;
use crate::run_record::{AcceptedEvent, RunRecord};

/// Text that every event contains, by which leaked plaintext is found.
const MARKER: &str = "in the clear";
const FIELDS: [&str; 5] = ["id", "kv", "site", "at", "note"];
const SITES: [&[&str]; 5] = [&["north"], &["south"], &["north"], &["north", "south"], &["north", "north"]];
pub(super) const KV: Range<u8> = 0..4;
pub(super) const PARTITION_BY: &str = "kv,unit";
const UNITS: Range<u8> = 0..3;
/// The hours, in UTC, in which readings fall. All are of one day.
const HOURS: Range<u8> = 6..10;

/// The parts of an event that a grant shows: a flag for each of `FIELDS`, and a last one for the event's time.
type FieldMask = [bool; 6];
const ALL: FieldMask = [true; 6];

/// A filter in the model. Each test that is `Some` must pass.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct ModelFilter {
    pub(super) kv: Option<Range<u8>>,
    /// In a partitioned stream, where `kv` is written as a list: the units, which are tested only if that is.
    units: Option<Range<u8>>,
    /// A site, and whether the reading must have it or must not.
    site: Option<(&'static str, bool)>,
    from_hour: Option<u8>,
}

/// A subscribe grant in the model.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct ModelGrant {
    pub(super) filter: ModelFilter,
    shown: FieldMask,
}

/// The content of one random event.
#[derive(Debug)]
pub(super) struct Reading {
    pub(super) id: usize,
    pub(super) kv: u8,
    is_kv_text: bool,
    /// Only in a partitioned stream. It is shown whenever `kv` is.
    pub(super) unit: Option<u8>,
    /// One site, or several, which are written as an array.
    sites: &'static [&'static str],
    hour: u8,
    /// The offset from UTC, in hours, with which the time is written.
    offset: i8,
}

/// What a subscriber sees of an event: its content, and whether its time is shown.
pub(super) type Projection = (String, bool);

/// An event that a publisher accepted.
#[derive(Debug)]
pub(super) struct Published {
    pub(super) reading: Reading,
    pub(super) run: RunId,
    /// The policy versions whose grants may have been applied to it.
    pub(super) policies: RangeInclusive<u64>,
    /// Whether it was acknowledged while its publisher had a grant, so that subscribers must get it.
    pub(super) is_owed: bool,
}

/// The events and the history of grants, from which the expected deliveries follow.
#[derive(Default)]
pub(super) struct Model {
    /// Every event, by id.
    pub(super) published: Vec<Published>,
    /// Each member's grants, from each policy version on.
    grants: GrantHistory,
    /// The authority's present policy version.
    policy: u64,
    falls: Vec<Fall>,
    /// Whether the stream is partitioned by [`PARTITION_BY`].
    pub(super) is_partitioned: bool,
    /// The filters of the erasures that have been ordered.
    pub(super) erased: Vec<ModelFilter>,
}

/// A fall of the policy version, which a hasty recovery can cause.
struct Fall {
    /// The versions that were left behind, from the new one on.
    lost: Range<u64>,
    /// How many events had been published.
    published: usize,
    grants_before: GrantHistory,
}

type GrantHistory = BTreeMap<String, BTreeMap<u64, Vec<ModelGrant>>>;

impl ModelFilter {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let low = rng.u8(KV);
        Self {
            kv: (rng.u8(..3) == 0).then(|| low..rng.u8(low..KV.end) + 1),
            site: (rng.u8(..3) == 0).then(|| (pick(rng, &["north", "south"]), rng.bool())),
            from_hour: (rng.u8(..4) == 0).then(|| rng.u8(HOURS)),
            units: None,
        }
    }

    /// A random filter that most often names prefixes, and nothing else.
    pub(super) fn of_random_prefixes(rng: &mut Rng) -> Self {
        let (low, unit) = (rng.u8(KV), rng.u8(UNITS));
        let kv = (rng.u8(..5) > 0).then(|| low..(low + rng.u8(1..3)).min(KV.end));
        let units = if kv.is_some() && rng.bool() { unit..unit + 1 } else { UNITS };
        Self { kv, units: Some(units), ..if rng.u8(..3) == 0 { Self::random(rng) } else { Self::default() } }
    }

    /// The filter for some values of `kv`, and within those for one unit or all.
    pub(super) fn of_prefixes(kv: Range<u8>, unit: Option<u8>) -> Self {
        Self { kv: Some(kv), units: Some(unit.map_or(UNITS, |unit| unit..unit + 1)), ..Self::default() }
    }

    pub(super) fn passes(&self, reading: &Reading) -> bool {
        self.admit(reading, ALL)
    }

    /// The one unit that it asks for, if it does.
    fn unit(&self) -> Option<u8> {
        self.units.as_ref().filter(|units| **units != UNITS).map(|units| units.start)
    }

    pub(super) fn text(&self) -> String {
        let kv = self.kv.clone().map(|kv| match self.units {
            None => format!("kv >= {} AND kv < {}", kv.start, kv.end),
            Some(_) => format!("kv IN ({})", Vec::from_iter(kv.map(|value| value.to_string())).join(", ")),
        });
        let kv = kv.into_iter().chain(self.unit().map(|unit| format!("unit = {unit}")));
        let site = self.site.map(|(site, has)| format!("site {} '{site}'", if has { "=" } else { "NOT LIKE" }));
        let hour = self.from_hour.map(|hour| format!("at >= '2024-03-01T{hour:02}:00:00Z'"));
        kv.chain(site).chain(hour).collect::<Vec<_>>().join(" AND ")
    }

    /// Whether a reading passes. A test of a field that is not shown fails.
    fn admit(&self, reading: &Reading, [_, shows_kv, shows_site, shows_hour, ..]: FieldMask) -> bool {
        self.kv.as_ref().is_none_or(|kv| shows_kv && kv.contains(&reading.kv))
            && self.unit().is_none_or(|unit| reading.unit == Some(unit))
            && self.site.is_none_or(|(site, has)| shows_site && reading.sites.contains(&site) == has)
            && self.from_hour.is_none_or(|hour| shows_hour && reading.hour >= hour)
    }

    /// Whether this filter passes everything that `other` does.
    fn include(&self, other: &Self) -> bool {
        let has_range =
            |own: &Range<u8>| other.kv.as_ref().is_some_and(|kv| own.start <= kv.start && kv.end <= own.end);
        self.kv.as_ref().is_none_or(has_range)
            && self.unit().is_none_or(|unit| other.unit() == Some(unit))
            && self.site.is_none_or(|site| other.site == Some(site))
            && self.from_hour <= other.from_hour
    }
}

impl ModelGrant {
    /// A grant with no limits.
    pub(super) fn unlimited() -> Self {
        Self { filter: ModelFilter::default(), shown: ALL }
    }

    /// A grant of all that is at one site.
    pub(super) fn of_site(site: &str) -> Self {
        let site = SITES.iter().flat_map(|sites| *sites).find(|known| **known == site).expect("a site");
        Self { filter: ModelFilter { site: Some((site, true)), ..ModelFilter::default() }, shown: ALL }
    }

    /// A random grant. It always shows `id`, by which deliveries are identified.
    pub(super) fn random(rng: &mut Rng) -> Self {
        let shown = if rng.bool() { ALL } else { [true, rng.bool(), rng.bool(), rng.bool(), rng.bool(), false] };
        Self { filter: ModelFilter::random(rng), shown }
    }

    /// A random grant on a partitioned stream. There are few field lists, so that readers share views.
    pub(super) fn of_random_prefixes(rng: &mut Rng) -> Self {
        let shown = if rng.u8(..3) > 0 { ALL } else { [true, true, rng.bool(), false, true, false] };
        Self { filter: ModelFilter::of_random_prefixes(rng), shown }
    }

    /// A random grant that a mesh indexed on `kv` can express.
    pub(super) fn indexable(rng: &mut Rng) -> Self {
        let mut grant = Self::random(rng);
        (grant.filter.site, grant.filter.from_hour, grant.shown[1]) = (None, None, true);
        grant
    }

    pub(super) fn scope(&self) -> Scope {
        let listed = FIELDS.iter().zip(self.shown).filter(|(_, is_shown)| *is_shown && self.shown != ALL);
        let names =
            listed.map(|(name, _)| if *name == "kv" && self.filter.units.is_some() { PARTITION_BY } else { *name });
        crate::scope(&self.filter.text(), &names.collect::<Vec<_>>().join(","))
    }

    fn includes(&self, other: &Self) -> bool {
        self.filter.include(&other.filter) && self.shown.iter().zip(other.shown).all(|(own, other)| *own || !other)
    }
}

/// Whether each grant in `narrow` lies within some grant in `wide`.
fn include(wide: &[ModelGrant], narrow: &[ModelGrant]) -> bool {
    narrow.iter().all(|grant| wide.iter().any(|own| own.includes(grant)))
}

impl Reading {
    pub(super) fn event(&self) -> Event {
        Event::json(self.json(ALL)).expect("valid JSON")
    }

    pub(super) fn is_only_at(&self, site: &str) -> bool {
        self.sites.iter().all(|own| *own == site)
    }

    fn json(&self, shown: FieldMask) -> String {
        let unit = self.unit.map(|unit| format!(",\"unit\":{unit}")).unwrap_or_default();
        let values = [
            self.id.to_string(),
            if self.is_kv_text { format!("\"{}\"{unit}", self.kv) } else { format!("{}{unit}", self.kv) },
            if let [site] = self.sites { format!("{site:?}") } else { format!("{:?}", self.sites).replace(' ', "") },
            format!("\"2024-03-01T{:02}:30:00{:+03}:00\"", self.hour as i8 + self.offset, self.offset),
            format!("{MARKER:?}"),
        ];
        let fields = FIELDS.iter().zip(values).zip(shown).filter(|(_, is_shown)| *is_shown);
        format!("{{{}}}", fields.map(|((name, value), _)| format!("{name:?}:{value}")).collect::<Vec<_>>().join(","))
    }

    fn shown_by(&self, grants: &[ModelGrant]) -> Option<FieldMask> {
        let matching = grants.iter().filter(|grant| grant.filter.admit(self, ALL)).map(|grant| grant.shown);
        matching.reduce(|one, other| std::array::from_fn(|index| one[index] || other[index]))
    }

    /// What a subscriber with these grants and this filter sees of the reading, or `None` if it gets nothing.
    fn project(&self, grants: &[ModelGrant], filter: &ModelFilter) -> Option<Projection> {
        let shown = self.shown_by(grants)?;
        filter.admit(self, shown).then(|| (self.json(shown), shown[5]))
    }
}

impl Model {
    pub(super) fn new(is_partitioned: bool) -> Self {
        Self { is_partitioned, ..Self::default() }
    }

    pub(super) fn next_reading(&self, rng: &mut Rng) -> Reading {
        let (kv, is_kv_text, sites) = (rng.u8(KV), rng.u8(..4) == 0, pick(rng, &SITES));
        let unit = self.is_partitioned.then(|| rng.u8(UNITS));
        Reading { id: self.published.len(), kv, is_kv_text, unit, sites, hour: rng.u8(HOURS), offset: rng.i8(-5..6) }
    }

    pub(super) fn random_grant(&self, rng: &mut Rng) -> ModelGrant {
        if self.is_partitioned { ModelGrant::of_random_prefixes(rng) } else { ModelGrant::random(rng) }
    }

    pub(super) fn random_filter(&self, rng: &mut Rng) -> ModelFilter {
        if self.is_partitioned && rng.bool() { ModelFilter::of_random_prefixes(rng) } else { ModelFilter::random(rng) }
    }

    pub(super) fn is_erased(&self, reading: &Reading) -> bool {
        self.erased.iter().any(|filter| filter.passes(reading))
    }

    /// Records a reading that the last of these runs has just accepted.
    pub(super) fn note_published(&mut self, reading: Reading, runs: &[RunRecord]) {
        let run = runs.last().expect("it has published").run;
        self.published.push(Published { reading, run, policies: 0..=0, is_owed: false });
    }

    /// Marks the acknowledged events of these runs as owed to subscribers.
    pub(super) fn take_acknowledgements(&mut self, runs: &[RunRecord]) {
        for run in runs {
            let of_run = self.published.iter_mut().filter(|published| published.run == run.run);
            of_run.take(run.acknowledged).for_each(|published| published.is_owed = true);
        }
    }

    /// Records the policy under which each event of these runs was sealed. Fails if a relay had offered a later one.
    pub(super) fn take_policies(&mut self, runs: &[RunRecord]) -> Result<(), String> {
        for run in runs {
            let of_run = self.published.iter_mut().filter(|published| published.run == run.run);
            for (published, AcceptedEvent { policy, offered, .. }) in of_run.zip(&run.events) {
                published.policies = *policy..=*policy;
                if policy < offered {
                    return Err(format!("{published:?} was sealed after a relay had offered policy {offered}"));
                }
            }
        }
        Ok(())
    }

    /// Sets all of a member's grants from this policy version on, and forgets any later ones.
    pub(super) fn set_grants(&mut self, member: &str, policy: u64, grants: Vec<ModelGrant>) {
        if policy < self.policy {
            let (lost, published) = (policy..self.policy + 1, self.published.len());
            self.falls.push(Fall { lost, published, grants_before: self.grants.clone() });
        }
        self.policy = policy;
        let history = self.grants.entry(member.into()).or_default();
        history.split_off(&policy);
        if history.values().next_back().map_or(&[][..], Vec::as_slice) != grants {
            history.insert(policy, grants);
        }
    }

    /// Gives a new node the past of its member.
    pub(super) fn inherit(&mut self, node: &str, member: &str) {
        for history in self.falls.iter_mut().map(|fall| &mut fall.grants_before).chain([&mut self.grants]) {
            history.insert(node.into(), history.get(member).cloned().unwrap_or_default());
        }
    }

    /// Whether the member has been without a grant since its first.
    pub(super) fn was_interrupted(&self, member: &str) -> bool {
        self.grants.get(member).is_some_and(|history| history.values().any(Vec::is_empty))
    }

    pub(super) fn grant(&mut self, member: &str, policy: u64, grant: ModelGrant, replace: bool) {
        let history = self.grants.entry(member.into()).or_default();
        let kept = history.values().next_back().filter(|_| !replace).cloned().unwrap_or_default();
        history.insert(policy, [kept, vec![grant]].concat());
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
    pub(super) fn is_outside_narrower_view(&self, member: &str, filter: &ModelFilter, published: &Published) -> bool {
        self.narrower(member, published).any(|grants| published.reading.project(&grants, filter).is_none())
    }

    /// Whether the member's last grants show all of `event`, which is some projection of `published`.
    pub(super) fn is_still_granted(&self, member: &str, published: &Published, event: &Event) -> bool {
        let last = self.grants.get(member).and_then(|history| history.values().next_back());
        let content = String::from_utf8_lossy(event.content());
        let is_in = |index: usize| {
            FIELDS.get(index).map_or(event.time().is_some(), |name| content.contains(&format!("{name:?}:")))
        };
        last.and_then(|grants| published.reading.shown_by(grants))
            .is_some_and(|shown| (0..shown.len()).all(|index| shown[index] || !is_in(index)))
    }

    /// What the member may have got of the event, under each policy that may apply. `None` stands for nothing.
    pub(super) fn projections(
        &self,
        member: &str,
        filter: &ModelFilter,
        published: &Published,
    ) -> Vec<Option<Projection>> {
        self.applied(member, published).map(|grants| published.reading.project(grants, filter)).collect()
    }

    /// The later fall that left the event's policy version behind, if the authority has not reached that again.
    fn fall_after(&self, published: &Published) -> Option<&Fall> {
        let policy = published.policies.start();
        self.falls
            .iter()
            .find(|fall| *policy > self.policy && fall.lost.contains(policy) && published.reading.id < fall.published)
    }

    /// The member's grants under each policy that may apply to the event.
    fn applied(&self, member: &str, published: &Published) -> impl Iterator<Item = &[ModelGrant]> {
        let history = self.fall_after(published).map_or(&self.grants, |fall| &fall.grants_before).get(member);
        let first = history.and_then(|history| history.range(..=published.policies.start()).next_back());
        let policies = published.policies.clone();
        let others = history.into_iter().flat_map(move |history| history.range(policies.clone()));
        [first.map_or(&[][..], |(_, grants)| grants)].into_iter().chain(others.map(|(_, grants)| &grants[..]))
    }

    /// The member's grants under each policy from the event's first on.
    fn later(&self, member: &str, published: &Published) -> impl Iterator<Item = &[ModelGrant]> {
        let in_force = |fall: &Fall| self.grants.get(member)?.range(..=fall.lost.start).next_back().map(|(at, _)| *at);
        let from = self.fall_after(published).map_or(*published.policies.start(), |fall| in_force(fall).unwrap_or(0));
        self.grants
            .get(member)
            .into_iter()
            .flat_map(move |history| history.range(from..))
            .map(|(_, grants)| &grants[..])
    }

    /// Of each later set of the member's grants, those that lie within what it had for the event. A set
    /// that is only wider does not count.
    fn narrower(&self, member: &str, published: &Published) -> impl Iterator<Item = Vec<ModelGrant>> {
        let within = |then, later: &[ModelGrant]| {
            Vec::from_iter(later.iter().filter(|grant| include(then, std::slice::from_ref(grant))).cloned())
        };
        let each = move |later| {
            let counts = move |then: &&[ModelGrant]| include(then, later) || !include(later, then);
            self.applied(member, published).filter(counts).map(move |then| within(then, later))
        };
        self.later(member, published).flat_map(each).filter(|grants| !grants.is_empty())
    }

    /// Finds the published event of which `event` is a projection that the member may see. Fails if there is none.
    pub(super) fn identify(&self, member: &str, filter: &ModelFilter, event: &Event) -> Result<&Published, String> {
        self.find(member, filter, event, false)
    }

    /// The same for what a key opens. The key of a view that stands in may open more events of that one grant.
    pub(super) fn identify_opened(&self, member: &str, event: &Event) -> Result<&Published, String> {
        self.find(member, &ModelFilter::default(), event, true)
    }

    fn find(&self, member: &str, filter: &ModelFilter, event: &Event, by_key: bool) -> Result<&Published, String> {
        let projection = (String::from_utf8_lossy(event.content()).into_owned(), event.time().is_some());
        let id =
            projection.0.strip_prefix("{\"id\":").and_then(|rest| rest.split([',', '}']).next()?.parse::<usize>().ok());
        let published = id.and_then(|id| self.published.get(id)).ok_or_else(|| format!("{projection:?} is forged"))?;
        let mut projections = self.projections(member, filter, published);
        for grants in self.narrower(member, published) {
            // Where no view has all of those grants together, the view of one of them stands in.
            let each = grants.chunks(1).filter(|_| by_key || self.is_withdrawn(member, published)).chain([&grants[..]]);
            projections.extend(each.map(|grants| published.reading.project(grants, filter)));
        }
        match projections.iter().flatten().any(|permitted| *permitted == projection) {
            true => Ok(published),
            false => {
                Err(format!("{projection:?} was not granted, or not asked for: {published:?} allows {projections:?}"))
            }
        }
    }
}

/// Fails if bytes that infrastructure holds contain plaintext.
pub(super) fn require_sealed(bytes: &[u8]) -> Result<(), String> {
    let is_readable = bytes.windows(MARKER.len()).any(|window| window[0] == b'i' && window == MARKER.as_bytes());
    if is_readable { Err("infrastructure holds plaintext".into()) } else { Ok(()) }
}
