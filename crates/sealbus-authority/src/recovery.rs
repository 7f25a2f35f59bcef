//! Coming back from a backup.
//!
//! A restored authority hands out nothing at first, and nodes go on with their leases. It takes the newest keepsake
//! that they bring, and then numbers its policies, keys, views and grants past any that it may have forgotten.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::backup::{BackupKey, Sealed};
use sealbus_crypto::{Digest, Pad};
use sealbus_model::{NodeId, Principal, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::adoption::Baseline;
use super::alarms::Trouble;
use super::backups::Backups;
use super::change::Change;
use super::draft::Draft;
use super::incarnations::{FIRST_INCARNATION, Incarnations};
use super::records::{Enrolment, Node, Stream};
use super::recovery_copy::RecoveryCopy;
use super::refused::PolicyError;
use super::state::State;
use sealbus_proto::pad::{ParentLink, Wish};
use sealbus_proto::wire::enrol::LinkPad;

/// How long the authority keeps the backup key, for the keepsakes of nodes that were away.
const KEY_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Restore {
    pub(super) at: Time,
    pub(super) key: Option<BackupKey>,
    /// The life in which the backup was made.
    pub(super) source: Time,
    #[serde(rename = "lives")]
    pub(super) incarnations: Incarnations,
    /// All that keepsakes have revoked. Another backup may know a node that this one does not.
    pub(super) revoked: BTreeSet<NodeId>,
    /// The fingerprint of the latest root that is known of the lost authority.
    pub(super) known_root: Digest,
    /// The links that the backup dialled.
    pub(super) uplinks: BTreeSet<NodeId>,
    waiting: Option<Waiting>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Waiting {
    lasts: Duration,
    /// `None` until a server starts.
    until: Option<Time>,
    /// The newest of each life.
    brought: BTreeMap<Time, RecoveryCopy>,
    baseline: Baseline,
}

/// What a restored store is at. Nodes must not take the revisions that they remember for later ones.
pub fn revision_after_restore(revision: u64, backed_up_at: Time, now: Time) -> u64 {
    let past_other_restores = now.since(FIRST_INCARNATION).as_millis() as u64;
    past_other_restores.max(revision + 1000 * u64::from(margin(backed_up_at, now)))
}

/// More than a counter can have risen, since none rises once a second for long. Counted from the domain's first backup,
/// it lets a restore pass an earlier one, whichever backup that used.
fn margin(since: Time, now: Time) -> u32 {
    1000 + now.since(since).as_secs().min(1 << 28) as u32
}

pub(super) fn to_the_second(time: Time) -> Time {
    Time::from_unix_nanos(time.unix_nanos() / 1_000_000_000 * 1_000_000_000)
}

impl Restore {
    fn is_news(&self, recovery_copy: &RecoveryCopy) -> bool {
        recovery_copy.incarnation != self.at
            && self.incarnations.is_news(recovery_copy.incarnation, recovery_copy.revision)
    }
}

impl State {
    /// While this holds, no node or partner may be told anything.
    pub fn is_recovering(&self) -> bool {
        self.backups.restore.as_ref().is_some_and(|restore| restore.waiting.is_some())
    }

    pub fn require_recovered(&self) -> Result<(), PolicyError> {
        if self.is_recovering() { Err(PolicyError::Recovering) } else { Ok(()) }
    }

    /// Whether its invite may have been used in the time that a restore lost.
    pub(super) fn may_have_joined_unseen(&self, node: &Node) -> bool {
        matches!(node.enrolment, Enrolment::Invited { expires_at, .. } if expires_at <= self.backups.incarnation())
    }

    pub(super) fn recovery_deadline(&self) -> Option<Time> {
        let restore = self.backups.restore.as_ref().filter(|restore| restore.key.is_some())?;
        restore.waiting.as_ref().map_or(Some(restore.at + KEY_LIFETIME), |waiting| waiting.until)
    }
}

impl Stream {
    pub(super) fn skip_numbers(&mut self, margin: u32) {
        let keys = self.views.values().flat_map(|record| &record.keys).map(|key| key.version);
        let generations = self.key_server.iter().flat_map(|server| server.generations()).map(|one| one.public.number);
        self.least_version = keys.chain(generations).max().unwrap_or(0) + margin;
        (self.policy, self.views_made) = (self.policy + u64::from(margin), self.views_made + margin);
    }
}

impl Draft<'_> {
    /// The first change to a backup, which was made at that revision and time. Returns new pads for the homes of `admin`
    /// and the built-in relay.
    pub fn restore(&mut self, (revision, backed_up_at): (u64, Time), key: BackupKey, wait: Duration) -> [LinkPad; 2] {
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
        // So that each sends its bulletin again, and one that has done so can be told from one that has not.
        self.state.partners.values_mut().for_each(|partner| Arc::make_mut(partner).heard_hash = None);
        let earlier = &self.state.backups;
        let (source, first_at) = (earlier.incarnation(), earlier.first_at.unwrap_or(backed_up_at));
        let (mut incarnations, revoked) =
            earlier.restore.as_ref().map(|last| (last.incarnations.clone(), last.revoked.clone())).unwrap_or_default();
        incarnations.see_in_backup(source, revision, backed_up_at);
        let baseline = Baseline::of(&self.state);
        let restore = Restore {
            at: self.now.max(source + Duration::from_nanos(1)),
            source,
            incarnations,
            revoked,
            known_root: self.state.root_in_outline().1,
            uplinks: self.state.partners().filter(|partner| partner.is_uplink).map(|partner| partner.link).collect(),
            waiting: Some(Waiting { lasts: wait, until: None, brought: BTreeMap::new(), baseline }),
            key: Some(key.clone()),
        };
        *Arc::make_mut(&mut self.state.backups) = Backups {
            lock: Some(key.lock()),
            first_at: Some(first_at),
            last_at: Some(backed_up_at),
            restore: Some(restore),
        };
        let margin = margin(first_at, self.now);
        // A grant's number keys its pseudonyms.
        Arc::make_mut(&mut self.state.settings).grants_made += u64::from(margin);
        self.state.streams.values_mut().for_each(|stream| Arc::make_mut(stream).skip_numbers(margin));
        [Node::is_admin, Node::is_built_in_relay].map(|is_it| self.renew_pad(is_it))
    }

    /// Both ends of a resident's link come from the backup, so neither knows which slices were used after it.
    fn renew_pad(&mut self, is_it: fn(&Node) -> bool) -> LinkPad {
        let pad = LinkPad::new(Pad::generate(Pad::DEFAULT_BYTES, self.entropy));
        for node in self.state.nodes.values_mut().filter(|node| is_it(node)).map(Arc::make_mut) {
            let module = node.link.intended_module().clone();
            (node.link, node.switch_due) = (ParentLink::new(pad.clone()), None);
            if module != pad.module {
                node.link.wish_for(Wish::Remodule(module));
            }
        }
        pad
    }

    /// Whether a keepsake is awaited. If so, it will not bring back these grants.
    pub(super) fn withdraw_from_recovery_copy(&mut self, who: &Principal, stream: Option<&StreamName>) -> bool {
        let waiting = self.restore_mut().and_then(|restore| restore.waiting.as_mut());
        waiting.map(|waiting| waiting.baseline.withdrawn.insert((who.clone(), stream.cloned()))).is_some()
    }

    pub(super) fn begin_waiting_for_recovery_copies(&mut self) {
        let now = self.now;
        if let Some(waiting) = self.restore_mut().and_then(|restore| restore.waiting.as_mut()) {
            waiting.until = Some(now + waiting.lasts);
        }
    }

    pub(super) fn take_recovery_copy(&mut self, sealed: &Sealed) -> Option<()> {
        let restore = self.restore_mut()?;
        let Some(recovery_copy) = RecoveryCopy::open(sealed, restore.key.as_ref()?) else {
            self.report_lack(
                "a node has a keepsake for another backup key. If that key is later, restore a backup that it opens"
                    .into(),
            );
            return None;
        };
        let is_news = restore.is_news(&recovery_copy);
        let Some(waiting) = &mut restore.waiting else {
            return self.take_late(&recovery_copy).map(|()| self.report_namesakes(&recovery_copy));
        };
        if is_news
            && waiting
                .brought
                .get(&recovery_copy.incarnation)
                .is_none_or(|other| other.revision < recovery_copy.revision)
        {
            waiting.brought.insert(recovery_copy.incarnation, recovery_copy);
        }
        Some(())
    }

    /// One that missed a wait, this restore's or an earlier one's, can only take away.
    fn take_late(&mut self, recovery_copy: &RecoveryCopy) -> Option<()> {
        self.restore_mut().filter(|restore| restore.is_news(recovery_copy))?;
        self.take_away_as(recovery_copy);
        self.report_lack(format!(
            "the policy changed until {}, but word of that came after the wait. Its revocations and bans now hold; its \
             grants, streams and keys are lost",
            to_the_second(recovery_copy.made_at)
        ));
        Some(())
    }

    pub(super) fn recover_if_due(&mut self) -> Option<()> {
        self.state.recovery_deadline().filter(|due| *due <= self.now)?;
        let restore = self.restore_mut()?;
        let Some(Waiting { mut brought, baseline, .. }) = restore.waiting.take() else {
            return restore.key.take().map(drop);
        };
        let source = restore.source;
        brought.values().for_each(|recovery_copy| self.revoke_namesakes(recovery_copy));
        match brought.last_entry().filter(|newest| *newest.key() >= source).map(|newest| newest.remove()) {
            Some(recovery_copy) => {
                self.take_away_as(&recovery_copy);
                self.adopt(&recovery_copy, &baseline, margin(self.state.backups.first_at?, self.now));
            }
            None => self.changes.push(Change::Recovered { through: None }),
        }
        brought.values().rev().for_each(|recovery_copy| _ = self.take_late(recovery_copy));
        if let Some(since) = self.restore_mut()?.incarnations.in_doubt_since().map(to_the_second) {
            self.report_lack(format!(
                "no keepsake from after {since} came in time. Unless one comes later, whoever was revoked from then until \
                 the authority was lost is a member again. Events sealed under the keys of that time cannot be opened"
            ));
        }
        self.rotate.extend(self.state.streams.keys());
        Some(())
    }

    pub(super) fn report_lack(&mut self, lack: String) {
        let admin = self.state.members().find(|node| node.is_admin()).expect("admin cannot be revoked").id;
        self.raise(admin, Trouble::BackupLacks(lack));
    }

    pub(super) fn restore_mut(&mut self) -> Option<&mut Restore> {
        self.state.backups.holds_key().then(|| Arc::make_mut(&mut self.state.backups).restore.as_mut())?
    }
}
