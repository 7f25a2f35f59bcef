//! What the programs `sealbus` and `sealbus-broker` share: their common flags, their messages and logs, and stopping on
//! a signal. This crate is internal.

pub mod flags;
pub mod logging;
pub mod messages;
mod stop;
mod terminal;

pub use stop::StopSignal;
pub use terminal::escape_controls;

/// Like `eprintln!`, but a closed standard error is no reason to stop.
#[macro_export]
macro_rules! say {
    ($($message:tt)*) => {
        $crate::messages::say(&format!($($message)*))
    };
}
