//! Input to events, one record at a time, so that a pipe is published as it flows.

mod csv;
mod encoding;
mod frames;
mod input;
mod json;
mod lines;
mod times;

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use sealbus_model::event::from_written_json;
use sealbus_model::json::{Json, Object, write_compact};
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_model::phasor::{Frame, Header};
use sealbus_model::{Event, EventError, Fields};

use self::csv::CsvRecords;
pub use self::csv::Decimal;
pub use self::encoding::Encoding;
use self::encoding::Unlabelled;
use self::frames::Frames;
use self::input::Input;
use self::json::JsonRecords;
use self::lines::OpaqueLines;
pub use self::times::TimeFormat;
use self::times::Times;
use crate::c37118::{Configs, Damage};

const CONTENTS_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    /// JSON objects: one on each line, laid out over several, or in arrays.
    JsonLines,
    /// A header, then one JSON event for each row.
    Csv,
    /// Each line is an opaque event.
    Lines,
    /// The whole input is one opaque event.
    Raw,
    /// Each C37.118 data frame is an event.
    C37118,
}

impl InputFormat {
    pub fn from_extension(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "jsonl" | "ndjson" | "json" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Csv),
            "log" => Some(Self::Lines),
            "bin" => Some(Self::Raw),
            "c37118" | "c37" => Some(Self::C37118),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    /// `None` takes it from the first line.
    pub format: Option<InputFormat>,
    /// The field that holds each event's time.
    pub time_field: Option<String>,
    pub time_format: Option<TimeFormat>,
    /// For CSV and JSON.
    pub encoding: Option<Encoding>,
    /// The rest are for CSV. What is `None` is taken from the input.
    pub delimiter: Option<u8>,
    pub prefers_tabs: bool,
    pub decimal: Option<Decimal>,
    /// Counted from 1.
    pub header_line: Option<u64>,
}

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
    /// Nothing in the input can be read as it was asked to be.
    #[error("{0}")]
    Unusable(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadRecord {
    /// Where it begins, counted from 1.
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

pub struct EventReader {
    input: Input,
    format: InputFormat,
    encoding: Option<Encoding>,
    csv: Option<CsvRecords>,
    /// The option as it was given, and as a path if it reads as one.
    time_field: Option<(String, Option<sealbus_model::Path>)>,
    times: Times,
    /// Set when text turns out to be Windows-1252, and cleared once that has been said.
    is_windows: Arc<AtomicBool>,
    json: JsonRecords,
    lines: OpaqueLines,
    frames: Frames,
    record: Record,
    /// Events' contents are cut from this, so that each needs no allocation.
    contents: BytesMut,
    last_line: u64,
    screen: Option<Screen>,
}

type Screen = Box<dyn Fn(&Event) -> Result<(), String> + Send>;

impl EventReader {
    /// Reads as far as the first line if it must guess the format, and past the header of a CSV file.
    pub fn new(input: impl Read + Send + 'static, mut options: ReadOptions) -> Result<Self, ReadError> {
        let mut input = Input::new(input);
        if options.format.is_none() && Header::read(input.fill_buf()?).is_some() {
            options.format = Some(InputFormat::C37118);
        }
        if options.format == Some(InputFormat::C37118) && is_packet_capture(input.fill_buf()?) {
            return Err(ReadError::Unusable(
                "it is a packet capture; save the bytes that the device sent, as Wireshark's Follow Stream does".into(),
            ));
        }
        let is_text = |format| matches!(format, InputFormat::Csv | InputFormat::JsonLines);
        if options.format == Some(InputFormat::Lines) && encoding::is_marked_as_utf16(input.fill_buf()?) {
            return Err(ReadError::Unusable(
                "it is UTF-16, and lines pass byte for byte; save it as UTF-8, or send it whole with --format raw"
                    .into(),
            ));
        }
        let (mut input, encoding) = match options.format.is_none_or(is_text) {
            true => encoding::decode_known(input, options.encoding)?,
            false => (input, None),
        };
        let has_csv_option = options.delimiter.is_some() || options.decimal.is_some() || options.header_line.is_some();
        let format = match options.format {
            Some(format) => format,
            None if has_csv_option => InputFormat::Csv,
            None => guess(lines::peek_first(&mut input)?.trim_ascii())?,
        };
        if has_csv_option && format != InputFormat::Csv {
            return Err(ReadError::Unusable("--delimiter, --decimal and --header-line need --format csv".into()));
        } else if options.encoding.is_some() && options.format.is_some_and(|format| !is_text(format)) {
            return Err(ReadError::Unusable("opaque events pass byte for byte, so they take no --encoding".into()));
        }
        let is_windows = Arc::<AtomicBool>::default();
        if is_text(format) && encoding.is_none() {
            input = Input::new(Unlabelled::new(input, is_windows.clone()));
        }
        let csv = (format == InputFormat::Csv).then(|| CsvRecords::begin(&mut input, &options)).transpose()?;
        if let (Some(csv), Some(encoding)) = (&csv, encoding) {
            let unusable = |cause| ReadError::Unusable(format!("the header cannot be read: {cause}"));
            encoding.require_decoded(csv.header_text()).map_err(unusable)?;
        }
        if let Some(name) = &options.time_field {
            match (format, &csv) {
                (InputFormat::Lines | InputFormat::Raw, _) => {
                    return Err(ReadError::Unusable("opaque events have no field to take a time from".into()));
                }
                (InputFormat::C37118, _) => {
                    return Err(ReadError::Unusable(
                        "a C37.118 frame has its own time, so it takes no time field".into(),
                    ));
                }
                (_, Some(csv)) => csv.require_column(name, path_of(name).as_ref())?,
                _ => {}
            }
        }
        let time_field = options.time_field.map(|name| (name.clone(), path_of(&name)));
        let (json, lines, frames, record, contents) = Default::default();
        Ok(Self {
            input,
            format,
            encoding,
            csv,
            time_field,
            times: Times::new(options.time_format),
            is_windows,
            json,
            lines,
            frames,
            record,
            contents,
            last_line: 0,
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

    /// The header of a CSV file, as it was written.
    pub fn header(&self) -> &[u8] {
        self.csv.as_ref().map_or(&[], CsvRecords::header_text)
    }

    /// What has been read in a way that its author may not have meant, since the last call. Each is given once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = self.csv.as_mut().map(|csv| std::mem::take(&mut csv.warnings)).unwrap_or_default();
        if self.is_windows.load(Relaxed) {
            self.is_windows.store(false, Relaxed);
            warnings.push("it is not UTF-8, so it is read as Windows-1252; --encoding overrides that".into());
        }
        warnings.extend(self.times.take_warning());
        warnings
    }

    /// The line on which the last event began, or the number of a data frame.
    pub fn line(&self) -> u64 {
        self.last_line
    }

    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        if self.format == InputFormat::C37118 {
            return self.frames.next(&mut self.input)?.map(|frame| self.screen_frame(frame)).transpose();
        }
        if !self.next_record()? {
            return Ok(None);
        }
        let (mut line, text, contents) = (self.record.line, &self.record.text, &mut self.contents);
        self.last_line = line;
        let event = match (&mut self.csv, self.format) {
            (Some(csv), _) => {
                csv.row_as_json(text).and_then(|json| from_written_json(keep(contents, json)).map_err(describe))
            }
            (None, InputFormat::JsonLines) => {
                let event = Event::json(keep(contents, text)).inspect_err(|_| line += lines_before_error(text));
                event
                    .and_then(|event| if self.json.is_laid_out { compact(&event) } else { Ok(event) })
                    .map_err(describe)
            }
            (None, _) => Event::opaque(keep(contents, text)).map_err(describe),
        };
        let decoded = self.encoding.map_or(Ok(()), |encoding| encoding.require_decoded(text));
        let event = decoded.and(event).and_then(|event| self.with_time(event));
        let event = event.and_then(|event| self.screen.iter().try_for_each(|screen| screen(&event)).map(|()| event));
        event.map(Some).map_err(|cause| ReadError::Bad(BadRecord { line, cause, text: self.record.text.clone() }))
    }

    fn screen_frame(&mut self, frame: Frame) -> Result<Event, ReadError> {
        self.last_line += 1;
        let event = frame.into_event();
        let Some(Err(cause)) = self.screen.as_ref().map(|screen| screen(&event)) else { return Ok(event) };
        let mut text = Vec::new();
        Frame::of(&event).inspect(|frame| Configs::default().write(frame, &mut text));
        Err(ReadError::Bad(BadRecord { line: self.last_line, cause, text }))
    }

    /// Whether there was one.
    fn next_record(&mut self) -> Result<bool, ReadError> {
        let (input, record) = (&mut self.input, &mut self.record);
        match (&mut self.csv, self.format) {
            (Some(csv), _) => csv.next(input, record),
            (None, InputFormat::JsonLines) => self.json.next(input, record),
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

    fn with_time(&mut self, event: Event) -> Result<Event, String> {
        let Some((name, path)) = &self.time_field else { return Ok(event) };
        let fields = Object::parse(event.content()).map_err(describe)?;
        let value = fields.get(name).or_else(|| *path.as_ref()?.values(&fields).first()?);
        let time = match value.map(|value| value.open()) {
            Some(Json::Number(text)) => self.times.read(text),
            Some(Json::Text(text)) => self.times.read(&text),
            _ => return Err(format!("the time field {name:?} is absent or empty")),
        };
        time.map(|time| event.clone().with_time(time)).map_err(|error| format!("the time field {name:?} is {error}"))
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

fn compact(event: &Event) -> Result<Event, EventError> {
    let mut text = Vec::new();
    write_compact(&mut text, event.content());
    from_written_json(text.into())
}

fn lines_before_error(json: &[u8]) -> u64 {
    serde_json::from_slice::<&serde_json::value::RawValue>(json).err().map_or(0, |error| error.line().max(1) as u64 - 1)
}

fn guess(first_line: &[u8]) -> Result<InputFormat, ReadError> {
    let is_text = !first_line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t');
    match first_line {
        [] | [b'{', ..] => Ok(InputFormat::JsonLines),
        [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b']'] | [b'{', ..]) => Ok(InputFormat::JsonLines),
        _ if !is_text => {
            Err(ReadError::Unusable("the input is not text in UTF-8 or UTF-16; save a spreadsheet as CSV".into()))
        }
        _ if csv::looks_like_header(first_line) => Ok(InputFormat::Csv),
        _ => Ok(InputFormat::Lines),
    }
}

/// By the magic numbers of pcap, in either byte order and resolution, and of pcapng.
fn is_packet_capture(start: &[u8]) -> bool {
    let mut magics =
        start.first_chunk().into_iter().flat_map(|bytes| [u32::from_be_bytes(*bytes), u32::from_le_bytes(*bytes)]);
    magics.any(|magic| matches!(magic, 0xA1B2_C3D4 | 0xA1B2_3C4D | 0x0A0D_0D0A))
}

fn path_of(name: &str) -> Option<sealbus_model::Path> {
    name.parse::<Fields>().ok()?.paths().next().cloned()
}

fn describe(error: EventError) -> String {
    error.to_string()
}
