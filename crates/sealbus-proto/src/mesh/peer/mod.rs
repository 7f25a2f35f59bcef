//! One subscription's part in a mesh: it holds places in the trees, forwards what it need not be able to read, and
//! sees to it that nothing is missing.
//!
//! `state.rs` has the state, and `machine.rs` dispatches its inputs. `overlay.rs` and `virtual_peer.rs` build the
//! trees, `supply.rs` asks for events and acknowledges them, and `intake.rs` checks what comes.

mod arrivals;
mod intake;
mod keyring;
mod machine;
mod overlay;
mod run;
mod state;
mod supply;
mod upstream;
mod virtual_peer;

pub use arrivals::Arrival;
pub use state::Peer;
pub use virtual_peer::{MAX_CHILDREN, MAX_DEPTH};
