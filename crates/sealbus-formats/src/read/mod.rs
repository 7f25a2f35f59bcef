//! Input to events, one record at a time, so that a pipe is published as it flows.

mod csv;
mod encoding;
mod frames;
mod input;
mod json;
mod lines;
mod options;
mod time;
mod warnings;

use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use sealbus_model::event::from_written_json;
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_model::phasor::Frame;
use sealbus_model::{Event, EventError, Fields, Path};

use self::csv::CsvRecords;
pub use self::csv::Decimal;
pub use self::encoding::Encoding;
use self::frames::Frames;
use self::input::Input;
pub use self::json::EachPath;
use self::json::JsonEvents;
use self::lines::OpaqueLines;
pub use self::options::{InputFormat, ReadOptions};
use self::time::{TimeFault, TimeField};
pub use self::time::{TimeFormat, Zone};
use self::warnings::Warnings;
use crate::c37118::{Configs, Damage};

const CONTENTS_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Reading can go on with the next record.
    #[error("line {}: {}", .0.line, .0.cause)]
    Bad(BadRecord),
    /// Reading goes on with the next frame.
    #[error("{0}")]
    Damaged(Damage),
    /// The input, or the rest of it, cannot be read as it was asked to be.
    #[error("{0}")]
    Unusable(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadRecord {
    /// The line of the fault, or else the record's first, counted from 1.
    pub line: u64,
    /// It may name a field, but never quotes a value.
    pub cause: String,
    /// The record as it was written. Of an oversized one, only the beginning.
    pub text: Vec<u8>,
}

/// A record, before it is an event. One is filled again and again.
#[derive(Default)]
struct Record {
    line: u64,
    text: Vec<u8>,
}

impl Record {
    fn bad(&self, cause: impl ToString) -> ReadError {
        self.bad_below(0, cause)
    }

    /// The error for a fault that is this many lines below the record's first.
    fn bad_below(&self, lines: u64, cause: impl ToString) -> ReadError {
        ReadError::Bad(BadRecord { line: self.line + lines, cause: cause.to_string(), text: self.text.clone() })
    }
}

pub struct EventReader {
    input: Input,
    format: InputFormat,
    /// `None` where the input may hold any bytes.
    encoding: Option<Encoding>,
    csv: Option<CsvRecords>,
    time_field: Option<TimeField>,
    json: JsonEvents,
    lines: OpaqueLines,
    frames: Frames,
    record: Record,
    /// Events' contents are cut from this, so that each needs no allocation.
    contents: BytesMut,
    warnings: Warnings,
    screen: Option<Screen>,
}

type Screen = Box<dyn Fn(&Event) -> Result<(), String> + Send>;

impl EventReader {
    /// Reads as far as the first line if it must guess the format, and past the header of a CSV file.
    pub fn new(input: impl Read + Send + 'static, options: ReadOptions) -> Result<Self, ReadError> {
        let (mut input, format, encoding) = options.prepare(Input::new(input))?;
        let mut warnings = Warnings::default();
        let csv = encoding.filter(|_| format == InputFormat::Csv);
        let csv = csv.map(|encoding| CsvRecords::begin(&mut input, encoding, &options, &mut warnings)).transpose()?;
        let time_field = options.time_field.map(|name| TimeField::new(name, options.time_format, options.time_zone));
        let (json, (lines, frames, record, contents)) = (JsonEvents::new(options.each), Default::default());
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
            contents,
            warnings,
            screen: None,
        })
    }

    /// An event for which `screen` gives a cause is a bad record.
    pub fn screen_with(&mut self, screen: impl Fn(&Event) -> Result<(), String> + Send + 'static) {
        self.screen = Some(Box::new(screen));
    }

    pub fn format(&self) -> InputFormat {
        self.format
    }

    /// The lines to put above a CSV file's bad rows, so that they read as they did in that file. Otherwise empty.
    pub fn heading(&self) -> Arc<[u8]> {
        self.csv.as_ref().map(CsvRecords::heading).unwrap_or_default()
    }

    /// What has been read in a way that its author may not have meant, since the last call. Each is given once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings.take()
    }

    /// The line on which the last event began, or the number of a data frame.
    pub fn line(&self) -> u64 {
        self.record.line
    }

    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        if self.format == InputFormat::C37118 {
            return self.frames.next(&mut self.input)?.map(|frame| self.screen_frame(frame)).transpose();
        }
        match self.next_record().and_then(|is_there| is_there.then(|| self.event()).transpose()) {
            Err(ReadError::Bad(mut bad)) => {
                // The wrong encoding causes faults of every other kind, so it is the one to name.
                if let Some(garbled) = self.encoding.and_then(|encoding| encoding.find_garbled(&bad.text)) {
                    bad.line = self.record.line + lines::count_endings(&bad.text[..garbled.offset]);
                    bad.cause = garbled.cause;
                }
                Err(ReadError::Bad(self.json.in_context(bad)))
            }
            outcome => outcome,
        }
    }

    /// Makes an event of the record that was last read.
    fn event(&mut self) -> Result<Event, ReadError> {
        let (record, contents, warnings) = (&self.record, &mut self.contents, &mut self.warnings);
        let decoded = self.encoding.filter(|encoding| encoding.is_decoded());
        if let Some(garbled) = decoded.and_then(|encoding| encoding.find_garbled(&record.text)) {
            return Err(record.bad(garbled.cause));
        }
        let bad = |error: EventError| record.bad(error);
        let mut event = match (&mut self.csv, self.format) {
            (Some(csv), _) => from_written_json(keep(contents, csv.row_as_json(record, warnings)?)).map_err(bad),
            (None, InputFormat::JsonLines) => self.json.event(record, contents, warnings),
            (None, _) => Event::opaque(keep(contents, &record.text)).map_err(bad),
        }?;
        if let Some(field) = &mut self.time_field {
            event = match field.read(&event, warnings) {
                Ok(time) => event.with_time(time),
                Err(TimeFault::Bad(cause)) => return Err(record.bad(cause)),
                Err(TimeFault::NoDigits(cause)) => {
                    let advice = self.csv.as_ref().and_then(CsvRecords::advice_on_units);
                    return Err(
                        record.bad(advice.into_iter().fold(cause, |cause, advice| format!("{cause}; {advice}")))
                    );
                }
                Err(TimeFault::NeedsZone(cause)) => return Err(ReadError::Unusable(cause)),
            };
        }
        self.screen.iter().try_for_each(|screen| screen(&event)).map_err(|cause| record.bad(cause))?;
        Ok(event)
    }

    fn screen_frame(&mut self, frame: Frame) -> Result<Event, ReadError> {
        self.record.line += 1;
        let event = frame.into_event();
        let Some(Err(cause)) = self.screen.as_ref().map(|screen| screen(&event)) else { return Ok(event) };
        let mut text = Vec::new();
        Frame::of(&event).inspect(|frame| Configs::default().write(frame, &mut text));
        Err(ReadError::Bad(BadRecord { line: self.record.line, cause, text }))
    }

    /// Whether there was one.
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

fn keep(contents: &mut BytesMut, content: &[u8]) -> Bytes {
    if contents.capacity() < content.len() {
        *contents = BytesMut::with_capacity(content.len().max(CONTENTS_BYTES));
    }
    contents.extend_from_slice(content);
    contents.split().freeze()
}

/// The name as a path, if it reads as exactly one.
fn path_of(name: &str) -> Option<Path> {
    let fields = name.parse::<Fields>().ok().filter(|fields| !fields.has_special() && fields.paths().count() == 1)?;
    fields.paths().next().cloned()
}
