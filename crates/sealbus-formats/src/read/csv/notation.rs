//! How a column writes its numbers: `1,234.5`, `1.234,5`, `1 234,5`.

use std::borrow::Cow;
use std::net::Ipv4Addr;

use super::number::is_number;
use crate::read::options::Decimal;
use crate::read::warnings::ColumnWarning;

const MINUS: char = '\u{2212}';
const GROUP_SPACES: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

/// The way that one column writes its numbers, as far as that is known.
pub(super) struct Notation {
    /// The decimal mark that the user named, or that an earlier cell showed beyond doubt. `None` until then.
    decimal: Option<Decimal>,
    /// Whether the user named it.
    is_explicit: bool,
    delimiter: u8,
}

impl Notation {
    pub(super) fn new(explicit: Option<Decimal>, delimiter: u8) -> Self {
        Self { decimal: explicit, is_explicit: explicit.is_some(), delimiter }
    }

    /// Whether a number in JSON's spelling can be taken as it is, with nothing to learn from it.
    #[inline]
    pub(super) fn is_point(&self) -> bool {
        self.decimal.map_or(self.delimiter == b',', |decimal| decimal == Decimal::Point)
    }

    /// Returns the cell with a decimal point and no grouping if it is a number, and any warning.
    pub(super) fn read<'a>(&mut self, cell: &'a str) -> (Option<Cow<'a, str>>, Option<ColumnWarning>) {
        let is_numeral = |next: char| matches!(next, '0'..='9' | '.' | ',' | '+' | '-' | 'e' | 'E' | MINUS);
        if cell.bytes().all(|byte| byte.is_ascii_digit()) {
            return (Some(cell.into()), None);
        } else if !cell.chars().all(|next| is_numeral(next) || GROUP_SPACES.contains(&next))
            || cell.get(1..).is_some_and(|rest| rest.matches('-').count() > 1)
        {
            return (None, None);
        }
        let [point, comma] = [Decimal::Point, Decimal::Comma].map(|decimal| normalise(cell, decimal));
        let has_comma = cell.contains(',');
        // Digits that are only grouped are as likely a code or a list.
        let is_sure =
            |number: &String| self.is_explicit || number.contains('.') || is_number(&cell.replace(MINUS, "-"));
        let (number, warning) = match (self.decimal, point, comma) {
            (_, None, None) => (None, None),
            (_, Some(point), Some(comma)) if point == comma => (Some(point).filter(is_sure), None),
            (Some(Decimal::Point), Some(number), Some(_))
                if has_comma && !self.is_explicit && self.delimiter != b',' =>
            {
                (Some(number), Some(ColumnWarning::TakenAsGrouped))
            }
            (Some(Decimal::Point), Some(number), _) | (Some(Decimal::Comma), _, Some(number)) => (Some(number), None),
            (None, Some(number), Some(_)) if !has_comma => {
                self.decimal = Some(Decimal::Point);
                (Some(number), (self.delimiter != b',').then_some(ColumnWarning::TakenAsPoint))
            }
            (None, Some(number), None) if is_sure(&number) => {
                self.decimal = Some(Decimal::Point);
                (Some(number), None)
            }
            // Where commas separate the cells, a lone one within quotes may as well separate a list.
            (None, None, Some(number)) if is_sure(&number) && (self.delimiter != b',' || cell.contains('.')) => {
                self.decimal = Some(Decimal::Comma);
                (Some(number), Some(ColumnWarning::TakenAsComma))
            }
            _ => (None, Some(ColumnWarning::LeftAsText)),
        };
        (number.map(Cow::Owned), warning)
    }
}

/// Rewrites a cell with a decimal point and no grouping. `None` unless it is a number with that decimal mark, and with
/// any groups of three digits.
fn normalise(cell: &str, decimal: Decimal) -> Option<String> {
    let (mark, other) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    let signed = cell.replace(MINUS, "-");
    let unsigned = signed.strip_prefix(['-', '+']).unwrap_or(&signed);
    let sign = &signed[..signed.len() - unsigned.len()];
    let (whole, rest) = unsigned.split_at(unsigned.find([mark, 'e', 'E']).unwrap_or(unsigned.len()));
    let groups: Vec<&str> = whole.split(|next| next == other || GROUP_SPACES.contains(&next)).collect();
    let is_grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    let number = format!("{sign}{}{}", groups.concat(), rest.replacen(mark, ".", 1));
    let is_well_formed = (groups.len() == 1 || is_grouped) && !rest.contains(other) && rest != ",";
    (is_well_formed && is_number(&number) && number.trim() == number && cell.parse::<Ipv4Addr>().is_err())
        .then_some(number)
}
