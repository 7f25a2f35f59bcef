//! Read-only lookups of partners, and of what they have told this authority.

use std::sync::Arc;

use sealbus_model::{Domain, Grant, NodeId, NodeName, Principal, StreamId, StreamName, Time};
use sealbus_proto::wire::partner::{Export, FederationUpdate, Limits, SharedBroker, SharedRelay};
use sealbus_proto::wire::snapshot::StreamInfo;

use super::domain::State;
use super::error::PolicyError;
use crate::federation::tables::{Exclusions, Partner, excludes};

impl State {
    /// The other domains' streams of which this relay keeps a log.
    pub fn foreign_logs_at(&self, relay: NodeId) -> impl Iterator<Item = &StreamInfo> {
        let own = self.federation_updates().flat_map(|update| &update.carried).filter(move |(id, _)| *id == relay);
        let logged = own.filter(|(_, one)| one.feeds.iter().any(|feed| feed.upstream.is_empty()));
        logged.map(|(_, one)| &one.stream).filter(|stream| !stream.retention.time.is_zero())
    }
    /// All partners, including those whose partnership has ended.
    pub fn all_partners(&self) -> impl Iterator<Item = &Partner> {
        self.partners.values().map(Arc::as_ref)
    }

    /// The partners whose partnership has not ended.
    pub fn partners(&self) -> impl Iterator<Item = &Partner> {
        self.all_partners().filter(|partner| partner.ended_at.is_none())
    }

    pub fn partner(&self, domain: &Domain) -> Option<&Partner> {
        self.partners.get(domain).map(Arc::as_ref).filter(|partner| partner.ended_at.is_none())
    }

    pub fn partner_named(&self, name: &NodeName) -> Option<&Partner> {
        self.partners().find(|partner| partner.name == *name)
    }

    /// The partner at the other end of this management link. A present one comes before one that has ended.
    pub fn partner_on(&self, link: NodeId) -> Option<&Partner> {
        self.all_partners().filter(|partner| partner.link == link).min_by_key(|partner| partner.ended_at)
    }

    /// When this partner was last in contact, if it has been.
    pub fn last_contact_with(&self, domain: &Domain) -> Option<Time> {
        self.last_contact.get(domain).map(|contact| contact.0)
    }

    /// The last federation update of a partner, or the reason why there is none.
    pub(crate) fn last_update_from(&self, domain: &Domain) -> Result<&FederationUpdate, PolicyError> {
        let partner = self.partner(domain).ok_or_else(|| PolicyError::UnknownDomain(domain.clone()))?;
        partner.last_update.as_deref().ok_or_else(|| PolicyError::NotHeardFrom(domain.clone()))
    }

    /// The last federation update of each present partner.
    pub(crate) fn federation_updates(&self) -> impl Iterator<Item = &FederationUpdate> {
        self.partners().filter_map(|partner| partner.last_update.as_deref())
    }

    pub(crate) fn foreign_relays(&self) -> impl Iterator<Item = &SharedRelay> {
        self.partners().flat_map(|partner| &partner.last_update).flat_map(|update| &update.relays)
    }

    /// The attested brokers that partners have told of.
    pub fn foreign_brokers(&self) -> impl Iterator<Item = &SharedBroker> {
        self.federation_updates().flat_map(|update| &update.brokers)
    }

    /// What other domains have granted a member of this one.
    pub(crate) fn imports(&self, member: NodeId) -> impl Iterator<Item = &Export> {
        self.federation_updates().flat_map(move |update| {
            let later = &update.exports[update.exports.partition_point(|export| export.member < member)..];
            later.iter().take_while(move |export| export.member == member)
        })
    }

    /// The facts of another domain's stream in which some member or relay here has a part.
    pub fn imported(&self, stream: StreamId) -> Option<&StreamInfo> {
        self.federation_updates().flat_map(FederationUpdate::streams).find(|facts| facts.id == stream)
    }

    /// The other domains' streams in which one of this domain's relays has a part.
    pub fn foreign_streams_at(&self, relay: NodeId) -> impl Iterator<Item = &StreamInfo> {
        let own = self.federation_updates().flat_map(|update| &update.carried).filter(move |(id, _)| *id == relay);
        own.map(|(_, assignment)| &assignment.stream)
    }

    /// The members and roles of this domain that other domains' own grants name, each with the stream.
    pub fn grants_from_abroad(&self) -> impl Iterator<Item = &(Principal, StreamName)> {
        self.federation_updates().flat_map(|update| &update.sought)
    }

    /// Whether `who` is another domain, or a member or a role of one.
    pub(crate) fn is_foreign(&self, who: &Principal) -> bool {
        self.foreign_domain(who).is_some()
    }

    /// The other domain that `who` is, or is a member or a role of. `None` if `who` is of this domain.
    pub fn foreign_domain<'a>(&'a self, who: &'a Principal) -> Option<&'a Domain> {
        match who {
            _ if who.domain() != self.domain() => Some(who.domain()),
            Principal::Member(name) => self.partner_named(name).map(|partner| &partner.domain),
            Principal::Role(_) => None,
        }
    }

    /// The foreign members that get nothing through a role, or through a grant that their own domain has made.
    pub fn exclusions(&self) -> impl Iterator<Item = (&NodeName, &Exclusions)> {
        self.partners().flat_map(|partner| &partner.excluded)
    }

    /// Whether the one member that a partner's grant names is excluded from it.
    pub fn is_excluded_from(&self, grant: &Grant) -> bool {
        let Principal::Member(name) = &grant.who else { return false };
        self.exclusions_of(name).is_some_and(|own| excludes(own, grant))
    }

    pub(super) fn exclusions_of(&self, name: &NodeName) -> Option<&Exclusions> {
        self.partner(name.domain())?.excluded.get(name)
    }

    /// The limits that this authority's parent has set. They stay after the parent has ended the partnership.
    pub fn limits(&self) -> Limits {
        self.settings.inherited.as_ref().map(|inherited| inherited.limits.clone()).unwrap_or_default()
    }
}
