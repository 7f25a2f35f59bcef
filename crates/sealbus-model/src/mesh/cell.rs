//! An event's indexed values, quantised, and the labels under which its capsule is sealed.

use super::{Attribute, Kind, Schema, Subject};
use crate::filter::{Value, elements};
use crate::json::{Json, Object, Raw};
use crate::{Parsed, Path};

/// Bytes in a string that is indexed whole.
pub(super) const MAX_TEXT_BYTES: u8 = 255;

const ABSENT: u8 = 0;
const BEGINS: u8 = 1;
const IS: u8 = 2;

/// One coordinate for each attribute. Its `Debug` output leaves them out.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cell(pub(super) Vec<Coordinate>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Coordinate {
    Absent,
    Number(u32),
    /// Only as much as is indexed. A suffix is reversed.
    Text(Vec<u8>),
}

/// It names the attribute, but never quotes the value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the indexed attribute {attribute} must be {domain}, or absent")]
pub struct OutsideIndex {
    attribute: String,
    domain: String,
}

impl Schema {
    pub fn cell_of(&self, event: &Parsed<'_>) -> Result<Cell, OutsideIndex> {
        let coordinate = |attribute: &Attribute| {
            attribute.coordinate(event).ok_or_else(|| OutsideIndex {
                attribute: attribute.name(),
                domain: match &attribute.kind {
                    Kind::Number(axis) => axis.describe(),
                    Kind::Text => format!("one string of up to {MAX_TEXT_BYTES} bytes"),
                    Kind::Prefix(_) | Kind::Suffix(_) => "one string".into(),
                },
            })
        };
        self.attributes.iter().map(coordinate).collect::<Result<_, _>>().map(Cell)
    }

    /// The value of each slot, in order.
    pub fn labels(&self, cell: &Cell) -> Vec<Vec<u8>> {
        let label = |kind: &Kind, coordinate: &Coordinate, level: u8| match (kind, coordinate) {
            (Kind::Number(axis), Coordinate::Number(cell)) => begins(&axis.path(*cell, level)),
            (Kind::Text, Coordinate::Text(text)) => is(text),
            (_, Coordinate::Text(text)) => text.get(..level.into()).map_or_else(|| is(text), begins),
            _ => vec![ABSENT],
        };
        let each = self.attributes.iter().zip(&cell.0);
        each.flat_map(|(Attribute { kind, .. }, at)| (1..=kind.levels()).map(move |level| label(kind, at, level)))
            .collect()
    }

    /// Every cell of a schema has the same length.
    pub fn encode_cell(&self, cell: &Cell) -> Vec<u8> {
        let encode = |(attribute, coordinate): (&Attribute, &Coordinate)| {
            let mut out = match coordinate {
                Coordinate::Absent => vec![ABSENT],
                Coordinate::Number(cell) => is(&cell.to_be_bytes()),
                Coordinate::Text(text) => [&[IS, text.len() as u8], &text[..]].concat(),
            };
            out.resize(attribute.kind.encoded_bytes(), 0);
            out
        };
        self.attributes.iter().zip(&cell.0).flat_map(encode).collect()
    }

    /// The cell, and what follows it. A cell has one encoding.
    pub fn decode_cell<'a>(&self, encoded: &'a [u8]) -> Option<(Cell, &'a [u8])> {
        let mut input = encoded;
        let decode = |Attribute { kind, .. }: &Attribute| match (kind, input.split_off(..kind.encoded_bytes())?) {
            (_, [ABSENT, ..]) => Some(Coordinate::Absent),
            (Kind::Number(axis), [IS, cell @ ..]) => {
                Some(u32::from_be_bytes(cell.try_into().ok()?)).filter(|at| *at < axis.cells()).map(Coordinate::Number)
            }
            (_, [IS, length, text @ ..]) => Some(Coordinate::Text(text.get(..usize::from(*length))?.to_vec())),
            _ => None,
        };
        let cell = Cell(self.attributes.iter().map(decode).collect::<Option<_>>()?);
        encoded.starts_with(&self.encode_cell(&cell)).then_some((cell, input))
    }
}

impl Attribute {
    fn coordinate(&self, event: &Parsed<'_>) -> Option<Coordinate> {
        let value = match &self.subject {
            Subject::Topic => event.event.topic().map_or(Value::Null, |topic| Value::Text(topic.into())),
            Subject::Field(path) => only_value(path, event.fields())?,
        };
        // The attribute decides the type, as a filter's literal does.
        match (&self.kind, value) {
            (_, Value::Null) => Some(Coordinate::Absent),
            (Kind::Number(axis), value) => axis.cell_of(value.as_number()?).map(Coordinate::Number),
            (Kind::Text, value) if value.as_text()?.len() > MAX_TEXT_BYTES.into() => None,
            (kind, value) => Some(Coordinate::Text(kind.indexed_part(value.as_text()?))),
        }
    }
}

/// A filter on several values, or on none, can hold for ranges that have no cell in common.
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

impl Kind {
    pub(crate) fn indexed_part(&self, text: &str) -> Vec<u8> {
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

pub(super) fn begins(path: &[u8]) -> Vec<u8> {
    [&[BEGINS], path].concat()
}

pub(super) fn is(text: &[u8]) -> Vec<u8> {
    [&[IS], text].concat()
}

impl std::fmt::Debug for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cell(..)")
    }
}
