//! Taking in a partner's federation update.

use std::collections::BTreeSet;

use sealbus_model::NodeId;
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember, StreamReport};

use super::foreign_members::{MAX_FOREIGN_MEMBERS, end_grants_of_departed, set_foreign_members};
use super::inheritance::inherit;
use super::partners::end_partnership;
use super::stream_reports::MAX_UNSENT;
use super::tables::{LastContact, OWNER, Partner, Relation};
use super::validate::entitled_part;
use crate::policy::apply_stream_report;
use crate::routing::set_reservations;
use crate::state::{Draft, State};

impl Draft<'_> {
    /// Takes in a federation update from the partner on this link. `None` says only that the partner is there, and that
    /// its last update stands.
    pub fn import_update(&mut self, link: NodeId, update: Option<&FederationUpdate>) -> Option<()> {
        let mut partner = self.state.partner_on(link).filter(|partner| partner.ended_at.is_none())?.clone();
        self.state.last_contact.edit(OWNER).insert(partner.domain.clone(), LastContact(self.now));
        let (update, hash) =
            update.map(|new| (new, new.hash())).filter(|(_, hash)| partner.last_update_hash != Some(*hash))?;
        if update.has_ended {
            end_partnership(self, &partner);
            return None;
        }
        let (domain, kept) = (partner.domain.clone(), entitled_part(&self.state, &partner, update, self.now));
        let relays: BTreeSet<NodeId> = kept.relays.iter().map(|relay| relay.id).collect();
        partner.unsent.retain(|(at, _)| Some(*at) > update.reports_received);
        let new_reports = update.stream_report.iter().filter(|(at, _)| Some(*at) > partner.reports_received);
        let new_reports: Vec<&StreamReport> = new_reports.map(|(_, report)| report).take(MAX_UNSENT).collect();
        partner.reports_received = update.stream_report.iter().map(|(at, _)| *at).max().or(partner.reports_received);
        let limits = partner.limits.clone();
        let inherits = partner.relation == Relation::Parent;
        self.state.partners.put(Partner { last_update: Some(kept.into()), last_update_hash: Some(hash), ..partner });

        let mut members: Vec<SharedMember> = update.members.iter().take(MAX_FOREIGN_MEMBERS).cloned().collect();
        for member in &mut members {
            member.roles.retain(|role| *role.domain() == domain && limits.allows_role(role));
            member.at.retain(|relay| relays.contains(relay));
        }
        end_grants_of_departed(self, &domain, update);
        set_foreign_members(self, &domain, &members, update);
        let is_their_member = |state: &State, id| {
            state.foreign_members.get(&id).is_some_and(|foreign| *foreign.shared.name.domain() == domain)
        };
        let own_streams = update.reservations.iter().filter(|one| self.state.streams.contains_key(&one.stream));
        set_reservations(self, &own_streams.copied().collect(), is_their_member);
        for report in new_reports {
            let is_theirs = relays.contains(&report.reporter) || is_their_member(&self.state, report.reporter);
            if is_theirs && self.state.streams.contains_key(&report.stream) {
                apply_stream_report(self, report);
            }
        }
        inherit(self, update.inheritance.as_ref().filter(|_| inherits)?, &update.roots);
        Some(())
    }
}
