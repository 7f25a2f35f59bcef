//! The errors of reading.

use std::io;

use super::fault::InputFault;
use crate::c37118::Damage;

/// A failure to read the next event.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One record is not an event. Reading can go on with the next record.
    #[error("line {}: {}", .0.line, .0.cause)]
    Bad(BadRecord),
    /// Part of a C37.118 capture is damaged. Reading can go on with the next frame.
    #[error("{0}")]
    Damaged(Damage),
    /// The input, or the rest of it, cannot be read as it was asked to be.
    #[error("{0}")]
    Unusable(InputFault),
}

/// A record that could not be made into an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadRecord {
    /// The line of the fault, or else the record's first, counted from 1.
    pub line: u64,
    /// What is wrong. It may name a field, but never quotes a value. The box keeps every result small.
    pub cause: Box<InputFault>,
    /// The record as it was written, or only its beginning if it is oversized.
    pub text: Vec<u8>,
}
