//! Events from and to the files that people have: JSON Lines, CSV, plain lines and raw bytes.
//!
//! It works on any reader or buffer, and opens no file itself. This crate is internal.

mod read;
mod write;

pub use read::{BadRecord, EventReader, InputFormat, ReadError, ReadOptions};
pub use write::{EventWriter, Meta, OutputFormat, WriteError};
