//! One run of a publisher: events in, sealed batches out, each kept until it is acknowledged.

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

pub use counts::ViewTally;
pub use error::PublishError;
pub use evidence::events_proved;
pub(crate) use evidence::verify_under_any_stack;
pub use limits::HEARTBEAT_INTERVAL;
pub use run::Publishing;
pub use sealer::SigningContext;
