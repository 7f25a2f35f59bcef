//! Writing events as JSON Lines, CSV, plain lines or C37.118 frames.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use sealbus_model::event::repaired;
use sealbus_model::json::{self, Json, Object};
use sealbus_model::phasor::Frame;
use sealbus_model::{ContentType, Event, Rate, RunId};

use crate::c37118::ConfigTable;

/// A format in which events are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    /// One JSON object on each line. Opaque content is given as `$base64`.
    JsonLines,
    /// A header and one row for each event. The first event's fields are the columns.
    Csv,
    /// Opaque content as it is, and JSON on one line.
    Lines,
    /// Data frames, each source's after its configuration. The rate, if any, is the one to which they were thinned on
    /// the way, and is what the configurations then declare.
    C37118(Option<Rate>),
}

/// The origin of an event, which is written beside its content on request.
#[derive(Debug, Clone, Copy)]
pub struct EventOrigin<'a> {
    pub publisher: &'a str,
    pub seq: u64,
    pub id: &'a str,
    pub run: RunId,
}

/// The reason that an event cannot be written in the chosen format.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    #[error("an event has the field {0:?}, which the first event lacked, so it has no column")]
    NoColumn(String),
    #[error("an event is not a C37.118 frame")]
    NoFrame,
}

/// A writer of events in one format, which remembers the header or the configurations that it has written.
pub struct EventWriter {
    format: OutputFormat,
    /// The position of each CSV column, by name. `None` until the header is written.
    columns: Option<HashMap<String, usize>>,
    configs: ConfigTable,
}

impl EventWriter {
    pub fn new(format: OutputFormat) -> Self {
        Self { format, columns: None, configs: ConfigTable::default() }
    }

    /// Appends one event, which as text ends in a line end. After an error nothing has been appended.
    pub fn write(&mut self, out: &mut Vec<u8>, event: &Event, meta: Option<EventOrigin<'_>>) -> Result<(), WriteError> {
        match (self.format, meta) {
            (OutputFormat::Csv, _) => return self.write_row(out, event, meta),
            (OutputFormat::C37118(rate), _) => {
                let frame = Frame::of(event).ok_or(WriteError::NoFrame)?;
                self.configs.write(rate.map(|rate| frame.slowed_to(rate)).as_ref().unwrap_or(frame), out);
                return Ok(());
            }
            (OutputFormat::Lines, None) if event.content_type() != ContentType::Json => {
                out.extend_from_slice(event.content())
            }
            (_, None) => write_data(out, event),
            (_, Some(meta)) => {
                write_meta(out, event, meta, "");
                out.extend_from_slice(b",\"data\":");
                write_data(out, event);
                out.push(b'}');
            }
        }
        out.push(b'\n');
        Ok(())
    }

    fn write_row(&mut self, out: &mut Vec<u8>, event: &Event, meta: Option<EventOrigin<'_>>) -> Result<(), WriteError> {
        let (mut head, mut data) = (Vec::new(), Vec::new());
        if let Some(meta) = meta {
            write_meta(&mut head, event, meta, "$");
            head.push(b'}');
        }
        write_data(&mut data, event);
        let (head, data) = (Object::parse(&head).unwrap_or_default(), Object::parse(&data).unwrap_or_default());
        let columns = self.columns.get_or_insert_with(|| {
            write_cells(out, head.0.iter().chain(&data.0).map(|(name, _)| text_cell(name)));
            data.0.iter().map(|(name, _)| name.to_string()).zip(0..).collect()
        });
        let mut row = vec![None; columns.len()];
        for (name, value) in &data.0 {
            row[*columns.get(&**name).ok_or_else(|| WriteError::NoColumn(name.to_string()))?] = Some(*value);
        }
        let values = head.0.iter().map(|(_, value)| Some(*value)).chain(row);
        let cells = values.map(|value| match value.map(|value| (value, value.open())) {
            None => String::new(),
            Some((value, _)) if value.text() == "null" => String::new(),
            Some((_, Json::Text(text))) => text_cell(&text),
            Some((value, _)) if value.text().starts_with('-') => value.text().into(),
            Some((value, _)) => text_cell(value.text()),
        });
        write_cells(out, cells);
        Ok(())
    }
}

/// Appends a row of cells that are already quoted.
fn write_cells(out: &mut Vec<u8>, cells: impl Iterator<Item = String>) {
    let mut cells: Vec<String> = cells.collect();
    // A spreadsheet that splits at semicolons reads a row that begins with a minus as one formula. Quoting the row's
    // text cells makes that formula invalid.
    if cells.first().is_some_and(|first| first.starts_with('-')) {
        let is_bare_text =
            |cell: &&mut String| !cell.is_empty() && !cell.starts_with('"') && cell.parse::<f64>().is_err();
        cells.iter_mut().filter(is_bare_text).for_each(|cell| *cell = format!("\"{cell}\""));
    }
    let row = cells.join(",");
    // A lone empty cell is quoted, since readers skip a line with nothing on it.
    out.extend_from_slice(if row.is_empty() { b"\"\"" } else { row.as_bytes() });
    out.push(b'\n');
}

/// Makes a CSV cell of text, guarded against formula injection.
///
/// A spreadsheet runs a cell that begins like a formula, quoted or not, unless an apostrophe comes first. One that
/// splits at semicolons or tabs ignores our quotes, so each part after such a character is guarded too.
fn text_cell(text: &str) -> String {
    let is_formula = |part: &str| {
        part.trim_start_matches(|next: char| next.is_whitespace() || next == '"')
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let parts = text.split_inclusive([';', '\t', '\r', '\n']);
    quoted(parts.flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect())
}

fn quoted(cell: String) -> String {
    match cell.contains([',', ';', '\t', '"', '\r', '\n']) || cell.trim() != cell {
        true => format!("\"{}\"", cell.replace('"', "\"\"")),
        false => cell,
    }
}

/// Appends the event's content as one JSON object.
fn write_data(out: &mut Vec<u8>, event: &Event) {
    match event.content_type() {
        ContentType::Json => json::write_compact(out, event.content()),
        _ => {
            // Content that is nearly JSON shows its fields too, unless one of them is itself named `$base64`.
            let has_room = |json: &&Bytes| Object::parse(json).is_ok_and(|object| object.get("$base64").is_none());
            let start = out.len();
            json::write_compact(out, repaired(event).filter(has_room).map_or(b"{}", |json| json));
            out.pop();
            out.extend((out.len() > start + 1).then_some(b','));
            out.extend_from_slice(format!(r#""$base64":"{}"}}"#, STANDARD.encode(event.content())).as_bytes());
        }
    }
}

/// Appends an object with the event's origin, time and topic, without its closing brace. Each name starts with
/// `prefix`.
fn write_meta(out: &mut Vec<u8>, event: &Event, meta: EventOrigin<'_>, prefix: &str) {
    let text = |text: Option<&str>| serde_json::Value::from(text);
    let (publisher, seq, topic) = (text(Some(meta.publisher)), meta.seq, text(event.topic()));
    let time = text(event.time().map(|time| time.to_string()).as_deref());
    let members = format!(
        r#"{{"{prefix}publisher":{publisher},"{prefix}seq":{seq},"{prefix}time":{time},"{prefix}topic":{topic}"#
    );
    out.extend_from_slice(members.as_bytes());
    out.extend_from_slice(format!(r#","{prefix}id":{},"{prefix}run":"{}""#, text(Some(meta.id)), meta.run).as_bytes());
}
