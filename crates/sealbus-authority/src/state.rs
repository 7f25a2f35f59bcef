//! A domain's records in memory, and how they map to the rows of a store.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_model::{Action, Domain, Grant, NodeId, NodeName, RunId, StreamId, StreamName, Time, View, ViewId};
use zeroize::Zeroizing;

use super::alarms::Alarms;
use super::attestation::Attestation;
use super::backups::Backups;
use super::members::{Guest, Member};
use super::partners::{HeardAt, Partner};
use super::records::{AddedModule, Node, RecentRuns, Settings, Stream};
use super::routing::{Reservations, Routing};
use crate::audit::Head;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::stored::{Stored, StoredError};

const SETTINGS_KEY: &str = "settings";
const AUDIT_KEY: &str = "audit";
const BACKUPS_KEY: &str = "backups";

/// One record as a store holds it. No value means that it has been deleted.
#[derive(Clone, PartialEq)]
pub struct Row {
    pub key: String,
    pub value: Option<Zeroizing<Vec<u8>>>,
}

/// Cheap to clone, since records are shared.
#[derive(Debug, Clone)]
pub struct State {
    pub(super) revision: u64,
    /// The last revision that changed more than alarms, the lists of runs and when partners were heard from. Those can
    /// wait for a node's next refresh.
    pub(super) urgent_revision: u64,
    pub(super) settings: Arc<Settings>,
    /// `None` only before the first commit.
    audit_head: Option<Arc<Head>>,
    pub(super) backups: Arc<Backups>,
    pub(super) nodes: BTreeMap<NodeId, Arc<Node>>,
    pub(super) streams: BTreeMap<StreamId, Arc<Stream>>,
    pub(super) grants: BTreeMap<u64, Arc<Grant>>,
    pub(super) runs: BTreeMap<StreamId, Arc<RecentRuns>>,
    pub(super) modules: BTreeMap<Digest, Arc<AddedModule>>,
    pub(super) alarms: BTreeMap<NodeId, Arc<Alarms>>,
    pub(super) partners: BTreeMap<Domain, Arc<Partner>>,
    pub(super) heard_at: BTreeMap<Domain, Arc<HeardAt>>,
    pub(super) guests: BTreeMap<NodeId, Arc<Guest>>,
    pub(super) routing: BTreeMap<StreamId, Arc<Routing>>,
    pub(super) reservations: BTreeMap<NodeId, Arc<Reservations>>,
    pub(super) attestations: BTreeMap<NodeId, Arc<Attestation>>,
}

impl State {
    /// From every row of a store.
    pub fn load(revision: u64, rows: &[Row]) -> Result<Self, StoredError> {
        let settings = rows.iter().find(|row| row.key == SETTINGS_KEY).and_then(|row| row.value.as_ref());
        let mut state = Self::empty(Settings::from_stored(settings.ok_or(StoredError::Damaged)?)?);
        state.apply(revision, rows)?;
        // Otherwise the next change would begin a new chain, and cover up the old one.
        if state.audit_head.is_none() { Err(StoredError::Damaged) } else { Ok(state) }
    }

    /// Catches up with the rows that changed since this revision.
    pub fn apply(&mut self, revision: u64, rows: &[Row]) -> Result<(), StoredError> {
        for Row { key, value } in rows {
            let value = value.as_ref().map(|value| value.as_slice());
            match key.split_once('/') {
                Some(("node", id)) => put(&mut self.nodes, id, value)?,
                Some(("stream", id)) => put(&mut self.streams, id, value)?,
                Some(("grant", id)) => put(&mut self.grants, id, value)?,
                Some(("runs", id)) => put(&mut self.runs, id, value)?,
                Some(("module", id)) => put(&mut self.modules, id, value)?,
                Some(("alarms", id)) => put(&mut self.alarms, id, value)?,
                Some(("partner", id)) => put(&mut self.partners, id, value)?,
                Some(("heard", id)) => put(&mut self.heard_at, id, value)?,
                Some(("guest", id)) => put(&mut self.guests, id, value)?,
                Some(("routing", id)) => put(&mut self.routing, id, value)?,
                Some(("reservations", id)) => put(&mut self.reservations, id, value)?,
                Some(("attestation", id)) => put(&mut self.attestations, id, value)?,
                None if key == SETTINGS_KEY => self.settings = Settings::from_stored(value.unwrap_or_default())?.into(),
                None if key == AUDIT_KEY => {
                    self.audit_head = Some(Head::from_stored(value.unwrap_or_default())?.into())
                }
                None if key == BACKUPS_KEY => self.backups = Backups::from_stored(value.unwrap_or_default())?.into(),
                _ => return Err(StoredError::OtherKind),
            }
        }
        self.advance(revision, rows);
        Ok(())
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn audit_head(&self) -> Option<&Head> {
        self.audit_head.as_deref()
    }

    pub(super) fn set_audit_head(&mut self, head: Head) -> Row {
        Row { key: AUDIT_KEY.into(), value: Some(self.audit_head.insert(head.into()).to_stored()) }
    }

    pub fn domain(&self) -> &Domain {
        &self.settings.domain
    }

    /// Revoked ones too.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id).map(Arc::as_ref)
    }

    /// The node that has this name now.
    pub fn node_named(&self, name: &NodeName) -> Option<&Node> {
        self.nodes().find(|node| node.name == *name && node.revoked_at.is_none())
    }

    /// Those that are not revoked, whether or not they have joined yet.
    pub fn members(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.kind == NodeKind::Member && node.revoked_at.is_none())
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().map(Arc::as_ref)
    }

    pub fn stream(&self, id: StreamId) -> Option<&Stream> {
        self.streams.get(&id).map(Arc::as_ref)
    }

    pub fn stream_named(&self, name: &StreamName) -> Option<&Stream> {
        self.streams().find(|stream| stream.name == *name)
    }

    /// Those that have not expired.
    pub fn grants(&self, now: Time) -> impl Iterator<Item = &Grant> {
        self.grants.values().map(Arc::as_ref).filter(move |grant| grant.until.is_none_or(|until| now < until))
    }

    /// What a member's grants, its roles' included, add up to.
    pub fn access(&self, member: Member<'_>, action: Action, stream: &StreamName, now: Time) -> Option<View> {
        let held =
            self.grants(now).filter(|grant| grant.action == action && grant.stream == *stream && member.holds(grant));
        let scopes: Vec<_> = held.map(|grant| grant.scope.clone()).collect();
        if member.is_admin { Some(View::full()) } else { (!scopes.is_empty()).then(|| View::new(scopes)) }
    }

    /// Whether the relay has yet to report where some publisher's runs ended.
    pub fn awaits_ends(&self, stream: &Stream) -> bool {
        stream.publishers.values().flat_map(|publisher| &publisher.former).any(|right| right.pin.is_none())
    }

    /// Whether a run's publisher has reported that its signed end was acknowledged.
    pub fn is_finished(&self, stream: StreamId, run: RunId) -> bool {
        self.runs
            .get(&stream)
            .is_some_and(|runs| runs.listed.iter().any(|listed| listed.run == run && listed.end_sealed_at.is_some()))
    }

    /// The events that were kept from a view for having no fields, or lacking a pseudonym's, in the runs still listed.
    pub fn withheld_from(&self, stream: StreamId, view: ViewId) -> u64 {
        // A broker's publishers apply no view, so they count every event that has no fields, under the full view.
        let counted = match self.stream(stream).filter(|stream| stream.settings.broker.is_some()) {
            Some(stream) => stream.views.get(&view).filter(|one| one.view.needs_fields()).map(|_| ViewId::FULL),
            None => Some(view),
        };
        let counts = self.runs.get(&stream).into_iter().flat_map(|runs| runs.withheld.values().flatten());
        counts.filter(|(id, _)| Some(*id) == counted).fold(0, |sum, (_, count)| count.saturating_add(sum))
    }

    pub(super) fn empty(settings: Settings) -> Self {
        Self {
            revision: 0,
            urgent_revision: 0,
            settings: settings.into(),
            audit_head: None,
            backups: Arc::default(),
            nodes: BTreeMap::new(),
            streams: BTreeMap::new(),
            grants: BTreeMap::new(),
            runs: BTreeMap::new(),
            modules: BTreeMap::new(),
            alarms: BTreeMap::new(),
            partners: BTreeMap::new(),
            heard_at: BTreeMap::new(),
            guests: BTreeMap::new(),
            routing: BTreeMap::new(),
            reservations: BTreeMap::new(),
            attestations: BTreeMap::new(),
        }
    }

    pub(super) fn advance(&mut self, revision: u64, rows: &[Row]) {
        self.revision = revision;
        if rows
            .iter()
            .any(|row| !["runs/", "alarms/", "heard/", AUDIT_KEY].iter().any(|table| row.key.starts_with(table)))
        {
            self.urgent_revision = revision;
        }
    }

    /// The rows that turn `before` into this.
    pub(super) fn rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = Vec::new();
        if before.revision == 0 || self.settings != before.settings {
            rows.push(Row { key: SETTINGS_KEY.into(), value: Some(self.settings.to_stored()) });
        }
        if !Arc::ptr_eq(&self.backups, &before.backups) && self.backups != before.backups {
            rows.push(Row { key: BACKUPS_KEY.into(), value: Some(self.backups.to_stored()) });
        }
        diff("node", &before.nodes, &self.nodes, &mut rows);
        diff("stream", &before.streams, &self.streams, &mut rows);
        diff("grant", &before.grants, &self.grants, &mut rows);
        diff("runs", &before.runs, &self.runs, &mut rows);
        diff("module", &before.modules, &self.modules, &mut rows);
        diff("alarms", &before.alarms, &self.alarms, &mut rows);
        diff("partner", &before.partners, &self.partners, &mut rows);
        diff("heard", &before.heard_at, &self.heard_at, &mut rows);
        diff("guest", &before.guests, &self.guests, &mut rows);
        diff("routing", &before.routing, &self.routing, &mut rows);
        diff("reservations", &before.reservations, &self.reservations, &mut rows);
        diff("attestation", &before.attestations, &self.attestations, &mut rows);
        rows
    }
}

fn put<K: FromStr + Ord, V: Stored>(
    table: &mut BTreeMap<K, Arc<V>>,
    id: &str,
    value: Option<&[u8]>,
) -> Result<(), StoredError> {
    let id = id.parse().map_err(|_| StoredError::Damaged)?;
    match value {
        Some(value) => table.insert(id, V::from_stored(value)?.into()),
        None => table.remove(&id),
    };
    Ok(())
}

fn diff<K: Display + Ord, V: Stored + PartialEq>(
    table: &str,
    before: &BTreeMap<K, Arc<V>>,
    after: &BTreeMap<K, Arc<V>>,
    rows: &mut Vec<Row>,
) {
    let row = |id: &K, value| Row { key: format!("{table}/{id}"), value };
    let is_same = |id: &K, new: &Arc<V>| before.get(id).is_some_and(|old| Arc::ptr_eq(old, new) || old == new);
    rows.extend(after.iter().filter(|(id, new)| !is_same(id, new)).map(|(id, new)| row(id, Some(new.to_stored()))));
    rows.extend(before.keys().filter(|id| !after.contains_key(id)).map(|id| row(id, None)));
}
