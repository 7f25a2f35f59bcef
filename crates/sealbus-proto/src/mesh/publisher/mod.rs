//! One run of a publisher in a mesh.
//!
//! `state.rs` has the state, `events.rs` takes events from the application, and `machine.rs` handles the network and
//! the key server.

mod capsules;
mod events;
mod machine;
mod period;
mod roots;
mod rounds;
mod state;

pub use capsules::{CapsuleJob, SealedCapsule};
pub use events::PublishAttempt;
pub use state::MeshRun;
