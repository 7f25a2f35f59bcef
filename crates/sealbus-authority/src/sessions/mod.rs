//! The authority's end of its management links: the snapshots and deltas that go out, the reports that come in, and
//! timers.

mod admissions;
mod audience;
mod clock;
pub mod codec;
mod deltas;
mod dispatch;
mod effect;
mod general;
mod holders;
mod mesh_directory;
mod network_watch;
mod observation;
mod outbox;
mod presence;
mod provisioning;
mod session;
mod snapshots;
mod storage;
mod upkeep;

pub use admissions::{Admissions, JOINS_PER_SECOND};
pub use dispatch::Dispatch;
pub use effect::{Effect, PendingChange, Straggler, Unaware};
pub use observation::Observation;
pub use outbox::{DispatchOutput, PresenceChange};
pub use presence::{Presence, SessionId};
