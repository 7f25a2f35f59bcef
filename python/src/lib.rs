//! The native part of the Python package.
//!
//! Each call that can wait returns an [`operation::Operation`], which the Python part drives from its own thread or
//! event loop. So Rust's threads never touch the interpreter, and Ctrl-C, timeouts and cancellation are Python's own.

mod client;
mod convert;
mod event;
mod failure;
mod filter;
mod logs;
mod operation;
mod publisher;
mod runtime;
mod subscription;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::client::{Client, join, open, open_in_memory};
    #[pymodule_export]
    use crate::filter::Filter;
    #[pymodule_export]
    use crate::operation::Operation;
    #[pymodule_export]
    use crate::publisher::Publisher;
    #[pymodule_export]
    use crate::subscription::Subscription;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
