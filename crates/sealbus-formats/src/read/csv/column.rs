//! One column of a CSV file: its name, and how its cells become values.

use sealbus_model::json;

use super::notation::Notation;
use super::{cells, signature};
use crate::read::Warnings;

const MIXED: &str = "has both numbers and text; if they are codes, --text keeps them all as text";

pub(super) struct Column {
    pub(super) name: String,
    pub(super) is_unnamed: bool,
    /// What comes before its value in a row's JSON.
    prefix: Vec<u8>,
    pub(super) reading: Reading,
    notation: Notation,
    has_had_number: bool,
    has_had_text: bool,
    warned_of: Vec<&'static str>,
}

/// How a column's cells are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// What reads as a number is one.
    Usual,
    /// As usual, but a logger's `NAN` is null.
    Toa5,
    /// Every cell that is not empty is text.
    Text,
}

/// What a cell became.
pub(super) enum Value<'a> {
    Null,
    /// As JSON spells it.
    Number(&'a [u8]),
    /// With its quotes.
    Text(&'a [u8]),
}

impl Column {
    pub(super) fn new(name: String, is_unnamed: bool, reading: Reading, notation: Notation) -> Self {
        let mut prefix = vec![b','];
        json::write_string(&mut prefix, &name);
        prefix.push(b':');
        let (has_had_number, has_had_text, warned_of) = Default::default();
        Self { name, is_unnamed, prefix, reading, notation, has_had_number, has_had_text, warned_of }
    }

    /// Appends a comma, the column's name and the cell's value.
    #[inline]
    pub(super) fn write<'a>(&mut self, out: &'a mut Vec<u8>, cell: &str, warnings: &mut Warnings) -> Value<'a> {
        out.extend_from_slice(&self.prefix);
        let start = out.len();
        match self.reading {
            Reading::Text if !cell.is_empty() => json::write_string(out, cell),
            Reading::Toa5 if signature::is_toa5_null(cell) => out.extend_from_slice(b"null"),
            _ => {
                if let Some(doubt) = cells::write_value(out, cell, &mut self.notation) {
                    self.warn(doubt, warnings);
                }
            }
        }
        match out[start] {
            b'n' => Value::Null,
            b'"' => {
                self.has_had_text = true;
                Value::Text(&out[start..])
            }
            _ => {
                self.has_had_number = true;
                Value::Number(&out[start..])
            }
        }
    }

    /// Whether it has had both numbers and text, and no warning has explained that.
    pub(super) fn is_mixed(&self) -> bool {
        self.has_had_number && self.has_had_text && self.warned_of.is_empty()
    }

    pub(super) fn warn_if_mixed(&mut self, warnings: &mut Warnings) {
        if self.is_mixed() {
            self.warn(MIXED, warnings);
        }
    }

    /// Forgets the text that it has had, which a warning about its rows has explained.
    pub(super) fn forget_text(&mut self) {
        self.has_had_text = false;
    }

    fn warn(&mut self, doubt: &'static str, warnings: &mut Warnings) {
        if !self.warned_of.contains(&doubt) {
            self.warned_of.push(doubt);
            warnings.add(format!("column {:?} {doubt}", self.name));
        }
    }
}
