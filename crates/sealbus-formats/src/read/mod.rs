//! Reading input as events, one record at a time, so that a pipe is published as it flows.

mod csv;
mod detect;
mod encoding;
mod error;
mod fault;
mod frames;
mod input;
mod json;
mod lines;
mod options;
mod path;
mod record;
mod time;
mod warnings;

use std::io::Read;
use std::sync::Arc;

use bytes::BytesMut;
use sealbus_model::event::from_written_json;
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_model::phasor::Frame;
use sealbus_model::{Event, EventError};

use self::csv::CsvRecords;
pub use self::csv::split_csv_line;
pub use self::encoding::Encoding;
pub use self::error::{BadRecord, ReadError};
pub use self::fault::{CsvOption, InputFault, TimeFault};
use self::frames::FrameReader;
use self::input::PushbackReader;
use self::json::JsonEvents;
use self::lines::OpaqueLines;
pub use self::options::{Decimal, InputFormat, ReadOptions};
pub use self::path::EachPath;
use self::record::{Record, copy_to_arena};
use self::time::{TimeField, TimeFieldError};
pub use self::time::{TimeFormat, Zone};
use self::warnings::Warnings;
pub use self::warnings::{ColumnWarning, InputWarning};
use crate::c37118::ConfigTable;

/// An iterator over the events in a file or a pipe.
pub struct EventReader {
    input: PushbackReader,
    format: InputFormat,
    /// The encoding of text input. `None` where the input may hold any bytes.
    encoding: Option<Encoding>,
    /// The CSV reader. `None` for any other format.
    csv: Option<CsvRecords>,
    time_field: Option<TimeField>,
    json: JsonEvents,
    lines: OpaqueLines,
    frames: FrameReader,
    record: Record,
    /// The buffer from which events' contents are cut, so that each needs no allocation.
    arena: BytesMut,
    warnings: Warnings,
    validator: Option<Validator>,
}

/// The caller's own check of each event, which gives a cause for one that it refuses.
type Validator = Box<dyn Fn(&Event) -> Result<(), String> + Send>;

impl EventReader {
    /// Starts reading. It reads as far as the first line if it must guess the format, and past the header of a CSV
    /// file.
    pub fn new(input: impl Read + Send + 'static, options: ReadOptions) -> Result<Self, ReadError> {
        let (mut input, format, encoding) = options.prepare(PushbackReader::new(input))?;
        let mut warnings = Warnings::default();
        let csv = encoding.filter(|_| format == InputFormat::Csv);
        let csv = csv.map(|encoding| CsvRecords::begin(&mut input, encoding, &options, &mut warnings)).transpose()?;
        let time_field = options.time_field.map(|name| TimeField::new(name, options.time_format, options.time_zone));
        let (json, (lines, frames, record, arena)) = (JsonEvents::new(options.each), Default::default());
        Ok(Self {
            input,
            format,
            encoding,
            csv,
            time_field,
            json,
            lines,
            frames,
            record,
            arena,
            warnings,
            validator: None,
        })
    }

    /// Sets a check of each event. An event for which `validator` gives a cause is a bad record.
    pub fn validate_with(&mut self, validator: impl Fn(&Event) -> Result<(), String> + Send + 'static) {
        self.validator = Some(Box::new(validator));
    }

    pub fn format(&self) -> InputFormat {
        self.format
    }

    /// The lines to put above a CSV file's bad rows, so that they read as they did in that file. Otherwise empty.
    pub fn heading(&self) -> Arc<[u8]> {
        self.csv.as_ref().map(CsvRecords::heading).unwrap_or_default()
    }

    /// Takes the warnings since the last call, about input that was read in a way that its author may not have meant.
    /// Each is given once.
    pub fn take_warnings(&mut self) -> Vec<InputWarning> {
        self.warnings.take()
    }

    /// The line on which the last event began, or the number of a data frame.
    pub fn line(&self) -> u64 {
        self.record.line
    }

    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        if self.format == InputFormat::C37118 {
            return self.frames.next(&mut self.input)?.map(|frame| self.frame_event(frame)).transpose();
        }
        match self.next_record().and_then(|is_there| is_there.then(|| self.event()).transpose()) {
            Err(ReadError::Bad(mut bad)) => {
                // The wrong encoding causes faults of every other kind, so it is the one to name.
                if let Some(invalid) = self.encoding.and_then(|encoding| encoding.find_invalid(&bad.text)) {
                    bad.line = self.record.line + lines::count_endings(&bad.text[..invalid.offset]);
                    *bad.cause = invalid.cause;
                }
                Err(ReadError::Bad(self.json.in_context(bad)))
            }
            outcome => outcome,
        }
    }

    /// Makes an event of the record that was last read.
    fn event(&mut self) -> Result<Event, ReadError> {
        let (record, arena, warnings) = (&self.record, &mut self.arena, &mut self.warnings);
        let decoded = self.encoding.filter(|encoding| encoding.is_decoded());
        if let Some(invalid) = decoded.and_then(|encoding| encoding.find_invalid(&record.text)) {
            return Err(record.bad(invalid.cause));
        }
        let bad = |error: EventError| record.bad(error);
        let mut event = match (&mut self.csv, self.format) {
            (Some(csv), _) => from_written_json(copy_to_arena(arena, csv.row_as_json(record, warnings)?)).map_err(bad),
            (None, InputFormat::JsonLines) => self.json.event(record, arena, warnings),
            (None, _) => Event::opaque(copy_to_arena(arena, &record.text)).map_err(bad),
        }?;
        if let Some(field) = &mut self.time_field {
            event = match field.read(&event, warnings) {
                Ok(time) => event.with_time(time),
                Err(TimeFieldError::Bad(cause)) => return Err(record.bad(cause)),
                Err(TimeFieldError::NoDigits(cause)) => {
                    return Err(match self.csv.as_ref().and_then(CsvRecords::unit_rows) {
                        Some(rows) => record.bad(InputFault::MayBeUnits { rows, cause: cause.into() }),
                        None => record.bad(cause),
                    });
                }
                Err(TimeFieldError::NeedsZone(cause)) => return Err(ReadError::Unusable(cause)),
            };
        }
        self.validator.iter().try_for_each(|validator| validator(&event)).map_err(|cause| record.bad(cause))?;
        Ok(event)
    }

    /// Makes an event of a data frame. One that the validator refuses is a bad record, with its configuration.
    fn frame_event(&mut self, frame: Frame) -> Result<Event, ReadError> {
        self.record.line += 1;
        let event = frame.into_event();
        let Some(Err(cause)) = self.validator.as_ref().map(|validator| validator(&event)) else { return Ok(event) };
        let mut text = Vec::new();
        Frame::of(&event).inspect(|frame| ConfigTable::default().write(frame, &mut text));
        Err(ReadError::Bad(BadRecord { line: self.record.line, cause: Box::new(cause.into()), text }))
    }

    /// Reads the next record, and returns whether there was one.
    fn next_record(&mut self) -> Result<bool, ReadError> {
        let (input, record) = (&mut self.input, &mut self.record);
        match (&mut self.csv, self.format) {
            (Some(csv), _) => csv.next(input, record, &mut self.warnings),
            (None, InputFormat::JsonLines) => self.json.next(input, record, &mut self.warnings),
            (None, InputFormat::Raw) if record.line > 0 => Ok(false),
            (None, InputFormat::Raw) => {
                record.line = 1;
                Ok(input.take(MAX_EVENT_BYTES as u64 + 1).read_to_end(&mut record.text).map(|_| true)?)
            }
            (None, _) => {
                record.line += 1;
                Ok(self.lines.next(input, &mut record.text)?)
            }
        }
    }
}

impl Iterator for EventReader {
    type Item = Result<Event, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
