//! The records that `policy/` owns: streams, grants, runs and modules.

mod grant;
mod module;
mod prefix;
mod publisher;
mod reader;
mod runs;
mod stream;
mod stream_index;
mod stream_prefixes;
mod stream_settings;
mod view;

pub use grant::is_subgrant;
pub(crate) use grant::{GrantCount, GrantTag};
pub(super) use grant::{SUBGRANT, own_view};
pub use module::AddedModule;
pub(crate) use module::MAX_MODULES;
pub(crate) use prefix::{MAX_WIDE_PUBLISHERS, PrefixRecord, RepeatedErasure};
pub(crate) use publisher::{CUTOFF_TIMEOUT, LostRight, PublisherRecord, PublisherTag, Reach, ReplacedKeys};
pub use reader::NARROWING_GRACE;
pub(crate) use reader::{IntervalRecord, ReaderRecord, ReaderTag, all_intervals};
pub(crate) use runs::{RecentRuns, RunTag, StreamRuns};
pub(crate) use stream::{ForeignRotation, RemovedStream, cutoff_requests};
pub use stream::{LogMove, Stream};
pub(super) use stream_index::FOREIGN_ROTATION_INTERVAL;
pub use stream_index::MAX_SCHEDULED_KEYS;
pub(crate) use stream_index::{StreamTag, changed_members, concerned_members, differs_for_all};
pub use stream_settings::StreamSettings;
pub use view::MAX_VIEWS;
pub(crate) use view::{KeyVersion, PolicyMark, PolicyStamp, ViewRecord};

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
pub(crate) type RunTable = Table<StreamId, StreamRuns, PolicyOwner>;

/// The modules that have been added to the domain, by their hashes.
pub(crate) type ModuleTable = Table<Digest, AddedModule, PolicyOwner>;
