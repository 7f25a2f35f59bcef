//! A mesh's key server: deciding what a peer may have, and making it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::certificate::{Root, Subject};
use sealbus_crypto::mesh::{Master, Signer, SubscriptionKey};
use sealbus_crypto::{Entropy, Secret};
use sealbus_model::mesh::{Credential, MAX_CREDENTIALS, Region};
use sealbus_model::{Action, NodeId, StreamId, Time, View};
use sealbus_proto::mesh::{Labelling, MAX_ADVERTISEMENT_BYTES, MAX_ASKED, advertise, commitment};
use sealbus_proto::wire;
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::mesh::{
    Contact, Epoch, GRACE, IssuedKeys, IssuedTicket, JoinPermission, KeyRefusal, KeyRequest, KeyServerReply, KeyTerm,
    MeshSettings, PeerClaim, PublishPermission, Signable, Signed, VirtualPeerKeys, WantedKeys, mark, peer_id,
    publisher_nonce,
};

use super::tables::GenerationRecord;
use crate::policy::tables::{IntervalRecord, ReaderRecord, Stream};
use crate::state::State;

/// The most rows in all the keys of one term. Each costs its holder three Miller loops for a capsule.
const MAX_ROWS: usize = 512;
/// How far a peer's clock may be ahead when it asks for the next epoch.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// A peer's request for keys or tickets that has been allowed, with all that is needed to answer it. Answering takes
/// pairings, so a driver does that away from its links.
pub struct KeyOrder {
    request: Arc<KeyRequest>,
    now: Time,
    /// When the member's grant ends.
    until: Time,
    /// The secret from which the mark on each claim derives.
    right: Secret,
    holder: Contact,
    root: Root,
    labelling: Labelling,
    generations: Vec<GenerationRecord>,
    epochs: Vec<Epoch>,
    /// What a publisher may publish. `None` for a subscriber.
    allowed: Option<View>,
    /// For a subscriber, each term with the regions that it is granted in it.
    terms: Vec<(KeyTerm, Vec<Region>)>,
    /// The peer's link is given no other order until this is dropped.
    pub(crate) in_flight: Arc<()>,
}

impl State {
    /// Checks a peer's request against its member's grants.
    pub fn authorise_key_request(
        &self,
        member: NodeId,
        request: &Arc<KeyRequest>,
        now: Time,
    ) -> Result<KeyOrder, KeyRefusal> {
        let stream = self.stream(request.stream).filter(|_| is_address(&request.address));
        let found = stream.and_then(|one| Some((one, one.key_server.as_ref()?, &one.settings.mesh.as_ref()?.schema)));
        let (stream, server, schema) = found.ok_or(KeyRefusal::NotGranted)?;
        let is_timely = |epoch: &Epoch| {
            let record = server.generations().iter().find(|record| record.public.number == epoch.generation);
            record
                .map(|record| (record.public.span(epoch.number), record.public.epoch))
                .is_some_and(|(span, length)| span.start <= now + length + CLOCK_SKEW && now < span.end + GRACE)
        };
        let (mut allowed, mut terms) = (None, Vec::new());
        let (right, until, epochs) = match &request.wanted {
            WantedKeys::Tickets { key, salt, epochs } => {
                (request.nonce == publisher_nonce(salt, key)).then_some(()).ok_or(KeyRefusal::NotGranted)?;
                let publisher = stream.publishers.get(&member).ok_or(KeyRefusal::NotGranted)?;
                let view = allowed.insert(publisher.current.clone().ok_or(KeyRefusal::NotGranted)?);
                (wire::encode(view).len() <= MAX_ADVERTISEMENT_BYTES).then_some(()).ok_or(KeyRefusal::TooLarge)?;
                (server.right(member, Action::Publish, publisher.since), publisher.until, epochs)
            }
            WantedKeys::Keys { credentials, epochs, terms: asked } => {
                let reader = stream.readers.get(&member).ok_or(KeyRefusal::NotGranted)?;
                if !self.permits_credentials(member, stream.id, credentials, now) {
                    return Err(KeyRefusal::NotGranted);
                }
                for term in asked.iter().take(MAX_ASKED).filter(|term| is_timely(&term.epoch)) {
                    let Some(granted) = granted_in(stream, reader, term) else { continue };
                    let regions = schema.granted_regions(granted);
                    let rows = |region| 1 + schema.clauses(region).iter().map(Vec::len).sum::<usize>();
                    (regions.iter().map(rows).sum::<usize>() <= MAX_ROWS).then_some(()).ok_or(KeyRefusal::TooLarge)?;
                    terms.push((*term, regions));
                }
                (server.right(member, Action::Subscribe, reader.granted_since), reader.until, epochs)
            }
        };
        // A retired generation may be retired because its secrets leaked, so nobody new publishes under it.
        let newest = server.generations().last().ok_or(KeyRefusal::NotGranted)?.public.number;
        let is_open = |epoch: &&Epoch| is_timely(epoch) && (allowed.is_none() || epoch.generation == newest);
        Ok(KeyOrder {
            request: request.clone(),
            now,
            until: until.unwrap_or(Time::MAX),
            right,
            holder: Contact { id: peer_id(member, &request.nonce), address: request.address.clone() },
            root: self.settings.root.clone(),
            labelling: Labelling::new(stream.id, schema),
            generations: server.generations().to_vec(),
            epochs: epochs.iter().take(MAX_ASKED).filter(is_open).copied().collect(),
            allowed,
            terms,
            in_flight: Arc::default(),
        })
    }

    /// Whether a member's present or recent grants let it route on all these credentials.
    pub(crate) fn permits_credentials(&self, member: NodeId, stream: StreamId, all: &[Credential], now: Time) -> bool {
        let found = self.stream(stream).and_then(|one| Some((one.readers.get(&member)?, one.settings.mesh.as_ref()?)));
        let Some((reader, MeshSettings { schema, .. })) = found else { return false };
        let recent = reader.intervals.iter().filter(|held| held.closed_at.is_none_or(|at| now < at + 2 * GRACE));
        let granted: Vec<Region> =
            recent.flat_map(|held| &held.granted).flat_map(|view| schema.granted_regions(view)).collect();
        all.len() <= MAX_CREDENTIALS && all.iter().all(|one| schema.permits(&granted, one))
    }
}

/// What the reader was granted in this term. A view's key version changes with every change in what one of its readers
/// is granted, so there is one answer.
fn granted_in<'a>(stream: &Stream, reader: &'a ReaderRecord, term: &KeyTerm) -> Option<&'a View> {
    let key = stream.views.get(&term.view)?.keys.get(&term.key_version)?;
    let covers = |held: &&IntervalRecord| {
        held.withdrawal.is_none() && held.interval.view == term.view && held.interval.covers(key.from_policy)
    };
    reader.intervals.iter().find(covers)?.granted.as_ref()
}

impl KeyOrder {
    /// Makes the keys, tickets and certificate that were asked for.
    pub fn fill(self, entropy: &mut dyn Entropy) -> KeyServerReply {
        let newest = &self.generations.last().expect("`order` checked that").public;
        let next = Epoch { number: newest.epoch_at(self.now).number + 1, generation: newest.number };
        let subject = Subject { node: self.holder.id, keys: &self.request.link_keys, is_server: true, unit: None };
        let action = if self.allowed.is_some() { Action::Publish } else { Action::Subscribe };
        let mut issue = IssuedKeys {
            pass: self.claim(next, action),
            certificate: self.root.issue(&subject, self.now..newest.span(next.number).end + GRACE),
            tickets: Vec::new(),
            virtual_peers: Vec::new(),
            keys: self.terms.iter().map(|(term, regions)| (*term, self.keys(*term, regions, entropy))).collect(),
        };
        for epoch in &self.epochs {
            match (&self.request.wanted, &self.allowed) {
                (WantedKeys::Tickets { key, .. }, Some(allowed)) => {
                    let advertisement: Bytes = advertise(allowed, entropy).into();
                    let ticket =
                        self.claim(*epoch, PublishPermission { key: *key, commitment: commitment(&advertisement) });
                    issue.tickets.push(IssuedTicket { ticket, advertisement });
                }
                (WantedKeys::Keys { credentials, .. }, _) => {
                    let keys = credentials.iter().map(|credential| self.virtual_peer_keys(*epoch, credential, entropy));
                    issue.virtual_peers.push((*epoch, keys.collect()));
                }
                _ => {}
            }
        }
        KeyServerReply::Keys { nonce: self.request.nonce, number: self.request.number, issue: Ok(issue.into()) }
    }

    pub(crate) fn keys(&self, term: KeyTerm, regions: &[Region], entropy: &mut dyn Entropy) -> Vec<SubscriptionKey> {
        let master = Master::from_seed(&self.generation(term.epoch).master);
        regions.iter().map(|region| master.subscription_key(&self.labelling.clauses(term, region), entropy)).collect()
    }

    fn virtual_peer_keys(&self, epoch: Epoch, credential: &Credential, entropy: &mut dyn Entropy) -> VirtualPeerKeys {
        let master = Master::from_seed(&self.generation(epoch).master);
        let (token, token_secret) = master.join_token(&self.labelling.ancestors(epoch, credential), entropy);
        let node = self.labelling.node(epoch, Some(credential));
        VirtualPeerKeys {
            route: (!credential.path.is_empty()).then(|| master.route_key(&node)),
            join: master.join_key(&node),
            token: self.claim(epoch, JoinPermission { tree: credential.tree, token }),
            token_secret,
        }
    }

    /// Signs `what` for the holder, to be valid in this epoch.
    fn claim<T>(&self, epoch: Epoch, what: T) -> Signed<PeerClaim<T>>
    where
        PeerClaim<T>: Signable,
    {
        let (record, holder) = (self.generation(epoch), self.holder.clone());
        let (expires_at, mark) =
            (self.until.min(record.public.span(epoch.number).end + GRACE), mark(&self.right, holder.id));
        let claim = PeerClaim { stream: self.request.stream, holder, epoch, expires_at, mark, what };
        Signed::new(&claim, &Signer::new(&record.signing))
    }

    pub(crate) fn generation(&self, epoch: Epoch) -> &GenerationRecord {
        let found = self.generations.iter().find(|record| record.public.number == epoch.generation);
        found.expect("`order` kept only epochs of these generations")
    }
}
