//! All of a domain's tables together, and how they map to the rows of a store.

use std::sync::Arc;

use sealbus_model::Domain;
use sealbus_proto::wire::snapshot::PolicyHead;
use sealbus_proto::wire::stored::{Stored, StoredError};

use super::settings::{Settings, StateOwner};
use super::table::{Row, Singleton, Table};
use crate::audit::tables::{AlarmTable, AuditOwner, Head, HistoryTable};
use crate::federation::tables::{ForeignMemberTable, LastContactTable, PartnerTable};
use crate::identity::tables::NodeTable;
use crate::modes::tables::AttestationTable;
use crate::policy::tables::{GrantTable, ModuleTable, RunTable, StreamTable};
use crate::recovery::tables::{Backups, BackupsRecord};
use crate::routing::tables::{ReservationTable, RoutingTable};

const SETTINGS_KEY: &str = "settings";
const AUDIT_KEY: &str = "audit";
const HEAD_KEY: &str = "head";
const BACKUPS_KEY: &str = "backups";

/// All of a domain's records, as of one revision of its store. It is cheap to clone, since records are shared.
#[derive(Debug, Clone)]
pub struct State {
    revision: u64,
    urgent_revision: u64,
    /// `None` only before the first commit.
    audit_head: Option<Arc<Head>>,
    /// `None` only until the first commit by a release that has heads.
    head: Option<PolicyHead>,
    pub(crate) history: HistoryTable,
    pub(crate) settings: Singleton<Settings, StateOwner>,
    pub(crate) backups: BackupsRecord,
    pub(crate) nodes: NodeTable,
    pub(crate) streams: StreamTable,
    pub(crate) grants: GrantTable,
    pub(crate) runs: RunTable,
    pub(crate) modules: ModuleTable,
    pub(crate) alarms: AlarmTable,
    pub(crate) partners: PartnerTable,
    pub(crate) last_contact: LastContactTable,
    pub(crate) foreign_members: ForeignMemberTable,
    pub(crate) routing: RoutingTable,
    pub(crate) reservations: ReservationTable,
    pub(crate) attestations: AttestationTable,
}

impl State {
    /// Builds the state from every row of a store.
    pub fn load(revision: u64, rows: &[Row]) -> Result<Self, StoredError> {
        let settings = rows.iter().find(|row| row.key == SETTINGS_KEY).and_then(|row| row.value.as_ref());
        let mut state = Self::empty(Settings::from_stored(settings.ok_or(StoredError::Damaged)?)?);
        state.apply(revision, rows)?;
        // Without the audit head, the next change would begin a new chain, and cover up the old one.
        if state.audit_head.is_none() { Err(StoredError::Damaged) } else { Ok(state) }
    }

    /// Moves on to `revision`, given the rows that have changed since this state's own.
    pub fn apply(&mut self, revision: u64, rows: &[Row]) -> Result<(), StoredError> {
        for Row { key, value } in rows {
            let value = value.as_ref().map(|value| value.as_slice());
            match key.split_once('/') {
                Some(("node", id)) => self.nodes.load(id, value)?,
                Some(("stream", id)) => self.streams.load(id, value)?,
                Some(("grant", id)) => self.grants.load(id, value)?,
                Some(("runs", id)) => self.runs.load(id, value)?,
                Some(("module", id)) => self.modules.load(id, value)?,
                Some(("alarms", id)) => self.alarms.load(id, value)?,
                Some(("partner", id)) => self.partners.load(id, value)?,
                Some(("heard", id)) => self.last_contact.load(id, value)?,
                Some(("guest", id)) => self.foreign_members.load(id, value)?,
                Some(("routing", id)) => self.routing.load(id, value)?,
                Some(("reservations", id)) => self.reservations.load(id, value)?,
                Some(("attestation", id)) => self.attestations.load(id, value)?,
                Some(("history", id)) => self.history.load(id, value)?,
                None if key == HEAD_KEY => self.head = Some(PolicyHead::from_stored(value.unwrap_or_default())?),
                None if key == SETTINGS_KEY => {
                    self.settings = Singleton::new(Settings::from_stored(value.unwrap_or_default())?)
                }
                None if key == AUDIT_KEY => {
                    self.audit_head = Some(Head::from_stored(value.unwrap_or_default())?.into())
                }
                None if key == BACKUPS_KEY => {
                    self.backups = Singleton::new(Backups::from_stored(value.unwrap_or_default())?)
                }
                _ => return Err(StoredError::OtherKind),
            }
        }
        self.advance(revision, rows);
        Ok(())
    }

    /// The number of the last commit that this state includes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The last revision of which nodes must hear at once. Changes to alarms, the lists of runs, the audit log and when
    /// partners were last in contact can wait for a node's next refresh.
    pub(crate) fn urgent_revision(&self) -> u64 {
        self.urgent_revision
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn domain(&self) -> &Domain {
        &self.settings.domain
    }

    /// The signed head of the audit log. `None` only before the first commit.
    pub fn audit_head(&self) -> Option<&Head> {
        self.audit_head.as_deref()
    }

    /// Replaces the head of the audit log, and returns its row.
    pub(crate) fn set_audit_head(&mut self, head: Head, _: AuditOwner) -> Row {
        Row { key: AUDIT_KEY.into(), value: Some(self.audit_head.insert(head.into()).to_stored()) }
    }

    /// The head of the domain's history, which every snapshot carries.
    pub fn head(&self) -> &Option<PolicyHead> {
        &self.head
    }

    /// Replaces the head of the history, and appends its row and those of the history table.
    pub(crate) fn set_head(&mut self, head: PolicyHead, before: &Self, rows: &mut Vec<Row>, _: AuditOwner) {
        rows.push(Row { key: HEAD_KEY.into(), value: Some(self.head.insert(head).to_stored()) });
        self.history.diff(&before.history, "history", rows);
    }

    /// A domain at revision 0, with only its settings.
    pub(crate) fn empty(settings: Settings) -> Self {
        Self {
            revision: 0,
            urgent_revision: 0,
            settings: Singleton::new(settings),
            audit_head: None,
            head: None,
            history: Table::new(),
            backups: Singleton::new(Backups::default()),
            nodes: Table::new(),
            streams: Table::new(),
            grants: Table::new(),
            runs: Table::new(),
            modules: Table::new(),
            alarms: Table::new(),
            partners: Table::new(),
            last_contact: Table::new(),
            foreign_members: Table::new(),
            routing: Table::new(),
            reservations: Table::new(),
            attestations: Table::new(),
        }
    }

    /// Records that the state is at `revision`, which changed these rows.
    pub(crate) fn advance(&mut self, revision: u64, rows: &[Row]) {
        self.revision = revision;
        if rows.iter().any(|row| {
            !["runs/", "alarms/", "heard/", "history/", HEAD_KEY, AUDIT_KEY]
                .iter()
                .any(|table| row.key.starts_with(table))
        }) {
            self.urgent_revision = revision;
        }
    }

    /// The rows that turn `before` into this state, apart from those of the two heads and the history.
    pub(crate) fn rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = Vec::new();
        if before.revision == 0 || self.settings.differs_from(&before.settings) {
            rows.push(Row { key: SETTINGS_KEY.into(), value: Some(self.settings.to_stored()) });
        }
        if self.backups.differs_from(&before.backups) {
            rows.push(Row { key: BACKUPS_KEY.into(), value: Some(self.backups.to_stored()) });
        }
        self.nodes.diff(&before.nodes, "node", &mut rows);
        self.streams.diff(&before.streams, "stream", &mut rows);
        self.grants.diff(&before.grants, "grant", &mut rows);
        self.runs.diff(&before.runs, "runs", &mut rows);
        self.modules.diff(&before.modules, "module", &mut rows);
        self.alarms.diff(&before.alarms, "alarms", &mut rows);
        self.partners.diff(&before.partners, "partner", &mut rows);
        self.last_contact.diff(&before.last_contact, "heard", &mut rows);
        self.foreign_members.diff(&before.foreign_members, "guest", &mut rows);
        self.routing.diff(&before.routing, "routing", &mut rows);
        self.reservations.diff(&before.reservations, "reservations", &mut rows);
        self.attestations.diff(&before.attestations, "attestation", &mut rows);
        rows
    }
}
