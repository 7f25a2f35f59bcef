//! The snapshot: all the rights, keys and routes that one node should hold, as of one revision of its domain.
//!
//! Each stream has a *policy version*, which rises with every change of its views, keys, readers or publishers. Every
//! batch names the version under which it was sealed, and rights are ranges of those versions.

mod config;
#[cfg(feature = "full")]
mod delta;
#[cfg(feature = "full")]
mod edits;
mod head;
mod interval;
mod lineage;
mod list;
mod partitions;
mod path;
mod relay;
mod rights;
mod roots;
mod runs;
mod stream;
mod validity;

pub use config::{NodeConfig, Snapshot, StreamAccess};
#[cfg(feature = "full")]
pub use delta::{AccessChange, AssignmentChange, AssignmentEdits, Delta, ReadEdits, UnknownBase};
#[cfg(feature = "full")]
pub use edits::Edits;
pub use head::{HeadRank, PolicyHead};
pub use interval::{AccessInterval, Withdrawal, WithdrawnInterval};
pub use lineage::Lineage;
pub use list::{Keyed, SortedList};
pub use partitions::{
    Erasure, Generation, HeldPrefix, Part, PublishPartitions, ReadPartitions, ReadPrefix, SealingPrefix,
};
pub use path::Path;
pub use relay::{Bridge, CarriedPublisher, CarriedReader, CopySource, Copying, RelayAssignment};
pub use rights::{Checks, FormerKeys, FormerRight, HeldKey, KnownPublisher, PublishRights, ReadRights, SealingView};
pub use roots::Roots;
pub use runs::{
    Cutoff, CutoffRequest, LaneEnd, ListedRun, MAX_CUTOFF_LANES, MAX_CUTOFF_RUNS, REMEMBERED_RUNS, RunEnd, Tail,
    ViewEnd,
};
pub use stream::{Overflow, Retention, StreamInfo};
pub use validity::{Expiry, Validity};
