//! One subscription's part in a mesh: it holds places in the trees, forwards what it need not be able to read, and
//! sees to it that nothing is missing.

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
pub use virtual_peer::MAX_CHILDREN;
