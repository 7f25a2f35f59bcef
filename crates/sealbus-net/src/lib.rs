//! Sockets, TLS, Noise, files and the clock, with all platform code in [`sys`]. This crate is internal.

mod backoff;
mod clock;
pub mod data;
mod disk;
pub mod files;
mod frame;
mod listener;
pub mod noise;
mod pacer;
pub mod socket;
pub mod sys;
mod task;
pub mod tls;

pub use backoff::Backoff;
pub use clock::{Clock, steady_time, system_time};
pub use disk::FileDisk;
pub use frame::{FrameReader, FrameWriter};
pub use listener::{HandshakePermit, ListenError, Listener};
pub use pacer::Pacer;
pub use task::{OwnedTask, blocking, in_background};
