//! Events from and to the files that people have: JSON Lines, CSV, plain lines, raw bytes and C37.118.
//!
//! It works on any reader or buffer, and opens no file itself. This crate is internal.

pub mod c37118;
mod read;
mod write;

pub use read::{
    BadRecord, Decimal, EachPath, Encoding, EventReader, InputFormat, ReadError, ReadOptions, TimeFormat, Zone,
};
pub use write::{EventWriter, Meta, OutputFormat, WriteError};
