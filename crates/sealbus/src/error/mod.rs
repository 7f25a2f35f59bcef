//! Errors: the public type, its messages and causes, and making those that concern a stream.

mod detail;
mod kinds;
mod stream_use;
mod unserved;

pub(crate) use detail::Cause;
pub use detail::Detail;
pub use kinds::Error;
pub(crate) use stream_use::StreamUse;
pub use unserved::describe_unserved;
