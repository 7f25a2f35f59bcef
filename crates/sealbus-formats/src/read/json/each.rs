//! The elements at one path of a JSON document, such as the resources of a FHIR Bundle.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::BytesMut;
use sealbus_model::json::{Json, Object, Raw, repair, write_compact, write_string};
use sealbus_model::limits::MAX_JSON_DEPTH;
use sealbus_model::{Event, EventError, Path};

use super::messages::{json_error, warn_of_repair};
use crate::read::error::ReadError;
use crate::read::fault::InputFault;
use crate::read::lines::count_endings;
use crate::read::path::EachPath;
use crate::read::record::{Record, copy_to_arena};
use crate::read::warnings::{InputWarning, Warnings};

/// The elements of one document that have yet to be read.
pub(super) struct Elements {
    path: Path,
    document: Vec<u8>,
    spans: VecDeque<Range<usize>>,
    /// An offset in the document, no later than the next element's, and its line.
    cursor: (usize, u64),
}

impl Elements {
    pub(super) fn new(EachPath(path): EachPath) -> Self {
        Self { path, document: Vec::new(), spans: VecDeque::new(), cursor: (0, 0) }
    }

    /// Finds the elements of `document`, and takes its text. After an error it has none.
    pub(super) fn load(&mut self, document: &mut Record, warnings: &mut Warnings) -> Result<(), ReadError> {
        let repaired = repair(&document.text);
        let text = repaired.as_ref().unwrap_or(&document.text);
        let mut search = PathSearch { text, spans: VecDeque::new(), has_empty_array: false, first_miss: None };
        search.in_object(text, self.path.names(), 1).map_err(|error| json_error(document, text, &error))?;
        let (path, line_of) = (&self.path, |offset| document.line + count_endings(&text[..offset]));
        match search.first_miss {
            Some((_, cause)) if search.spans.is_empty() && !search.has_empty_array => {
                return Err(document.bad(InputFault::NothingAtPath { path: path.clone(), cause }));
            }
            Some((offset, cause)) => warnings.once("each", || {
                InputWarning::Other(format!(
                    "line {}: a part with nothing at {path} is skipped, as any others are: {cause}",
                    line_of(offset)
                ))
            }),
            None => {}
        }
        (self.spans, self.cursor) = (search.spans, (0, document.line));
        if repaired.is_some() {
            warn_of_repair(document.line, warnings);
        }
        self.document = repaired.unwrap_or_else(|| std::mem::take(&mut document.text));
        Ok(())
    }

    /// Reads the next element, if the document has another.
    pub(super) fn next(&mut self, record: &mut Record) -> bool {
        let Some(span) = self.spans.pop_front() else {
            self.document = Vec::new();
            return false;
        };
        let (offset, line) = self.cursor;
        record.line = line + count_endings(&self.document[offset..span.start]);
        self.cursor = (span.start, record.line);
        record.text.clear();
        record.text.extend_from_slice(&self.document[span]);
        true
    }

    /// Makes an event of an element. The limit on an event's size applies to the element without its white space.
    pub(super) fn event(&self, element: &Record, arena: &mut BytesMut) -> Result<Event, ReadError> {
        if !element.text.starts_with(b"{") {
            return Err(element.bad(format!("an element at {} is not an object, as an event must be", self.path)));
        }
        Event::json(copy_to_arena(arena, &compact(&element.text))).map_err(|error| element.bad(error))
    }

    /// A document of one line that has only this element.
    pub(super) fn enclose(&self, element: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        for name in self.path.names() {
            text.push(b'{');
            write_string(&mut text, name);
            text.push(b':');
        }
        [text, compact(element), vec![b'}'; self.path.names().len()]].concat()
    }
}

/// A search of a document for the elements at a path. Unlike [`Path::values`], it takes text whose depth and names have
/// not been checked.
struct PathSearch<'a> {
    text: &'a [u8],
    spans: VecDeque<Range<usize>>,
    /// Whether an empty array was met. That shows that the document has no elements, and not that the path is wrong.
    has_empty_array: bool,
    /// The offset of the first branch that ends before the path does, and why it ends.
    first_miss: Option<(usize, String)>,
}

impl PathSearch<'_> {
    fn in_object(&mut self, text: &[u8], names: &[String], depth: usize) -> Result<(), EventError> {
        let (object, name) = (Object::parse(text)?, &names[0]);
        let mut values = object.0.iter().filter(|(member, _)| member == name).map(|(_, value)| *value);
        match (values.next(), values.next()) {
            (Some(value), None) => return self.in_value(value, &names[1..], depth + 1),
            (Some(_), Some(_)) => return Err(EventError::RepeatedField(name.clone())),
            (None, _) => self.miss(text, || {
                let fields = format!("{:?}", object.0.iter().map(|(name, _)| name).take(50).collect::<Vec<_>>());
                format!("there is no field {name:?} among {fields:.500}")
            }),
        }
        Ok(())
    }

    fn in_value(&mut self, value: Raw<'_>, names: &[String], depth: usize) -> Result<(), EventError> {
        let text = value.text().as_bytes();
        match (text.first(), names.first()) {
            _ if depth > MAX_JSON_DEPTH => return Err(EventError::TooDeep),
            (Some(b'['), _) => {
                if let Json::Array(elements) = value.open() {
                    self.has_empty_array |= elements.is_empty();
                    elements.into_iter().try_for_each(|element| self.in_value(element, names, depth + 1))?;
                }
            }
            (_, None) => self.spans.push_back(self.offset_of(text)..self.offset_of(text) + text.len()),
            (Some(b'{'), _) => self.in_object(text, names, depth)?,
            (_, Some(name)) => self.miss(text, || format!("what should have the field {name:?} is not an object")),
        }
        Ok(())
    }

    /// Records that a branch ends at `part`, if it is the first to end early.
    fn miss(&mut self, part: &[u8], cause: impl FnOnce() -> String) {
        let offset = self.offset_of(part);
        self.first_miss.get_or_insert_with(|| (offset, cause()));
    }

    /// The offset in the document of `part`, which is a slice of it.
    fn offset_of(&self, part: &[u8]) -> usize {
        part.as_ptr().addr() - self.text.as_ptr().addr()
    }
}

/// Returns the JSON without the white space between its tokens.
pub(super) fn compact(json: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    write_compact(&mut text, json);
    text
}
