//! JSON text to events.

mod each;
mod messages;
mod records;

use bytes::BytesMut;
use sealbus_model::Event;
use sealbus_model::event::from_written_json;
use sealbus_model::json::repair;

use self::each::{Elements, compact};
use self::messages::{json_error, warn_of_repair};
use self::records::JsonRecords;
use super::error::{BadRecord, ReadError};
use super::input::PushbackReader;
use super::path::EachPath;
use super::record::{Record, copy_to_arena};
use super::warnings::Warnings;

/// A reader of events from JSON text: each object, or the elements at a path in each.
pub(super) struct JsonEvents {
    records: JsonRecords,
    /// The elements of the current document. `None` if each record is itself an event.
    elements: Option<Elements>,
    /// Whether the last record was an element of a document.
    is_element: bool,
}

impl JsonEvents {
    pub(super) fn new(each: Option<EachPath>) -> Self {
        let records = JsonRecords::new(each.is_some());
        Self { records, elements: each.map(Elements::new), is_element: false }
    }

    /// Reads the text of the next event, if there is one.
    pub(super) fn next(
        &mut self,
        input: &mut PushbackReader,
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

    /// Makes an event of `record`, which is what `next` last read.
    pub(super) fn event(
        &self,
        record: &Record,
        arena: &mut BytesMut,
        warnings: &mut Warnings,
    ) -> Result<Event, ReadError> {
        if let Some(elements) = &self.elements {
            return elements.event(record, arena);
        }
        let event = Event::json(copy_to_arena(arena, &record.text)).or_else(|error| {
            let repaired = repair(&record.text).ok_or_else(|| json_error(record, &record.text, &error))?;
            let event =
                Event::json(copy_to_arena(arena, &repaired)).map_err(|error| json_error(record, &repaired, &error))?;
            warn_of_repair(record.line, warnings);
            Ok::<_, ReadError>(event)
        })?;
        if !self.records.is_laid_out {
            return Ok(event);
        }
        from_written_json(compact(event.content()).into()).map_err(|error| record.bad(error))
    }

    /// Completes the last record's error. A bad element is wrapped in its path again, so that it can be read with the
    /// same options.
    pub(super) fn in_context(&self, bad: BadRecord) -> BadRecord {
        match &self.elements {
            Some(elements) if self.is_element => BadRecord { text: elements.enclose(&bad.text), ..bad },
            _ => bad,
        }
    }
}
