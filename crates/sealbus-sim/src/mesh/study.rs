//! One experiment on an overlay with churn: how it performs, and what curious members learn of subscriptions.
//!
//! The stream has one attribute of 16 cells, all of which peers route on. Each peer wants a random range of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_crypto::digest;
use sealbus_crypto::mesh::Tags;
use sealbus_model::mesh::Credential;
use sealbus_model::{Action, Event, ParsedEvent, Time};
use sealbus_proto::mesh::{Labelling, LinkId, MeshMachine, Peer, SendStep};
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::mesh::{FeedRequest, Frame, IssuedKeys, Message, RouteKey, Strategy, WantedKeys};

use super::network::Mesh;
use super::process::{Behaviour, ProcessId};

const LEVELS: usize = 4;
const CELLS: u32 = 1 << LEVELS;
const EVENT_GAP: Duration = Duration::from_millis(100);
const JOIN_GAP: Duration = Duration::from_millis(20);
/// The share of peers, as one in this many, that fail while events flow. As many join, and as many collude.
const ONE_IN: usize = 10;
/// How many peers the insider probes.
const VICTIMS: usize = 20;

/// The results of one experiment.
#[derive(Debug, Clone, Default)]
pub struct Findings {
    /// How long each peer took to join. This list and the next two are sorted in ascending order.
    pub join_delays: Vec<Duration>,
    pub delivery_delays: Vec<Duration>,
    /// The depth of each virtual peer in its tree.
    pub depths: Vec<u32>,
    pub most_children: u32,
    pub roots: usize,
    /// The pairings computed for routing and joining, summed over the peers that are left.
    pub pairings: u64,
    /// Of the events that reached peers, the share that matched none of their credentials.
    pub false_positives: f64,
    /// The events missed by peers that were there throughout.
    pub lost_events: usize,
    pub notices: usize,
    pub collusion: Collusion,
    pub probing: Probing,
}

/// What a colluding tenth of the peers learn about the rest by being their parents.
#[derive(Debug, Clone, Default)]
pub struct Collusion {
    /// The share of honest peers that have a colluder as a parent.
    pub exposed: f64,
    /// The mean number of levels of its credential that the colluders know, for a virtual peer under one of them.
    pub levels_known: f64,
    /// The mean number of levels that such a credential has.
    pub levels: f64,
    /// Of all the cells that honest peers want, the share of which the colluders are certain.
    pub cells_certain: f64,
}

/// What an insider, a member that may publish and subscribe to everything, learns about a peer that it picks.
#[derive(Debug, Clone, Default)]
pub struct Probing {
    /// The share of victims whose exact range it finds, with one chosen join for each cell.
    pub ranges_by_joins: f64,
    /// The share of their virtual peers whose exact credential it finds, as a child, from one event in each cell.
    pub credentials_by_events: f64,
}

/// Runs the experiment with this many peers and events.
pub fn study(seed: u64, peers: usize, events: u32, strategy: Strategy) -> Findings {
    let mut mesh = Mesh::new(seed, &["x=int:0..16/1"], |options| {
        (options.mesh.strategy, options.mesh.epoch) = (Some(strategy), Some(Duration::from_secs(3600)));
    });
    mesh.grant("reader", Action::Subscribe, "");
    mesh.grant("source", Action::Publish, "");
    mesh.tapped = Some(Vec::new());
    let (mut ranges, mut route_keys) = (BTreeMap::new(), BTreeMap::new());
    for _ in 0..peers {
        join(&mut mesh, &mut ranges);
        mesh.run_for(JOIN_GAP);
        collect_route_keys(&mut mesh, &mut route_keys);
    }
    mesh.run_until(|mesh| (0..peers).all(|peer| mesh.peer(peer).is_ready()));
    let (source, mut stayers, mut sent_at) =
        (mesh.begin_run("source"), (0..peers).collect::<Vec<ProcessId>>(), Vec::new());
    for number in 0..events {
        // The first events go through the cells in order, so the insider knows which chunks belong to which cell.
        sent_at.push(mesh.now());
        mesh.publish(source, event(number)).expect("it is within the index");
        while peers - stayers.len() < peers * (number as usize + 1) / events as usize / ONE_IN {
            let leaver = stayers.swap_remove(mesh.rng().usize(..stayers.len()));
            if mesh.rng().bool() {
                mesh.kill(leaver)
            } else {
                mesh.set_behaviour(leaver, Behaviour::Frozen)
            }
            ranges.remove(&leaver);
            join(&mut mesh, &mut ranges);
        }
        mesh.run_for(EVENT_GAP);
        collect_route_keys(&mut mesh, &mut route_keys);
    }
    mesh.finish(source);
    mesh.run_for(Duration::from_secs(12));
    collect_route_keys(&mut mesh, &mut route_keys);
    let mut findings = performance(&mut mesh, &ranges, &stayers, &sent_at);
    findings.collusion = collude(&mut mesh, &ranges, &route_keys);
    findings.probing = probe(&mut mesh, &ranges, &stayers[..VICTIMS.min(stayers.len())]);
    findings
}

fn event(number: u32) -> Event {
    Event::json(format!(r#"{{"x":{},"n":{number}}}"#, number % CELLS)).expect("valid JSON")
}

fn join(mesh: &mut Mesh, ranges: &mut BTreeMap<ProcessId, Range<u32>>) {
    let (one, other) = (mesh.rng().u32(..CELLS), mesh.rng().u32(..CELLS));
    let range = one.min(other)..one.max(other) + 1;
    ranges.insert(mesh.start_subscriber("reader", &format!("x >= {} AND x < {}", range.start, range.end)), range);
}

/// Adds the route keys that each child has given each parent, from the frames tapped since the last call.
fn collect_route_keys(mesh: &mut Mesh, route_keys: &mut BTreeMap<(ProcessId, ProcessId), Vec<RouteKey>>) {
    for (child, parent, frame) in mesh.tapped.replace(Vec::new()).unwrap_or_default() {
        if frame.len() < 2048
            && let Ok(Frame::Message(Message::Want(want))) = Frame::decode(frame)
        {
            route_keys.entry((child, parent)).or_default().extend(want.route_keys);
        }
    }
}

fn performance(
    mesh: &mut Mesh,
    ranges: &BTreeMap<ProcessId, Range<u32>>,
    stayers: &[ProcessId],
    sent_at: &[Time],
) -> Findings {
    let (mut findings, mut arrived, mut unwanted) = (Findings::default(), 0, 0);
    for peer in ranges.keys().copied() {
        let (counters, node) = (mesh.counters(peer), &mesh.processes[peer]);
        (arrived, unwanted) = (
            arrived + counters.received + counters.false_positives + counters.duplicates,
            unwanted + counters.false_positives,
        );
        findings.pairings += counters.pairings;
        findings.join_delays.push(node.ready_at.expect("every peer has joined").since(node.started_at));
        findings.depths.extend(mesh.virtual_peers(peer).iter().map(|virtual_peer| virtual_peer.depth));
        findings.most_children = mesh
            .virtual_peers(peer)
            .iter()
            .map(|virtual_peer| virtual_peer.children)
            .fold(findings.most_children, u32::max);
    }
    for peer in stayers.iter().copied() {
        let mut owed: BTreeSet<u64> = (0..sent_at.len() as u32)
            .filter(|number| ranges[&peer].contains(&(number % CELLS)))
            .map(u64::from)
            .collect();
        for (at, delivery) in &mesh.processes[peer].deliveries {
            let Delivery::Event(received) = delivery else {
                findings.notices += 1;
                continue;
            };
            assert!(owed.remove(&received.seq), "peer {peer} got event {} twice, or unasked", received.seq);
            findings.delivery_delays.push(at.since(sent_at[received.seq as usize]));
        }
        findings.lost_events += owed.len();
    }
    findings.join_delays.sort();
    findings.delivery_delays.sort();
    findings.depths.sort();
    findings.roots = findings.depths.iter().filter(|depth| **depth == 1).count();
    Findings { false_positives: unwanted as f64 / arrived as f64, ..findings }
}

/// Measures what colluding parents learn. A parent knows that a child lies within its own credential. With a child's
/// route key, it also seals tags for each cell and sees which ones the key matches.
fn collude(
    mesh: &mut Mesh,
    ranges: &BTreeMap<ProcessId, Range<u32>>,
    route_keys: &BTreeMap<(ProcessId, ProcessId), Vec<RouteKey>>,
) -> Collusion {
    let (facts, context) = (mesh.facts(), digest(&[]));
    let (epoch, labelling) = (facts.epochs_at(mesh.now())[0], Labelling::new(mesh.stream(), &facts.settings.schema));
    let parameters = facts.generations[0].parameters.decode().expect("the key server's own");
    let tags_of = |cell| {
        let cell = labelling.schema.cell_of(&ParsedEvent::new(&event(cell))).expect("it is within the index");
        Tags::seal(&parameters, &context, &labelling.route(epoch, &cell), mesh.entropy())
    };
    let (guesses, mut guessed): (Vec<Tags>, Vec<(RouteKey, Vec<u32>)>) =
        ((0..CELLS).map(tags_of).collect(), Vec::new());
    let mut cells_of_key = |route_key: &RouteKey| {
        let place = guessed.iter().position(|(known, _)| known == route_key).unwrap_or_else(|| {
            let matches = |cell: &u32| {
                guesses[*cell as usize].test(&context, [(route_key.tag, &route_key.key)]) == Some(vec![true])
            };
            guessed.push((route_key.clone(), (0..CELLS).filter(matches).collect()));
            guessed.len() - 1
        });
        guessed[place].1.clone()
    };
    let colludes = |peer: &ProcessId| peer.is_multiple_of(ONE_IN);
    let (mut honest, mut exposed, mut virtual_peers, mut known, mut levels, mut wanted, mut certain) =
        (0, 0, 0, 0, 0, 0, 0);
    for (child, range) in ranges.iter().filter(|(peer, _)| !colludes(peer)) {
        let (places, mut sure) = (mesh.virtual_peers(*child).to_vec(), BTreeSet::new());
        for (credential, virtual_peer) in mesh.peer(*child).credentials().to_vec().iter().zip(places) {
            let Some(parent) = virtual_peer.parent.map(|id| mesh.by_peer[&id]).filter(colludes) else { continue };
            let covering = mesh.peer(parent).credentials().iter().find(|own| own.covers(credential)).map(cells_of);
            let own: Vec<u32> = cells_of(credential).collect();
            let mut given =
                route_keys.get(&(*child, parent)).into_iter().flatten().filter(|route_key| route_key.epoch == epoch);
            let found = given.find_map(|route_key| Some(cells_of_key(route_key)).filter(|cells| *cells == own));
            let within: Vec<u32> =
                found.clone().unwrap_or_else(|| covering.expect("a parent covers its child").collect());
            sure.extend(within.iter().copied().filter(|_| found.is_some() || within.len() == 1));
            (virtual_peers, known, levels) =
                (virtual_peers + 1, known + LEVELS - within.len().ilog2() as usize, levels + credential.path.len());
        }
        exposed += usize::from(mesh.parents(*child).iter().any(colludes));
        (honest, wanted, certain) = (honest + 1, wanted + range.len(), certain + sure.len());
    }
    Collusion {
        exposed: share(exposed, honest),
        levels_known: share(known, virtual_peers),
        levels: share(levels, virtual_peers),
        cells_certain: share(certain, wanted),
    }
}

fn probe(mesh: &mut Mesh, ranges: &BTreeMap<ProcessId, Range<u32>>, victims: &[ProcessId]) -> Probing {
    let leaf = |cell: u32| Credential { tree: 0, path: (0..LEVELS).rev().map(|bit| (cell >> bit & 1) as u8).collect() };
    let (credentials, epochs) = ((0..CELLS).map(leaf).collect(), mesh.facts().epochs_at(mesh.now())[..1].to_vec());
    let issue =
        mesh.issue("reader", WantedKeys::Keys { credentials, epochs, terms: Vec::new() }).expect("it is granted");
    let (now, mut exact, mut virtual_peers, mut found) = (mesh.now(), 0, 0, 0);
    for victim in victims {
        let peer = mesh.peer(*victim);
        let covered: Vec<(u32, LinkId)> =
            (0..CELLS).filter_map(|cell| Some((cell, ask(peer, &issue, cell, now)?))).collect();
        exact += usize::from(covered.iter().map(|(cell, _)| *cell).eq(ranges[victim].clone()));
        for credential in peer.credentials().to_vec() {
            let link = covered.iter().find(|(cell, _)| cells_of(&credential).contains(cell)).map(|(_, link)| *link);
            let want = Message::Want(FeedRequest { have: Vec::new(), since: Time::MIN, route_keys: Vec::new() });
            let batches =
                link.into_iter().flat_map(|link| exchange(peer, link, [&want], now)).filter_map(|frame| match frame {
                    Frame::Batch(batch) => Batch::decode(batch).ok(),
                    Frame::Message(_) => None,
                });
            let cells: BTreeSet<u32> = batches
                .flat_map(|batch| batch.chunks().map(|chunk| chunk.header().view.0).collect::<Vec<_>>())
                .collect();
            (virtual_peers, found) =
                (virtual_peers + 1, found + usize::from(cells.into_iter().eq(cells_of(&credential))));
        }
    }
    Probing { ranges_by_joins: share(exact, victims.len()), credentials_by_events: share(found, virtual_peers) }
}

/// Asks the victim to be the insider's parent for one cell. Returns the link if the victim says that it covers the
/// cell.
fn ask(victim: &mut Peer, insider: &IssuedKeys, cell: u32, now: Time) -> Option<LinkId> {
    let link = victim.base().accept(insider.pass.unverified()?.holder.id, now)?;
    let token = insider.virtual_peers[0].1[cell as usize].token.clone();
    let answers = exchange(victim, link, [&Message::Hello(insider.pass.clone()), &Message::Join(token)], now);
    let is_proof = |frame: &Frame| matches!(frame, Frame::Message(Message::Verdict(Some(one))) if one.proof.is_some());
    answers.iter().any(is_proof).then_some(link)
}

fn exchange<const N: usize>(victim: &mut Peer, link: LinkId, messages: [&Message; N], now: Time) -> Vec<Frame> {
    messages.into_iter().for_each(|message| victim.handle_frame(link, message.encode(), now));
    let next = || {
        if let SendStep::Frame(frame) = victim.base().poll_send(link, now) { Frame::decode(frame).ok() } else { None }
    };
    std::iter::from_fn(next).collect()
}

fn cells_of(credential: &Credential) -> Range<u32> {
    let (node, height) =
        (credential.path.iter().fold(0, |node, bit| node << 1 | u32::from(*bit)), LEVELS - credential.path.len());
    node << height..(node + 1) << height
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}
