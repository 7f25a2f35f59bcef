//! What a restored authority takes from a keepsake.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::ModuleId;
use sealbus_model::{Grant, NodeId, Principal, StreamName};
use serde::{Deserialize, Serialize};

use super::attestation::Allowance;
use super::change::Change;
use super::draft::Draft;
use super::members::Guest;
use super::records::{Node, RecentRuns, Stream};
use super::recovery::to_the_second;
use super::recovery_copy::RecoveryCopy;
use super::state::State;
use sealbus_proto::wire::routing::Link;

/// Names in one alarm.
const MAX_NAMED: usize = 20;

/// What the backup had, so that a keepsake undoes nothing that the operator has done since the restore.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Baseline {
    grants_made: u64,
    allowances: Vec<Allowance>,
    links: Vec<Link>,
    /// Whose grants have been revoked since, on one stream or on all.
    pub(super) withdrawn: BTreeSet<(Principal, Option<StreamName>)>,
}

impl Baseline {
    pub(super) fn of(State { settings, .. }: &State) -> Self {
        let (allowances, links) = (settings.allowances.clone(), settings.links.clone());
        Self { grants_made: settings.grants_made, allowances, links, withdrawn: BTreeSet::new() }
    }

    fn withdraws(&self, grant: &Grant) -> bool {
        [None, Some(grant.stream.clone())]
            .into_iter()
            .any(|stream| self.withdrawn.contains(&(grant.who.clone(), stream)))
    }
}

impl Draft<'_> {
    pub(super) fn take_away_as(&mut self, recovery_copy: &RecoveryCopy) {
        self.changes.push(Change::Recovered { through: Some(recovery_copy.made_at) });
        let Some(restore) = self.restore_mut() else { return };
        restore.incarnations.see_in_recovery_copy(
            recovery_copy.incarnation,
            recovery_copy.revision,
            recovery_copy.made_at,
            &recovery_copy.earlier_incarnations,
        );
        restore.revoked.extend(&recovery_copy.revoked);
        // The record of an ended link is gone if the same domain was joined again.
        let source = restore.source;
        let dialled = if recovery_copy.incarnation >= source { restore.uplinks.clone() } else { BTreeSet::new() };
        let has_ended = |link| {
            recovery_copy.revoked.contains(link) || (dialled.contains(link) && !recovery_copy.joined.contains_key(link))
        };
        let ended: Vec<_> = self.state.partners().filter(|partner| has_ended(&partner.link)).cloned().collect();
        ended.iter().for_each(|partner| _ = self.end_partnership(partner));
        let is_revoked = |node: &&Node| node.revoked_at.is_none() && recovery_copy.revoked.contains(&node.id);
        for name in self.state.nodes().filter(is_revoked).map(|node| node.name.clone()).collect::<Vec<_>>() {
            let _ = self.revoke_node(&name);
        }
        for (name, streams) in recovery_copy.partners.values().flat_map(|partner| &partner.excluded) {
            streams.iter().for_each(|stream| _ = self.exclude(name, stream.clone()));
        }
        let lacked = self.revoke_grants(|grant| {
            grant.id <= recovery_copy.grants_made && !recovery_copy.grants.contains_key(&grant.id)
        });
        if recovery_copy.incarnation != source {
            self.report_lacked_grants(&lacked);
        }
        let settings = Arc::make_mut(&mut self.state.settings);
        for module in recovery_copy.banned.iter().filter(|module| settings.banned.insert((*module).clone())) {
            let name = if let ModuleId::BuiltIn(name) = module { name.clone() } else { "that was added".into() };
            self.changes.push(Change::ModuleStanding { name, module: module.clone(), is_banned: true });
        }
        let denied: Vec<_> =
            settings.allowances.extract_if(.., |one| !recovery_copy.allowances.contains(one)).collect();
        self.changes.extend(denied.iter().map(|allowance| Change::MeasurementDenied(allowance.measurement.clone())));
        if recovery_copy.successions.len() > settings.successions.len() {
            (settings.approver, settings.successions) = (recovery_copy.approver, recovery_copy.successions.clone());
            self.changes.push(Change::ApproverReplaced(recovery_copy.approver));
        }
        if !denied.is_empty() {
            self.report_lack(
                "measurements that a keepsake lacked were denied. `sealbus audit log` names them; allow any again that \
                 is still wanted"
                    .into(),
            );
        }
        if recovery_copy.incarnation >= source
            || recovery_copy.made_at >= self.state.settings.root.certificate.issued_at
        {
            self.replace_root_if_retired(recovery_copy);
        }
    }

    /// The key of the later root is lost, so a new one is made. It is never weaker than either.
    fn replace_root_if_retired(&mut self, recovery_copy: &RecoveryCopy) {
        let (algorithm, root) = recovery_copy.root;
        if self.restore_mut().is_some_and(|restore| std::mem::replace(&mut restore.known_root, root) != root) {
            self.rotate_root(Some(algorithm).filter(|algorithm| *algorithm != Algorithm::Ed25519), Duration::ZERO);
        }
    }

    pub(super) fn adopt(&mut self, recovery_copy: &RecoveryCopy, baseline: &Baseline, margin: u32) {
        let strangers = self.strangers_in(recovery_copy);
        self.report_what_an_earlier_restore_lacked(recovery_copy);
        let settings = Arc::make_mut(&mut self.state.settings);
        // Those that it lacks have been taken away already.
        let is_new = |one: &&Allowance| {
            let is_denied =
                |old: &Allowance| old.measurement == one.measurement && recovery_copy.allowances.contains(old);
            !baseline.allowances.iter().any(is_denied)
                && settings.allowances.iter().all(|own| own.measurement != one.measurement)
        };
        let allowed: Vec<Allowance> = recovery_copy.allowances.iter().filter(is_new).cloned().collect();
        self.changes.extend(allowed.iter().cloned().map(Change::MeasurementAllowed));
        settings.allowances.extend(allowed);
        let is_untouched = |ends| {
            let [before, now] =
                [&baseline.links, &settings.links].map(|links| links.iter().find(|link| link.ends == ends));
            before == now
        };
        let own = settings.links.iter().filter(|link| !is_untouched(link.ends));
        let is_lost = |link: &Link| strangers.keys().any(|id| link.other_end(*id).is_some());
        let kept = recovery_copy.links.iter().filter(|link| is_untouched(link.ends) && !is_lost(link));
        settings.links = kept.chain(own).copied().collect();
        self.adopt_partners(recovery_copy);
        for stream in &recovery_copy.streams {
            if self.state.stream(stream.id).is_none_or(|old| old.settings != stream.settings) {
                self.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
            }
            let mut stream = stream.clone();
            stream.publishers.retain(|id, _| self.state.member(*id).is_some_and(|member| member.keys.is_some()));
            stream.skip_numbers(margin);
            let mut runs = recovery_copy.runs.get(&stream.id).map(|runs| RecentRuns::clone(runs)).unwrap_or_default();
            let reported = self.state.runs.get(&stream.id).map(|runs| runs.listed.clone()).unwrap_or_default();
            runs.listed.retain(|run| run.end_sealed_at.is_some() || reported.iter().all(|own| own.run != run.run));
            runs.listed.iter_mut().for_each(|run| _ = run.ended_at.get_or_insert(recovery_copy.made_at));
            let later: Vec<_> =
                reported.into_iter().filter(|own| runs.listed.iter().all(|run| own.run != run.run)).collect();
            runs.listed.extend(later);
            self.state.runs.insert(stream.id, runs.into());
            self.state.streams.insert(stream.id, stream.into());
        }
        // An earlier one that is gone has been revoked since the restore.
        for grant in
            recovery_copy.grants.values().filter(|grant| grant.id > baseline.grants_made && !baseline.withdraws(grant))
        {
            if self.can_be_held(grant, recovery_copy) && !self.state.grants.contains_key(&grant.id) {
                self.state.grants.insert(grant.id, grant.clone().into());
                self.changes.push(Change::Granted(grant.clone()));
            }
        }
        let made = &mut Arc::make_mut(&mut self.state.settings).grants_made;
        *made = recovery_copy.grants_made.max(*made);
        self.report_what_is_lost(recovery_copy, &strangers);
    }

    /// What each partner had last said, unless it has spoken since.
    fn adopt_partners(&mut self, recovery_copy: &RecoveryCopy) {
        for mut partner in self.state.partners().cloned().collect::<Vec<_>>() {
            let Some(later) = recovery_copy.partners.get(&partner.domain).filter(|one| one.link == partner.link) else {
                continue;
            };
            let (domain, has_spoken) = (partner.domain.clone(), partner.heard_hash.is_some());
            if !has_spoken {
                self.take_guests(&domain, &[]);
                (partner.heard, partner.reports_received) = (later.heard.clone(), later.reports_received);
                self.put_partner(partner);
                self.state.heard_at.extend(recovery_copy.heard_at.get(&domain).map(|at| (domain.clone(), at.clone())));
            }
            for (id, guest) in recovery_copy.guests.iter().filter(|(_, guest)| *guest.shared.name.domain() == domain) {
                if !has_spoken || !self.state.guests.contains_key(id) {
                    let is_present = guest.is_present && !has_spoken;
                    self.state.guests.insert(*id, Guest { is_present, ..Guest::clone(guest) }.into());
                }
            }
        }
    }

    /// A grant must not wait for whoever next takes a name.
    fn can_be_held(&self, grant: &Grant, recovery_copy: &RecoveryCopy) -> bool {
        let is_known = |domain| domain == self.state.domain() || self.state.partner(domain).is_some();
        let is_there = match &grant.who {
            Principal::Member(name) if name.domain() == self.state.domain() => {
                let id = self.state.node_named(name).map(|node| node.id);
                id.or(self.state.partner_named(name).map(|partner| partner.link))
                    .is_some_and(|id| recovery_copy.joined.contains_key(&id) || recovery_copy.invited.contains_key(&id))
            }
            _ => true,
        };
        is_there && is_known(grant.who.domain()) && is_known(grant.stream.domain())
    }

    /// The nodes that joined, or were invited, after the backup.
    fn strangers_in<'k>(&self, recovery_copy: &'k RecoveryCopy) -> BTreeMap<NodeId, &'k str> {
        let state = &self.state;
        let has_joined =
            |id| state.node(id).is_some_and(Node::has_joined) || state.partner_on(id).is_some_and(|one| one.is_uplink);
        let joined = recovery_copy.joined.iter().filter(|(id, _)| !has_joined(**id));
        let invited = recovery_copy.invited.iter().filter(|(id, _)| state.node(**id).is_none());
        joined.chain(invited).map(|(id, name)| (*id, name.local())).collect()
    }

    fn report_what_is_lost(&mut self, recovery_copy: &RecoveryCopy, strangers: &BTreeMap<NodeId, &str>) {
        let state = &self.state;
        let stranded =
            recovery_copy.streams.iter().filter(|stream| stream.relay.is_some_and(|id| strangers.contains_key(&id)));
        let layers = state.streams().flat_map(|stream: &Stream| stream.settings.stack.layers());
        let modules = layers.filter(|layer| layer.hash.is_some_and(|hash| state.module(&hash).is_none()));
        let lacks = [
            name_all(strangers.values().copied())
                .map(|names| format!("these came after the backup, and must be invited and granted again: {names}")),
            name_all(stranded.map(|stream| stream.name.local())).map(|names| {
                format!("the logs of these streams were on such a relay or broker, and are lost: {names}")
            }),
            name_all(modules.map(|layer| &*layer.name))
                .map(|names| format!("these modules were added after the backup, and must be again: {names}")),
        ];
        lacks.into_iter().flatten().for_each(|lack| self.report_lack(lack));
        self.report_lack(format!(
            "streams, keys, grants, revocations, bans and links were recovered as of {}. Later changes, changes of \
             attachments and of children's limits, and the audit log's entries were not. If you revoked anyone after \
             that time, do so again",
            to_the_second(recovery_copy.made_at)
        ));
    }
}

pub(super) fn name_all<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: Vec<&str> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let more = names.get(MAX_NAMED..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
    (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMED)].join(", ") + &more.unwrap_or_default())
}
