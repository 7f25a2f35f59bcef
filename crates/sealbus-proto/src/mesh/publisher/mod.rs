//! One run of a publisher in a mesh.

mod capsules;
mod events;
mod machine;
mod period;
mod roots;
mod rounds;
mod state;

pub use capsules::{CapsuleJob, SealedCapsule};
pub use events::Attempt;
pub use state::Source;
