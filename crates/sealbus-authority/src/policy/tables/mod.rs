//! The records that `policy/` owns: streams, grants, runs and modules.

mod module;
mod publisher;
mod reader;
mod stream;
mod stream_settings;
mod view;

pub use module::AddedModule;
pub(crate) use module::MAX_MODULES;
pub(crate) use publisher::{LostRight, PublisherRecord, RecentRuns, ReplacedKeys};
pub use reader::NARROWING_GRACE;
pub(crate) use reader::{IntervalRecord, ReaderRecord, all_intervals};
pub(crate) use stream::{ForeignRotation, RemovedStream, cutoff_requests};
pub use stream::{LogMove, Stream};
pub use stream_settings::StreamSettings;
pub use view::MAX_VIEWS;
pub(crate) use view::{KeyVersion, PolicyStamp, ViewRecord};

use sealbus_crypto::Digest;
use sealbus_model::{Grant, StreamId};

use crate::state::Table;

/// The token that lets `policy/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct PolicyOwner(());

pub(super) const OWNER: PolicyOwner = PolicyOwner(());

/// This domain's streams.
pub(crate) type StreamTable = Table<StreamId, Stream, PolicyOwner>;

/// The grants that this domain has made, by their numbers.
pub(crate) type GrantTable = Table<u64, Grant, PolicyOwner>;

/// Each stream's recent runs.
pub(crate) type RunTable = Table<StreamId, RecentRuns, PolicyOwner>;

/// The modules that have been added to the domain, by their hashes.
pub(crate) type ModuleTable = Table<Digest, AddedModule, PolicyOwner>;

/// The bit that is set in the number of a grant that a partner made, and in none that this domain gives out.
pub(super) const SUBGRANT: u64 = 1 << 63;

/// Whether a partner made this grant, within a grant to the partner as a whole.
pub fn is_subgrant(grant: &Grant) -> bool {
    grant.id & SUBGRANT != 0
}
