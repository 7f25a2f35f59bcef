//! Who should see what. It shares no code with the filters, projections and views that it is there to check.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use fastrand::Rng;
use sealbus_model::{Event, RunId, Scope};

use super::pick;

/// Every event has this in it.
const MARKER: &str = "in the clear";
const FIELDS: [&str; 4] = ["id", "kv", "site", "note"];
const SITES: [&str; 2] = ["north", "south"];
pub(super) const KV: Range<u8> = 0..4;

/// Which of `FIELDS`, and last whether the time.
type Shown = [bool; 5];

/// A filter.
#[derive(Debug, Clone, Default)]
pub(super) struct Rows {
    pub(super) kv: Option<Range<u8>>,
    pub(super) site: Option<&'static str>,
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
    site: &'static str,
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
        let kv = (rng.u8(..3) == 0).then(|| low..rng.u8(low..KV.end) + 1);
        Self { kv, site: (rng.u8(..3) == 0).then(|| pick(rng, &SITES)) }
    }

    pub(super) fn text(&self) -> String {
        let kv = self.kv.as_ref().map(|kv| format!("kv >= {} AND kv < {}", kv.start, kv.end));
        kv.into_iter().chain(self.site.map(|site| format!("site = '{site}'"))).collect::<Vec<_>>().join(" AND ")
    }

    /// A test of a field that is not shown fails.
    fn admit(&self, reading: &Reading, [_, shows_kv, shows_site, ..]: Shown) -> bool {
        self.kv.as_ref().is_none_or(|kv| shows_kv && kv.contains(&reading.kv))
            && self.site.is_none_or(|site| shows_site && site == reading.site)
    }
}

impl Limit {
    pub(super) fn none() -> Self {
        Self { rows: Rows::default(), shown: [true; 5] }
    }

    /// Each shows the id, by which deliveries are known.
    pub(super) fn random(rng: &mut Rng) -> Self {
        let shown = if rng.bool() { [true; 5] } else { [true, rng.bool(), rng.bool(), rng.bool(), false] };
        Self { rows: Rows::random(rng), shown }
    }

    /// One that a mesh indexed on `kv` can express.
    pub(super) fn indexable(rng: &mut Rng) -> Self {
        let mut limit = Self::random(rng);
        (limit.rows.site, limit.shown[1]) = (None, true);
        limit
    }

    pub(super) fn scope(&self) -> Scope {
        let listed = FIELDS.iter().zip(self.shown).filter(|(_, is_shown)| *is_shown && !self.shown[4]);
        crate::scope(&self.rows.text(), &listed.map(|(name, _)| *name).collect::<Vec<_>>().join(","))
    }
}

impl Reading {
    pub(super) fn event(&self) -> Event {
        Event::json(self.json([true; 5])).expect("valid JSON")
    }

    fn json(&self, shown: Shown) -> String {
        let values = [self.id.to_string(), self.kv.to_string(), format!("{:?}", self.site), format!("{MARKER:?}")];
        let fields = FIELDS.iter().zip(values).zip(shown).filter(|(_, is_shown)| *is_shown);
        format!("{{{}}}", fields.map(|((name, value), _)| format!("{name:?}:{value}")).collect::<Vec<_>>().join(","))
    }

    fn through(&self, limits: &[Limit], filter: &Rows) -> Option<Sight> {
        let matching = limits.iter().filter(|limit| limit.rows.admit(self, [true; 5])).map(|limit| limit.shown);
        let shown = matching.reduce(|one, other| std::array::from_fn(|index| one[index] || other[index]))?;
        filter.admit(self, shown).then(|| (self.json(shown), shown[4]))
    }
}

impl Model {
    pub(super) fn next_reading(&self, rng: &mut Rng) -> Reading {
        Reading { id: self.published.len(), kv: rng.u8(KV), site: pick(rng, &SITES) }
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

    /// What the member may have got of it, under each policy that may apply. `None` is nothing.
    pub(super) fn sights(&self, member: &str, filter: &Rows, published: &Published) -> Vec<Option<Sight>> {
        let Some(history) = self.grants.get(member) else { return vec![None] };
        let first = history.range(..=published.policies.start()).next_back().map_or(&[][..], |(_, limits)| limits);
        let later = history.range(published.policies.clone()).map(|(_, limits)| &limits[..]);
        [first].into_iter().chain(later).map(|limits| published.reading.through(limits, filter)).collect()
    }

    /// The one of which this is a permitted sight.
    pub(super) fn identify(&self, member: &str, filter: &Rows, event: &Event) -> Result<&Published, String> {
        let sight = (String::from_utf8_lossy(event.content()).into_owned(), event.time().is_some());
        let id = sight.0.strip_prefix("{\"id\":").and_then(|rest| rest.split([',', '}']).next()?.parse::<usize>().ok());
        let published = id.and_then(|id| self.published.get(id)).ok_or_else(|| format!("{sight:?} is forged"))?;
        let sights = self.sights(member, filter, published);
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
