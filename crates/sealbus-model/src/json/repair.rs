//! Repair of text that is nearly JSON, as Python and the firmware of small devices write it.

/// Returns the text with `null` for each bare NaN or infinity, and without trailing NUL bytes. `None` if it had
/// neither.
///
/// `NaN`, `Infinity` and `inf` are known in any case and with any sign. Strings and line ends within the text are left
/// alone. The result is not checked, and may still be malformed.
pub fn repair(bytes: &[u8]) -> Option<Vec<u8>> {
    let text = without_trailing_nuls(bytes);
    let (mut repaired, mut copied, mut at) = (Vec::new(), 0, 0);
    while let Some(rest @ [first, ..]) = text.get(at..) {
        let length = match first {
            b'"' => string_length(rest),
            _ => rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count().max(1),
        };
        if is_not_finite(&rest[..length]) {
            repaired.extend_from_slice(&text[copied..at]);
            repaired.extend_from_slice(b"null");
            copied = at + length;
        }
        at += length;
    }
    (copied > 0 || text.len() < bytes.len()).then(|| {
        repaired.extend_from_slice(&text[copied..]);
        repaired
    })
}

/// Cuts at the first NUL that only NULs and white space follow.
fn without_trailing_nuls(bytes: &[u8]) -> &[u8] {
    let end = bytes.iter().rposition(|byte| *byte != 0 && !byte.is_ascii_whitespace()).map_or(0, |last| last + 1);
    bytes[end..].iter().position(|byte| *byte == 0).map_or(bytes, |nul| &bytes[..end + nul])
}

/// The length of the string that begins `text`, with its quotes. One that is never closed takes all of `text`.
fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    text.len()
}

fn is_not_finite(word: &[u8]) -> bool {
    let unsigned = word.strip_prefix(b"-").or(word.strip_prefix(b"+")).unwrap_or(word);
    ["nan", "inf", "infinity"].iter().any(|name| unsigned.eq_ignore_ascii_case(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repaired(text: &str) -> Option<String> {
        repair(text.as_bytes()).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn numbers_that_json_lacks_become_null() {
        for word in ["NaN", "nan", "-nan", "Infinity", "-Infinity", "inf", "-inf", "+Inf"] {
            let text = format!(r#"{{"a\\":{word},"b": [{word} ,-1.5e-3]}}"#);
            assert_eq!(repaired(&text).unwrap(), r#"{"a\\":null,"b": [null ,-1.5e-3]}"#);
        }
    }

    #[test]
    fn trailing_nuls_are_dropped() {
        assert_eq!(repaired("{\"a\":1}\0").unwrap(), "{\"a\":1}");
        assert_eq!(repaired("{\"a\":nan}\0\0\r\n").unwrap(), "{\"a\":null}");
        assert_eq!(repaired("\0").unwrap(), "");
    }

    #[test]
    fn strings_and_other_words_are_left_alone() {
        for text in [r#"{"NaN":"a \" inf"}"#, "[info,nano,1nan,--inf]", "{\0} \n", "\"open nan\\", ""] {
            assert_eq!(repaired(text), None, "{text}");
        }
    }
}
