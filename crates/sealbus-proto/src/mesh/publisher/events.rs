//! Taking events into a mesh publisher's substreams, and getting capsules for them.

use std::sync::Arc;

use sealbus_crypto::module::LoadError;
use sealbus_model::event::sealed_size;
use sealbus_model::{Event, ParsedEvent, Time, share};

use super::capsules::{CapsuleJob, SealedCapsule};
use super::state::MeshRun;
use crate::mesh::base::PeerCore;
use crate::mesh::limits::MAX_SUBSTREAMS;
use crate::publish::PublishError;
use crate::wire::mesh::{Epoch, KeyTerm};

/// The outcome of offering an event to a mesh publisher. Unless it was taken, the event comes back.
pub enum PublishAttempt {
    Taken,
    /// Try again later: the run waits for acknowledgements, a ticket, a module or its quota of capsules.
    MustWait(Event),
    /// Run the jobs, pass the results to `add_capsule`, and try again.
    NeedsCapsules(Event, Vec<CapsuleJob>),
}

impl MeshRun {
    /// Offers an event to each view that may see it. Call [`PeerCore::check`] first. After an error the run goes on,
    /// without that event.
    pub fn publish(&mut self, event: Event, now: Time) -> Result<PublishAttempt, PublishError> {
        assert!(self.ended_at.is_none(), "a run that has ended takes no events");
        self.renew_period(now);
        let is_open = now < self.period_until && self.rounds.has_room();
        let period = match (&mut self.period, &self.transforms) {
            (_, Err(unusable)) if unusable.obstacle != LoadError::Awaited => {
                return Err(PublishError::Module(unusable.clone()));
            }
            (Some(period), _) if is_open => period,
            _ => return Ok(PublishAttempt::MustWait(event)),
        };
        if sealed_size(&event) > period.max_content_bytes {
            return Err(PublishError::TooLarge { limit: period.max_content_bytes });
        }
        if !share::shares(&event).is_empty() {
            return Err(PublishError::SharesNeedBroker);
        }
        let (time, PeerCore { member, downstream, counters, .. }) = (event.time().unwrap_or(now), &mut self.base);
        let event = event.with_time(time);
        let parsed = ParsedEvent::new(&event).in_stream(self.rate, &self.rights.pseudonym_keys);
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
            let (term, substream) =
                (period.term(view), period.substream_of(view, &cell, member.facts.settings.events_per_capsule));
            let substream = substream.or_else(|| {
                let spare = self.spares.remove(&(term, cell.clone()));
                let spare = spare.filter(|spare| Arc::ptr_eq(&spare.job.held_ticket, &period.held_ticket))?;
                counters.capsules += 1;
                Some(period.add_substream(view, spare, &self.rounds.signer))
            });
            match substream {
                Some(substream) => copies.push((term.view, substream, seen)),
                None => jobs.push(CapsuleJob {
                    labelling: member.labelling.clone(),
                    held_ticket: period.held_ticket.clone(),
                    term,
                    cell: cell.clone(),
                }),
            }
        }
        if !jobs.is_empty() {
            let is_allowed = self.quota.take(jobs.len() as u32, now);
            return Ok(if is_allowed {
                PublishAttempt::NeedsCapsules(event, jobs)
            } else {
                PublishAttempt::MustWait(event)
            });
        }
        withheld.into_iter().for_each(|view| _ = self.tally.entry(view).and_modify(|tally| tally.withheld += 1));
        let (mut bytes, mut longest) = (0, 0);
        for (view, substream, seen) in copies {
            let tally = self.tally.get_mut(&view).expect("each view of a period has one");
            let (added, unsealed) = period.push(substream, &seen, tally.events, self.rounds.header.number);
            (bytes, longest) = (bytes + added, longest.max(unsealed));
            tally.events += 1;
            counters.events += 1;
        }
        self.rounds.accept(bytes, longest, period, &mut downstream.buffer, now);
        Ok(PublishAttempt::Taken)
    }

    /// Takes the result of a [`CapsuleJob`].
    pub fn add_capsule(&mut self, sealed: SealedCapsule) {
        if self.spares.len() >= 2 * MAX_SUBSTREAMS {
            self.spares.clear();
        }
        self.spares.insert((sealed.job.term, sealed.job.cell.clone()), sealed);
    }

    /// Late in an epoch, returns a job for one of the next epoch's capsules, so that the cells in use do not all stall
    /// at once.
    pub fn poll_preparation(&mut self, now: Time) -> Option<CapsuleJob> {
        let (period, member) = (self.period.as_ref().filter(|_| now < self.period_until)?, &self.base.member);
        let present = period.held_ticket.ticket.epoch;
        let (span, epoch) = (member.facts.span(present)?, Epoch { number: present.number + 1, ..present });
        // Preparation starts between a half and three quarters of the way through the epoch, so that publishers do not
        // all begin together.
        let late = span.start + span.end.since(span.start) / 1024 * (512 + u32::from(member.id.as_bytes()[0]));
        let is_worth_it = now >= late && self.ended_at.is_none() && member.facts.settings.events_per_capsule != Some(1);
        let held_ticket = self.tickets.get(&epoch).filter(|_| is_worth_it)?.clone();
        let cells = self.busy_cells.get_or_insert_with(|| period.cells());
        let (view, cell) = cells.pop_if(|_| self.quota.take(1, now))?;
        Some(CapsuleJob {
            labelling: member.labelling.clone(),
            held_ticket,
            term: KeyTerm { epoch, ..period.term(view) },
            cell,
        })
    }

    /// Ends the open round, so that its events can be acknowledged sooner.
    pub fn hurry(&mut self, now: Time) {
        if let Some(period) = self.period.as_mut().filter(|_| self.rounds.has_open_events()) {
            self.rounds.end_round(period, false, &mut self.base.downstream.buffer, now);
        }
    }

    /// Seals what is waiting, and signs the end of the run.
    pub fn end(&mut self, now: Time) {
        if let Some(period) = self.period.as_mut().filter(|_| self.ended_at.is_none()) {
            self.rounds.end_round(period, true, &mut self.base.downstream.buffer, now);
            self.ended_at = Some(now);
        }
    }
}
