//! One column of a CSV file: its name, and how its cells become values.

use sealbus_model::json;

use super::notation::Notation;
use super::{cells, preamble};
use crate::read::warnings::{ColumnWarning, InputWarning, Warnings};

/// A column's name, and what its cells have shown so far.
pub(super) struct Column {
    pub(super) name: String,
    /// Whether the column's cell in the header is empty.
    pub(super) is_unnamed: bool,
    /// What comes before the column's value in a row's JSON: a comma, its name and a colon.
    prefix: Vec<u8>,
    pub(super) mode: CellMode,
    notation: Notation,
    has_had_number: bool,
    has_had_text: bool,
    warned_of: Vec<ColumnWarning>,
}

/// The way that a column's cells are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CellMode {
    /// A cell that reads as a number is one.
    Inferred,
    /// Like `Inferred`, but a logger's `NAN` and `INF` are null.
    Toa5,
    /// Every cell that is not empty is text.
    Text,
}

/// The JSON value that a cell became.
pub(super) enum CellValue<'a> {
    Null,
    /// A number's JSON text.
    Number(&'a [u8]),
    /// A string's JSON text, with its quotes.
    Text(&'a [u8]),
}

impl Column {
    pub(super) fn new(name: String, is_unnamed: bool, mode: CellMode, notation: Notation) -> Self {
        let mut prefix = vec![b','];
        json::write_string(&mut prefix, &name);
        prefix.push(b':');
        let (has_had_number, has_had_text, warned_of) = Default::default();
        Self { name, is_unnamed, prefix, mode, notation, has_had_number, has_had_text, warned_of }
    }

    /// Appends a comma, the column's name and the cell's value.
    #[inline]
    pub(super) fn write<'a>(&mut self, out: &'a mut Vec<u8>, cell: &str, warnings: &mut Warnings) -> CellValue<'a> {
        out.extend_from_slice(&self.prefix);
        let start = out.len();
        match self.mode {
            CellMode::Text if !cell.is_empty() => json::write_string(out, cell),
            CellMode::Toa5 if preamble::is_toa5_null(cell) => out.extend_from_slice(b"null"),
            _ => {
                if let Some(warning) = cells::write_value(out, cell, &mut self.notation) {
                    self.warn(warning, warnings);
                }
            }
        }
        match out[start] {
            b'n' => CellValue::Null,
            b'"' => {
                self.has_had_text = true;
                CellValue::Text(&out[start..])
            }
            _ => {
                self.has_had_number = true;
                CellValue::Number(&out[start..])
            }
        }
    }

    /// Whether the column has had both numbers and text, and no warning has explained that.
    pub(super) fn is_mixed(&self) -> bool {
        self.has_had_number && self.has_had_text && self.warned_of.is_empty()
    }

    pub(super) fn warn_if_mixed(&mut self, warnings: &mut Warnings) {
        if self.is_mixed() {
            self.warn(ColumnWarning::Mixed, warnings);
        }
    }

    /// Forgets that the column has had text, once a warning about its rows has explained that.
    pub(super) fn forget_text(&mut self) {
        self.has_had_text = false;
    }

    fn warn(&mut self, warning: ColumnWarning, warnings: &mut Warnings) {
        if !self.warned_of.contains(&warning) {
            self.warned_of.push(warning);
            warnings.add(InputWarning::Column { name: self.name.clone(), warning });
        }
    }
}
