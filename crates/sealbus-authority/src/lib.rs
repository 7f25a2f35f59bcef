//! The authority's decisions. Its only state is a set of records, and each change is a pure function of them.
//!
//! A driver loads a [`State`] from its store, makes a [`Draft`], and commits the rows that the draft gives if the
//! store is still at the same revision. [`Dispatch`] decides which snapshot each connected process is sent, and when.

mod adoption;
mod alarms;
mod attestation;
pub mod audit;
mod backups;
mod branches;
mod brokers;
mod bundle;
mod carriers;
mod certificates;
mod change;
mod delegation;
mod directory;
mod discards;
mod disclosure;
mod dispatch;
mod draft;
mod enrolment;
mod exclusions;
mod federation_update;
mod hearing;
mod incarnations;
mod inheritance;
mod intervals;
mod issuing;
mod keepers;
mod links;
mod members;
mod mesh;
mod modules;
mod network;
mod pairwise;
mod partners;
pub mod plan;
mod policy;
mod reconcile;
mod records;
mod recovery;
mod recovery_copy;
mod refused;
mod releases;
mod routing;
mod snapshots;
mod state;
mod stream_report;
mod upkeep;

pub use alarms::{Alarm, Trouble};
pub use attestation::{Allowance, Attestation};
pub use backups::{Backup, StoredEntry};
pub use brokers::{BrokerOptions, BrokerSettings};
pub use carriers::CarrierOptions;
pub use certificates::MAX_OVERLAP;
pub use delegation::is_subgrant;
pub use discards::{Discard, Discarded, discards};
pub use dispatch::{Dispatch, Outbox, Presence, SessionId};
pub use draft::{Commit, Draft, Founding};
pub use enrolment::{InviteRequest, LinkKey};
pub use exclusions::Exclusions;
pub use intervals::CROSSING;
pub use issuing::Order;
pub use members::Member;
pub use mesh::{MeshOptions, require_fit_scope};
pub use partners::{Partner, Relation, domain_of_invited};
pub use policy::{GrantRequest, StreamOptions, stream_id};
pub use reconcile::MAX_VIEWS;
pub use records::{AddedModule, Enrolment, Node, Settings, Stream, StreamSettings};
pub use recovery::revision_after_restore;
pub use refused::PolicyError;
pub use routing::Routing;
pub use state::{Row, State};
pub use upkeep::{MAX_SCHEDULED_KEYS, Observation};

/// The member that the authority's own home is.
pub const ADMIN: &str = "admin";
/// The relay inside the authority's process.
pub const BUILT_IN_RELAY: &str = "built-in";
