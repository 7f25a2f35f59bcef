//! The snapshot: all that one node should hold, as of one revision of its domain.

mod config;
mod interval;
mod path;
mod relay;
mod rights;
mod roots;
mod runs;
mod stream;
mod validity;

pub use config::{NodeConfig, Snapshot, StreamAccess};
pub use interval::{AccessInterval, Withdrawal, WithdrawnInterval};
pub use path::Path;
pub use relay::{CarriedReader, RelayAssignment};
pub use rights::{Checks, FormerRight, HeldKey, PublishRights, ReadRights, SealingView, Signer};
pub use roots::Roots;
pub use runs::{AwaitedEnds, ListedRun, Pin, RunEnd, ViewEnd};
pub use stream::{Overflow, Retention, StreamFacts};
pub use validity::{Expiry, Validity};
