//! How a domain's tables map to the rows of a store.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_model::NodeId;
use sealbus_proto::wire::snapshot::PolicyHead;
use sealbus_proto::wire::stored::{Stored, StoredError};

use super::domain::State;
use super::settings::Settings;
use super::table::{Row, Singleton, parse_id};
use crate::audit::tables::Head;
use crate::identity::tables::{Node, NodeWithPads, Pads};
use crate::policy::tables::GrantCount;
use crate::recovery::tables::Backups;

const SETTINGS_KEY: &str = "settings";
const GRANT_COUNT_KEY: &str = "grants-made";
const AUDIT_KEY: &str = "audit";
const HEAD_KEY: &str = "head";
const BACKUPS_KEY: &str = "backups";

/// Builds a state from rows as they come. Nodes' rows are most of a large domain, so each is decoded and dropped at once.
#[derive(Default)]
pub struct StateLoader {
    nodes: Vec<(Arc<Node>, Option<Arc<Pads>>)>,
    others: Vec<Row>,
}

impl StateLoader {
    pub fn push(&mut self, row: Row) -> Result<(), StoredError> {
        match (row.key.strip_prefix("node/"), &row.value) {
            (Some(id), value) => self.nodes.push(decode_node(id, value.as_ref().map(|value| value.as_slice()))?),
            (None, _) => self.others.push(row),
        }
        Ok(())
    }

    pub fn finish(self, revision: u64) -> Result<State, StoredError> {
        let mut state = State::load(revision, &self.others)?;
        drop(self.others);
        self.nodes.into_iter().for_each(|node| state.insert_node(node));
        Ok(state)
    }
}

/// A node, with its pads if its row is of an earlier format.
fn decode_node(id: &str, value: Option<&[u8]>) -> Result<(Arc<Node>, Option<Arc<Pads>>), StoredError> {
    let value = value.ok_or(StoredError::Damaged)?;
    let (node, pads) = match NodeWithPads::from_stored(value) {
        Err(StoredError::Newer(_)) => (Node::from_stored(value)?, None),
        earlier => earlier.map(NodeWithPads::split).map(|(node, pads)| (node, Some(pads.into())))?,
    };
    if node.id == parse_id(id)? { Ok((node.into(), pads)) } else { Err(StoredError::Damaged) }
}

impl State {
    /// Builds the state from every row of a store. It has no use for those of pads.
    pub fn load(revision: u64, rows: &[Row]) -> Result<Self, StoredError> {
        let settings = rows.iter().find(|row| row.key == SETTINGS_KEY).and_then(|row| row.value.as_ref());
        let mut state = Self::empty(Settings::from_stored(settings.ok_or(StoredError::Damaged)?)?);
        state.apply(revision, rows)?;
        state.shared_revision = revision;
        // Without the audit head, the next change would begin a new chain, and cover up the old one.
        if state.audit_head.is_none() { Err(StoredError::Damaged) } else { Ok(state) }
    }

    /// Moves on to `revision`, given the rows that have changed since this state's own. An error changes nothing.
    pub fn apply(&mut self, revision: u64, rows: &[Row]) -> Result<(), StoredError> {
        let (mut next, mut of_streams) = (self.clone(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for Row { key, value } in rows {
            let value = value.as_ref().map(|value| value.as_slice());
            match key.split_once('/') {
                Some((table @ ("stream" | "runs"), rest)) => {
                    let (id, part) = rest.split_once('/').unwrap_or((rest, ""));
                    of_streams.entry((table, id)).or_default().insert(part, value);
                }
                Some((table, id)) => next.load_record(table, id, value)?,
                None => next.load_singleton(key, value.unwrap_or_default())?,
            }
        }
        for ((table, id), parts) in of_streams {
            match table {
                "stream" => next.load_stream(parse_id(id)?, parts)?,
                _ => next.load_runs(parse_id(id)?, parts)?,
            }
        }
        next.number_grants(self);
        next.advance(revision, self, rows);
        *self = next;
        Ok(())
    }

    /// Records that the state is at `revision`, which changed these rows of `before`.
    pub(crate) fn advance(&mut self, revision: u64, before: &Self, rows: &[Row]) {
        let can_wait = ["runs/", "joins/", "alarms/", "heard/", "history/", Row::PADS, HEAD_KEY, AUDIT_KEY];
        self.revision = revision;
        if rows.iter().any(|row| !can_wait.iter().any(|table| row.key.starts_with(table))) {
            self.urgent_revision = revision;
        }
        if self.differs_for_all(before) {
            self.shared_revision = revision;
        }
    }

    /// The rows that turn `before` into this state, apart from those of the two heads and the history.
    pub fn rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = self.policy_rows_since(before);
        if before.revision == 0 || self.settings.differs_from(&before.settings) {
            rows.push(Row::new(SETTINGS_KEY, Some(&*self.settings)));
        }
        if self.grant_count.differs_from(&before.grant_count) {
            rows.push(Row::new(GRANT_COUNT_KEY, Some(&*self.grant_count)));
        }
        if self.backups.differs_from(&before.backups) {
            rows.push(Row::new(BACKUPS_KEY, Some(&*self.backups)));
        }
        self.nodes.diff(&before.nodes, "node", &mut rows);
        self.joins.diff(&before.joins, "joins", &mut rows);
        self.modules.diff(&before.modules, "module", &mut rows);
        self.alarms.diff(&before.alarms, "alarms", &mut rows);
        self.routing.diff(&before.routing, "routing", &mut rows);
        self.reservations.diff(&before.reservations, "reservations", &mut rows);
        self.attestations.diff(&before.attestations, "attestation", &mut rows);
        rows
    }

    /// Those of the rows that a recovery copy holds.
    pub(crate) fn policy_rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = self.stream_rows_since(before);
        self.grants.diff(&before.grants, "grant", &mut rows);
        self.partners.diff(&before.partners, "partner", &mut rows);
        self.last_contact.diff(&before.last_contact, "heard", &mut rows);
        self.foreign_members.diff(&before.foreign_members, "guest", &mut rows);
        rows
    }

    /// The rows of the two heads and the history.
    pub(crate) fn head_rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = Vec::new();
        rows.extend((self.audit_head != before.audit_head).then(|| Row::new(AUDIT_KEY, self.audit_head())));
        rows.extend((self.head != before.head).then(|| Row::new(HEAD_KEY, self.head.as_ref())));
        self.history.diff(&before.history, "history", &mut rows);
        rows
    }

    /// A node's pads, if they came in its row of an earlier format, and so have no row of their own yet.
    pub fn unsplit_pads(&self, id: NodeId) -> Option<&Pads> {
        self.unsplit_nodes.get(&id).map(Arc::as_ref)
    }

    /// Takes the pads that came in nodes' rows of an earlier format.
    pub(crate) fn take_unsplit_pads(&mut self) -> BTreeMap<NodeId, Arc<Pads>> {
        std::mem::take(&mut self.unsplit_nodes).into_iter().collect()
    }

    /// The rows that turn `before` into this state in its store, where some rows may be of an earlier format.
    pub(crate) fn take_rows_to_commit(&mut self, before: &Self) -> Vec<Row> {
        let mut stored = before.clone();
        before.unsplit_nodes.keys().for_each(|id| _ = stored.nodes.records.remove(id));
        before.unsplit_streams.iter().for_each(|id| _ = stored.streams.records.remove(id));
        before.unsplit_runs.iter().for_each(|id| _ = stored.runs.records.remove(id));
        let mut rows = self.rows_since(&stored);
        let gone = std::mem::take(&mut self.unsplit_streams).into_iter().filter(|id| !self.streams.contains_key(id));
        let runs = std::mem::take(&mut self.unsplit_runs).into_iter().map(|id| format!("runs/{id}"));
        rows.extend(gone.map(|id| format!("stream/{id}")).chain(runs).map(|key| Row { key, value: None }));
        rows
    }

    fn load_record(&mut self, table: &str, id: &str, value: Option<&[u8]>) -> Result<(), StoredError> {
        match table {
            "node" => decode_node(id, value).map(|node| self.insert_node(node)),
            "joins" => self.joins.records.load(id, value),
            "grant" => self.grants.records.load(id, value),
            "module" => self.modules.records.load(id, value),
            "alarms" => self.alarms.records.load(id, value),
            "partner" => self.partners.records.load(id, value),
            "heard" => self.last_contact.records.load(id, value),
            "guest" => self.foreign_members.records.load(id, value),
            "routing" => self.routing.records.load(id, value),
            "reservations" => self.reservations.records.load(id, value),
            "attestation" => self.attestations.records.load(id, value),
            "history" => self.history.records.load(id, value),
            "pads" => Ok(()),
            _ => Err(StoredError::OtherKind),
        }
    }

    fn insert_node(&mut self, (node, unsplit_pads): (Arc<Node>, Option<Arc<Pads>>)) {
        self.unsplit_nodes.remove(&node.id);
        self.unsplit_nodes.extend(unsplit_pads.map(|pads| (node.id, pads)));
        self.nodes.records.insert(node.id, node);
    }

    fn load_singleton(&mut self, key: &str, value: &[u8]) -> Result<(), StoredError> {
        match key {
            HEAD_KEY => self.head = Some(PolicyHead::from_stored(value)?),
            AUDIT_KEY => self.audit_head = Some(Head::from_stored(value)?.into()),
            SETTINGS_KEY => self.settings = Singleton::new(Settings::from_stored(value)?),
            GRANT_COUNT_KEY => self.grant_count = Singleton::new(GrantCount::from_stored(value)?),
            BACKUPS_KEY => self.backups = Singleton::new(Backups::from_stored(value)?),
            _ => return Err(StoredError::OtherKind),
        }
        Ok(())
    }
}
