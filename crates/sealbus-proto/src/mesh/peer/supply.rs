//! Keeping a peer supplied with events: asking parents and publishers, acknowledging, and leaving parents that fail.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_model::{RunId, Time};

use super::state::Peer;
use super::upstream::{Supplier, Upstream, UpstreamLink};
use crate::mesh::base::DriverAction;
use crate::mesh::downstream::MAX_LAG;
use crate::mesh::links::LinkId;
use crate::wire::mesh::{Contact, FeedRequest, Message};

/// How long a link to a publisher is kept once it is not needed.
const LINGER: Duration = Duration::from_secs(1);
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// How long a listed publisher may go unheard of before a peer that is not a root asks it.
const UNKNOWN_RUN_WAIT: Duration = Duration::from_secs(4);

impl Peer {
    /// Takes a publisher's first pass on a link. A link that the publisher made takes the place of this peer's own,
    /// which may never get through.
    pub(super) fn greet_publisher(&mut self, link: LinkId, run: RunId, now: Time) {
        if self.upstream.supplier(link).is_none() {
            self.upstream.link_to(run).into_iter().for_each(|own| self.base.links.close(own, false, now));
            self.upstream.add(link, Supplier::Publisher(run), now);
        }
        self.upstream.links.entry(link).and_modify(|uplink| uplink.has_answered = true);
    }

    /// Dials the publishers that are needed, closes links that are not, and sends requests and acknowledgements.
    pub(super) fn poll_upstream(&mut self, now: Time) {
        let roots = self.virtual_peers.iter().rev().fold(0, |roots, one| roots << 1 | u64::from(one.is_root()));
        let depth = self.virtual_peers.iter().map(|one| one.ancestry.len() as u32).min().unwrap_or(0);
        let needs_repair = |run: RunId, this: &Self| match this.intake.runs.get(&run) {
            Some(known) => known.needs_repair(depth, now),
            None => this.upstream.publishers.get(&run).is_some_and(|(_, since)| now.since(*since) >= UNKNOWN_RUN_WAIT),
        };
        self.dial_publishers(|run, this| roots != 0 || needs_repair(run, this), now);
        self.leave_failing_parents(now);
        let is_blocking = self.base.member.blocks && self.intake.arrivals.is_crowded();
        for link in self.upstream.links.keys().copied().collect::<Vec<_>>() {
            let (index, mask, is_needed) = match self.upstream.links[&link].supplier {
                Supplier::Parent(index) => (Some(index), 1 << index, true),
                Supplier::Publisher(run) if needs_repair(run, self) && self.intake.knows(run) => (None, 0, true),
                Supplier::Publisher(run) => (None, roots, roots != 0 || needs_repair(run, self)),
            };
            let Some(uplink) = self.upstream.links.get_mut(&link) else { continue };
            if is_needed {
                uplink.needed_at = now;
            } else if uplink.asked.is_none() || now.distance(uplink.needed_at) >= LINGER {
                self.base.links.close(link, false, now);
                continue;
            }
            let is_supplied = |run: RunId| index.is_some() || uplink.supplier == Supplier::Publisher(run);
            let own: Vec<(RunId, u64)> = self.intake.complete_rounds().filter(|(run, _)| is_supplied(*run)).collect();
            // A link that brings everything is never narrowed again, since each request means a resend.
            if uplink.asked.is_none_or(|asked| asked != 0 && asked != mask && is_needed) {
                let (have, since) = (own.clone(), self.intake.started_at);
                self.base.links.send(
                    link,
                    &Message::Want(FeedRequest {
                        have,
                        since,
                        route_keys: self.keyring.route_keys(mask, &self.base.member),
                    }),
                );
                (uplink.asked, uplink.ledgers_sent) = (Some(mask), own.iter().copied().collect());
            }
            uplink.ledgers_sent.retain(|run, _| self.intake.runs.contains_key(run));
            let Some(ack) = self.ack_for(link, index, own, is_blocking, now) else { continue };
            self.base.links.send(link, &ack);
        }
    }

    /// The acknowledgement to send on a link. `None` if the other end has been told all that is in it.
    fn ack_for(
        &mut self,
        link: LinkId,
        index: Option<usize>,
        own: Vec<(RunId, u64)>,
        is_blocking: bool,
        now: Time,
    ) -> Option<Message> {
        let (uplink, downstream) = (self.upstream.links.get_mut(&link)?, &self.base.downstream);
        let everywhere = |(run, own): (RunId, u64)| {
            let own = if is_blocking { own.min(uplink.acknowledged.get(&run).copied().unwrap_or(0)) } else { own };
            (run, downstream.rounds_everywhere(run, own, index, self.base.member.blocks, now))
        };
        let all: BTreeMap<RunId, u64> = own.into_iter().map(everywhere).collect();
        let rounds: Vec<_> = all
            .iter()
            .filter(|(run, rounds)| uplink.acknowledged.get(run) != Some(rounds))
            .map(|(run, rounds)| (*run, *rounds))
            .collect();
        let weight = index.map_or(1 + downstream.len() as u32, |index| downstream.weight(index));
        // Only the rough weight matters to a search, and reporting every join below would load the roots.
        let is_news = !rounds.is_empty() || weight.abs_diff(uplink.weight) > uplink.weight / 8;
        uplink.acknowledged = all;
        is_news.then(|| {
            uplink.weight = weight;
            Message::Ack { weight, rounds }
        })
    }

    fn dial_publishers(&mut self, is_needed: impl Fn(RunId, &Self) -> bool, now: Time) {
        let Self { intake, upstream, .. } = &*self;
        let listed = upstream.publishers.iter().map(|(run, (contact, _))| (*run, contact));
        let listed = listed.filter(|(run, _)| intake.runs.contains_key(run) || !intake.knows(*run));
        let heard =
            intake.runs.iter().filter(|(_, run)| !run.is_silent(now)).map(|(id, run)| (*id, &run.ticket.holder));
        let is_due = |run: &RunId| {
            let pause = |failures: u32| REDIAL_AFTER * (1 << failures.min(4)) / 2;
            upstream.failures.get(run).is_none_or(|(at, failures)| now.distance(*at) >= pause(*failures))
        };
        let wanted = listed
            .chain(heard)
            .filter(|(run, _)| is_due(run) && upstream.link_to(*run).is_none() && is_needed(*run, self));
        let wanted: BTreeMap<RunId, Contact> = wanted.map(|(run, contact)| (run, contact.clone())).collect();
        for (run, contact) in wanted {
            if self.upstream.failures.get(&run).is_some_and(|(_, count)| *count == 3)
                && self.upstream.publishers.contains_key(&run)
            {
                self.base.member.request_directory();
            }
            if self.upstream.failures.get(&run).is_some_and(|(_, count)| *count == 4)
                && self.upstream.publishers.contains_key(&run)
            {
                self.base.actions.push(DriverAction::Unreachable(contact.clone()));
            }
            self.base
                .dial(&contact, now)
                .into_iter()
                .for_each(|link| self.upstream.add(link, Supplier::Publisher(run), now));
        }
        let Upstream { failures, publishers, .. } = &mut self.upstream;
        failures.retain(|run, _| publishers.contains_key(run) || self.intake.runs.contains_key(run));
    }

    /// Closes the link to each parent that sent a round's ledger without all of the round, or is far behind other
    /// suppliers.
    fn leave_failing_parents(&mut self, now: Time) {
        let has_failed = |uplink: &UpstreamLink| {
            let Supplier::Parent(index) = uplink.supplier else { return false };
            uplink.asked.is_some()
                && self.intake.runs.iter().any(|(id, run)| {
                    let ledgers_sent = uplink.ledgers_sent.get(id).copied().unwrap_or(0).max(run.first_round);
                    run.shortfall(now)
                        .is_some_and(|(virtual_peers, round)| virtual_peers >> index & 1 == 1 && round < ledgers_sent)
                        || self
                            .base
                            .downstream
                            .buffer
                            .completed_at(*id, ledgers_sent)
                            .is_some_and(|at| now.since(at) >= MAX_LAG)
                })
        };
        let failed: Vec<LinkId> =
            self.upstream.links.iter().filter(|(_, uplink)| has_failed(uplink)).map(|(link, _)| *link).collect();
        failed.into_iter().for_each(|link| self.base.links.close(link, true, now));
    }
}
