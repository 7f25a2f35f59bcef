//! One CSV cell to one JSON value.

use sealbus_model::json;

use super::notation::Notation;

/// `+` and this many digits is more likely a telephone number than a quantity.
const TELEPHONE_DIGITS: usize = 7;
/// With no exponent, a number of at most this many digits fits a double.
const FINITE_DIGITS: usize = f64::MAX_10_EXP as usize;

/// Empty is null, what reads as a number is that number with every digit kept, and all else is text. Returns a
/// warning if its author may have meant something else.
#[inline]
pub(super) fn write_value(out: &mut Vec<u8>, cell: &str, notation: &mut Notation) -> Option<&'static str> {
    if notation.is_point() && is_plain_number(cell.as_bytes()) {
        out.extend_from_slice(cell.as_bytes());
        return None;
    }
    let trimmed = cell.trim_matches([' ', '\t']);
    if trimmed.is_empty() {
        out.extend_from_slice(b"null");
        return None;
    }
    let (number, doubt) = notation.read(trimmed);
    match number.as_deref().and_then(number_parts) {
        Some(parts) => parts.iter().for_each(|part| out.extend_from_slice(part.as_bytes())),
        None => json::write_string(out, cell),
    }
    doubt
}

/// The usual spelling, which is JSON's too and has no exponent.
fn is_plain_number(cell: &[u8]) -> bool {
    let unsigned = cell.strip_prefix(b"-").unwrap_or(cell);
    let (whole, rest) = unsigned.split_at(unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let has_good_fraction = match rest {
        [] => true,
        [b'.', digits @ ..] => !digits.is_empty() && digits.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    has_good_fraction && matches!(whole, [_] | [b'1'..=b'9', ..]) && whole.len() <= FINITE_DIGITS
}

pub(super) fn is_number(cell: &str) -> bool {
    number_parts(cell.trim()).is_some()
}

/// The pieces of the number as JSON spells it: no `+`, and a digit on each side of any point.
fn number_parts(text: &str) -> Option<[&str; 5]> {
    if !text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E')) {
        return None;
    }
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let power = exponent.get(1..).map(|power| power.strip_prefix(['+', '-']).unwrap_or(power));
    let is_number = is_digits(whole)
        && is_digits(fraction)
        && whole.len() + fraction.len() > 0
        // A longer exponent is beyond any float, so the cell is an identifier such as 12e4567.
        && power.is_none_or(|power| is_digits(power) && (1..=3).contains(&power.len()));
    // What overflows a double is an identifier too, such as 12E345. Readers would all take it for infinity.
    let overflows = (power.is_some() || whole.len() > FINITE_DIGITS) && !text.parse().is_ok_and(f64::is_finite);
    let is_code = overflows
        || (whole.len() > 1 && whole.starts_with('0'))
        || (text.starts_with('+') && whole == unsigned && whole.len() >= TELEPHONE_DIGITS);
    let sign = if text.starts_with('-') { "-" } else { "" };
    let point = if fraction.is_empty() { "" } else { "." };
    (is_number && !is_code).then_some([sign, if whole.is_empty() { "0" } else { whole }, point, fraction, exponent])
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
