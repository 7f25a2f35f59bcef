//! JSON text to events.

mod each;
mod records;

use bytes::BytesMut;
use sealbus_model::event::from_written_json;
use sealbus_model::json::{repair, write_compact};
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_model::{Event, EventError};

pub use self::each::EachPath;
use self::each::Elements;
use self::records::JsonRecords;
use super::{BadRecord, Input, ReadError, Record, Warnings, encoding, keep};

/// Bytes in a document whose elements are the events. It is held in memory whole.
const MAX_DOCUMENT_BYTES: usize = 256 << 20;

pub(super) struct JsonEvents {
    records: JsonRecords,
    /// `None` if each record is itself an event.
    elements: Option<Elements>,
    /// Whether the last record was an element of a document.
    is_element: bool,
}

impl JsonEvents {
    pub(super) fn new(each: Option<EachPath>) -> Self {
        let records = match each {
            Some(_) => JsonRecords::new(MAX_DOCUMENT_BYTES, "split it into several"),
            None => JsonRecords::new(MAX_EVENT_BYTES, "if it holds many events, name their path with --each"),
        };
        Self { records, elements: each.map(Elements::new), is_element: false }
    }

    /// Reads the text of the next event, if there is one.
    pub(super) fn next(
        &mut self,
        input: &mut Input,
        record: &mut Record,
        warnings: &mut Warnings,
    ) -> Result<bool, ReadError> {
        let Some(elements) = &mut self.elements else { return self.records.next(input, record) };
        self.is_element = false;
        while !elements.next(record) {
            if !self.records.next(input, record)? {
                return Ok(false);
            }
            elements.load(record, warnings)?;
        }
        self.is_element = true;
        Ok(true)
    }

    /// `record` is what `next` last read.
    pub(super) fn event(
        &self,
        record: &Record,
        contents: &mut BytesMut,
        warnings: &mut Warnings,
    ) -> Result<Event, ReadError> {
        if let Some(elements) = &self.elements {
            return elements.event(record, contents);
        }
        let event = Event::json(keep(contents, &record.text)).or_else(|error| {
            let repaired = repair(&record.text).ok_or_else(|| refuse(record, &record.text, &error))?;
            let event = Event::json(keep(contents, &repaired)).map_err(|error| refuse(record, &repaired, &error))?;
            warn_of_repair(record.line, warnings);
            Ok::<_, ReadError>(event)
        })?;
        if !self.records.is_laid_out {
            return Ok(event);
        }
        from_written_json(compact(event.content()).into()).map_err(|error| record.bad(error))
    }

    /// Completes the last record's error. A bad element is put back at its path, to be read with the same options.
    pub(super) fn in_context(&self, bad: BadRecord) -> BadRecord {
        match &self.elements {
            Some(elements) if self.is_element => BadRecord { text: elements.enclose(&bad.text), ..bad },
            _ => bad,
        }
    }
}

fn compact(json: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    write_compact(&mut text, json);
    text
}

fn warn_of_repair(line: u64, warnings: &mut Warnings) {
    warnings.once("repair", || {
        format!(
            "the object on line {line} is not quite JSON; in it and any others, NaN and infinities are read as null, \
             and trailing NUL bytes are dropped"
        )
    });
}

/// The error for a record whose text, after any repair, is `parsed`. It names the line at which parsing stopped.
fn refuse(record: &Record, parsed: &[u8], error: &EventError) -> ReadError {
    let stop = serde_json::from_slice::<&serde_json::value::RawValue>(parsed).err();
    let lines = stop.map_or(0, |error| error.line().max(1) as u64 - 1);
    match error {
        EventError::Malformed { .. } if parsed.contains(&0) => record.bad_below(lines, has_nul()),
        _ => record.bad_below(lines, error),
    }
}

/// The cause for text with a NUL in it, which is what UTF-16 with no byte-order mark looks like.
fn has_nul() -> String {
    format!("it has NUL bytes, which JSON cannot; {}", encoding::REMEDY)
}
