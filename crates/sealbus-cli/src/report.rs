//! Reports on standard output, for people or as JSON.

use sealbus_model::Time;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::caller::{self, output::Output};
use crate::failure::Failure;

/// Why a limited view withholds events, as words that follow their count.
pub(crate) const WITHHELD: &str = "for having no fields, or lacking one that is to get a pseudonym";

/// Prints `json` if it was asked for, and `text` otherwise.
pub(crate) fn print(as_json: bool, json: &Value, text: &str) -> Result<(), Failure> {
    let output = if as_json { format!("{json}\n") } else { text.to_owned() };
    caller::show(Output::Report(output))
}

/// Aligned columns, or nothing at all if there are no rows.
pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    align(&header, &rows.into_iter().flatten().collect::<Vec<_>>())
}

/// Lays out `cells` in rows under `header`. Widths are in a terminal's columns, of which a CJK character takes two and
/// a combining mark none.
fn align(header: &[&str], cells: &[String]) -> String {
    if cells.is_empty() {
        return String::new();
    }
    let cells: Vec<&str> = header.iter().copied().chain(cells.iter().map(String::as_str)).collect();
    let widest = |column| cells.iter().skip(column).step_by(header.len()).map(|cell| display_width(cell)).max();
    let widths: Vec<usize> = (0..header.len()).filter_map(widest).collect();
    let pad = |(cell, width): (&&str, &usize)| format!("{cell}{}", " ".repeat(width - display_width(cell) + 2));
    let line = |row: &[&str]| format!("{}\n", row.iter().zip(&widths).map(pad).collect::<String>().trim_end());
    cells.chunks(header.len()).map(line).collect()
}

fn display_width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

/// A time, to the second.
pub(crate) fn when(time: Time) -> String {
    Time::from_unix_nanos(time.unix_nanos() / 1_000_000_000 * 1_000_000_000).to_string()
}

/// A count with its noun, as in `1 event` or `2 events`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The items with commas between them, or a dash if there are none.
pub(crate) fn or_dash(text: impl IntoIterator<Item = impl ToString>) -> String {
    let all: Vec<String> = text.into_iter().map(|item| item.to_string()).collect();
    if all.is_empty() { "-".into() } else { all.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::table;

    #[test]
    fn columns_line_up_by_display_width() {
        let rows = [["東京都", "wide"], ["e\u{301}te\u{301}", "combining"], ["Oslo", ""]];
        let expected = "CITY    KIND\n東京都  wide\ne\u{301}te\u{301}     combining\nOslo\n";
        assert_eq!(table(["CITY", "KIND"], rows.map(|row| row.map(String::from))), expected);
    }

    #[test]
    fn a_table_without_rows_has_no_header() {
        assert_eq!(table(["CITY"], []), "");
    }
}
