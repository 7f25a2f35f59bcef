//! One experiment on an overlay with churn: how it performs, and what curious members learn of subscriptions.
//!
//! The stream has one attribute of 16 cells, all of which peers route on. Each host wants a random range of them.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{Action, Event, Time};
use sealbus_proto::mesh::{LinkId, MeshMachine, Peer, SendStep};
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::mesh::{FeedRequest, Frame, IssuedKeys, Message, Strategy, WantedKeys};

use super::collusion::{Collusion, Evidence};
use super::network::Mesh;
use super::population::{HostId, Population, Subscribing};
use super::process::{Behaviour, ProcessId};
use super::ranges::{CELLS, INDEX, all_credentials, cells_of, share};
use super::transcript::Transcript;

const EVENT_GAP: Duration = Duration::from_millis(200);
const JOIN_GAP: Duration = Duration::from_millis(20);
/// The share of hosts, as one in this many, that fail while events flow. As many join.
const ONE_IN: usize = 10;
/// The shares of hosts, as one in this many, that collude.
const COALITIONS: [usize; 3] = [50, 10, 3];
/// How many peers the insider probes.
const VICTIMS: usize = 20;

/// The results of one experiment.
#[derive(Debug, Clone, Default, PartialEq)]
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
    /// What coalitions learn, from the smallest to the largest.
    pub collusion: [Collusion; COALITIONS.len()],
    pub probing: Probing,
}

/// What an insider, a member that may publish and subscribe to everything, learns about a peer that it picks.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Probing {
    /// The share of victims whose exact range it finds, with one chosen join for each cell.
    pub ranges_by_joins: f64,
    /// The share of their virtual peers whose exact credential it finds, as a child, from one event in each cell.
    pub credentials_by_events: f64,
}

/// Runs the experiment with this many hosts and events.
pub fn study(seed: u64, hosts: usize, events: u32, strategy: Strategy, subscribing: Subscribing) -> Findings {
    let mut mesh = Mesh::new(seed, &[INDEX], |options| {
        (options.mesh.strategy, options.mesh.epoch) = (Some(strategy), Some(Duration::from_secs(3600)));
    });
    mesh.authority.is_checked = false;
    mesh.grant("reader", Action::Subscribe, "");
    mesh.grant("source", Action::Publish, "");
    mesh.tapped = Some(Vec::new());
    let (mut population, mut transcript) = (Population::new(subscribing), Transcript::default());
    for _ in 0..hosts {
        population.join(&mut mesh);
        mesh.run_for(JOIN_GAP);
        transcript.extend(&mut mesh);
    }
    mesh.run_until(|mesh| population.subscriptions.keys().all(|peer| mesh.peer(*peer).is_ready()));
    let (source, mut stayers, mut sent_at) =
        (mesh.begin_run("source"), (0..hosts).collect::<Vec<HostId>>(), Vec::new());
    for number in 0..events {
        // The first events go through the cells in order, so the insider knows which chunks belong to which cell.
        sent_at.push(mesh.now());
        mesh.publish(source, event(number)).expect("it is within the index");
        while hosts - stayers.len() < hosts * (number as usize + 1) / events as usize / ONE_IN {
            let leaver = stayers.swap_remove(mesh.rng().usize(..stayers.len()));
            let dies = mesh.rng().bool();
            for peer in population.processes_of(&[leaver]) {
                if dies { mesh.kill(peer) } else { mesh.set_behaviour(peer, Behaviour::Frozen) }
            }
            population.join(&mut mesh);
        }
        mesh.run_for(EVENT_GAP);
        transcript.extend(&mut mesh);
    }
    mesh.finish(source);
    mesh.run_for(Duration::from_secs(12));
    transcript.extend(&mut mesh);
    let mut stayers = population.processes_of(&stayers);
    mesh.rng().shuffle(&mut stayers);
    let mut findings = performance(&mut mesh, &population, &stayers, &sent_at);
    let (credentials, epochs) = (all_credentials().collect(), mesh.facts().epochs_at(mesh.now())[..1].to_vec());
    let all_keys =
        mesh.issue("reader", WantedKeys::Keys { credentials, epochs, terms: Vec::new() }).expect("it is granted");
    let evidence = Evidence::new(&mesh, &transcript, &population, &all_keys.virtual_peers[0].1);
    findings.collusion = COALITIONS.map(|one_in| evidence.collude(one_in));
    findings.probing = probe(&mut mesh, &all_keys, &population, &stayers[..VICTIMS.min(stayers.len())]);
    findings
}

fn event(number: u32) -> Event {
    Event::json(format!(r#"{{"x":{},"n":{number}}}"#, number % CELLS)).expect("valid JSON")
}

fn performance(mesh: &mut Mesh, population: &Population, stayers: &[ProcessId], sent_at: &[Time]) -> Findings {
    let (mut findings, mut arrived, mut unwanted) = (Findings::default(), 0, 0);
    for peer in population.subscriptions.keys().copied() {
        if mesh.processes[peer].behaviour != Behaviour::Honest {
            continue;
        }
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
            .filter(|number| population.range_of(peer).contains(&(number % CELLS)))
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

fn probe(mesh: &mut Mesh, all_keys: &IssuedKeys, population: &Population, victims: &[ProcessId]) -> Probing {
    let (now, mut exact, mut virtual_peers, mut found) = (mesh.now(), 0, 0, 0);
    for victim in victims {
        let peer = mesh.peer(*victim);
        let covered: Vec<(u32, LinkId)> =
            (0..CELLS).filter_map(|cell| Some((cell, ask(peer, all_keys, cell, now)?))).collect();
        exact += usize::from(covered.iter().map(|(cell, _)| *cell).eq(population.range_of(*victim)));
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
    let token = insider.virtual_peers[0].1[(CELLS + cell - 1) as usize].token.clone();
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
