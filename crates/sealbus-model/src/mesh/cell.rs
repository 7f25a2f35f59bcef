//! An event's indexed values, quantised, and the labels under which its capsule is sealed.

use super::attribute::{Attribute, AttributeKind, AttributeSubject};
use super::schema::Schema;
use crate::filter::value::{Value, elements};
use crate::json::{Json, Object, Raw};
use crate::{ParsedEvent, Path};

/// The most bytes in a string that is indexed whole.
pub(super) const MAX_TEXT_BYTES: u8 = 255;

/// The first byte of a label or an encoded coordinate says what it is: no value, the start of one, or a whole one.
const ABSENT: u8 = 0;
const PREFIX: u8 = 1;
const EXACT: u8 = 2;

/// An event's quantised position in a schema: one coordinate for each attribute. Its `Debug` output leaves them out.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cell(pub(super) Vec<Coordinate>);

/// An event's quantised value for one attribute.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Coordinate {
    Absent,
    /// The number of a cell on the attribute's axis.
    Number(u32),
    /// The indexed bytes of a string. A suffix is reversed.
    Text(Vec<u8>),
}

/// A hidden value in one of a capsule's slots.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    pub slot: usize,
    pub value: Vec<u8>,
}

/// The error for an event whose value is not one that an indexed attribute takes. It names the attribute, but never
/// quotes the value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the indexed attribute {attribute} must be {domain}, or absent")]
pub struct OutsideIndexError {
    attribute: String,
    domain: String,
}

impl Schema {
    /// The cell in which an event lies.
    pub fn cell_of(&self, event: &ParsedEvent<'_>) -> Result<Cell, OutsideIndexError> {
        let coordinate = |attribute: &Attribute| {
            attribute.coordinate(event).ok_or_else(|| OutsideIndexError {
                attribute: attribute.name(),
                domain: match &attribute.kind {
                    AttributeKind::Number(axis) => axis.describe(),
                    AttributeKind::Text => format!("one string of up to {MAX_TEXT_BYTES} bytes"),
                    AttributeKind::Prefix(_) | AttributeKind::Suffix(_) => "one string".into(),
                },
            })
        };
        self.attributes.iter().map(coordinate).collect::<Result<_, _>>().map(Cell)
    }

    /// The value of each slot of the cell's capsule, in order.
    pub fn labels(&self, cell: &Cell) -> Vec<Vec<u8>> {
        let label = |kind: &AttributeKind, coordinate: &Coordinate, level: u8| match (kind, coordinate) {
            (AttributeKind::Number(axis), Coordinate::Number(cell)) => prefix_label(&axis.path(*cell, level)),
            (AttributeKind::Text, Coordinate::Text(text)) => exact_label(text),
            (_, Coordinate::Text(text)) => text.get(..level.into()).map_or_else(|| exact_label(text), prefix_label),
            _ => vec![ABSENT],
        };
        let each = self.attributes.iter().zip(&cell.0);
        each.flat_map(|(Attribute { kind, .. }, at)| (1..=kind.levels()).map(move |level| label(kind, at, level)))
            .collect()
    }

    /// Encodes a cell, padded so that every cell of a schema has the same length.
    pub fn encode_cell(&self, cell: &Cell) -> Vec<u8> {
        let encode = |(attribute, coordinate): (&Attribute, &Coordinate)| {
            let mut out = match coordinate {
                Coordinate::Absent => vec![ABSENT],
                Coordinate::Number(cell) => exact_label(&cell.to_be_bytes()),
                Coordinate::Text(text) => [&[EXACT, text.len() as u8], &text[..]].concat(),
            };
            out.resize(attribute.kind.encoded_bytes(), 0);
            out
        };
        self.attributes.iter().zip(&cell.0).flat_map(encode).collect()
    }

    /// Decodes a cell, and returns what follows it too. `None` unless the bytes are the cell's one canonical encoding.
    pub fn decode_cell<'a>(&self, encoded: &'a [u8]) -> Option<(Cell, &'a [u8])> {
        let mut input = encoded;
        let decode = |Attribute { kind, .. }: &Attribute| match (kind, input.split_off(..kind.encoded_bytes())?) {
            (_, [ABSENT, ..]) => Some(Coordinate::Absent),
            (AttributeKind::Number(axis), [EXACT, cell @ ..]) => {
                Some(u32::from_be_bytes(cell.try_into().ok()?)).filter(|at| *at < axis.cells()).map(Coordinate::Number)
            }
            (_, [EXACT, length, text @ ..]) => Some(Coordinate::Text(text.get(..usize::from(*length))?.to_vec())),
            _ => None,
        };
        let cell = Cell(self.attributes.iter().map(decode).collect::<Option<_>>()?);
        encoded.starts_with(&self.encode_cell(&cell)).then_some((cell, input))
    }
}

impl Attribute {
    /// The event's coordinate for this attribute. `None` if its value is not one that the attribute takes.
    fn coordinate(&self, event: &ParsedEvent<'_>) -> Option<Coordinate> {
        let value = match &self.subject {
            AttributeSubject::Topic => event.event.topic().map_or(Value::Null, |topic| Value::Text(topic.into())),
            AttributeSubject::Field(path) => only_value(path, event.fields())?,
        };
        // The attribute decides the type, as a filter's literal does.
        match (&self.kind, value) {
            (_, Value::Null) => Some(Coordinate::Absent),
            (AttributeKind::Number(axis), value) => axis.cell_of(value.as_number()?).map(Coordinate::Number),
            (AttributeKind::Text, value) if value.as_text()?.len() > MAX_TEXT_BYTES.into() => None,
            (kind, value) => Some(Coordinate::Text(kind.indexed_part(value.as_text()?))),
        }
    }
}

/// The one value at a path. `None` for an array of several values or of none: a filter on those can hold for ranges
/// that have no cell in common.
fn only_value<'a>(path: &Path, fields: &Object<'a>) -> Option<Value<'a>> {
    // The usual case, which comes with every event, needs no list.
    if let [name] = path.names()
        && let Some(single @ (Json::Number(_) | Json::Text(_))) = fields.get(name).map(Raw::open)
    {
        return Some(Value::of(single));
    }
    let mut values = elements(path.values(fields));
    values.pop().filter(|_| values.is_empty())
}

impl AttributeKind {
    /// The bytes of `text` that go into a coordinate.
    pub(super) fn indexed_part(&self, text: &str) -> Vec<u8> {
        match self {
            Self::Prefix(bytes) => text.bytes().take((*bytes).into()).collect(),
            Self::Suffix(bytes) => text.bytes().rev().take((*bytes).into()).collect(),
            Self::Text | Self::Number(_) => text.into(),
        }
    }

    fn encoded_bytes(&self) -> usize {
        match self {
            Self::Number(_) => 5,
            Self::Text => 2 + usize::from(MAX_TEXT_BYTES),
            Self::Prefix(bytes) | Self::Suffix(bytes) => 2 + usize::from(*bytes),
        }
    }
}

/// The label for every value that starts with `path`: a number's top bits, or a string's first bytes.
pub(super) fn prefix_label(path: &[u8]) -> Vec<u8> {
    [&[PREFIX], path].concat()
}

/// The label for exactly one value.
pub(super) fn exact_label(text: &[u8]) -> Vec<u8> {
    [&[EXACT], text].concat()
}

impl std::fmt::Debug for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cell(..)")
    }
}
