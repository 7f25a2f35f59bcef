//! JSON, parsed one level at a time. Values stay as they were written, so order and precision survive.

mod flat;
mod repair;

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

pub use self::repair::repair;
use crate::EventError;
use crate::limits::MAX_JSON_DEPTH;

/// The text of a well-formed JSON value, not yet parsed.
#[derive(Debug, Clone, Copy)]
pub struct Raw<'a>(&'a str);

/// A JSON value parsed one level deep. The members of an object and the elements of an array stay [`Raw`].
#[derive(Debug)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    Text(Cow<'a, str>),
    Array(Vec<Raw<'a>>),
    Object(Object<'a>),
}

impl<'a> Raw<'a> {
    pub fn text(self) -> &'a str {
        self.0
    }

    /// Parses the value's top level. A string that is not Unicode (half a surrogate pair) reads as null.
    pub fn open(self) -> Json<'a> {
        let opened = match self.0.as_bytes().first() {
            Some(b'{') => serde_json::from_str(self.0).map(Json::Object),
            Some(b'[') => serde_json::from_str(self.0).map(Json::Array),
            Some(b'"') => serde_json::from_str(self.0).map(|JsonString(text)| Json::Text(text)),
            Some(b't') => Ok(Json::Bool(true)),
            Some(b'f') => Ok(Json::Bool(false)),
            Some(b'n') | None => Ok(Json::Null),
            Some(_) => Ok(Json::Number(self.0)),
        };
        opened.unwrap_or(Json::Null)
    }

    /// Checks nesting depth and repeated names in a value that is at `depth`.
    fn check(self, depth: usize) -> Result<(), EventError> {
        match self.0.as_bytes().first() {
            Some(b'{' | b'[') if depth > MAX_JSON_DEPTH => Err(EventError::TooDeep),
            Some(b'{') => Object::parse(self.0.as_bytes())?.check(depth),
            Some(b'[') => {
                let elements: Vec<Raw<'_>> = serde_json::from_str(self.0).map_err(malformed)?;
                elements.iter().try_for_each(|element| element.check(depth + 1))
            }
            _ => Ok(()),
        }
    }
}

impl<'de> Deserialize<'de> for Raw<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(deserializer).map(|raw| Self(raw.get()))
    }
}

/// An object's members, in their order.
#[derive(Debug, Default)]
pub struct Object<'a>(pub Vec<(Cow<'a, str>, Raw<'a>)>);

impl<'a> Object<'a> {
    /// Parses the top level of an object. Nesting depth and repeated names are not checked.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, EventError> {
        // serde_json is given invalid UTF-8 too, so that the error has its position.
        let Ok(text) = str::from_utf8(bytes) else { return serde_json::from_slice(bytes).map_err(malformed) };
        let mut members = Vec::with_capacity(16);
        match flat::members(text, |name, value| members.push((name.into(), Raw(value)))) {
            Some(()) => Ok(Self(members)),
            None => serde_json::from_str(text).map_err(malformed),
        }
    }

    pub fn get(&self, name: &str) -> Option<Raw<'a>> {
        self.0.iter().find(|(member, _)| member == name).map(|(_, value)| *value)
    }

    fn check(&self, depth: usize) -> Result<(), EventError> {
        // Parsers disagree on which of two equal names counts, so a filter could pass one and a reader see the other.
        if let Some(name) = self.repeated_name() {
            return Err(EventError::RepeatedField(name.chars().take(80).collect()));
        }
        self.0.iter().try_for_each(|(_, value)| value.check(depth + 1))
    }

    fn repeated_name(&self) -> Option<&str> {
        let names = || self.0.iter().map(|(name, _)| name.as_ref());
        let mut seen = SeenNames::default();
        let may_repeat = names().any(|name| seen.insert_may_repeat(name));
        let mut sorted: Vec<&str> = may_repeat.then(|| names().collect())?;
        sorted.sort_unstable();
        sorted.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
    }
}

/// A Bloom filter of an object's names. Equal names set the same bit, so most objects are cleared of repeats without
/// sorting.
#[derive(Default)]
struct SeenNames([u64; 16]);

impl SeenNames {
    /// Adds a name, and returns whether it may have been added before.
    fn insert_may_repeat(&mut self, name: &str) -> bool {
        let hash = name.bytes().fold(0_usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let (word, bit) = (&mut self.0[hash / 64 % 16], 1 << (hash % 64));
        std::mem::replace(word, *word | bit) & bit != 0
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// A serde visitor that collects an object's members without parsing their values.
        struct ObjectVisitor;

        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((JsonString(name), value)) = map.next_entry()? {
                    members.push((name, value));
                }
                Ok(Object(members))
            }
        }

        deserializer.deserialize_map(ObjectVisitor)
    }
}

/// The text of a JSON string, borrowed from the input unless it has escapes.
#[derive(serde::Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

/// Checks that `bytes` is one object, within the nesting limit, with no name repeated.
pub(crate) fn validate(bytes: &[u8]) -> Result<(), EventError> {
    let (mut seen, mut may_repeat) = (SeenNames::default(), false);
    let as_flat = str::from_utf8(bytes)
        .ok()
        .and_then(|text| flat::members(text, |name, _| may_repeat |= seen.insert_may_repeat(name)));
    if as_flat.is_some() && !may_repeat { Ok(()) } else { Object::parse(bytes)?.check(1) }
}

fn malformed(error: serde_json::Error) -> EventError {
    // Only errors about types quote the input, and event content must stay out of errors.
    if error.is_data() {
        return EventError::NotAnObject;
    }
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default().to_owned();
    EventError::Malformed { cause, column: error.column() }
}

/// Appends `text` as a JSON string.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    if text.bytes().fold(false, |found, byte| found | matches!(byte, b'"' | b'\\' | ..0x20)) {
        return serde_json::to_writer(out, text).expect("writing a string to memory cannot fail");
    }
    out.reserve(text.len() + 2);
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}

/// Appends well-formed JSON without the white space between its tokens, so that it fills exactly one line.
pub fn write_compact(out: &mut Vec<u8>, json: &[u8]) {
    // With no early exit, this test is vectorised.
    if !json.iter().fold(false, |found, byte| found | (*byte <= b' ')) {
        return out.extend_from_slice(json);
    }
    let (mut in_string, mut escaped) = (false, false);
    let is_layout = |byte: &u8| {
        let is_layout = !in_string && byte.is_ascii_whitespace();
        in_string ^= *byte == b'"' && !escaped;
        escaped = *byte == b'\\' && !escaped;
        is_layout
    };
    json.split(is_layout).for_each(|tokens| out.extend_from_slice(tokens));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nested(depth: usize) -> String {
        format!("{{\"a\":{}1{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1))
    }

    #[test]
    fn nesting_stops_at_the_limit() {
        assert_eq!(validate(nested(64).as_bytes()), Ok(()));
        assert_eq!(validate(nested(65).as_bytes()), Err(EventError::TooDeep));
        assert_eq!(validate(nested(100_000).as_bytes()), Err(EventError::TooDeep));
    }

    #[test]
    fn a_repeated_name_is_refused_however_it_is_spelled() {
        assert_eq!(validate(br#"{"a":1,"b":2,"a":3}"#), Err(EventError::RepeatedField("a".into())));
        assert_eq!(validate(br#"{"Aa":1,"BB":2}"#), Ok(()), "these two set one bit");
        assert_eq!(validate(br#"{"x":[{"a":1,"\u0061":2}]}"#), Err(EventError::RepeatedField("a".into())));
    }

    #[test]
    fn errors_do_not_quote_content() {
        for text in [r#""secret""#, r#"{"a": secret}"#, r#"{"a": 1} secret"#] {
            assert!(!validate(text.as_bytes()).unwrap_err().to_string().contains("secret"));
        }
    }

    #[test]
    fn compacting_leaves_strings_alone() {
        let mut out = Vec::new();
        write_compact(&mut out, b"{ \"a b\" :\n \"c \\\" d\\\\\" , \"e\": 1.50 }");
        assert_eq!(out, br#"{"a b":"c \" d\\","e":1.50}"#);
    }
}
