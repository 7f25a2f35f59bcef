//! Beginning a mesh subscription's peer, and its handling of snapshots, keys, frames and timers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::module::Library;
use sealbus_model::{Action, Filter, Time};

use super::arrivals::Arrival;
use super::intake::Intake;
use super::keyring::PeerKeys;
use super::run::FollowedRun;
use super::state::Peer;
use super::upstream::{Supplier, Upstream};
use super::virtual_peer::VirtualPeer;
use crate::mesh::base::{DriverAction, MeshMachine, PeerCore};
use crate::mesh::limits::TICK;
use crate::mesh::links::{Incoming, LinkId};
use crate::mesh::membership::{Halt, Introduction, Membership};
use crate::mesh::pseudonym::run_of;
use crate::mesh::rate_limit::RateLimiter;
use crate::subscribe::Notice;
use crate::wire::management::{Report, SubscriptionReport};
use crate::wire::mesh::{Entry, Frame, KeyServerReply, Message, Rejection};
use crate::wire::snapshot::{Expiry, Snapshot};

/// How often a root reads the directory, to find roots that cover it and publishers that cannot reach it. Those
/// publishers wait for longer than this.
const ROOT_DIRECTORY_INTERVAL: Duration = Duration::from_secs(3);
const DIRECTORY_INTERVAL: Duration = Duration::from_secs(60);
/// How often the authority's list of runs is compared with those that have come.
const ACCOUNTING_INTERVAL: Duration = Duration::from_secs(2);
/// How long a peer waits for the authority before a notice says so.
const AUTHORITY_WAIT: Duration = Duration::from_secs(5);
/// Publishers' clocks may be this far behind, so a subscription is ready no sooner after its start.
const CLOCK_ALLOWANCE: Duration = Duration::from_millis(50);

impl Peer {
    /// Begins a subscription, if the snapshot allows it.
    pub fn begin(
        introduction: Introduction,
        filters: Vec<Filter>,
        library: Option<Arc<dyn Library>>,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<Self, Halt> {
        let rights = snapshot.stream(introduction.stream).and_then(|access| access.read.as_ref());
        let mut peer = Self {
            granted_since: rights.ok_or(Halt::Expired(Expiry::Revoked))?.granted_since,
            base: PeerCore::new(Membership::new(introduction, snapshot)?, now),
            keyring: PeerKeys::new(filters, library),
            intake: Intake::new(now),
            upstream: Upstream::default(),
            virtual_peers: Vec::new(),
            reported_virtual_peers: Vec::new(),
            applicants: BTreeMap::new(),
            join_quota: RateLimiter::new(200, 800),
            directory_at: None,
            listed: Vec::new(),
            accounted_at: now,
            waiting_for_authority: None,
            is_ready: false,
            first_ready_at: None,
        };
        peer.update(snapshot, now);
        peer.base.check(now).map(|()| peer)
    }

    fn handle_message(&mut self, link: LinkId, frame: Frame, encoded: Bytes, now: Time) -> Result<(), Rejection> {
        let is_subscriber = self.base.links.pass(link).is_some_and(|pass| pass.what == Action::Subscribe);
        let message = match (frame, self.upstream.supplier(link)) {
            (Frame::Batch(batch), Some(_)) => return self.intake.batch(batch, &mut self.base, now),
            (Frame::Message(Message::Capsule(capsule)), Some(_)) => {
                return self.intake.capsule(&capsule, encoded, &mut self.keyring, &mut self.base, now);
            }
            (Frame::Message(Message::Ledger(ledger)), Some(_)) => {
                let ledgers_sent = self.intake.ledger(&ledger, encoded, &self.base.member, now)?;
                ledgers_sent.into_iter().for_each(|(run, round)| self.upstream.note_ledger(link, run, round));
                return Ok(());
            }
            (Frame::Message(message), _) if is_subscriber => message,
            _ => return Err(Rejection::Forged),
        };
        match (message, self.upstream.supplier(link)) {
            (Message::Join(token), None) => return self.answer_join(link, &token, now),
            (Message::Want(want), None) => return self.answer_want(link, want, now),
            (Message::Ack { weight, rounds }, None) => self.base.downstream.handle_ack(link, weight, rounds),
            (Message::Verdict(verdict), None) => {
                let searcher = self.virtual_peers.iter_mut().find(|one| one.owns(link)).ok_or(Rejection::Forged)?;
                searcher.handle_verdict(link, verdict, &mut self.base, now);
            }
            (Message::Ancestry(ancestry), _) => return self.follow_ancestry(link, ancestry, now),
            (Message::Consider(sibling), Some(Supplier::Parent(index))) => {
                self.virtual_peers[index].consider(&sibling, now, now)
            }
            _ => return Err(Rejection::Forged),
        }
        Ok(())
    }

    /// Asks again for the frames that were dropped, after something has come from the authority.
    fn end_authority_wait(&mut self, now: Time) {
        if self.waiting_for_authority.take().is_some() {
            self.upstream.ask_afresh();
            self.intake.runs.values_mut().for_each(|run| run.reset_timeouts(now));
        }
    }

    /// Accounts for the listed runs, and asks for the keys and the directory when they are due.
    fn poll_authority(&mut self, now: Time) {
        let member = &mut self.base.member;
        member.note_keys(self.keyring.last_until(member).unwrap_or(Time::MAX), now);
        let interval = if self.virtual_peers.iter().any(VirtualPeer::is_root) {
            ROOT_DIRECTORY_INTERVAL
        } else {
            DIRECTORY_INTERVAL
        };
        let mut needs_directory = self.directory_at.is_none_or(|at| now.distance(at) >= interval);
        if let Some(ready_at) = self.first_ready_at.filter(|_| now.distance(self.accounted_at) >= ACCOUNTING_INTERVAL) {
            self.accounted_at = now;
            let listed = if self.virtual_peers.is_empty() { &[][..] } else { &self.listed };
            needs_directory |= self.intake.account_for(listed, ready_at, now);
            let may_have_ended = |run: &FollowedRun| run.is_quiet(now) && !run.is_silent(now);
            self.base.actions.extend(self.intake.runs.values().any(may_have_ended).then_some(DriverAction::Refresh));
        }
        // A directory that was read before the keys came would be stale by the time of the search.
        if needs_directory && !member.awaits_directory() && self.keyring.present(member, now).is_some() {
            member.request_directory();
        }
        let ahead = member.facts.epochs_at(now);
        let request = member.poll_request(now, || self.keyring.wanted(&ahead));
        let directory_request = member.poll_directory_request(&self.keyring.credentials, now);
        self.base.actions.extend(request.into_iter().chain(directory_request).map(DriverAction::Ask));
    }
}

impl MeshMachine for Peer {
    fn base(&mut self) -> &mut PeerCore {
        &mut self.base
    }

    fn update(&mut self, snapshot: &Snapshot, now: Time) {
        let member = &mut self.base.member;
        let Some(rights) = member.update(snapshot, |access| access.read.as_ref().map(|read| (read, read.until))) else {
            return;
        };
        // The member was revoked and granted again, and other peers deny this peer's pass.
        if rights.granted_since != self.granted_since {
            return member.halt = Some(Halt::Expired(Expiry::Revoked));
        }

        if self.listed != rights.runs {
            (self.listed, self.accounted_at) = (rights.runs.clone(), Time::MIN);
        }
        self.keyring.update(rights, snapshot);
        self.base.links.cut_denied(member);
        self.intake.drop_denied(member, now);
        self.review_credentials(now);
        self.end_authority_wait(now);
    }

    fn handle_answer(&mut self, answer: &KeyServerReply, now: Time) {
        if matches!(answer, KeyServerReply::AskAgain(nonce) if *nonce == self.base.member.introduction.nonce) {
            self.base.member.request_directory();
        }
        if let Some(directory) = self.base.member.take_directory(answer) {
            self.directory_at = Some(now);
            self.upstream.handle_directory(&directory.publishers, now);
            for (virtual_peer, credential) in self.virtual_peers.iter_mut().zip(&self.keyring.credentials) {
                let entry = directory.entries.iter().find(|entry| entry.credential == *credential);
                virtual_peer.handle_entry(entry.unwrap_or(&Entry::default()), now);
            }
        }
        let Some((request, issue)) = self.base.member.take_issue(answer, now) else { return };
        self.keyring.take(&request.wanted, issue, &self.base.member, now);
        self.base.send_new_pass();
        if !issue.virtual_peers.is_empty() && !self.keyring.route_keys(1, &self.base.member).is_empty() {
            self.upstream.ask_afresh();
        }
        if !issue.virtual_peers.is_empty() || !issue.keys.is_empty() {
            self.end_authority_wait(now);
        }
    }

    fn handle_frame(&mut self, link: LinkId, encoded: Bytes, now: Time) {
        match self.base.receive(link, encoded.clone(), now) {
            Incoming::Nothing | Incoming::Rejected => {}
            Incoming::Greeted => {
                let publisher = self.base.links.pass(link).filter(|pass| pass.what == Action::Publish);
                publisher
                    .map(|pass| run_of(pass.holder.id))
                    .into_iter()
                    .for_each(|run| self.greet_publisher(link, run, now));
            }
            Incoming::Frame(frame) => match self.handle_message(link, frame, encoded, now) {
                Ok(()) => {}
                Err(Rejection::Forged) => self.base.reject(link),
                Err(Rejection::Ended) => self.base.counters.rejected += 1,
                Err(Rejection::Early) => _ = self.waiting_for_authority.get_or_insert((now, false)),
            },
        }
    }

    fn poll(&mut self, now: Time) -> Duration {
        let was_suspended = self.base.was_suspended(now);
        let Some(ended) = self.base.review(now) else { return TICK };
        ended.into_iter().for_each(|(link, _)| self.handle_ended(link, now));
        if self.keyring.review_at.is_some_and(|at| at <= now) {
            self.review_credentials(now);
        }
        self.base.actions.extend(was_suspended.then_some(DriverAction::Refresh));
        if was_suspended || !self.is_ready {
            self.intake.runs.values_mut().for_each(|run| run.reset_timeouts(now));
        }
        if !self.intake.advance(&mut self.base, now) {
            self.waiting_for_authority.get_or_insert((now, false));
        }
        if let Some((since, is_reported)) = &mut self.waiting_for_authority
            && now.since(*since) >= AUTHORITY_WAIT
            && !std::mem::replace(is_reported, true)
        {
            self.intake.arrivals.push(Arrival::Notice(Notice::AwaitingAuthority {}));
        }
        self.poll_virtual_peers(now);
        self.poll_upstream(now);
        self.poll_authority(now);
        self.is_ready |= self.directory_at.is_some()
            && self.virtual_peers.iter().all(|one| one.has_settled)
            && !self.base.member.awaits_directory()
            && self.upstream.is_settled()
            && now.distance(self.intake.started_at) >= CLOCK_ALLOWANCE;
        self.first_ready_at = self.first_ready_at.or(self.is_ready.then_some(now));
        if self.base.links.ended.is_empty() { TICK } else { Duration::ZERO }
    }

    fn describe(&self, report: &mut Report) {
        let Some(peer) = self.base.describe(Action::Subscribe, self.reported_virtual_peers.clone()) else { return };
        let (stack, (need, paths)) = (self.keyring.newest_stack(), Default::default());
        report.subscribing.push(SubscriptionReport {
            stream: peer.stream,
            stack,
            key: None,
            need,
            paths,
            foreign_messages: 0,
        });
        report.peers.push(peer);
    }
}
