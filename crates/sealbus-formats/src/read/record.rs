//! The text of one record, and the buffer from which events' contents are cut.

use bytes::{Bytes, BytesMut};

use super::error::{BadRecord, ReadError};
use super::fault::InputFault;

const ARENA_BYTES: usize = 64 << 10;

/// The text of one line, row or object, before it becomes an event. One is reused for all the records of an input.
#[derive(Default)]
pub(super) struct Record {
    /// The line on which the record begins, counted from 1.
    pub(super) line: u64,
    pub(super) text: Vec<u8>,
}

impl Record {
    /// The error for a fault on the record's first line.
    pub(super) fn bad(&self, cause: impl Into<InputFault>) -> ReadError {
        self.bad_below(0, cause)
    }

    /// The error for a fault that is this many lines below the record's first.
    pub(super) fn bad_below(&self, lines: u64, cause: impl Into<InputFault>) -> ReadError {
        ReadError::Bad(BadRecord { line: self.line + lines, cause: Box::new(cause.into()), text: self.text.clone() })
    }
}

/// Copies `content` into `arena`, which is replaced when it is full, and returns the copy.
pub(super) fn copy_to_arena(arena: &mut BytesMut, content: &[u8]) -> Bytes {
    if arena.capacity() < content.len() {
        *arena = BytesMut::with_capacity(content.len().max(ARENA_BYTES));
    }
    arena.extend_from_slice(content);
    arena.split().freeze()
}
