//! Batches on a carrier: which subject or topic each goes to, and what a message there holds. See docs/carriers.md.
//!
//! A carrier cannot prune, so the publisher sends each view its own copy. A subscriber reads each view that it holds
//! as a route of its own, and the subscription puts those in order as it does the routes of a network.

mod cutoff;
mod resend;
mod routes;
#[cfg(test)]
mod tests;
mod wrapping;

pub use cutoff::CutoffScan;
pub use resend::ResendBuffer;
pub use wrapping::{Message, Oversized, Topic, Wrapping};
