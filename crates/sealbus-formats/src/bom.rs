//! Dropping the byte-order mark that some editors put at the start of UTF-8 text.

/// Returns `bytes` without one leading mark.
#[inline]
pub fn strip(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Returns `text` without any of its leading marks.
pub fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
