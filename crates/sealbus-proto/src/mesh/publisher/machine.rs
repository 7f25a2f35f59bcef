//! Beginning a mesh publisher, and its handling of snapshots, tickets, links and timers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::mesh::Signer;
use sealbus_crypto::module::Library;
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{SigningKeys, Stack};
use sealbus_model::{Action, Time};

use super::capsules::HeldTicket;
use super::roots::RootLinks;
use super::rounds::Rounds;
use super::state::MeshRun;
use crate::mesh::base::{DriverAction, MeshMachine, PeerCore};
use crate::mesh::labelling::advertised;
use crate::mesh::limits::{CAPSULES_PER_SECOND, MAX_ROUTE_KEYS, MAX_SUBSTREAMS, TICK};
use crate::mesh::links::{Incoming, LinkId};
use crate::mesh::membership::{Halt, Introduction, Membership};
use crate::mesh::rate_limit::RateLimiter;
use crate::publish::counts::withheld_of;
use crate::wire::management::{Report, RunReport, RunStage};
use crate::wire::mesh::{Frame, KeyServerReply, Message, Strategy, WantedKeys, publisher_nonce};
use crate::wire::snapshot::{Expiry, Snapshot};

impl MeshRun {
    /// Begins a run, if the snapshot allows it. `keys` must be random and new, since the run's pseudonym is made from
    /// them.
    pub fn begin(
        introduction: Introduction,
        keys: &SigningKeys,
        library: Option<Arc<dyn Library>>,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<Self, Halt> {
        let stream = introduction.stream;
        let rights =
            snapshot.stream(stream).and_then(|access| access.publish.clone()).ok_or(Halt::Expired(Expiry::Revoked))?;
        let (salt, signer) = (introduction.nonce, Signer::new(keys));
        let nonce = publisher_nonce(&salt, &signer.verifier());
        let member = Membership::new(Introduction { nonce, ..introduction }, snapshot)?;
        let signers = Modules::default().authenticators(&Stack::default()).and_then(|all| all.signers(keys, stream));
        let mut source = Self {
            rounds: Rounds::new(stream, member.id, member.policy, signer, signers.expect("it is built in"), now),
            base: PeerCore::new(member, now),
            salt,
            transforms: snapshot.modules(library.clone()).transforms(&rights.stack),
            library,
            rights,
            rate: None,
            tickets: BTreeMap::new(),
            period: None,
            period_until: Time::MIN,
            spares: HashMap::new(),
            busy_cells: None,
            quota: RateLimiter::new(CAPSULES_PER_SECOND, MAX_SUBSTREAMS as u32),
            roots: RootLinks::default(),
            tally: BTreeMap::new(),
            stage: RunStage::Starting,
            ended_at: None,
        };
        source.update(snapshot, now);
        source.base.check(now).map(|()| source)
    }

    fn ask_for_tickets(&mut self, now: Time) {
        let (member, key) = (&mut self.base.member, &self.rounds.signer);
        let mut epochs = member.facts.epochs_at(now);
        self.tickets.retain(|epoch, _| epochs.contains(epoch));
        epochs.retain(|epoch| !self.tickets.contains_key(epoch));
        let is_lacking = !epochs.is_empty();
        let request = member
            .poll_request(now, || (WantedKeys::Tickets { key: key.verifier(), salt: self.salt, epochs }, is_lacking));
        self.base
            .actions
            .extend(request.into_iter().chain(member.poll_directory_request(&[], now)).map(DriverAction::Ask));
        let until = self.period.as_ref().and_then(|period| member.facts.span(period.held_ticket.ticket.epoch));
        member.note_keys(until.filter(|_| self.ended_at.is_none()).map_or(Time::MAX, |span| span.end), now);
    }
}

impl MeshMachine for MeshRun {
    fn base(&mut self) -> &mut PeerCore {
        &mut self.base
    }

    /// Applies a new snapshot. Once this returns, no event is taken under an earlier key.
    fn update(&mut self, snapshot: &Snapshot, now: Time) {
        let member = &mut self.base.member;
        let Some(rights) =
            member.update(snapshot, |access| access.publish.as_ref().map(|rights| (rights, rights.until)))
        else {
            return;
        };
        if rights.since != self.rights.since {
            return member.halt = Some(Halt::Narrowed);
        }
        self.transforms = snapshot.modules(self.library.clone()).transforms(&rights.stack);
        self.rate = snapshot.stream(member.introduction.stream).and_then(|access| access.stream.rate);
        let has_other_grants = (&rights.allowed, rights.until) != (&self.rights.allowed, self.rights.until);
        if has_other_grants {
            self.tickets.clear();
        }
        // A new generation comes with new keys for every view.
        if has_other_grants || rights.views != self.rights.views || self.transforms.is_err() {
            self.period_until = Time::MIN;
        }
        self.rights = rights.clone();
        self.base.links.cut_denied(member);
        self.renew_period(now);
    }

    fn handle_answer(&mut self, answer: &KeyServerReply, now: Time) {
        if let Some(directory) = self.base.member.take_directory(answer) {
            self.roots.handle_directory(directory, &mut self.base, now);
        }
        let Some((_, issue)) = self.base.member.take_issue(answer, now) else { return };
        self.base.send_new_pass();
        for issued in
            issue.tickets.iter().filter(|one| advertised(&one.advertisement).as_ref() == Some(&self.rights.allowed))
        {
            let parameters =
                issued.ticket.unverified().and_then(|ticket| self.base.member.parameters(ticket.epoch.generation));
            let held_ticket = parameters
                .and_then(|found| HeldTicket::new(issued.ticket.clone(), issued.advertisement.clone(), found));
            self.tickets.extend(held_ticket.map(|held_ticket| (held_ticket.ticket.epoch, held_ticket.into())));
        }
    }

    fn handle_frame(&mut self, link: LinkId, frame: Bytes, now: Time) {
        let base = &mut self.base;
        match base.receive(link, frame, now) {
            Incoming::Nothing | Incoming::Rejected => {}
            Incoming::Greeted => match base.links.pass(link).filter(|pass| pass.what == Action::Subscribe) {
                Some(pass) => self.roots.greeted(link, pass.holder.clone(), base),
                None => base.reject(link),
            },
            Incoming::Frame(Frame::Message(Message::Want(want))) => {
                let takes_route_keys = base.member.facts.settings.strategy == Strategy::MultiCredential;
                base.downstream.want(link, want, if takes_route_keys { MAX_ROUTE_KEYS } else { 0 });
            }
            Incoming::Frame(Frame::Message(Message::Ack { weight, rounds })) => {
                base.downstream.handle_ack(link, weight, rounds)
            }
            Incoming::Frame(_) => base.reject(link),
        }
    }

    fn poll(&mut self, now: Time) -> Duration {
        let Some(ended) = self.base.review(now) else { return TICK };
        self.roots.poll(&ended, &mut self.base, now);
        self.renew_period(now);
        self.ask_for_tickets(now);
        let PeerCore { member, downstream, actions, .. } = &mut self.base;
        let Some(period) = self.period.as_mut().filter(|_| self.roots.are_known()) else { return TICK };
        let wait = if self.ended_at.is_none() { self.rounds.poll(period, &mut downstream.buffer, now) } else { TICK };
        let (run, ended_rounds) = (self.rounds.header.run, self.rounds.header.number);
        let everywhere = downstream.rounds_everywhere(run, ended_rounds, None, member.blocks, now);
        self.rounds.acknowledge(everywhere);
        let stage = match (self.stage, self.ended_at) {
            (RunStage::Live, Some(end_sealed_at)) if everywhere == ended_rounds => RunStage::Finished { end_sealed_at },
            (RunStage::Starting, _) => RunStage::Live,
            (stage, _) => stage,
        };
        actions.extend((std::mem::replace(&mut self.stage, stage) != stage).then_some(DriverAction::Report));
        wait.min(TICK)
    }

    fn describe(&self, report: &mut Report) {
        let Some(peer) = self.base.describe(Action::Publish, Vec::new()) else { return };
        report.publishing.push(RunReport {
            stream: peer.stream,
            run: self.run(),
            instance: 0,
            serial: 0,
            began_at: self.rounds.header.began_at,
            policy: self.base.member.policy,
            stack: self.rights.stack.clone(),
            key_versions: self.rights.views.iter().rev().map(|view| (view.id, view.key_version)).collect(),
            withheld: withheld_of(self.view_counts()),
            stage: self.stage,
        });
        report.peers.push(peer);
    }
}
