//! Telling numbers from codes, among cells that have a decimal point and no grouping.

/// The fewest digits after a `+` that are more likely a telephone number than a quantity.
const TELEPHONE_DIGITS: usize = 7;
/// The most digits with which a number that has no exponent is sure to fit a double.
const FINITE_DIGITS: usize = f64::MAX_10_EXP as usize;

/// Whether a cell is already a JSON number with no exponent, as most numbers are.
#[inline]
pub(super) fn is_plain_number(cell: &[u8]) -> bool {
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

/// The pieces of the number as JSON writes it: no `+`, and a digit on each side of any point. `None` for text or a
/// code.
pub(super) fn number_parts(text: &str) -> Option<[&str; 5]> {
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
