//! A peer's relation to its authority: its right to take part, its pass, and its requests to the key server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::certificate::{Certificate, CertifiedKeys};
use sealbus_crypto::mesh::Parameters;
use sealbus_model::mesh::Credential;
use sealbus_model::{NodeId, StreamId, Time};

use super::labelling::Labelling;
use crate::wire::mesh::{
    Contact, Directory, IssuedKeys, KeyRefusal, KeyRequest, KeyServerReply, KeyServerRequest, MeshInfo, Message,
    PeerClaim, PeerNonce, Rejection, Signable, Signed, WantedKeys, peer_id,
};
use crate::wire::snapshot::{Expiry, Overflow, Snapshot, StreamAccess, Validity};

/// How soon a request to the key server is repeated, since it is lost if the management link is down.
const REPEAT_AFTER: Duration = Duration::from_secs(1);
/// How long a peer waits for keys once those in hand have run out.
const KEY_WAIT: Duration = Duration::from_secs(15);

/// The identity with which a process presents one of its publishers or subscriptions to the key server.
#[derive(Debug, Clone)]
pub struct Introduction {
    pub member: NodeId,
    pub stream: StreamId,
    /// The source of the peer's pseudonym. It must be random and new.
    pub nonce: PeerNonce,
    /// Where other peers can dial it.
    pub address: String,
    /// The keys for its links. They are made for this peer alone, so that they do not show whose it is.
    pub link_keys: CertifiedKeys,
}

/// The reason why a peer cannot go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    Expired(Expiry),
    /// Part of a publisher's rights was taken away, which voids its tickets.
    Narrowed,
    /// Its keys ran out at this time, and no others have come.
    OutOfKeys(Time),
    /// The stream has another mode or another index.
    Changed,
    Refused(KeyRefusal),
}

/// A peer's rights in one mesh, and its outstanding requests to the key server.
pub(super) struct Membership {
    pub(super) introduction: Introduction,
    pub(super) id: NodeId,
    pub(super) facts: Arc<MeshInfo>,
    pub(super) labelling: Arc<Labelling>,
    pub(super) policy: u64,
    /// Whether publishers wait for the slowest subscriber.
    pub(super) blocks: bool,
    pub(super) halt: Option<Halt>,
    validity: Validity,
    /// The last generation's public parameters that were decoded, with its number.
    parameters: Option<(u32, Arc<Parameters>)>,
    /// The encoded greeting with this peer's pass, and the certificate that came with that.
    pub(super) pass: Option<(Bytes, Certificate)>,
    /// The domain's present root certificate. A change of it calls for a new certificate.
    root: Option<Bytes>,
    needs_certificate: bool,
    /// Since when it has had no keys for the present, and when it first saw that.
    out_of_keys: Option<(Time, Time)>,
    /// How many requests have been numbered.
    questions: u64,
    request: Option<Arc<KeyRequest>>,
    next_request_at: Time,
    /// While a directory is wanted: the number of the first request whose answer would do, and when it was last asked
    /// for.
    directory_request: Option<(u64, Time)>,
}

impl Membership {
    /// Makes the membership of a stream in the snapshot. Call `update` next.
    pub(super) fn new(introduction: Introduction, snapshot: &Snapshot) -> Result<Self, Halt> {
        let stream = &snapshot.stream(introduction.stream).ok_or(Halt::Expired(Expiry::Revoked))?.stream;
        let facts = stream.mesh.clone().ok_or(Halt::Changed)?;
        Ok(Self {
            id: peer_id(introduction.member, &introduction.nonce),
            labelling: Labelling::new(stream.id, &facts.settings.schema).into(),
            introduction,
            facts,
            policy: stream.policy,
            blocks: false,
            halt: None,
            validity: Validity::new(snapshot, stream, None),
            parameters: None,
            pass: None,
            root: None,
            needs_certificate: true,
            out_of_keys: None,
            questions: 0,
            request: None,
            next_request_at: Time::MIN,
            directory_request: None,
        })
    }

    /// Applies a snapshot, and returns the peer's rights in it, or `None` if the peer has halted. `rights_of` picks the
    /// rights that the peer depends on, and when they end.
    pub(super) fn update<'a, R>(
        &mut self,
        snapshot: &'a Snapshot,
        rights_of: impl FnOnce(&'a StreamAccess) -> Option<(&'a R, Option<Time>)>,
    ) -> Option<&'a R> {
        let found =
            snapshot.stream(self.introduction.stream).and_then(|access| Some((&access.stream, rights_of(access)?)));
        let halt = match found.map(|(stream, rights)| (stream, &stream.mesh, rights)) {
            _ if self.halt.is_some() => return None,
            None => Halt::Expired(Expiry::Revoked),
            Some((stream, ..)) if stream.policy < self.policy => Halt::Expired(Expiry::Rewound),
            Some((stream, Some(facts), (rights, until))) if facts.settings.schema == self.labelling.schema => {
                (self.facts, self.policy, self.validity) =
                    (facts.clone(), stream.policy, Validity::new(snapshot, stream, until));
                self.blocks = stream.retention.overflow == Overflow::Block;
                let root = snapshot.config.roots.certificates.first().cloned();
                self.needs_certificate |= std::mem::replace(&mut self.root, root.clone()) != root;
                return Some(rights);
            }
            Some(_) => Halt::Changed,
        };
        self.halt = Some(halt);
        None
    }

    pub(super) fn check(&self, now: Time) -> Result<(), Halt> {
        self.halt.map_or(Ok(()), Err)?;
        self.validity.check(now).map_err(Halt::Expired)?;
        let given_up = self.out_of_keys.filter(|(_, seen_at)| now.since(*seen_at) >= KEY_WAIT);
        given_up.map_or(Ok(()), |(since, _)| Err(Halt::OutOfKeys(since)))
    }

    /// Records until when the peer has keys, so that `check` fails once it has been without them for too long.
    pub(super) fn note_keys(&mut self, last_until: Time, now: Time) {
        self.out_of_keys = (last_until <= now).then(|| self.out_of_keys.unwrap_or((last_until, now)));
    }

    pub(super) fn contact(&self) -> Contact {
        Contact { id: self.id, address: self.introduction.address.clone() }
    }

    pub(super) fn verify<T>(&self, signed: &Signed<PeerClaim<T>>, now: Time) -> Result<PeerClaim<T>, Rejection>
    where
        PeerClaim<T>: Signable,
    {
        self.facts.check(signed, self.introduction.stream, now)
    }

    pub(super) fn parameters(&mut self, generation: u32) -> Option<Arc<Parameters>> {
        if self.parameters.as_ref().is_none_or(|(known, _)| *known != generation) {
            self.parameters = Some((generation, self.facts.generation(generation)?.parameters.decode()?.into()));
        }
        self.parameters.as_ref().map(|(_, parameters)| parameters.clone())
    }

    /// Returns a request for keys, if one is due. `wanted` says what to ask for, and whether anything is lacking.
    pub(super) fn poll_request(
        &mut self,
        now: Time,
        wanted: impl FnOnce() -> (WantedKeys, bool),
    ) -> Option<KeyServerRequest> {
        if now < self.next_request_at && self.next_request_at <= now + REPEAT_AFTER {
            return None;
        }
        if self.request.is_none() {
            let (wanted, is_lacking) = wanted();
            (is_lacking || std::mem::take(&mut self.needs_certificate)).then_some(())?;
            let Introduction { stream, nonce, address, link_keys, .. } = self.introduction.clone();
            (self.questions, self.needs_certificate) = (self.questions + 1, false);
            self.request =
                Some(KeyRequest { nonce, number: self.questions, stream, address, link_keys, wanted }.into());
        }
        self.next_request_at = now + REPEAT_AFTER;
        self.request.clone().map(KeyServerRequest::Keys)
    }

    /// Returns the outstanding request and its keys, if `answer` grants that request.
    pub(super) fn take_issue<'a>(
        &mut self,
        answer: &'a KeyServerReply,
        now: Time,
    ) -> Option<(Arc<KeyRequest>, &'a IssuedKeys)> {
        let KeyServerReply::Keys { nonce, number, issue } = answer else { return None };
        let request = self.request.take_if(|request| (request.nonce, request.number) == (*nonce, *number))?;
        match issue {
            Ok(issue) => {
                // After an empty answer, asking again at once would only get another.
                let is_empty = issue.tickets.is_empty() && issue.virtual_peers.is_empty() && issue.keys.is_empty();
                self.next_request_at = if is_empty { now + REPEAT_AFTER / 4 } else { Time::MIN };
                self.pass = Some((Message::Hello(issue.pass.clone()).encode(), issue.certificate.clone()));
                return Some((request, issue));
            }
            // A snapshot that explains the refusal is on its way.
            Err(KeyRefusal::NotGranted) => self.next_request_at = now + REPEAT_AFTER / 4,
            Err(refusal) => self.halt = Some(Halt::Refused(*refusal)),
        }
        None
    }

    /// Asks for a directory that is made after the authority has this peer's present report.
    pub(super) fn request_directory(&mut self) {
        self.directory_request = Some((self.questions + 1, Time::MIN));
    }

    pub(super) fn awaits_directory(&self) -> bool {
        self.directory_request.is_some()
    }

    pub(super) fn poll_directory_request(&mut self, credentials: &[Credential], now: Time) -> Option<KeyServerRequest> {
        let (_, asked_at) =
            self.directory_request.as_mut().filter(|(_, asked_at)| now.distance(*asked_at) >= REPEAT_AFTER)?;
        (*asked_at, self.questions) = (now, self.questions + 1);
        Some(KeyServerRequest::Directory {
            nonce: self.introduction.nonce,
            number: self.questions,
            credentials: credentials.to_vec(),
        })
    }

    pub(super) fn take_directory<'a>(&mut self, answer: &'a KeyServerReply) -> Option<&'a Directory> {
        let KeyServerReply::Directory { nonce, number, directory } = answer else { return None };
        let is_ours = *nonce == self.introduction.nonce;
        self.directory_request.take_if(|(first, _)| is_ours && *first <= *number).map(|_| directory)
    }
}
