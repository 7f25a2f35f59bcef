//! A peer's connections: exchanging passes, keeping alive and closing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{NodeId, Time};

use super::limits::MAX_LINKS;
use super::membership::Membership;
use super::rate_limit::RateLimiter;
use crate::wire::mesh::{Contact, Frame, Message, Pass, Rejection};

const PING_INTERVAL: Duration = Duration::from_millis(1500);
/// A link that brings nothing for this long is dead.
const SILENCE: Duration = Duration::from_secs(6);
/// How long the other end has to read a goodbye.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The most messages that wait on one link. A peer that lets more pile up is not reading.
const MAX_QUEUED: usize = 256;
/// The most links that one other peer may have to this one: one for each virtual peer that it has placed or is placing,
/// and some over.
const MAX_LINKS_OF_PEER: usize = 160;

/// The number by which a machine and its driver name one connection.
pub type LinkId = u64;

/// The way in which a link ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CloseReason {
    /// The ends closed it on purpose, and nothing more is owed on it.
    Closed,
    /// The connection failed or was closed, as when a process ends.
    Broken,
    /// The other end may well be alive, and about to ask elsewhere.
    Interrupted,
    /// Nothing has come for too long. The other end may still be alive.
    Silent,
}

/// All the connections of one peer.
#[derive(Default)]
pub(super) struct Links {
    all: BTreeMap<LinkId, PeerLink>,
    made: LinkId,
    /// The links that have ended since the machine last looked.
    pub(super) ended: Vec<(LinkId, CloseReason)>,
}

/// One connection to another peer.
struct PeerLink {
    peer: NodeId,
    /// The other end's verified pass. `None` until it has sent one.
    pass: Option<Pass>,
    /// Whether this end has sent its own pass.
    has_greeted: bool,
    queue: VecDeque<Bytes>,
    heard_at: Time,
    sent_at: Time,
    closed_at: Option<Time>,
    /// The limit on messages that cost this end more than they cost the other.
    quota: RateLimiter,
}

/// The result of receiving one frame.
pub(super) enum Incoming {
    /// The frame needs no more handling.
    Nothing,
    /// The frame was invalid or over the limit, and the link has been cut.
    Rejected,
    /// The frame was the other end's first pass.
    Greeted,
    Frame(Frame),
}

impl Links {
    /// Adds a link, unless there are too many. `peer` is the id that its certificate names, or must name. The end that
    /// dials gives its `greeting`.
    pub(super) fn add(&mut self, peer: NodeId, greeting: Option<Bytes>, now: Time) -> Option<LinkId> {
        let has_room = self.all.len() < MAX_LINKS
            && self.all.values().filter(|link| link.peer == peer).count() < MAX_LINKS_OF_PEER;
        has_room.then_some(())?;
        let (has_greeted, queue, quota) = (greeting.is_some(), greeting.into_iter().collect(), RateLimiter::new(5, 40));
        self.made += 1;
        self.all.insert(
            self.made,
            PeerLink { peer, pass: None, has_greeted, queue, heard_at: now, sent_at: now, closed_at: None, quota },
        );
        Some(self.made)
    }

    pub(super) fn exists(&self, id: LinkId) -> bool {
        self.all.contains_key(&id)
    }

    pub(super) fn pass(&self, id: LinkId) -> Option<&Pass> {
        self.all.get(&id).filter(|link| link.closed_at.is_none())?.pass.as_ref()
    }

    pub(super) fn contact(&self, id: LinkId) -> Option<&Contact> {
        self.pass(id).map(|pass| &pass.holder)
    }

    pub(super) fn send(&mut self, id: LinkId, message: &Message) {
        self.queue(id, message.encode());
    }

    /// Sends a new pass on every link that was sent the old one.
    pub(super) fn greet_again(&mut self, greeting: &Bytes) {
        let greeted: Vec<LinkId> = self.all.iter().filter(|(_, link)| link.has_greeted).map(|(id, _)| *id).collect();
        greeted.into_iter().for_each(|id| self.queue(id, greeting.clone()));
    }

    /// Says goodbye on a link. With `returns`, this peer will ask elsewhere for what it has not acknowledged.
    pub(super) fn close(&mut self, id: LinkId, returns: bool, now: Time) {
        self.send(id, &Message::Bye { returns });
        if let Some(link) = self.all.get_mut(&id).filter(|link| link.closed_at.is_none()) {
            link.closed_at = Some(now);
            self.ended.push((id, CloseReason::Closed));
        }
    }

    /// Drops a link at once, with no goodbye.
    pub(super) fn cut(&mut self, id: LinkId, reason: CloseReason) {
        if self.all.remove(&id).is_some_and(|link| link.closed_at.is_none()) {
            self.ended.push((id, reason));
        }
    }

    pub(super) fn close_all(&mut self, now: Time) {
        self.all.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.close(id, true, now));
    }

    pub(super) fn cut_all(&mut self) {
        self.all.clear();
        self.ended.clear();
    }

    pub(super) fn cut_denied(&mut self, member: &Membership) {
        self.cut_where(CloseReason::Broken, |link| link.pass.as_ref().is_some_and(|pass| member.facts.denies(pass)));
    }

    /// Sends pings, and cuts links that are dead or expired. `was_suspended` says that this process has not been
    /// running, so that silence means nothing.
    pub(super) fn review(&mut self, was_suspended: bool, now: Time) {
        for link in self.all.values_mut() {
            if was_suspended {
                link.heard_at = now;
            }
            if link.pass.is_some() && link.queue.is_empty() && now.distance(link.sent_at) >= PING_INTERVAL {
                link.queue.push_back(Message::Ping.encode());
            }
        }
        self.cut_where(CloseReason::Silent, |link| now.distance(link.heard_at) >= SILENCE);
        self.cut_where(CloseReason::Interrupted, |link| {
            link.closed_at.is_some_and(|at| now.distance(at) >= CLOSE_TIMEOUT)
                || link.pass.as_ref().is_some_and(|pass| pass.expires_at <= now)
        });
    }

    /// Returns the link's next control message, or else what `feed` gives.
    pub(super) fn poll_send(&mut self, id: LinkId, feed: impl FnOnce() -> Option<Bytes>, now: Time) -> Option<Bytes> {
        let link = self.all.get_mut(&id)?;
        let frame = link.queue.pop_front().or_else(|| link.closed_at.is_none().then(feed).flatten())?;
        link.sent_at = now;
        Some(frame)
    }

    /// Decodes a frame. Passes, pings and goodbyes are handled here, and other frames are returned.
    pub(super) fn receive(&mut self, id: LinkId, frame: Bytes, member: &Membership, now: Time) -> Incoming {
        let Some(link) = self.all.get_mut(&id).filter(|link| link.closed_at.is_none()) else {
            return Incoming::Nothing;
        };
        link.heard_at = now;
        let is_costly = |message: &Message| {
            use Message::{Ancestry, Consider, Hello, Join, Want};
            matches!(message, Hello(_) | Join(_) | Want(_) | Ancestry(_) | Consider(_))
        };
        match Frame::decode(frame) {
            Ok(Frame::Message(message)) if is_costly(&message) && !link.quota.take(1, now) => {}
            Ok(Frame::Message(Message::Hello(pass))) => match (member.verify(&pass, now), &link.pass) {
                (Ok(pass), earlier)
                    if pass.holder.id == link.peer && earlier.as_ref().is_none_or(|old| old.what == pass.what) =>
                {
                    // This peer's own pass goes only to a peer that has shown one.
                    if !std::mem::replace(&mut link.has_greeted, true) {
                        link.queue.extend(member.pass.as_ref().map(|(greeting, _)| greeting.clone()));
                    }
                    return if link.pass.replace(pass).is_none() { Incoming::Greeted } else { Incoming::Nothing };
                }
                // The new pass cannot be checked yet, and the earlier one has a while to run.
                (Err(Rejection::Early), Some(_)) => return Incoming::Nothing,
                _ => {}
            },
            _ if link.pass.is_none() => {}
            Ok(Frame::Message(Message::Ping)) => return Incoming::Nothing,
            Ok(Frame::Message(Message::Bye { returns })) => {
                self.cut(id, if returns { CloseReason::Interrupted } else { CloseReason::Closed });
                return Incoming::Nothing;
            }
            Ok(frame) => return Incoming::Frame(frame),
            Err(_) => {}
        }
        self.cut(id, CloseReason::Broken);
        Incoming::Rejected
    }

    fn queue(&mut self, id: LinkId, frame: Bytes) {
        match self.all.get_mut(&id).filter(|link| link.closed_at.is_none()) {
            Some(link) if link.queue.len() < MAX_QUEUED => link.queue.push_back(frame),
            Some(_) => self.cut(id, CloseReason::Interrupted),
            None => {}
        }
    }

    fn cut_where(&mut self, reason: CloseReason, should: impl Fn(&PeerLink) -> bool) {
        let gone = self.all.extract_if(.., |_, link| should(link));
        self.ended.extend(gone.filter(|(_, link)| link.closed_at.is_none()).map(|(id, _)| (id, reason)));
    }
}
