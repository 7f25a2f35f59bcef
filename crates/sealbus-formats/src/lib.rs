//! Reading events from, and writing them to, the files that people have: JSON Lines, CSV, plain lines, raw bytes and
//! C37.118. Start at [`EventReader`] and [`EventWriter`].
//!
//! This crate works on any reader or buffer, and opens no file itself. It is internal.

pub mod bom;
pub mod c37118;
mod read;
mod write;

pub use read::{
    BadRecord, ColumnWarning, CsvOption, Decimal, EachPath, Encoding, EventReader, InputFault, InputFormat,
    InputWarning, ReadError, ReadOptions, TimeFault, TimeFormat, Zone, split_csv_line,
};
pub use write::{EventOrigin, EventWriter, OutputFormat, WriteError};
