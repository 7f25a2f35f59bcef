//! The peers of each mesh, as their processes report them, and their questions. None of it outlasts a link.

mod entries;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use sealbus_crypto::digest;
use sealbus_model::mesh::{Credential, MAX_CREDENTIALS};
use sealbus_model::{Action, NodeId, StreamId, Time};
use sealbus_proto::mesh::{MAX_LINKS, MAX_RUNS};
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::management::FromAuthority;
use sealbus_proto::wire::mesh::{
    Contact, Directory, KeyRequest, KeyServerReply, KeyServerRequest, PeerNonce, PeerReport, peer_id,
};

use self::entries::{Place, entries};
use super::outbox::DispatchOutput;
use super::presence::SessionId;
use crate::state::State;

/// The most publishers and subscriptions that one process has in meshes.
const MAX_PEERS: usize = 64;
/// How long peers take to come back after the authority starts, or to regroup after a root is lost.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// The mesh peers of every connected process.
#[derive(Debug, Default)]
pub(super) struct PeerRegistry {
    processes: BTreeMap<SessionId, MeshProcess>,
    /// When each stream last lost a root that had children. `None` until the next poll.
    root_lost_at: BTreeMap<StreamId, Option<Time>>,
}

/// One process's mesh peers, and its questions that have yet to be answered.
#[derive(Debug)]
struct MeshProcess {
    member: NodeId,
    peers: Vec<(Contact, PeerReport)>,
    /// The credentials that each peer last asked for a directory with, if its grants allowed them.
    credentials: BTreeMap<PeerNonce, Vec<Credential>>,
    /// The number of each peer's latest request for a directory, and the credentials in it.
    directory_requests: BTreeMap<PeerNonce, (u64, Vec<Credential>)>,
    wants_own_peers: bool,
    /// Requests for keys, oldest first.
    requests: VecDeque<Arc<KeyRequest>>,
    /// The last requests taken, since a peer repeats one that is slow to be answered.
    taken: VecDeque<(PeerNonce, u64)>,
    /// Alive while one of its requests for keys is being filled.
    in_flight: Weak<()>,
}

impl PeerRegistry {
    /// Replaces a process's peers with those in its report, from which malformed and surplus ones are dropped first.
    pub(super) fn note(&mut self, session: SessionId, member: NodeId, reports: &mut Vec<PeerReport>) {
        reports.truncate(MAX_PEERS);
        reports.retain(|report| is_address(&report.address) && report.virtual_peers.len() <= MAX_CREDENTIALS);
        if reports.is_empty() && !self.processes.contains_key(&session) {
            return;
        }
        let contact =
            |report: &PeerReport| Contact { id: peer_id(member, &report.nonce), address: report.address.clone() };
        let peers = reports.iter().map(|report| (contact(report), report.clone())).collect();
        for (_, old) in std::mem::replace(&mut self.process(session, member).peers, peers) {
            let led_others =
                old.virtual_peers.iter().any(|virtual_peer| virtual_peer.parent.is_none() && virtual_peer.children > 0);
            if led_others && reports.iter().all(|report| report.nonce != old.nonce || report.virtual_peers.is_empty()) {
                self.root_lost_at.insert(old.stream, None);
            }
        }
    }

    pub(super) fn close(&mut self, session: SessionId, member: NodeId) {
        self.note(session, member, &mut Vec::new());
        self.processes.remove(&session);
    }

    /// Queues a process's question for the next poll.
    pub(crate) fn ask(&mut self, session: SessionId, member: NodeId, question: KeyServerRequest) {
        let process = self.process(session, member);
        match question {
            KeyServerRequest::OwnPeers => process.wants_own_peers = true,
            KeyServerRequest::Directory { nonce, number, credentials }
                if process.directory_requests.len() < MAX_PEERS && credentials.len() <= MAX_CREDENTIALS =>
            {
                process.directory_requests.insert(nonce, (number, credentials));
            }
            KeyServerRequest::Keys(request) if !process.taken.contains(&(request.nonce, request.number)) => {
                process.requests.retain(|earlier| earlier.nonce != request.nonce);
                process.taken.truncate(MAX_PEERS - 1);
                process.taken.push_front((request.nonce, request.number));
                process.requests.push_back(request);
                process.requests.truncate(MAX_PEERS);
            }
            _ => {}
        }
    }

    /// Answers the questions that are queued, and hands out one order for keys at a time for each process.
    pub(super) fn poll(&mut self, state: &State, started_at: Time, now: Time, outbox: &mut DispatchOutput) {
        self.root_lost_at.retain(|_, at| now.distance(*at.get_or_insert(now)) < SETTLING_TIME);
        self.processes.values_mut().for_each(|process| process.note_credentials(state, now));
        let mut answer = |session, answer| outbox.messages.push((session, FromAuthority::Mesh(answer)));
        for (session, process) in &self.processes {
            for (contact, report) in &process.peers {
                let Some(&(number, _)) = process.directory_requests.get(&report.nonce) else { continue };
                if is_entitled(state, process.member, report) {
                    let credentials = process.credentials_of(report);
                    let directory = self.directory(state, (contact.id, report, credentials), number, started_at, now);
                    answer(*session, KeyServerReply::Directory { nonce: report.nonce, number, directory });
                }
            }
            if process.wants_own_peers {
                let own = self.processes.values().filter(|other| other.member == process.member);
                let reports = own.flat_map(|other| &other.peers).map(|(_, report)| report.clone());
                answer(*session, KeyServerReply::OwnPeers(reports.take(MAX_LINKS).collect()));
            }
        }
        for (session, process) in &mut self.processes {
            (process.directory_requests, process.wants_own_peers) = Default::default();
            for (_, report) in process.peers.iter().filter(|(_, report)| !report.virtual_peers.is_empty()) {
                process.credentials.entry(report.nonce).or_insert_with(|| {
                    answer(*session, KeyServerReply::AskAgain(report.nonce));
                    Vec::new()
                });
            }
            let Some(request) = process.requests.pop_front_if(|_| process.in_flight.strong_count() == 0) else {
                continue;
            };
            match state.authorise_key_request(process.member, &request, now) {
                Ok(order) => {
                    process.in_flight = Arc::downgrade(&order.in_flight);
                    outbox.orders.push((*session, order));
                }
                Err(refusal) => answer(
                    *session,
                    KeyServerReply::Keys { nonce: request.nonce, number: request.number, issue: Err(refusal) },
                ),
            }
        }
    }

    /// The directory for one peer: the roots for a publisher, and the publishers and its entries for a subscriber.
    fn directory(
        &self,
        state: &State,
        asker: (NodeId, &PeerReport, &[Credential]),
        number: u64,
        started_at: Time,
        now: Time,
    ) -> Directory {
        let (asker, PeerReport { stream, action, .. }, credentials) = asker;
        let server = state.stream(*stream).and_then(|stream| stream.key_server.as_ref());
        let is_older = server.is_some_and(|server| server.generations().iter().any(|one| one.made_at < started_at));
        let mut directory = Directory {
            is_unsettled: self.root_lost_at.contains_key(stream)
                || (is_older && now.distance(started_at) < SETTLING_TIME),
            ..Directory::default()
        };
        let all = self.processes.values().flat_map(|process| process.peers.iter().map(move |peer| (process, peer)));
        // A peer that has moved from a dead server is listed twice for a moment.
        let (mut seen, mut places) = (BTreeSet::new(), Vec::new());
        for (process, (contact, report)) in
            all.filter(|(_, (contact, report))| report.stream == *stream && seen.insert(contact.id))
        {
            let is_root = || report.virtual_peers.iter().any(|virtual_peer| virtual_peer.parent.is_none());
            match (report.action, action) {
                _ if !is_entitled(state, process.member, report) => {}
                (Action::Publish, Action::Subscribe) if directory.publishers.len() < MAX_RUNS => {
                    directory.publishers.push(contact.clone());
                }
                (Action::Subscribe, Action::Publish) if is_root() && directory.roots.len() < MAX_LINKS => {
                    directory.roots.push(contact.clone());
                }
                (Action::Subscribe, Action::Subscribe) => places.extend(process.places(contact, report)),
                _ => {}
            }
        }
        let pick = digest(&[asker.as_bytes(), &number.to_be_bytes()]);
        Directory { entries: entries(asker, credentials, &places, &pick), ..directory }
    }

    fn process(&mut self, session: SessionId, member: NodeId) -> &mut MeshProcess {
        self.processes.entry(session).or_insert_with(|| {
            let (peers, credentials, directory_requests, wants_own_peers, requests, taken, in_flight) =
                Default::default();
            MeshProcess { member, peers, credentials, directory_requests, wants_own_peers, requests, taken, in_flight }
        })
    }
}

impl MeshProcess {
    /// Takes the credentials from its requests for directories. Those outside a grant count as none, or a member could
    /// ask who wants what it may not read.
    fn note_credentials(&mut self, state: &State, now: Time) {
        if self.directory_requests.is_empty() && self.credentials.len() <= self.peers.len() {
            return;
        }
        self.credentials.retain(|nonce, _| self.peers.iter().any(|(_, report)| report.nonce == *nonce));
        for (_, report) in &self.peers {
            let Some((_, asked)) = self.directory_requests.get(&report.nonce) else { continue };
            let is_allowed = state.permits_credentials(self.member, report.stream, asked, now);
            self.credentials.insert(report.nonce, if is_allowed { asked.clone() } else { Vec::new() });
        }
    }

    fn credentials_of(&self, report: &PeerReport) -> &[Credential] {
        self.credentials.get(&report.nonce).map_or(&[], Vec::as_slice)
    }

    /// A peer's virtual peers. While its report lacks any that are joining, the rest cannot be told apart.
    fn places<'a>(&'a self, contact: &'a Contact, report: &'a PeerReport) -> impl Iterator<Item = Place<'a>> {
        let all = Some(self.credentials_of(report)).filter(|all| all.len() == report.virtual_peers.len());
        let place = move |(index, report)| Place { contact, report, credential: all.map(|all| &all[index]) };
        report.virtual_peers.iter().enumerate().map(place)
    }
}

/// Whether the member has the right to do what its peer does.
fn is_entitled(state: &State, member: NodeId, report: &PeerReport) -> bool {
    state.stream(report.stream).is_some_and(|stream| match report.action {
        Action::Publish => stream.publishers.get(&member).is_some_and(|publisher| publisher.current.is_some()),
        Action::Subscribe => stream.readers.contains_key(&member),
    })
}
