//! One CSV cell to one JSON value.

use sealbus_model::json;

use super::notation::Notation;
use super::number::{is_plain_number, number_parts};
use crate::read::warnings::ColumnWarning;

/// Appends a cell as a JSON value. Empty is null, what reads as a number is that number with every digit kept, and all
/// else is text. Returns a warning if the cell's author may have meant something else.
#[inline]
pub(super) fn write_value(out: &mut Vec<u8>, cell: &str, notation: &mut Notation) -> Option<ColumnWarning> {
    if notation.is_point() && is_plain_number(cell.as_bytes()) {
        out.extend_from_slice(cell.as_bytes());
        return None;
    }
    let trimmed = cell.trim_matches([' ', '\t']);
    if trimmed.is_empty() {
        out.extend_from_slice(b"null");
        return None;
    }
    let (number, warning) = notation.read(trimmed);
    match number.as_deref().and_then(number_parts) {
        Some(parts) => parts.iter().for_each(|part| out.extend_from_slice(part.as_bytes())),
        None => json::write_string(out, cell),
    }
    warning
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_become_numbers_only_when_they_read_as_numbers() {
        let cases = [
            ("1509950000799999969", "1509950000799999969"),
            ("-2.1890400000000003", "-2.1890400000000003"),
            ("1.50", "1.50"),
            ("1E-5", "1E-5"),
            (" +1.5 ", "1.5"),
            ("-.5", "-0.5"),
            ("5.", "5"),
            ("0", "0"),
            ("", "null"),
        ];
        let texts = ["007", "+4930123456", "12e4567", "1,234", "1.2.3", "NaN", "-", ".", "e5", "1e", "0x10", "true"];
        let texts = texts.map(|text| (text, format!("\"{text}\"")));
        for (cell, expected) in cases.map(|(cell, json)| (cell, json.to_owned())).into_iter().chain(texts) {
            let mut out = Vec::new();
            write_value(&mut out, cell, &mut Notation::new(None, b','));
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
