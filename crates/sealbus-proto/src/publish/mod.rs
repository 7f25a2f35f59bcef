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
//! 2. Calls [`PublisherRun::publish`] for each event, while [`PublisherRun::has_room`].
//! 3. Sends each relay what [`PublisherRun::poll_send`] returns, and sleeps for at most [`PublisherRun::poll_wait`].
//! 4. Passes each relay's answers to [`PublisherRun::handle_acknowledgement`].
//! 5. Calls [`PublisherRun::end`], and goes on sending until [`PublisherRun::stage`] says that the run has finished.
//!
//! `run.rs` has the state, `policy.rs` applies snapshots, `batching.rs` takes events and decides when to seal, and
//! `seal.rs` seals and signs.

mod batching;
pub(crate) mod counts;
mod error;
mod evidence;
pub(crate) mod limits;
mod policy;
mod run;
mod seal;
mod sealer;
mod view_writer;
mod window;

pub use counts::ViewCount;
pub use error::PublishError;
pub use evidence::events_proved;
pub(crate) use evidence::verify_under_any_stack;
pub use limits::HEARTBEAT_INTERVAL;
pub use run::PublisherRun;
pub use sealer::SigningContext;
