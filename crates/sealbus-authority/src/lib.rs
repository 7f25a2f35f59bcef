//! The authority's decisions. Its only state is a set of records, and each change is a pure function of them.
//!
//! A driver loads a [`State`] from its store, takes steps on a [`Draft`], and stores the [`Commit`] that
//! [`Draft::finish`] gives, if the store is still at the same revision. [`Dispatch`] then decides what each
//! connected process is sent, and when.
//!
//! # Cost
//!
//! Tables are indexed, and share what has not changed. So two states are compared at the cost of their difference, and
//! that difference says which streams to reconcile, which rows to write, and who is to be told.
//!
//! # Layers
//!
//! Code in a folder calls only the folders that are listed before it.
//!
//! | Folder | Job | What it alone can write |
//! |---|---|---|
//! | `state/` | [`State`], [`Draft`], and read-only lookups | the servers' settings |
//! | `audit/` | The audit log, the history of heads, and alarms | the heads, alarms |
//! | `modes/` | Brokers and their attestation, meshes, carriers | attestations, allowances |
//! | `policy/` | Streams, grants, modules, views and keys | streams, grants, runs, modules, bans |
//! | `identity/` | Nodes, their certificates and their pads | nodes, the root |
//! | `routing/` | The network of relays, and routes through it | routes, reservations, links |
//! | `federation/` | Peers, children and the parent | partners, foreign members, what is inherited |
//! | `steps/` | Beginning and finishing a draft, and steps that span several folders | nothing |
//! | `recovery/` | Backups, and recovery from a restore or a rollback | the record of backups |
//! | `sessions/` | Management links: snapshots out, reports in, and timers | nothing |
//!
//! [`State`] holds every table, so the record types have to come before it. A folder keeps them in its `tables` module,
//! which knows nothing of [`State`] or [`Draft`], and which any folder may import.
//!
//! Any folder can read any table. Writing one takes the `OWNER` token from its folder's `tables` module, which is
//! private to that folder. Other folders call the table's named methods, or the functions that the owner's `mod.rs`
//! exports.

pub mod audit;
mod federation;
mod identity;
mod modes;
mod policy;
mod recovery;
mod routing;
mod sessions;
mod state;
mod steps;

pub use audit::tables::{Alarm, AlarmCause};
pub use federation::domain_of_invited;
pub use federation::tables::{Exclusions, Partner, Relation};
pub use identity::tables::{
    ADMIN, BUILT_IN_RELAY, Enrolment, KeyHistory, LinkSummary, Node, Pads, Profile, RetiringRoot, Reusable,
};
pub use identity::{InviteRequest, LinkKey, MAX_OVERLAP, NewKeys};
pub use modes::tables::{Allowance, Attestation, AttestationPass, BrokerSettings, Measured};
pub use modes::{BrokerOptions, CarrierOptions, KeyOrder, MeshOptions, require_fit_scope};
pub use policy::tables::{
    AddedModule, LogMove, MAX_SCHEDULED_KEYS, MAX_VIEWS, NARROWING_GRACE, Stream, StreamSettings, is_subgrant,
};
pub use policy::{GrantRequest, StreamOptions, stream_id};
pub use recovery::{Backup, RecoveryStatus, StoredEntry, revision_after_restore};
pub use routing::plan;
pub use routing::tables::Routing;
pub use sessions::{
    Admissions, Dispatch, DispatchOutput, Effect, JOINS_PER_SECOND, Observation, PendingChange, Presence,
    PresenceChange, SessionId, Straggler, Unaware, codec,
};
pub use state::{Draft, Member, PolicyError, Row, Settings, State, StateLoader};
pub use steps::{Commit, Discard, Discarded, MemberChange, NewDomain, discards};
