//! A recovery copy as nodes hold it: a first part with a whole state, and a further part for each later change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::backup::{BackupKey, SealedBackup};
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{Digest, PublicKeys, Secret, digest};
use sealbus_model::{NodeId, NodeName, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::heads::recovery_keys;
use super::tables::RecoveryCopy;
use crate::audit::root_summary;
use crate::identity::tables::Node;
use crate::policy::tables::{RecentRuns, changed_members};
use crate::state::{Row, State};

pub(super) const COPY_LABEL: &str = "sealbus/v1/keepsake";
const KEY_LABEL: &str = "sealbus/v1/recovery-key";
/// The most publishers whose keys one part holds. Each takes 2 KB.
const MAX_PUBLISHERS: usize = 2048;

/// The parts of one copy, each after its length, as the authority keeps them for its holders.
#[derive(Debug)]
pub(crate) struct SealedParts {
    /// The state that they add up to.
    state: Arc<State>,
    parts: Vec<Bytes>,
    /// The size of all but the first.
    later_bytes: usize,
}

/// One part as a node holds it.
#[derive(Serialize, Deserialize)]
struct SealedPart {
    /// The [`Part`], encrypted under the root's recovery key.
    content: Bytes,
    /// In a first part: that key, sealed as backups are, for a backup from before this root.
    key: Option<SealedBackup>,
}

/// What changed between two states, the first of which may be empty.
#[derive(Serialize, Deserialize)]
struct Part {
    /// The hash of the part before. `None` in a first part.
    follows: Option<Digest>,
    /// The settings, and the nodes that changed. Its tables are empty.
    summary: RecoveryCopy,
    /// The rows of those tables.
    rows: Vec<(String, Option<Bytes>)>,
}

impl Stored for SealedPart {
    const KIND: [u8; 4] = *b"copy";
}

impl Stored for Part {
    const KIND: [u8; 4] = *b"cprt";
}

impl SealedParts {
    pub(crate) fn new(state: &Arc<State>, now: Time) -> Self {
        let first = seal_part(&State::empty(state.settings().clone()), state, None, now);
        Self { state: state.clone(), parts: vec![first], later_bytes: 0 }
    }

    /// Brings the copy up to `state`. Returns false if a new copy must take its place: it has grown by half, or its
    /// keys or its epoch are no longer the domain's.
    pub(crate) fn extend(&mut self, state: &Arc<State>, now: Time) -> bool {
        let keys = |state: &State| {
            (state.settings.root.recovery_key(), state.backup_sealing_key().cloned(), state.backups.epoch())
        };
        if state.revision() < self.revision() || keys(state) != keys(&self.state) {
            return false;
        }
        if state.revision() > self.revision() {
            let part = seal_part(&self.state, state, self.parts.last().map(|last| digest(&[last])), now);
            (self.state, self.later_bytes) = (state.clone(), self.later_bytes + part.len());
            self.parts.push(part);
        }
        self.later_bytes <= self.first_bytes() / 2
    }

    pub(crate) fn revision(&self) -> u64 {
        self.state.revision()
    }

    pub(crate) fn len(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn first_bytes(&self) -> usize {
        self.parts[0].len()
    }

    /// The parts from this one on, as a node appends them.
    pub(crate) fn from(&self, first: usize) -> Bytes {
        match &self.parts[first..] {
            [only] => only.clone(),
            several => several.concat().into(),
        }
    }
}

fn seal_part(before: &State, state: &State, follows: Option<Digest>, now: Time) -> Bytes {
    let settings = &state.settings;
    let changed: Vec<&Node> = state.node_changes(before).map(|(_, node)| node).collect();
    let named = |has_joined: bool| {
        let present = changed.iter().filter(move |node| node.revoked_at.is_none() && node.has_joined() == has_joined);
        present.map(|node| (node.id, node.name.clone()))
    };
    let ended = state.all_partners().filter(|partner| partner.ended_at.is_some()).map(|partner| partner.link);
    let dialled = state.partners().filter(|partner| partner.is_uplink).map(|one| (one.link, one.name.clone()));
    let (streams, runs, partners, last_contact, foreign_members, grants) = Default::default();
    let summary = RecoveryCopy {
        revision: state.revision(),
        made_at: now,
        head: state.head().clone(),
        publishers: latest_publishers(before, state),
        streams,
        removed_streams: settings.removed_streams.clone(),
        runs,
        partners,
        last_contact,
        foreign_members,
        grants,
        grants_made: state.grants_made(),
        revoked: changed.iter().filter(|node| node.revoked_at.is_some()).map(|node| node.id).chain(ended).collect(),
        joined: named(true).chain(dialled).collect(),
        invited: named(false).collect(),
        members: (changed.iter().filter(|node| {
            node.revoked_at.is_none() && (node.profile.changed_at.is_some() || node.first_node.is_some())
        }))
        .map(|node| (node.member_id(), (BTreeSet::clone(&node.roles), node.profile.clone())))
        .collect(),
        root: root_summary(state),
        successions: settings.successions.clone(),
        banned: settings.banned.clone(),
        links: settings.links.clone(),
        allowances: settings.allowances.clone(),
    };
    let rows = state.policy_rows_since(before).into_iter();
    let rows = rows.map(|Row { key, value }| (key, value.map(Bytes::from_owner))).collect();
    let (key, lock) = (settings.root.recovery_key(), state.backup_sealing_key().filter(|_| follows.is_none()));
    let sealed = SealedPart {
        content: Envelope::new(&key).seal(Part { follows, summary, rows }.to_stored().to_vec(), COPY_LABEL.as_bytes()),
        key: lock.map(|lock| lock.seal(wire::encode(&key), KEY_LABEL)),
    };
    let stored = sealed.to_stored();
    [&(stored.len() as u32).to_be_bytes(), &stored[..]].concat().into()
}

/// Decrypts the parts that a node holds, and adds them up. Also returns the recovery key that opened them.
///
/// A torn part ends the copy. One that does not follow the last is passed over, as two servers may write to one home.
pub(super) fn open_parts(
    state: &State,
    backup_key: Option<&BackupKey>,
    mut held: &[u8],
) -> Option<(RecoveryCopy, Secret)> {
    let mut framed = std::iter::from_fn(|| {
        let length = usize::try_from(u32::from_be_bytes(*held.first_chunk()?)).ok()?;
        let part = held.split_off(..length.checked_add(4)?)?;
        Some((digest(&[part]), SealedPart::from_stored(&part[4..]).ok()?))
    });
    let open = |sealed: &SealedPart, key: &Secret| {
        Part::from_stored(&Envelope::new(key).open(&sealed.content, COPY_LABEL.as_bytes()).ok()?).ok()
    };
    let (mut last, sealed) = framed.next()?;
    let given = || wire::decode(&backup_key?.open(sealed.key.as_ref()?, KEY_LABEL).ok()?).ok();
    let (first, key) = recovery_keys(state).chain(given()).find_map(|key| Some((open(&sealed, &key)?, key)))?;
    let (mut tables, mut copy) = (State::empty(state.settings().clone()), None);
    let later = framed.filter_map(|(hash, sealed)| {
        open(&sealed, &key).filter(|part| part.follows == Some(last)).inspect(|_| last = hash)
    });
    for Part { summary, rows, .. } in [Some(first).filter(|first| first.follows.is_none())?].into_iter().chain(later) {
        let rows = rows.into_iter().map(|(key, value)| Row { key, value: value.map(|value| value.to_vec().into()) });
        tables.apply(summary.revision, &Vec::from_iter(rows)).ok()?;
        copy = Some(with_earlier_nodes(summary, copy));
    }
    Some((with_tables(copy?, &tables), key))
}

/// The later summary, with the nodes of the earlier that it does not name.
fn with_earlier_nodes(mut later: RecoveryCopy, earlier: Option<RecoveryCopy>) -> RecoveryCopy {
    let Some(mut earlier) = earlier else { return later };
    for id in later.joined.keys().chain(later.invited.keys()).chain(&later.revoked) {
        earlier.joined.remove(id);
        earlier.invited.remove(id);
    }
    earlier.joined.extend(std::mem::take(&mut later.joined));
    earlier.invited.extend(std::mem::take(&mut later.invited));
    earlier.revoked.extend(std::mem::take(&mut later.revoked));
    earlier.publishers.extend(std::mem::take(&mut later.publishers));
    earlier.members.extend(std::mem::take(&mut later.members));
    let RecoveryCopy { joined, invited, revoked, publishers, members, .. } = earlier;
    RecoveryCopy { joined, invited, revoked, publishers, members, ..later }
}

fn with_tables(summary: RecoveryCopy, tables: &State) -> RecoveryCopy {
    let flatten = |runs: &crate::policy::tables::StreamRuns| RecentRuns::joined(runs.0.values().map(|own| &**own));
    RecoveryCopy {
        streams: tables.streams().cloned().collect(),
        runs: tables.runs.iter().map(|(id, runs)| (*id, flatten(runs).into())).collect(),
        partners: imbl::OrdMap::clone(&tables.partners).into_iter().collect(),
        last_contact: imbl::OrdMap::clone(&tables.last_contact).into_iter().collect(),
        foreign_members: imbl::OrdMap::clone(&tables.foreign_members).into_iter().collect(),
        grants: tables.grants(summary.made_at).map(|grant| (grant.id, grant.clone())).collect(),
        ..summary
    }
}

/// The names and signing keys of the latest publishers whose records or keys have changed.
fn latest_publishers(before: &State, state: &State) -> BTreeMap<NodeId, (NodeName, PublicKeys)> {
    let mut all = Vec::new();
    for (old, stream) in state.stream_changes(before).filter_map(|(old, new)| Some((old, new?))) {
        let changed = changed_members(old, Some(stream))
            .into_iter()
            .filter(|id| old.is_none_or(|old| !old.publishers.shares(&stream.publishers, id)));
        all.extend(
            changed.filter_map(|id| Some((stream.policy.saturating_sub(stream.publishers.get(&id)?.since), id))),
        );
    }
    let rekeyed = state.node_changes(before).filter(|(old, new)| old.is_some_and(|old| old.keys() != new.keys()));
    let publishes = |id: &NodeId| state.streams_of(*id).any(|stream| stream.publishers.contains_key(id));
    all.extend(rekeyed.map(|(_, node)| node.id).filter(publishes).map(|id| (0, id)));
    all.sort_unstable();
    let mut latest = BTreeMap::new();
    // Every backup has the first keys of `admin`.
    let may_be_unknown = |node: &&Node| !node.is_admin() || node.key_history.replaced_at.is_some();
    for node in all.into_iter().filter_map(|(_, id)| state.node(id)).filter(may_be_unknown) {
        if let Some(keys) = node.keys().filter(|_| latest.len() < MAX_PUBLISHERS) {
            latest.entry(node.id).or_insert_with(|| (node.name.clone(), keys.signing.clone()));
        }
    }
    latest
}
