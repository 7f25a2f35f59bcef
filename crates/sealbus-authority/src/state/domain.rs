//! All of a domain's tables together.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use sealbus_model::{Domain, NodeId, StreamId};
use sealbus_proto::wire::snapshot::PolicyHead;

use super::settings::{Settings, StateOwner};
use super::table::{Singleton, Table};
use crate::audit::tables::{AlarmTable, AuditOwner, Head, HistoryTable};
use crate::federation::tables::{ForeignMemberTable, LastContactTable, PartnerTable};
use crate::identity::tables::{JoinTable, NodeTable, Pads};
use crate::modes::tables::AttestationTable;
use crate::policy::tables::{GrantCount, GrantTable, ModuleTable, PolicyOwner, RunTable, StreamTable};
use crate::recovery::tables::{Backups, BackupsRecord};
use crate::routing::tables::{ReservationTable, RoutingTable};

/// All of a domain's records but its pads, as of one revision of its store. It is cheap to clone, at any size.
#[derive(Debug, Clone)]
pub struct State {
    pub(super) revision: u64,
    pub(super) urgent_revision: u64,
    pub(super) shared_revision: u64,
    /// `None` only before the first commit.
    pub(super) audit_head: Option<Arc<Head>>,
    /// `None` only until the first commit by a release that has heads.
    pub(super) head: Option<PolicyHead>,
    /// The numbers of the grants, as the start and the end of each unbroken range.
    pub(super) grant_ranges: OrdMap<u64, u64>,
    /// The nodes whose rows are of an earlier format, with the pads that those rows hold. The next commit splits them.
    pub(super) unsplit_nodes: OrdMap<NodeId, Arc<Pads>>,
    /// The same for the rows of streams, and for their runs.
    pub(super) unsplit_streams: OrdSet<StreamId>,
    pub(super) unsplit_runs: OrdSet<StreamId>,
    pub(crate) history: HistoryTable,
    pub(crate) settings: Singleton<Settings, StateOwner>,
    pub(crate) grant_count: Singleton<GrantCount, PolicyOwner>,
    pub(crate) backups: BackupsRecord,
    pub(crate) nodes: NodeTable,
    pub(crate) joins: JoinTable,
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
    /// A domain at revision 0, with only its settings.
    pub(crate) fn empty(settings: Settings) -> Self {
        Self {
            revision: 0,
            urgent_revision: 0,
            shared_revision: 0,
            audit_head: None,
            head: None,
            grant_ranges: OrdMap::new(),
            unsplit_nodes: OrdMap::new(),
            unsplit_streams: OrdSet::new(),
            unsplit_runs: OrdSet::new(),
            history: Table::new(),
            settings: Singleton::new(settings),
            grant_count: Singleton::new(GrantCount::default()),
            backups: Singleton::new(Backups::default()),
            nodes: Table::new(),
            joins: Table::new(),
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

    /// The number of the last commit that this state includes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The last revision of which nodes must hear at once. Changes to alarms, the lists of runs, the audit log and when
    /// partners were last in contact can wait for a node's next refresh.
    pub(crate) fn urgent_revision(&self) -> u64 {
        self.urgent_revision
    }

    /// The last revision that changed what all streams share, as [`State::differs_for_all`] has it.
    pub(crate) fn shared_revision(&self) -> u64 {
        self.shared_revision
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

    pub(crate) fn set_audit_head(&mut self, head: Head, _: AuditOwner) {
        self.audit_head = Some(head.into());
    }

    /// The head of the domain's history, which every snapshot carries.
    pub fn head(&self) -> &Option<PolicyHead> {
        &self.head
    }

    pub(crate) fn set_head(&mut self, head: PolicyHead, _: AuditOwner) {
        self.head = Some(head);
    }

    /// Whether every index is what its records call for.
    pub fn has_true_indexes(&self) -> bool {
        let of_stream = |stream: &Arc<crate::policy::tables::Stream>| {
            let mut keys = stream.views.values().map(|record| &record.keys);
            stream.readers.has_true_index()
                && stream.publishers.has_true_index()
                && keys.all(|one| one.has_true_index())
        };
        let numbers = self.grant_ranges.iter().flat_map(|(start, end)| *start..*end);
        (self.nodes.has_true_index() && self.foreign_members.has_true_index())
            && (self.streams.has_true_index() && self.streams.values().all(of_stream))
            && (self.grants.has_true_index() && numbers.eq(self.grants.keys().copied()))
            && (self.routing.has_true_index() && self.reservations.has_true_index())
            && self.runs.values().all(|runs| runs.0.has_true_index())
    }
}
