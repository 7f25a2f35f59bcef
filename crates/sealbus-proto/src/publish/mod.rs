//! The publisher's state machine: events in, sealed batches out, each kept until it is acknowledged.
//!
//! A *run* is one publisher from its start to its end. For each *view* (a class of readers who may see the same part of
//! the stream), it numbers the events and encrypts them into *chunks*. A *batch* is a set of chunks under one
//! signature. A *mark* is an empty chunk, which proves how far its view has come.
//!
//! The inputs of [`PublisherRun`] are events, snapshots, acknowledgements and the state of each connection. Its outputs
//! are encoded batches for each relay, and a report for the authority. A driver:
//!
//! 1. Calls [`PublisherRun::begin`], and [`PublisherRun::update`] with each later snapshot.
//! 2. Connects to each relay, and passes its offers to [`PublisherRun::handle_offer`]. It sends a relay nothing before
//!    the first.
//! 3. Once [`PublisherRun::may_start`], calls [`PublisherRun::start`] with the home's [`RunLedger`].
//! 4. Sends each relay what [`PublisherRun::poll_send`] returns, and sleeps for at most [`PublisherRun::poll_wait`].
//! 5. Passes each relay's answers to [`PublisherRun::handle_acknowledgement`], and after the first calls
//!    [`PublisherRun::record`].
//! 6. Calls [`PublisherRun::publish`] for each event, while [`PublisherRun::is_ready`].
//! 7. Calls [`PublisherRun::end`], goes on sending until [`PublisherRun::stage`] says that the run has finished, and
//!    records it again.
//!
//! `run.rs` has the state, `numbering.rs` numbers the run, `policy.rs` applies policies, `batching.rs` takes events and
//! decides when to seal, `seal.rs` seals and signs them, and `marks.rs` signs the batches that have none.

mod batching;
pub(crate) mod counts;
mod error;
mod evidence;
mod keys;
mod ledger;
pub(crate) mod limits;
pub(crate) mod marks;
mod numbering;
mod partitions;
mod policy;
mod run;
mod seal;
mod sealer;
mod selector;
mod starting;
mod view_writer;
mod window;

pub use batching::{check_event, is_erased};
pub use counts::ViewCount;
pub use error::{ErasedPartition, PublishError};
pub use evidence::events_proved;
pub(crate) use evidence::verify_under_any_stack;
pub use keys::PublisherKeys;
pub use ledger::RunLedger;
pub use policy::StalePolicy;
pub use run::PublisherRun;
pub use sealer::{SigningContext, max_event_bytes};
