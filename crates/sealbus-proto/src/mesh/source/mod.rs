//! One run of a publisher in a mesh.

mod capsules;
mod period;
mod roots;
mod rounds;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use capsules::Permit;
pub use capsules::{CapsuleJob, SealedCapsule};
use period::Period;
use roots::Roots;
use rounds::Rounds;
use sealbus_crypto::mesh::Signer;
use sealbus_crypto::module::{Library, Obstacle};
use sealbus_crypto::stack::{Modules, Transforms, Unusable};
use sealbus_crypto::{SigningKeys, Stack};
use sealbus_model::event::sealed_size;
use sealbus_model::mesh::Cell;
use sealbus_model::{Action, Event, Parsed, Rate, RunId, Time, View, ViewId, share};

use super::labelling::advertised;
use super::links::{Incoming, LinkId};
use super::membership::{Halt, Introduction, Membership};
use super::quota::Quota;
use super::{Base, CAPSULES_PER_SECOND, DriverAction, MAX_LANES, MAX_SIEVES, Machine, TICK};
use crate::publish::{PublishError, ViewTally, withheld_of};
use crate::wire::management::{Report, RunReport, RunStage};
use crate::wire::mesh::{Answer, Epoch, Frame, Message, Nonce, Strategy, Term, Wish, publisher_nonce};
use crate::wire::snapshot::{Expiry, PublishRights, Snapshot};

pub struct Source {
    base: Base,
    salt: Nonce,
    library: Option<Arc<dyn Library>>,
    rights: PublishRights,
    transforms: Result<Transforms, Unusable>,
    rate: Option<Rate>,
    permits: BTreeMap<Epoch, Arc<Permit>>,
    /// `None` until the first ticket.
    period: Option<Period>,
    /// Until when the period may take events. It takes none once a snapshot has outdated it.
    period_until: Time,
    /// Capsules that have yet to get a lane.
    spares: HashMap<(Term, Cell), SealedCapsule>,
    /// The cells that are to get capsules for the next epoch ahead of it.
    busy_cells: Option<Vec<(usize, Cell)>>,
    quota: Quota,
    rounds: Rounds,
    roots: Roots,
    tally: BTreeMap<ViewId, ViewTally>,
    stage: RunStage,
    ended_at: Option<Time>,
}

/// Unless it was taken, the event comes back.
pub enum Attempt {
    Taken,
    /// For acknowledgements, a ticket, a module or the quota of capsules.
    MustWait(Event),
    /// Run them, add what they make, and try again.
    NeedsCapsules(Event, Vec<CapsuleJob>),
}

impl Source {
    /// `keys` must be random and new: they are the run's pseudonym.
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
            base: Base::new(member, now),
            salt,
            transforms: snapshot.modules(library.clone()).transforms(&rights.stack),
            library,
            rights,
            rate: None,
            permits: BTreeMap::new(),
            period: None,
            period_until: Time::MIN,
            spares: HashMap::new(),
            busy_cells: None,
            quota: Quota::new(CAPSULES_PER_SECOND, MAX_LANES as u32),
            roots: Roots::default(),
            tally: BTreeMap::new(),
            stage: RunStage::Starting,
            ended_at: None,
        };
        source.update(snapshot, now);
        source.base.check(now).map(|()| source)
    }

    /// The caller checks [`Base::check`] first. After an error the run goes on, without that event.
    pub fn publish(&mut self, event: Event, now: Time) -> Result<Attempt, PublishError> {
        assert!(self.ended_at.is_none(), "a run that has ended takes no events");
        self.renew_period(now);
        let is_open = now < self.period_until && self.rounds.has_room();
        let period = match (&mut self.period, &self.transforms) {
            (_, Err(unusable)) if unusable.obstacle != Obstacle::Awaited => {
                return Err(PublishError::Module(unusable.clone()));
            }
            (Some(period), _) if is_open => period,
            _ => return Ok(Attempt::MustWait(event)),
        };
        if sealed_size(&event) > period.max_content_bytes {
            return Err(PublishError::TooLarge { limit: period.max_content_bytes });
        }
        if !share::shares(&event).is_empty() {
            return Err(PublishError::SharesNeedBroker);
        }
        let (time, Base { member, feeds, counters, .. }) = (event.time().unwrap_or(now), &mut self.base);
        let event = event.with_time(time);
        let parsed = Parsed::new(&event).in_stream(self.rate, &self.rights.pseudonym_keys);
        let cell = member.labelling.schema.cell_of(&parsed).map_err(PublishError::OutsideIndex)?;
        if !self.rights.allowed.admits(&parsed) {
            return Err(PublishError::OutsideGrant);
        }
        let (mut copies, mut jobs, mut withheld) = (Vec::with_capacity(period.views.len()), Vec::new(), Vec::new());
        for view in 0..period.views.len() {
            let Some(seen) = period.views[view].view.project(&parsed) else {
                withheld.extend(period.views[view].view.withholds(&parsed).then(|| period.term(view).view));
                continue;
            };
            let (term, lane) =
                (period.term(view), period.lane_of(view, &cell, member.facts.settings.events_per_capsule));
            let lane = lane.or_else(|| {
                let spare = self.spares.remove(&(term, cell.clone()));
                let spare = spare.filter(|spare| Arc::ptr_eq(&spare.job.permit, &period.permit))?;
                counters.capsules += 1;
                Some(period.add_lane(view, spare, &self.rounds.signer))
            });
            match lane {
                Some(lane) => copies.push((term.view, lane, seen)),
                None => jobs.push(CapsuleJob {
                    labelling: member.labelling.clone(),
                    permit: period.permit.clone(),
                    term,
                    cell: cell.clone(),
                }),
            }
        }
        if !jobs.is_empty() {
            let is_allowed = self.quota.take(jobs.len() as u32, now);
            return Ok(if is_allowed { Attempt::NeedsCapsules(event, jobs) } else { Attempt::MustWait(event) });
        }
        withheld.into_iter().for_each(|view| _ = self.tally.entry(view).and_modify(|tally| tally.withheld += 1));
        let (mut bytes, mut longest) = (0, 0);
        for (view, lane, seen) in copies {
            let tally = self.tally.get_mut(&view).expect("each view of a period has one");
            let (added, unsealed) = period.push(lane, &seen, tally.events, self.rounds.header.number);
            (bytes, longest) = (bytes + added, longest.max(unsealed));
            tally.events += 1;
            counters.events += 1;
        }
        self.rounds.accept(bytes, longest, period, &mut feeds.stock, now);
        Ok(Attempt::Taken)
    }

    pub fn add_capsule(&mut self, sealed: SealedCapsule) {
        if self.spares.len() >= 2 * MAX_LANES {
            self.spares.clear();
        }
        self.spares.insert((sealed.job.term, sealed.job.cell.clone()), sealed);
    }

    /// Late in an epoch: a capsule for the next, so that its cells in use do not all stall at once.
    pub fn poll_preparation(&mut self, now: Time) -> Option<CapsuleJob> {
        let (period, member) = (self.period.as_ref().filter(|_| now < self.period_until)?, &self.base.member);
        let present = period.permit.ticket.epoch;
        let (span, epoch) = (member.facts.span(present)?, Epoch { number: present.number + 1, ..present });
        // From between a half and three quarters of the way, so that publishers do not all begin together.
        let late = span.start + span.end.since(span.start) / 1024 * (512 + u32::from(member.id.as_bytes()[0]));
        let is_worth_it = now >= late && self.ended_at.is_none() && member.facts.settings.events_per_capsule != Some(1);
        let permit = self.permits.get(&epoch).filter(|_| is_worth_it)?.clone();
        let cells = self.busy_cells.get_or_insert_with(|| period.cells());
        let (view, cell) = cells.pop_if(|_| self.quota.take(1, now))?;
        Some(CapsuleJob {
            labelling: member.labelling.clone(),
            permit,
            term: Term { epoch, ..period.term(view) },
            cell,
        })
    }

    /// Ends the open round, so that its events can be acknowledged sooner.
    pub fn hurry(&mut self, now: Time) {
        if let Some(period) = self.period.as_mut().filter(|_| self.rounds.has_open_events()) {
            self.rounds.end_round(period, false, &mut self.base.feeds.stock, now);
        }
    }

    /// Seals what is waiting, and signs the end of the run.
    pub fn end(&mut self, now: Time) {
        if let Some(period) = self.period.as_mut().filter(|_| self.ended_at.is_none()) {
            self.rounds.end_round(period, true, &mut self.base.feeds.stock, now);
            self.ended_at = Some(now);
        }
    }

    pub fn run(&self) -> RunId {
        self.rounds.header.run
    }

    pub fn stage(&self) -> RunStage {
        self.stage
    }

    pub fn has_unsealed(&self) -> bool {
        self.rounds.has_unsealed()
    }

    /// Whether it lacks only the authority's answer to take events.
    pub fn awaits_authority(&self, now: Time) -> bool {
        self.ended_at.is_none() && (self.stage == RunStage::Starting || now >= self.period_until)
    }

    /// If not, `publish` would only say to wait.
    pub fn may_take_events(&self) -> bool {
        let is_refusing = self.unusable_module().is_some_and(|unusable| unusable.obstacle != Obstacle::Awaited);
        is_refusing || (self.period_until > Time::MIN && self.rounds.has_room())
    }

    pub fn unusable_module(&self) -> Option<&Unusable> {
        self.transforms.as_ref().err()
    }

    pub fn accepted_events(&self) -> u64 {
        self.rounds.accepted
    }

    /// Every subscriber that is keeping up has this many, or has been told of a gap.
    pub fn acknowledged_events(&self) -> u64 {
        self.rounds.acknowledged
    }

    /// At least how many events a module failed on, and how many came before the first.
    pub fn losses(&self) -> (u64, Option<u64>) {
        (self.rounds.lost, self.rounds.first_loss)
    }

    pub fn rate(&self) -> Option<Rate> {
        self.rate
    }

    pub fn allowed(&self) -> &View {
        &self.rights.allowed
    }

    pub fn tally(&self) -> Vec<ViewTally> {
        self.tally.values().cloned().collect()
    }

    fn renew_period(&mut self, now: Time) {
        if now < self.period_until && self.period.as_ref().is_some_and(|period| !period.is_full()) {
            return;
        }
        let (member, stock) = (&self.base.member, &mut self.base.feeds.stock);
        let epoch = member.facts.epochs_at(now).into_iter().next();
        let found = epoch.and_then(|epoch| Some((self.permits.get(&epoch)?, member.facts.span(epoch)?)));
        let (Some((permit, span)), Ok(transforms), None) = (found, &self.transforms, self.ended_at) else {
            return self.period_until = Time::MIN;
        };
        self.period.iter_mut().for_each(|period| self.rounds.end_round(period, false, stock, now));
        let (views, rounds) = (&self.rights.views, self.rounds.header.number);
        self.period =
            Some(Period::new(permit.clone(), member.policy, views, transforms.clone(), self.period.as_ref(), rounds));
        (self.period_until, self.busy_cells) = (span.end, None);
        self.spares.retain(|(term, _), _| term.epoch >= permit.ticket.epoch);
        for view in views {
            let fresh = ViewTally { id: view.id, is_reachable: false, events: 0, withheld: 0 };
            self.tally.entry(view.id).or_insert(fresh).is_reachable |= view.key.is_some();
        }
    }

    fn ask_for_tickets(&mut self, now: Time) {
        let (member, key) = (&mut self.base.member, &self.rounds.signer);
        let mut epochs = member.facts.epochs_at(now);
        self.permits.retain(|epoch, _| epochs.contains(epoch));
        epochs.retain(|epoch| !self.permits.contains_key(epoch));
        let is_lacking = !epochs.is_empty();
        let request =
            member.poll_request(now, || (Wish::Tickets { key: key.verifier(), salt: self.salt, epochs }, is_lacking));
        self.base.actions.extend(request.into_iter().chain(member.poll_enquiry(now)).map(DriverAction::Ask));
        let until = self.period.as_ref().and_then(|period| member.facts.span(period.permit.ticket.epoch));
        member.note_keys(until.filter(|_| self.ended_at.is_none()).map_or(Time::MAX, |span| span.end), now);
    }
}

impl Machine for Source {
    fn base(&mut self) -> &mut Base {
        &mut self.base
    }

    /// Once this returns, no event is taken under an earlier key.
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
            self.permits.clear();
        }
        // A new generation comes with new keys for every view.
        if has_other_grants || rights.views != self.rights.views || self.transforms.is_err() {
            self.period_until = Time::MIN;
        }
        self.rights = rights.clone();
        self.base.links.cut_denied(member);
        self.renew_period(now);
    }

    fn hear(&mut self, answer: &Answer, now: Time) {
        if let Some(directory) = self.base.member.take_directory(answer) {
            self.roots.hear(directory, &mut self.base, now);
        }
        let Some((_, issue)) = self.base.member.take_issue(answer, now) else { return };
        self.base.show_new_pass();
        for issued in
            issue.tickets.iter().filter(|one| advertised(&one.advertisement).as_ref() == Some(&self.rights.allowed))
        {
            let parameters =
                issued.ticket.unverified().and_then(|ticket| self.base.member.parameters(ticket.epoch.generation));
            let permit =
                parameters.and_then(|found| Permit::new(issued.ticket.clone(), issued.advertisement.clone(), found));
            self.permits.extend(permit.map(|permit| (permit.ticket.epoch, permit.into())));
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
                let sifts = base.member.facts.settings.strategy == Strategy::MultiCredential;
                base.feeds.want(link, want, if sifts { MAX_SIEVES } else { 0 });
            }
            Incoming::Frame(Frame::Message(Message::Standing { weight, rounds })) => {
                base.feeds.note_standing(link, weight, rounds)
            }
            Incoming::Frame(_) => base.reject(link),
        }
    }

    fn poll(&mut self, now: Time) -> Duration {
        let Some(ended) = self.base.review(now) else { return TICK };
        self.roots.poll(&ended, &mut self.base, now);
        self.renew_period(now);
        self.ask_for_tickets(now);
        let Base { member, feeds, actions, .. } = &mut self.base;
        let Some(period) = self.period.as_mut().filter(|_| self.roots.are_known()) else { return TICK };
        let wait = if self.ended_at.is_none() { self.rounds.poll(period, &mut feeds.stock, now) } else { TICK };
        let (run, ended_rounds) = (self.rounds.header.run, self.rounds.header.number);
        let everywhere = feeds.rounds_everywhere(run, ended_rounds, None, member.blocks, now);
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
            began_at: self.rounds.header.began_at,
            policy: self.base.member.policy,
            stack: self.rights.stack.clone(),
            key_versions: self.rights.views.iter().rev().map(|view| (view.id, view.key_version)).collect(),
            withheld: withheld_of(self.tally()),
            stage: self.stage,
        });
        report.peers.push(peer);
    }
}
