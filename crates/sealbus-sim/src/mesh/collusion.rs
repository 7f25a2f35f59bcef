//! What peers that follow the protocol, but pool all that they see, can work out about the others' subscriptions.
//!
//! The colluders may subscribe to everything, so they have every join key and know each capsule's cell. They link
//! pseudonyms by address, and know how ranges are drawn and cut into credentials. From each link they take clues of
//! the form "this host has one of these credentials", and keep the ranges that agree with every clue.

use std::collections::BTreeMap;
use std::ops::Range;

use sealbus_model::Filter;
use sealbus_proto::wire::mesh::{Contact, Strategy, VirtualPeerKeys};

use super::network::Mesh;
use super::population::{HostId, Population};
use super::ranges::{ANY, CELLS, Credentials, covering, filter_of, matching, only, share, within};
use super::transcript::{Conversation, Transcript, read_token};

/// The most coalitions of one size that are tried on one overlay.
const COALITIONS: usize = 10;
/// The chances, of a credential going unseen, under which the colluders guess. The one that does best counts.
const CHANCES: [f64; 7] = [1.0, 0.9, 0.75, 0.5, 0.25, 0.1, 0.01];

/// What one host in `one_in` learns of the others, as a mean over several such coalitions.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Collusion {
    pub one_in: usize,
    /// From the links of the colluders' children alone.
    pub as_parents: Knowledge,
    /// From all the colluders' links and directories.
    pub in_all: Knowledge,
}

/// How much is known of the honest hosts' subscriptions. Each figure is a share.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Knowledge {
    /// The subscriptions whose exact range is the colluders' best guess.
    pub reconstructed: f64,
    /// The subscriptions of which they know at least one credential exactly.
    pub exposed: f64,
    /// The wanted cells of which they are certain that the host wants them.
    pub cells: f64,
}

/// An overlay's links with their tokens read, and the truth to check guesses against.
pub(super) struct Evidence<'a> {
    mesh: &'a Mesh,
    /// Each link's joiner and its credential, and what passed.
    links: Vec<(HostId, Credentials, &'a Conversation)>,
    /// Every range that a host could want.
    hypotheses: Vec<Hypothesis>,
    population: &'a Population,
}

/// A range, with the credentials that a host would have for it.
struct Hypothesis {
    range: Range<u32>,
    credentials: Credentials,
}

/// All that a coalition has seen.
#[derive(Default)]
struct Clues {
    /// A virtual peer for each sighting: whose it is, and the credentials that it may have.
    sightings: Vec<(HostId, Credentials)>,
    /// Pairs of sightings of which the first covers the second.
    covers: Vec<(usize, usize)>,
    /// Credentials that a host does not have.
    lacks: Vec<(HostId, Credentials)>,
}

impl<'a> Evidence<'a> {
    /// `keys` are those of all the index's credentials.
    pub(super) fn new(
        mesh: &'a Mesh,
        transcript: &'a Transcript,
        population: &'a Population,
        keys: &[VirtualPeerKeys],
    ) -> Self {
        let mut read = BTreeMap::new();
        let links = transcript.0.iter().map(|((joiner, _), link)| {
            let token = sealbus_proto::wire::encode(&link.token);
            (population.host_of(*joiner), *read.entry(token).or_insert_with(|| read_token(&link.token, keys)), link)
        });
        let settings = &mesh.facts().settings;
        let credentials = |part: &Range<u32>| {
            let filter: Filter = filter_of(part).parse().expect("a valid filter");
            let [granted, wanted] = [&[][..], &[filter]].map(|filters| settings.schema.covering_regions(filters));
            settings.schema.credentials(&granted, &wanted, settings.strategy == Strategy::MultiCredential)
        };
        let hypothesis = |range: Range<u32>| {
            let parts = population.subscribing.parts(range.clone());
            Hypothesis { range, credentials: parts.iter().flat_map(credentials).map(|one| only(&one)).sum() }
        };
        let hypotheses = (0..CELLS).flat_map(|start| (start + 1..=CELLS).map(move |end| start..end)).map(hypothesis);
        Self { mesh, links: links.collect(), hypotheses: hypotheses.collect(), population }
    }

    pub(super) fn collude(&self, one_in: usize) -> Collusion {
        let [as_parents, in_all] = [false, true].map(|sees_all| {
            let (mut honest, mut exposed, mut wanted, mut certain) = (0, 0, 0, 0);
            let mut right = [0.0; CHANCES.len()];
            for coalition in 0..one_in.min(COALITIONS) {
                // The first hosts to join are near the roots, so coalitions are spread over the order of joining.
                let colludes = |host: HostId| host % one_in == coalition * one_in / one_in.min(COALITIONS);
                let mut clues = self.clues(colludes, sees_all);
                let possible = self.deduce(&mut clues);
                for (host, range) in self.population.hosts.iter().enumerate().filter(|(host, _)| !colludes(*host)) {
                    let possible = &possible[host];
                    assert!(possible.iter().any(|one| one.range == *range), "a clue about host {host} is false");
                    let is_exact = |(own, set): &(HostId, Credentials)| *own == host && set.is_power_of_two();
                    let is_certain = |cell: &u32| possible.iter().all(|one| one.range.contains(cell));
                    (honest, exposed) = (honest + 1, exposed + usize::from(clues.sightings.iter().any(is_exact)));
                    (wanted, certain) = (wanted + range.len(), certain + range.clone().filter(is_certain).count());
                    right.iter_mut().zip(CHANCES).for_each(|(sum, chance)| *sum += guess(possible, chance, range));
                }
            }
            let reconstructed = right.into_iter().fold(0.0, f64::max) / honest as f64;
            Knowledge { reconstructed, exposed: share(exposed, honest), cells: share(certain, wanted) }
        });
        Collusion { one_in, as_parents, in_all }
    }

    fn clues(&self, colludes: impl Fn(HostId) -> bool, sees_all: bool) -> Clues {
        let mut clues = Clues::default();
        for (joiner, credential, link) in self.links.iter().copied() {
            // A child's route key says nothing that its token has not.
            if colludes(self.population.host_of(link.asked)) && (sees_all || link.gave_route_keys.is_some()) {
                clues.sight(joiner, credential);
            }
            if colludes(joiner) && sees_all {
                self.add_answers(&mut clues, credential, link);
            }
        }
        let colluders = self.population.subscriptions.iter().filter(|(_, (host, _))| sees_all && colludes(*host));
        for entry in colluders.flat_map(|(process, _)| &self.mesh.processes[*process].entries) {
            let possible = covering(only(&entry.credential));
            for named in entry.parent.iter().chain(&entry.roots).map(|contact| self.host_at(contact)) {
                // A root is also listed while its credential is unknown. The colluders are spared being misled by that.
                if self.credentials_of(named) & possible != 0 {
                    clues.sight(named, possible);
                }
            }
        }
        clues
    }

    /// Adds what a colluder with this credential was told by a peer that it asked for a place.
    fn add_answers(&self, clues: &mut Clues, credential: Credentials, link: &Conversation) {
        let Some(verdict) = &link.verdict else { return };
        let mut possible = if verdict.proof.is_some() { covering(credential) } else { ANY };
        // A parent that floods sends exactly what its own credential matches. Substreams are numbered as the cells are.
        if link.gave_route_keys == Some(false) {
            possible &= !matching(link.published & !link.sent);
            (0..CELLS).filter(|cell| link.sent >> cell & 1 == 1).for_each(|cell| possible &= matching(1 << cell));
        }
        let host = self.population.host_of(link.asked);
        let asked = clues.sight(host, possible);
        // A peer also says no to its own ancestor. The colluders are spared being misled by that.
        if verdict.proof.is_none() && self.credentials_of(host) & covering(credential) == 0 {
            clues.lacks.push((host, covering(credential)));
        }
        for below in verdict.children.iter().chain(&link.siblings) {
            let below = clues.sight(self.host_at(below), ANY);
            clues.covers.push((asked, below));
        }
        for ancestry in link.ancestries.iter().chain([&verdict.ancestry]) {
            ancestry.iter().rev().fold(asked, |below, ancestor| {
                let above = clues.sight(self.host_at(ancestor), ANY);
                clues.covers.push((above, below));
                above
            });
        }
    }

    /// Narrows the sightings by each other until none changes. Returns the ranges that each host may still want.
    fn deduce(&self, clues: &mut Clues) -> Vec<Vec<&Hypothesis>> {
        let mut possible = vec![Vec::from_iter(&self.hypotheses); self.population.hosts.len()];
        for (host, set) in &clues.lacks {
            possible[*host].retain(|one| one.credentials & set == 0);
        }
        loop {
            let before = clues.sightings.clone();
            for (above, below) in clues.covers.iter().copied() {
                clues.sightings[above].1 &= covering(clues.sightings[below].1);
                clues.sightings[below].1 &= within(clues.sightings[above].1);
            }
            for (host, set) in &clues.sightings {
                possible[*host].retain(|one| one.credentials & set != 0);
            }
            for (host, set) in &mut clues.sightings {
                *set &= possible[*host].iter().fold(0, |all, one| all | one.credentials);
            }
            if clues.sightings == before {
                return possible;
            }
        }
    }

    fn host_at(&self, contact: &Contact) -> HostId {
        self.population.host_of(self.mesh.by_peer[&contact.id])
    }

    fn credentials_of(&self, host: HostId) -> Credentials {
        self.hypotheses.iter().find(|one| one.range == self.population.hosts[host]).map_or(0, |one| one.credentials)
    }
}

impl Clues {
    fn sight(&mut self, host: HostId, possible: Credentials) -> usize {
        self.sightings.push((host, possible));
        self.sightings.len() - 1
    }
}

/// The chance that the likeliest of the possible ranges is the true one. A range is less likely for each further
/// credential that must have gone unseen.
fn guess(possible: &[&Hypothesis], chance_unseen: f64, truth: &Range<u32>) -> f64 {
    let likelihood = |one: &Hypothesis| {
        let ways_to_draw = if one.range.len() == 1 { 1.0 } else { 2.0 };
        ways_to_draw * chance_unseen.powi(one.credentials.count_ones() as i32)
    };
    let most = possible.iter().map(|one| likelihood(one)).fold(0.0, f64::max);
    let best: Vec<_> = possible.iter().filter(|one| likelihood(one) == most).collect();
    share(best.iter().filter(|one| one.range == *truth).count(), best.len())
}
