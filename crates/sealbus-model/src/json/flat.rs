//! A fast path for the commonest event: one flat object, with no escape and no space between its tokens.
//!
//! This scanner never decides that text is invalid. Whatever it does not accept is left to serde_json, which takes
//! three times as long.

/// Calls `visit` with the name and the JSON text of each member. Returns `None` if `text` is not such an object; the
/// caller must then discard what it was given.
pub(super) fn members<'a>(text: &'a str, mut visit: impl FnMut(&'a str, &'a str)) -> Option<()> {
    let bytes = text.as_bytes();
    (bytes.first() == Some(&b'{')).then_some(())?;
    let mut start = 1;
    loop {
        let colon = string_end(bytes, start).filter(|end| bytes.get(*end) == Some(&b':'))?;
        let end = value_end(bytes, colon + 1)?;
        visit(text.get(start + 1..colon - 1)?, text.get(colon + 1..end)?);
        match bytes.get(end..)? {
            [b',', ..] => start = end + 1,
            [b'}'] => return Some(()),
            _ => return None,
        }
    }
}

fn value_end(bytes: &[u8], start: usize) -> Option<usize> {
    match bytes.get(start..)? {
        [b'"', ..] => string_end(bytes, start),
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        [b'-', ..] => number_end(bytes, start + 1),
        _ => number_end(bytes, start),
    }
}

fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let inside = bytes.get(start..)?.strip_prefix(b"\"")?;
    let length = inside.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..0x20))?;
    (inside[length] == b'"').then_some(start + length + 2)
}

/// The offset after the unsigned number at `start`. An exponent is not read, so the caller gives up at one.
fn number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let digits_end = |from: usize| {
        let count = bytes.get(from..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let whole_end = digits_end(start).filter(|end| bytes[start] != b'0' || *end == start + 1)?;
    if bytes.get(whole_end) == Some(&b'.') { digits_end(whole_end + 1) } else { Some(whole_end) }
}

#[cfg(test)]
mod tests {
    use super::super::Object;
    use super::*;

    fn scanned(text: &str) -> Option<Vec<(String, &str)>> {
        let mut found = Vec::new();
        members(text, |name, value| found.push((name.to_owned(), value))).map(|()| found)
    }

    #[test]
    fn what_it_accepts_serde_json_reads_alike() {
        let sample: Vec<char> = r#"{"a":-0.50,"é b":"x,y:}","":null,"t":true,"f":false,"n":10}"#.chars().collect();
        let alphabet: Vec<char> = "{}[]\",:.-+0019eE\\ \n\u{1}\u{7f}tné".chars().collect();
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..50_000 {
            let mut changed = sample.clone();
            for _ in 0..random.u8(..4) {
                let (place, other) = (random.usize(..changed.len()), alphabet[random.usize(..alphabet.len())]);
                match random.u8(..3) {
                    0 => changed[place] = other,
                    1 => changed.insert(place + random.usize(..2), other),
                    _ => _ = changed.remove(place),
                }
            }
            let text: String = changed.into_iter().collect();
            let Some(found) = scanned(&text) else { continue };
            let Object(expected) = serde_json::from_str(&text).unwrap_or_else(|_| panic!("it accepted {text}"));
            assert!(
                found.into_iter().eq(expected.iter().map(|(name, value)| (name.to_string(), value.text()))),
                "{text}"
            );
            accepted += 1;
        }
        assert!((15_000..30_000).contains(&accepted), "{accepted}");
    }
}
