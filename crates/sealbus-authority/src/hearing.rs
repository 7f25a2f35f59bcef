//! Taking in a partner's bulletin. A partner speaks only for its own domain, and all else that it says is dropped.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{Domain, Grant, NodeId, Time};

use super::brokers::MAX_SHARED_BROKERS;
use super::disclosure::adds_filter_on;
use super::draft::Draft;
use super::members::Guest;
use super::network::MAX_LINKS;
use super::partners::{HeardAt, Partner, Relation};
use super::policy::{MAX_LEASE, MAX_RETENTION, MIN_LEASE, stream_id};
use super::state::State;
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire;
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember, StreamReport};
use sealbus_proto::wire::routing::{Link, MAX_HOPS, MAX_PATHS, MAX_ROUTES};
use sealbus_proto::wire::snapshot::{RelayAssignment, StreamFacts};

const MAX_RELAYS: usize = 1024;
const MAX_GUESTS: usize = 4096;
const MAX_STREAMS: usize = 4096;
pub(super) const MAX_SUBGRANTS: usize = 4096;
const MAX_ROLES: usize = 256;
/// Statements waiting for one partner. Past it the oldest is dropped.
const MAX_UNSENT: usize = 1024;
/// A guest's record is stored whole, and honest keys take a third of this.
const MAX_KEYS_BYTES: usize = 24 << 10;
/// Relays are sent these. Two post-quantum ones take a third of this.
const MAX_ROOTS_BYTES: usize = 32 << 10;
const MAX_SOUGHT: usize = 65_536;

impl Draft<'_> {
    /// `None` says only that the partner is there, and that its last bulletin stands.
    pub fn hear(&mut self, link: NodeId, federation_update: Option<&FederationUpdate>) -> Option<()> {
        let mut partner = self.state.partner_on(link).filter(|partner| partner.ended_at.is_none())?.clone();
        self.state.heard_at.insert(partner.domain.clone(), HeardAt(self.now).into());
        let (federation_update, hash) =
            federation_update.map(|new| (new, new.hash())).filter(|(_, hash)| partner.heard_hash != Some(*hash))?;
        if federation_update.has_ended {
            self.end_partnership(&partner);
            return None;
        }
        self.is_unsettled = true;
        let (domain, kept) = (partner.domain.clone(), self.state.entitled_part(&partner, federation_update, self.now));
        let relays: BTreeSet<NodeId> = kept.relays.iter().map(|relay| relay.id).collect();
        partner.unsent.retain(|(at, _)| Some(*at) > federation_update.reports_received);
        let unheard = federation_update.stream_report.iter().filter(|(at, _)| Some(*at) > partner.reports_received);
        let unheard: Vec<&StreamReport> = unheard.map(|(_, stream_report)| stream_report).take(MAX_UNSENT).collect();
        partner.reports_received =
            federation_update.stream_report.iter().map(|(at, _)| *at).max().or(partner.reports_received);
        let limits = partner.limits.clone();
        let inherits = partner.relation == Relation::Parent;
        self.put_partner(Partner { heard: Some(kept.into()), heard_hash: Some(hash), ..partner });

        let mut members: Vec<SharedMember> = federation_update.members.iter().take(MAX_GUESTS).cloned().collect();
        for member in &mut members {
            member.roles.retain(|role| *role.domain() == domain && limits.allows_role(role));
            member.at.retain(|relay| relays.contains(relay));
        }
        self.end_grants_of_departed(&domain, federation_update);
        self.take_guests(&domain, &members);
        let is_guest =
            |state: &State, id| state.guests.get(&id).is_some_and(|guest| *guest.shared.name.domain() == domain);
        let own_streams =
            federation_update.reservations.iter().filter(|one| self.state.streams.contains_key(&one.stream));
        self.set_reservations(&own_streams.copied().collect(), is_guest);
        for stream_report in unheard {
            let is_theirs = relays.contains(&stream_report.witness) || is_guest(&self.state, stream_report.witness);
            if is_theirs && self.state.streams.contains_key(&stream_report.stream) {
                self.take_stream_report(stream_report);
            }
        }
        self.inherit(federation_update.inheritance.as_ref().filter(|_| inherits)?, &federation_update.roots);
        Some(())
    }

    pub(super) fn take_guests(&mut self, domain: &Domain, members: &[SharedMember]) {
        let mut absent: BTreeSet<NodeId> = self
            .state
            .guests
            .iter()
            .filter(|(_, guest)| guest.shared.name.domain() == domain)
            .map(|(id, _)| *id)
            .collect();
        let relays: BTreeSet<NodeId> = self.state.federation_updates().flat_map(FederationUpdate::servers).collect();
        let is_sound = |member: &&SharedMember| {
            member.name.domain() == domain && member.roles.len() <= MAX_ROLES && member.at.len() <= MAX_PATHS.into()
        };
        // The audit log knows a reader by its name.
        let mut names = BTreeSet::new();
        for member in members.iter().filter(is_sound).filter(|member| names.insert(&member.name)) {
            let wrapper = match self.state.guests.get(&member.id) {
                Some(known) if (&known.shared.name, &known.shared.keys) == (&member.name, &member.keys) => {
                    Some(known.wrapper.clone())
                }
                Some(_) => None,
                None if self.state.nodes.contains_key(&member.id) || relays.contains(&member.id) => None,
                None if absent.len() >= 2 * MAX_GUESTS || wire::encode(&member.keys).len() > MAX_KEYS_BYTES => None,
                None => Wrapper::to(&member.keys.mailbox).ok(),
            };
            if let Some(wrapper) = wrapper {
                self.state.guests.insert(member.id, Guest { shared: member.clone(), wrapper, is_present: true }.into());
                absent.remove(&member.id);
            }
        }
        for id in absent {
            self.state.guests.entry(id).and_modify(|guest| Arc::make_mut(guest).is_present = false);
        }
    }

    pub(super) fn forget_departed_guests(&mut self) {
        let streams = &self.state.streams;
        let is_named = |id: &NodeId| {
            streams.values().any(|stream| stream.publishers.contains_key(id) || stream.readers.contains_key(id))
        };
        self.state.guests.retain(|id, guest| guest.is_present || is_named(id));
        let (nodes, guests) = (&self.state.nodes, &self.state.guests);
        self.state.reservations.retain(|id, _| nodes.contains_key(id) || guests.contains_key(id));
    }

    pub(super) fn pass_on(&mut self, stream_report: &StreamReport) -> Option<()> {
        let StreamReport { witness, stream, .. } = stream_report;
        let concerns = |heard: &Arc<FederationUpdate>| {
            heard.exports.iter().any(|export| (export.member, export.stream.id) == (*witness, *stream))
                || heard.carried.iter().any(|(relay, assignment)| (*relay, assignment.stream.id) == (*witness, *stream))
        };
        let mut partner = self.state.partners().find(|partner| partner.heard.as_ref().is_some_and(concerns))?.clone();
        partner.unsent.iter().all(|(_, waiting)| waiting != stream_report).then_some(())?;
        let after_last = partner.unsent.last().map_or(Time::MIN, |(at, _)| *at + Duration::from_nanos(1));
        partner.unsent.push((self.now.max(after_last), stream_report.clone()));
        partner.unsent.drain(..partner.unsent.len().saturating_sub(MAX_UNSENT));
        self.put_partner(partner);
        Some(())
    }
}

impl State {
    fn entitled_part(&self, partner: &Partner, said: &FederationUpdate, now: Time) -> FederationUpdate {
        let (own, domain) = (self.domain(), &partner.domain);
        let others =
            || self.partners().filter(|other| other.domain != *domain).filter_map(|other| other.heard.as_deref());
        let mut taken: BTreeSet<NodeId> = others().flat_map(FederationUpdate::servers).collect();
        taken.extend(self.nodes.keys().chain(self.guests.keys()));
        let relays = said.relays.iter().filter(|relay| relay.name.domain() == domain && taken.insert(relay.id));
        let mut relays: Vec<_> = relays.take(MAX_RELAYS).cloned().collect();
        let brokers = said.brokers.iter().filter(|broker| broker.name.domain() == domain && taken.insert(broker.id));
        let mut brokers: Vec<_> = brokers.take(MAX_SHARED_BROKERS).cloned().collect();
        // Only the side that joined dials, so a partner cannot have the other's relays call where it pleases.
        let addresses =
            relays.iter_mut().map(|relay| &mut relay.address).chain(brokers.iter_mut().map(|one| &mut one.address));
        addresses.for_each(|address| _ = address.take_if(|address| !partner.is_uplink || !is_address(address)));

        let reachable: BTreeSet<NodeId> =
            relays.iter().map(|relay| relay.id).chain(self.relays().map(|node| node.id)).collect();
        let mut streams = BTreeSet::new();
        let mut is_theirs = |facts: &StreamFacts| {
            let has_room =
                streams.len() < MAX_STREAMS && (streams.insert(facts.id), true).1 || streams.contains(&facts.id);
            facts.name.domain() == domain && is_sane(facts) && has_room
        };
        let mut exports: Vec<_> = said.exports.iter().filter(|export| is_theirs(&export.stream)).cloned().collect();
        exports.retain(|export| {
            let routes = || export.plans.iter().flat_map(|plan| &plan.routes);
            self.nodes.contains_key(&export.member)
                && export.paths.len() <= MAX_PATHS.into()
                && export.plans.iter().all(|plan| plan.routes.len() <= MAX_ROUTES)
                && routes().all(|route| route.upstream.len() < MAX_HOPS)
        });
        exports.sort_by_key(|export| export.member);
        let stays_between_us = |assignment: &RelayAssignment| {
            let mut next_hops = assignment
                .feeds
                .iter()
                .flat_map(|feed| feed.upstream.last().into_iter().chain(feed.downstream.iter().map(|(id, _)| id)));
            next_hops.all(|id| reachable.contains(id))
                && assignment.feeds.iter().all(|feed| feed.upstream.len() < MAX_HOPS)
        };
        let carried =
            said.carried.iter().filter(|(_, assignment)| is_theirs(&assignment.stream) && stays_between_us(assignment));
        let is_link = |link: &&Link| {
            link.ends[0] < link.ends[1]
                && link.latency <= Link::MAX_LATENCY
                && link.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH)
        };
        let closed = self.streams_closed_to_filters(domain, now);
        let would_disclose = |grant: &Grant| {
            adds_filter_on(grant, &closed) && !partner.heard.iter().any(|heard| heard.subgrants.contains(grant))
        };
        let subgrants = (said.subgrants.iter())
            .filter(|grant| grant.who.domain() == domain && grant.stream.domain() == own && !would_disclose(grant));
        FederationUpdate {
            roots: Some(&said.roots)
                .filter(|roots| wire::encode(roots).len() <= MAX_ROOTS_BYTES)
                .cloned()
                .unwrap_or_default(),
            links: said.links.iter().filter(is_link).take(MAX_LINKS).copied().collect(),
            sought: said
                .sought
                .iter()
                .filter(|(who, stream)| who.domain() == own && stream.domain() == domain)
                .take(MAX_SOUGHT)
                .cloned()
                .collect(),
            delegated: said
                .delegated
                .iter()
                .filter(|grant| grant.stream.domain() == domain)
                .take(MAX_SUBGRANTS)
                .cloned()
                .collect(),
            closed_to_filters: (said.closed_to_filters.iter())
                .filter(|stream| stream.domain() == domain)
                .take(MAX_STREAMS)
                .cloned()
                .collect(),
            carried: carried.cloned().collect(),
            subgrants: subgrants.take(MAX_SUBGRANTS).cloned().collect(),
            modules_held: said.modules_held.clone(),
            exports,
            relays,
            brokers,
            ..FederationUpdate::default()
        }
    }
}

fn is_sane(facts: &StreamFacts) -> bool {
    facts.id == stream_id(&facts.name, *facts.id.as_bytes())
        && (MIN_LEASE..=MAX_LEASE).contains(&facts.lease)
        && facts.retention.time <= MAX_RETENTION
        && facts.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH)
}
