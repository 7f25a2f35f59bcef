//! Batches on a carrier (NATS or MQTT): which subject or topic each goes to, and what a message there holds. See
//! docs/carriers.md.
//!
//! A carrier cannot prune, so the publisher sends each view its own copy. A subscriber reads each view that it holds
//! as a route of its own, and the subscription puts those in order as it does the routes of a network.
//!
//! A publisher's driver turns batches into messages with [`CarrierCodec::split`], and a subscriber's turns them back
//! with [`CarrierCodec::unpack`]. The rest does jobs that a relay would do:
//!
//! - A [`ResendBuffer`] answers subscribers that missed batches.
//! - A [`ReorderBuffer`] restores the order that an MQTT broker did not keep.
//! - A [`LogPlace`] decides where a subscriber resumes in JetStream.
//! - A [`CutoffScan`] finds where a revoked publisher's runs end.

mod codec;
mod cutoff;
mod place;
mod reorder;
mod resend;
mod routes;
#[cfg(test)]
mod tests;

pub use codec::{CarrierCodec, CarrierMessage, Oversized, Topic};
pub use cutoff::CutoffScan;
pub use place::{LogPlace, LogSpan, Resumption};
pub use reorder::ReorderBuffer;
pub use resend::ResendBuffer;
