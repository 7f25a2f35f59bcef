//! Noticing rows that are not records: units under the header, and totals under the data.
//!
//! Such a row is still published, with a warning. Dropping it on a guess could lose a record.

use super::column::{CellValue, Column};
use crate::read::warnings::{InputWarning, Warnings};

/// The most rows of units or descriptions that are looked for.
const MAX_UNIT_ROWS: u64 = 3;
/// The most rows over which columns are summed. That is a spreadsheet's size, and parsing numbers is slow.
const MAX_SUMMED_ROWS: u64 = 10_000;
/// How far a total may be from the sum, since it may be rounded to two decimals.
const ROUNDING: f64 = 0.005;
/// The labels that spreadsheets give to a row of totals.
const TOTALS: [&str; 20] = [
    "total",
    "totals",
    "subtotal",
    "grand total",
    "sum",
    "average",
    "mean",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "total général",
    "total general",
    "totale",
    "totaal",
    "totalt",
    "suma",
    "razem",
    "Итого",
    "合計",
    "合计",
];

/// A detector of rows of units and of totals, which is shown every cell of a table.
#[derive(Default)]
pub(super) struct NonDataDetector {
    /// How many rows have been taken as records.
    rows: u64,
    /// The first rows, while none has had a number or a code: the first one's line, and how far below the header the
    /// last one is.
    text_rows: Option<(u64, u64)>,
    /// The sum of each column's numbers so far.
    sums: Vec<f64>,
    row: RowTraits,
    /// The line of the last row, if that has no label but looks like a total.
    unlabelled_total: Option<u64>,
}

/// The kinds of cell that the current row has had.
#[derive(Default)]
struct RowTraits {
    has_number: bool,
    /// Whether a cell is mostly digits, as a date or a code is and a unit is not. Only the first rows are examined.
    has_code: bool,
    has_null: bool,
    /// Whether a number equals the sum of its column so far.
    has_sum: bool,
    begins_with_number: bool,
}

impl NonDataDetector {
    /// Notes one cell of the current row.
    #[inline]
    pub(super) fn add_cell(&mut self, column: usize, value: CellValue<'_>) {
        let text = match value {
            CellValue::Null => return self.row.has_null = true,
            CellValue::Text(quoted) => {
                return self.row.has_code |= self.rows < MAX_UNIT_ROWS && is_mostly_digits(quoted);
            }
            CellValue::Number(text) => text,
        };
        self.row.has_number = true;
        self.row.begins_with_number |= column == 0;
        if self.rows <= MAX_SUMMED_ROWS {
            let number = str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok()).unwrap_or_default();
            self.sums.resize(self.sums.len().max(column + 1), 0.0);
            self.row.has_sum |= number.abs() > 2.0 * ROUNDING && (number - self.sums[column]).abs() <= ROUNDING;
            self.sums[column] += number;
        }
    }

    /// Ends the row on `line`, which is `depth` rows below the header. `label` is its first cell that is not empty.
    pub(super) fn end_row(
        &mut self,
        line: u64,
        depth: u64,
        label: &str,
        columns: &mut [Column],
        warnings: &mut Warnings,
    ) {
        let row = std::mem::take(&mut self.row);
        self.rows += 1;
        match self.text_rows.take() {
            Some((first, depth)) if row.has_number && columns.iter().any(Column::is_mixed) => {
                warnings.add(InputWarning::TextAboveNumbers { line: first, rows: depth });
                columns.iter_mut().for_each(Column::forget_text);
            }
            _ if row.has_number || row.has_code || self.rows > MAX_UNIT_ROWS => {}
            Some((first, _)) => self.text_rows = Some((first, depth)),
            None => self.text_rows = (self.rows == 1).then_some((line, depth)),
        }
        let is_labelled = row.has_number && self.rows > 1 && is_total(label, row.has_null);
        if is_labelled {
            warnings.once("total", || total_warning(line));
        }
        let looks_summed = row.has_sum && row.has_null && !row.begins_with_number && self.rows > 2;
        self.unlabelled_total = (looks_summed && !is_labelled).then_some(line);
    }

    /// Ends the table. A row that merely equals a sum is suspect only if it is the last.
    pub(super) fn end_table(&mut self, warnings: &mut Warnings) {
        if let Some(line) = self.unlabelled_total.take() {
            warnings.add(total_warning(line));
        }
    }

    /// How far below the header the last row is. `None` unless it could be a row of units.
    pub(super) fn unit_rows(&self) -> Option<u64> {
        self.text_rows.map(|(_, depth)| depth)
    }
}

fn is_mostly_digits(quoted: &[u8]) -> bool {
    2 * quoted.iter().filter(|byte| byte.is_ascii_digit()).count() > quoted.len() - "\"\"".len()
}

/// Whether a row's label names a total. In a row with empty cells (`has_gaps`), the label may go on, as in `Total for
/// May`.
fn is_total(label: &str, has_gaps: bool) -> bool {
    if !label.starts_with(char::is_alphabetic) {
        return false;
    }
    let label = label.trim_end_matches([':', ' ']);
    let first_word = label.split_once(' ').filter(|_| has_gaps).map_or(label, |(first, _)| first);
    TOTALS.iter().any(|total| label.eq_ignore_ascii_case(total) || first_word.eq_ignore_ascii_case(total))
}

fn total_warning(line: u64) -> InputWarning {
    InputWarning::Other(format!(
        "line {line} looks like a total of other rows, and is read as an event; remove it if it is not one"
    ))
}
