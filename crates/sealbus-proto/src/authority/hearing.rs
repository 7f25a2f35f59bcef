//! Taking in a partner's bulletin. A partner speaks only for its own domain, and all else that it says is dropped.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::exchange::Wrapper;
use sealbus_crypto::{Digest, digest};
use sealbus_model::{Domain, Grant, NodeId, Time};

use super::brokers::MAX_SHARED_BROKERS;
use super::disclosure::adds_filter_on;
use super::draft::Draft;
use super::members::Guest;
use super::network::MAX_LINKS;
use super::partners::{HeardAt, Partner, Relation};
use super::policy::{MAX_LEASE, MAX_RETENTION, MIN_LEASE, stream_id};
use super::state::State;
use crate::relay::MIN_BANDWIDTH;
use crate::wire;
use crate::wire::is_address;
use crate::wire::partner::{Bulletin, SharedMember, Testimony};
use crate::wire::routing::{Link, MAX_HOPS, MAX_PATHS, MAX_ROUTES};
use crate::wire::snapshot::{Carriage, StreamFacts};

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

impl Bulletin {
    fn servers(&self) -> impl Iterator<Item = NodeId> {
        self.relays.iter().map(|relay| relay.id).chain(self.brokers.iter().map(|broker| broker.id))
    }

    pub fn hash(&self) -> Digest {
        digest(&[&wire::encode(self)])
    }
}

impl Draft<'_> {
    /// `None` says only that the partner is there, and that its last bulletin stands.
    pub fn hear(&mut self, link: NodeId, bulletin: Option<&Bulletin>) -> Option<()> {
        let mut partner = self.state.partner_on(link).filter(|partner| partner.ended_at.is_none())?.clone();
        self.state.heard_at.insert(partner.domain.clone(), HeardAt(self.now).into());
        let (bulletin, hash) =
            bulletin.map(|new| (new, new.hash())).filter(|(_, hash)| partner.heard_hash != Some(*hash))?;
        if bulletin.has_ended {
            self.end_partnership(&partner);
            return None;
        }
        self.is_unsettled = true;
        let (domain, kept) = (partner.domain.clone(), self.state.entitled_part(&partner, bulletin, self.now));
        let relays: BTreeSet<NodeId> = kept.relays.iter().map(|relay| relay.id).collect();
        partner.unsent.retain(|(at, _)| Some(*at) > bulletin.testimony_heard);
        let unheard = bulletin.testimony.iter().filter(|(at, _)| Some(*at) > partner.testimony_heard);
        let unheard: Vec<&Testimony> = unheard.map(|(_, testimony)| testimony).take(MAX_UNSENT).collect();
        partner.testimony_heard = bulletin.testimony.iter().map(|(at, _)| *at).max().or(partner.testimony_heard);
        let limits = partner.limits.clone();
        let inherits = partner.relation == Relation::Parent;
        self.put_partner(Partner { heard: Some(kept.into()), heard_hash: Some(hash), ..partner });

        let mut members: Vec<SharedMember> = bulletin.members.iter().take(MAX_GUESTS).cloned().collect();
        for member in &mut members {
            member.roles.retain(|role| *role.domain() == domain && limits.allows_role(role));
            member.at.retain(|relay| relays.contains(relay));
        }
        self.end_grants_of_departed(&domain, bulletin);
        self.take_guests(&domain, &members);
        let is_guest =
            |state: &State, id| state.guests.get(&id).is_some_and(|guest| *guest.shared.name.domain() == domain);
        let own_streams = bulletin.reservations.iter().filter(|one| self.state.streams.contains_key(&one.stream));
        self.set_reservations(&own_streams.copied().collect(), is_guest);
        for testimony in unheard {
            let is_theirs = relays.contains(&testimony.witness) || is_guest(&self.state, testimony.witness);
            if is_theirs && self.state.streams.contains_key(&testimony.stream) {
                self.take_testimony(testimony);
            }
        }
        self.inherit(bulletin.inheritance.as_ref().filter(|_| inherits)?, &bulletin.roots);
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
        let relays: BTreeSet<NodeId> = self.state.bulletins().flat_map(Bulletin::servers).collect();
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

    pub(super) fn pass_on(&mut self, testimony: &Testimony) -> Option<()> {
        let Testimony { witness, stream, .. } = testimony;
        let concerns = |heard: &Arc<Bulletin>| {
            heard.exports.iter().any(|export| (export.member, export.stream.id) == (*witness, *stream))
                || heard.carried.iter().any(|(relay, carriage)| (*relay, carriage.stream.id) == (*witness, *stream))
        };
        let mut partner = self.state.partners().find(|partner| partner.heard.as_ref().is_some_and(concerns))?.clone();
        partner.unsent.iter().all(|(_, waiting)| waiting != testimony).then_some(())?;
        let after_last = partner.unsent.last().map_or(Time::MIN, |(at, _)| *at + Duration::from_nanos(1));
        partner.unsent.push((self.now.max(after_last), testimony.clone()));
        partner.unsent.drain(..partner.unsent.len().saturating_sub(MAX_UNSENT));
        self.put_partner(partner);
        Some(())
    }
}

impl State {
    fn entitled_part(&self, partner: &Partner, said: &Bulletin, now: Time) -> Bulletin {
        let (own, domain) = (self.domain(), &partner.domain);
        let others =
            || self.partners().filter(|other| other.domain != *domain).filter_map(|other| other.heard.as_deref());
        let mut taken: BTreeSet<NodeId> = others().flat_map(Bulletin::servers).collect();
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
        let stays_between_us = |carriage: &Carriage| {
            let mut next_hops = carriage
                .feeds
                .iter()
                .flat_map(|feed| feed.upstream.last().into_iter().chain(feed.downstream.iter().map(|(id, _)| id)));
            next_hops.all(|id| reachable.contains(id))
                && carriage.feeds.iter().all(|feed| feed.upstream.len() < MAX_HOPS)
        };
        let carried =
            said.carried.iter().filter(|(_, carriage)| is_theirs(&carriage.stream) && stays_between_us(carriage));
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
        Bulletin {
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
            ..Bulletin::default()
        }
    }
}

fn is_sane(facts: &StreamFacts) -> bool {
    facts.id == stream_id(&facts.name, *facts.id.as_bytes())
        && (MIN_LEASE..=MAX_LEASE).contains(&facts.lease)
        && facts.retention.time <= MAX_RETENTION
        && facts.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH)
}
