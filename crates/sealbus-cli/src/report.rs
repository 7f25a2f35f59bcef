//! Reports on standard output, for people or as JSON.

use std::io::{self, Write};

use sealbus_model::Time;
use serde_json::Value;

use crate::failure::Failure;
use crate::terminal::inert;

/// Why a limited view withholds events, to follow their count.
pub(crate) const WITHHELD: &str = "for having no fields, or lacking one that is to get a pseudonym";

/// Prints `json` if it was asked for, and `text` otherwise.
pub(crate) fn print(as_json: bool, json: &Value, text: &str) -> Result<(), Failure> {
    let output = if as_json { format!("{json}\n") } else { text.to_owned() };
    Ok(io::stdout().write_all(inert(&output, true).as_bytes())?)
}

/// Aligned columns, or nothing at all if there are no rows.
pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    if rows.len() > 1 { rows.iter().map(line).collect() } else { String::new() }
}

/// To the second.
pub(crate) fn when(time: Time) -> String {
    Time::from_unix_nanos(time.unix_nanos() / 1_000_000_000 * 1_000_000_000).to_string()
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn or_dash(text: impl IntoIterator<Item = impl ToString>) -> String {
    let all: Vec<String> = text.into_iter().map(|item| item.to_string()).collect();
    if all.is_empty() { "-".into() } else { all.join(", ") }
}
