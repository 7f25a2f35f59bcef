//! Coming back from a backup.
//!
//! A restored authority hands out nothing at first, and nodes go on with their leases. It takes the newest keepsake
//! that they bring, and then numbers its policies, keys, views and grants past any that it may have forgotten.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::backup::{BackupKey, Sealed};
use sealbus_crypto::module::ModuleId;
use sealbus_crypto::{Digest, Pad};
use sealbus_model::{Grant, Principal, Time};
use serde::{Deserialize, Serialize};

use super::alarms::Trouble;
use super::change::Change;
use super::draft::Draft;
use super::keepsake::Keepsake;
use super::records::{Enrolment, Node, Stream};
use super::state::State;
use crate::pad::ParentLink;
use crate::wire::enrol::LinkPad;

/// How long the authority keeps the backup key, for the keepsakes of nodes that were away.
const KEY_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// Names in one alarm.
const MAX_NAMED: usize = 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Restore {
    pub(super) at: Time,
    pub(super) key: Option<BackupKey>,
    /// The revision, time and root of the newest that is known of the lost authority.
    known: (u64, Time, Digest),
    /// In the backup.
    grants_made: u64,
    waiting: Option<Waiting>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Waiting {
    lasts: Duration,
    /// `None` until a server starts.
    until: Option<Time>,
    newest: Option<Keepsake>,
}

/// What a restored store is at. Nodes must not take the revisions that they remember for later ones.
pub fn revision_after_restore(revision: u64, backed_up_at: Time, now: Time) -> u64 {
    revision + 1000 * u64::from(margin(backed_up_at, now))
}

/// More than a counter can have risen, since none rises once a second for long. It grows with time, so a second
/// restore of one backup passes the first.
fn margin(since: Time, now: Time) -> u32 {
    1000 + now.since(since).as_secs().min(1 << 28) as u32
}

impl State {
    /// While this holds, no node or partner may be told anything.
    pub fn is_recovering(&self) -> bool {
        self.backups.restore.as_ref().is_some_and(|restore| restore.waiting.is_some())
    }

    pub(super) fn recovery_deadline(&self) -> Option<Time> {
        let restore = self.backups.restore.as_ref().filter(|restore| restore.key.is_some())?;
        restore.waiting.as_ref().map_or(Some(restore.at + KEY_LIFETIME), |waiting| waiting.until)
    }
}

impl Draft<'_> {
    /// The first change to a backup, which was made at that revision and time.
    pub fn restore(&mut self, (revision, backed_up_at): (u64, Time), key: BackupKey, wait: Duration) {
        self.changes.push(Change::Restored { backed_up_at });
        for node in self.state.nodes.values_mut().map(Arc::make_mut) {
            match &mut node.enrolment {
                Enrolment::Joined { .. } => node.link.distrust_present_slice(),
                // It may have been used, replaced or withdrawn since. The name keeps its grants.
                Enrolment::Invited { expires_at, candidate } => {
                    let was_open = node.revoked_at.is_none() && self.now < *expires_at;
                    self.changes.extend(was_open.then(|| Change::InviteVoided { name: node.name.clone() }));
                    (*expires_at, *candidate) = (self.now.min(*expires_at), None);
                    node.link = ParentLink::new(LinkPad::new(Pad::generate(*Pad::SIZES.start(), self.entropy)));
                }
            }
        }
        // A process that has been replaced since must not be given keys on its old pass.
        self.state.attestations.values_mut().for_each(|known| Arc::make_mut(known).standing = None);
        let grants_made = self.state.settings.grants_made;
        // A grant's number keys its pseudonyms.
        Arc::make_mut(&mut self.state.settings).grants_made += u64::from(margin(backed_up_at, self.now));
        let (known, waiting) = (
            (revision, backed_up_at, self.state.root_in_outline().1),
            Waiting { lasts: wait, until: None, newest: None },
        );
        Arc::make_mut(&mut self.state.backups).restore =
            Some(Restore { at: self.now, key: Some(key), known, grants_made, waiting: Some(waiting) });
    }

    pub(super) fn begin_waiting_for_keepsakes(&mut self) {
        let now = self.now;
        if let Some(waiting) = self.restore_mut().and_then(|restore| restore.waiting.as_mut()) {
            waiting.until = Some(now + waiting.lasts);
        }
    }

    /// One that comes after the wait can only take away.
    pub(super) fn take_keepsake(&mut self, sealed: &Sealed) -> Option<()> {
        let restore = self.restore_mut()?;
        let is_news = |one: &Keepsake| one.restored_at != Some(restore.at) && one.revision > restore.known.0;
        let keepsake = Keepsake::open(sealed, restore.key.as_ref()?).filter(is_news)?;
        (restore.known.0, restore.known.1) = (keepsake.revision, keepsake.made_at);
        if let Some(waiting) = &mut restore.waiting {
            waiting.newest = Some(keepsake);
            return Some(());
        }
        self.take_away_as(&keepsake);
        self.report_lack(format!(
            "the policy changed until {}, but word of that came after the wait. Its revocations and bans now hold; its \
             grants, streams and keys are lost",
            keepsake.made_at
        ));
        Some(())
    }

    pub(super) fn recover_if_due(&mut self) -> Option<()> {
        self.state.recovery_deadline().filter(|due| *due <= self.now)?;
        let restore = self.restore_mut()?;
        let Some(Waiting { newest, .. }) = restore.waiting.take() else { return restore.key.take().map(drop) };
        let known_at = restore.known.1;
        match &newest {
            Some(keepsake) => {
                self.take_away_as(keepsake);
                self.adopt(keepsake);
            }
            None => {
                self.changes.push(Change::Recovered { through: None });
                self.report_lack(format!(
                    "anything may have changed, and no node brought word of it. Whoever was revoked after {known_at} is a \
                     member again, and events sealed under later keys cannot be opened"
                ));
            }
        }
        let margin = margin(known_at, self.now);
        for stream in self.state.streams.values_mut().map(Arc::make_mut) {
            let keys = stream.views.values().flat_map(|record| &record.keys).map(|key| key.version);
            let generations = stream.key_server.iter().flat_map(|server| server.generations());
            stream.least_version = keys.chain(generations.map(|one| one.public.number)).max().unwrap_or(0) + margin;
            (stream.policy, stream.views_made) = (stream.policy + u64::from(margin), stream.views_made + margin);
            self.rotate.insert(stream.id);
        }
        Some(())
    }

    fn take_away_as(&mut self, keepsake: &Keepsake) {
        self.changes.push(Change::Recovered { through: Some(keepsake.made_at) });
        let ended: Vec<_> = self.state.partners().filter(|one| keepsake.revoked.contains(&one.link)).cloned().collect();
        ended.iter().for_each(|partner| _ = self.end_partnership(partner));
        let is_revoked = |node: &&Node| node.revoked_at.is_none() && keepsake.revoked.contains(&node.id);
        for name in self.state.nodes().filter(is_revoked).map(|node| node.name.clone()).collect::<Vec<_>>() {
            let _ = self.revoke_node(&name);
        }
        self.revoke_grants(|grant| grant.id <= keepsake.grants_made && !keepsake.grants.contains_key(&grant.id));
        let settings = Arc::make_mut(&mut self.state.settings);
        for module in keepsake.banned.iter().filter(|module| settings.banned.insert((*module).clone())) {
            let name = if let ModuleId::BuiltIn(name) = module { name.clone() } else { "that was added".into() };
            self.changes.push(Change::ModuleStanding { name, module: module.clone(), is_banned: true });
        }
        let denied = settings.allowances.extract_if(.., |allowance| !keepsake.allowances.contains(allowance));
        self.changes.extend(denied.map(|allowance| Change::MeasurementDenied(allowance.measurement)));
        if keepsake.successions.len() > settings.successions.len() {
            (settings.approver, settings.successions) = (keepsake.approver, keepsake.successions.clone());
            self.changes.push(Change::ApproverReplaced(keepsake.approver));
        }
        // The root that the backup has was retired, and the key of the later one is lost.
        let (algorithm, root) = keepsake.root;
        if self.restore_mut().is_some_and(|restore| std::mem::replace(&mut restore.known.2, root) != root) {
            self.rotate_root(Some(algorithm), Duration::ZERO);
        }
    }

    fn adopt(&mut self, keepsake: &Keepsake) {
        let restore = self.state.backups.restore.as_ref().expect("only a restored authority takes keepsakes");
        let backed_up = restore.grants_made;
        let settings = Arc::make_mut(&mut self.state.settings);
        let allowed = keepsake.allowances.iter().filter(|allowance| !settings.allowances.contains(allowance));
        self.changes.extend(allowed.cloned().map(Change::MeasurementAllowed));
        (settings.links, settings.allowances) = (keepsake.links.clone(), keepsake.allowances.clone());
        for stream in &keepsake.streams {
            if self.state.stream(stream.id).is_none_or(|old| old.settings != stream.settings) {
                self.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
            }
            let mut stream = stream.clone();
            stream.publishers.retain(|id, _| self.state.member(*id).is_some_and(|member| member.keys.is_some()));
            self.state.streams.insert(stream.id, stream.into());
        }
        // An earlier one that is gone has been revoked since the restore.
        for grant in keepsake.grants.values().filter(|grant| grant.id > backed_up) {
            if self.can_be_held(grant, keepsake) && !self.state.grants.contains_key(&grant.id) {
                self.state.grants.insert(grant.id, grant.clone().into());
                self.changes.push(Change::Granted(grant.clone()));
            }
        }
        let made = &mut Arc::make_mut(&mut self.state.settings).grants_made;
        *made = keepsake.grants_made.max(*made);
        self.report_what_is_lost(keepsake);
    }

    /// A grant must not wait for whoever next takes a name.
    fn can_be_held(&self, grant: &Grant, keepsake: &Keepsake) -> bool {
        let is_known = |domain| domain == self.state.domain() || self.state.partner(domain).is_some();
        let is_there = match &grant.who {
            Principal::Member(name) if name.domain() == self.state.domain() => {
                let id = self.state.node_named(name).map(|node| node.id);
                id.or(self.state.partner_named(name).map(|partner| partner.link))
                    .is_some_and(|id| keepsake.joined.contains_key(&id))
            }
            _ => true,
        };
        is_there && is_known(grant.who.domain()) && is_known(grant.stream.domain())
    }

    fn report_what_is_lost(&mut self, keepsake: &Keepsake) {
        let state = &self.state;
        let is_known =
            |id| state.node(id).is_some_and(Node::has_joined) || state.partner_on(id).is_some_and(|one| one.is_uplink);
        let strangers = keepsake.joined.iter().filter(|(id, _)| !is_known(**id)).map(|(_, name)| name.local());
        let layers = state.streams().flat_map(|stream: &Stream| stream.settings.stack.layers());
        let modules = layers.filter(|layer| layer.hash.is_some_and(|hash| state.module(&hash).is_none()));
        let lacks = [
            name_all(strangers).map(|names| format!("these joined, and must be invited and granted again: {names}")),
            name_all(modules.map(|layer| &*layer.name))
                .map(|names| format!("these modules were added, and must be again: {names}")),
        ];
        lacks.into_iter().flatten().for_each(|lack| self.report_lack(lack));
        self.report_lack(format!(
            "streams, keys, grants, revocations, bans and links were recovered as of {}. Later changes, changes of \
             attachments and of children's limits, and the audit log's entries were not",
            keepsake.made_at
        ));
    }

    fn report_lack(&mut self, lack: String) {
        let admin = self.state.members().find(|node| node.is_admin()).expect("admin cannot be revoked").id;
        self.raise(admin, Trouble::BackupLacks(lack));
    }

    fn restore_mut(&mut self) -> Option<&mut Restore> {
        self.state.backups.holds_key().then(|| Arc::make_mut(&mut self.state.backups).restore.as_mut())?
    }
}

fn name_all<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: Vec<&str> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let more = names.get(MAX_NAMED..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
    (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMED)].join(", ") + &more.unwrap_or_default())
}
