//! Suggesting the quotes that a filter with a syntax error may lack.

use std::ops::Range;

use super::expr::Operand;
use super::parse::parse;
use crate::path::is_reserved;
use crate::{FilterError, Path};

/// Adds the quoted form of the name or the value at the error, if quoting it gets past that error.
pub(super) fn with_quoted_form(text: &str, error: FilterError) -> FilterError {
    let Some(span) = operand_at(text, error.column()) else { return error };
    let (before, written, after) = (&text[..span.start], &text[span.clone()], &text[span.end..]);
    let is_value = before.trim_end().ends_with(['=', '<', '>']);
    let (kind, quoted) = match is_value {
        true if written.contains(char::is_whitespace) => return error,
        true => ("text", Operand::Text(written.into()).to_string()),
        false => ("a field's name", path_of(written).to_string()),
    };
    let end = before.chars().chain(quoted.chars()).count();
    match parse(&format!("{before}{quoted}{after}"), None) {
        Err(later) if later.column() <= end + 1 => error,
        _ => FilterError::new(error.column(), format!("{}; if that is {kind}, write {quoted}", error.cause)),
    }
}

/// The byte range of the words around a column that lie between operators, keywords and quotes.
fn operand_at(text: &str, column: usize) -> Option<Range<usize>> {
    let is_edge = |letter: char| "=<>!(),'\"".contains(letter);
    let (at, _) = text.char_indices().nth(column - 1).filter(|(_, letter)| !is_edge(*letter))?;
    let mut next = text[..at].rfind(is_edge).map_or(0, |edge| edge + 1);
    let mut span = next..text[at..].find(is_edge).map_or(text.len(), |edge| at + edge);
    for word in text[span.clone()].split_inclusive(char::is_whitespace) {
        let start = next;
        next += word.len();
        match is_reserved(word.trim_end()) {
            true if next <= at => span.start = next,
            true => span.end = span.end.min(start),
            false => {}
        }
    }
    let words = text.get(span.clone()).filter(|words| !words.trim().is_empty())?;
    Some(span.end - words.trim_start().len()..span.start + words.trim_end().len())
}

/// Reads unquoted text as a path. A dot before a digit is taken as part of a name, as in `PM2.5`.
fn path_of(written: &str) -> Path {
    let mut names: Vec<String> = Vec::new();
    for part in written.split('.') {
        match names.last_mut().filter(|_| part.starts_with(|first: char| first.is_ascii_digit())) {
            Some(last) => *last = format!("{last}.{part}"),
            None => names.push(part.into()),
        }
    }
    Path(names)
}
