//! Field lists: what a grant lets through of one event.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::json::{self, Json, Object, Raw};
use crate::limits::MAX_FILTER_BYTES;
use crate::{FilterError, Path};

/// An allow-list of paths. Naming an object allows all that is under it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fields {
    pub(crate) paths: BTreeSet<Path>,
    /// Whether the list names `$topic`.
    pub(crate) topic: bool,
    /// Whether the list names `$time`.
    pub(crate) time: bool,
}

/// A field list as a grant's author writes it, which may also have `*` and `$publisher`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldList {
    /// The listed fields. `None` for `*`, which is all of them.
    pub fields: Option<Fields>,
    /// Whether the list names `$publisher`, which shows publishers' names despite pseudonyms.
    pub has_publisher: bool,
}

impl Fields {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter()
    }

    /// Whether the list names `$topic` or `$time`.
    pub fn has_special(&self) -> bool {
        self.topic || self.time
    }

    pub fn has_topic(&self) -> bool {
        self.topic
    }

    /// Also allows the paths of `other`.
    pub fn extend(&mut self, other: &Self) {
        self.paths.extend(other.paths().cloned());
    }

    /// Whether this list allows all that `other` does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        other.paths().all(|path| self.covers(&path.0)) && (self.topic || !other.topic) && (self.time || !other.time)
    }

    /// Whether both lists allow some field, the topic or the time.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.shared_paths(other).next().is_some() || (self.topic && other.topic) || (self.time && other.time)
    }

    /// Whether all that is under `names` is allowed.
    pub(crate) fn covers(&self, names: &[String]) -> bool {
        self.paths.iter().any(|path| names.starts_with(&path.0))
    }

    /// Whether anything under `names` is allowed.
    pub(crate) fn touches(&self, names: &[String]) -> bool {
        self.paths.iter().any(|path| names.starts_with(&path.0) || path.0.starts_with(names))
    }

    /// The paths that both lists allow.
    pub(crate) fn shared_paths<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Path> {
        let ours = self.paths().filter(|path| other.covers(&path.0));
        ours.chain(other.paths().filter(|path| self.covers(&path.0))).cloned()
    }
}

/// Returns the JSON of `object` with only what lies under `paths`. Containers that end up empty are left out, since
/// their presence would show that something is hidden in them.
pub(crate) fn project(object: &Object<'_>, paths: &[&[String]]) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    if !project_object(object, paths, &mut out) {
        out = b"{}".to_vec();
    }
    out
}

/// Appends what `paths` allow of an object, and returns whether that was anything.
fn project_object(object: &Object<'_>, paths: &[&[String]], out: &mut Vec<u8>) -> bool {
    write_container(out, *b"{}", &object.0, |(name, value), out| {
        let mut through = paths.iter().filter(|path| path.first().is_some_and(|first| first == name)).peekable();
        if through.peek().is_none() {
            return false;
        }
        json::write_string(out, name);
        out.push(b':');
        match through.any(|path| path.len() == 1) {
            true => project_value(*value, &[&[]], out),
            false => project_value(*value, &below(paths, name), out),
        }
    })
}

/// Appends what `paths` allow of a value, and returns whether that was anything. An empty path allows the whole value.
fn project_value(value: Raw<'_>, paths: &[&[String]], out: &mut Vec<u8>) -> bool {
    if paths.iter().any(|path| path.is_empty()) {
        json::write_compact(out, value.text().as_bytes());
        return true;
    }
    match value.open() {
        Json::Object(object) => project_object(&object, paths, out),
        Json::Array(elements) => write_container(out, *b"[]", &elements, |item, out| project_value(*item, paths, out)),
        _ => false,
    }
}

/// Writes the items that `write` keeps, and says whether there were any.
fn write_container<T>(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    items: &[T],
    write: impl Fn(&T, &mut Vec<u8>) -> bool,
) -> bool {
    let start = out.len();
    for item in items {
        let before = out.len();
        out.push(if before == start { open } else { b',' });
        if !write(item, out) {
            out.truncate(before);
        }
    }
    let kept_any = out.len() > start;
    if kept_any {
        out.push(close);
    }
    kept_any
}

/// Whether the object holds nothing outside `paths`.
pub(crate) fn contains_only(object: &Object<'_>, paths: &[&[String]]) -> bool {
    object.0.iter().all(|(name, value)| value_contains_only(*value, &below(paths, name)))
}

fn value_contains_only(value: Raw<'_>, paths: &[&[String]]) -> bool {
    if paths.is_empty() || paths.iter().any(|path| path.is_empty()) {
        return !paths.is_empty();
    }
    match value.open() {
        Json::Object(object) => contains_only(&object, paths),
        Json::Array(elements) => elements.iter().all(|element| value_contains_only(*element, paths)),
        _ => false,
    }
}

/// The rest of each path that starts with `name`.
pub(crate) fn below<'a>(paths: &[&'a [String]], name: &str) -> Vec<&'a [String]> {
    paths
        .iter()
        .filter_map(|path| path.split_first())
        .filter(|(first, _)| *first == name)
        .map(|(_, rest)| rest)
        .collect()
}

impl FromStr for Fields {
    type Err = FilterError;

    /// Reads `a,b.c,d."Temp [C]",$time`. A name needs quotes only if it holds a comma, a dot or a quote.
    fn from_str(text: &str) -> Result<Self, FilterError> {
        match text.parse()? {
            FieldList { fields: Some(fields), has_publisher: false } => Ok(fields),
            _ => Err(FilterError::new(1, "only a grant's list of fields can have * or $publisher")),
        }
    }
}

impl FromStr for FieldList {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let error =
            |rest: &str, cause: &str| FilterError::new(text[..text.len() - rest.len()].chars().count() + 1, cause);
        let (mut fields, mut has_all, mut has_publisher) = (Fields::default(), false, false);
        let mut names = Vec::new();
        let mut rest = text.trim_start();
        loop {
            let start = rest;
            let (name, quoted);
            (name, quoted, rest) = take_name(rest).map_err(|cause| error(start, cause))?;
            let ends_path = !rest.starts_with('.');
            match name.as_str() {
                "$topic" if !quoted && ends_path && names.is_empty() => fields.topic = true,
                "$time" if !quoted && ends_path && names.is_empty() => fields.time = true,
                "$publisher" if !quoted && ends_path && names.is_empty() => has_publisher = true,
                "*" if !quoted && ends_path && names.is_empty() => has_all = true,
                "*" if !quoted => return Err(error(start, "naming an object gives all that is under it, without *")),
                _ if !quoted && name.starts_with('$') => {
                    let cause = "only $topic, $time and $publisher start with '$'; quote any other such name";
                    return Err(error(start, cause));
                }
                _ => names.push(name),
            }
            if ends_path && !names.is_empty() {
                fields.paths.insert(Path(std::mem::take(&mut names)));
            }
            match rest.strip_prefix([',', '.']) {
                Some(more) => rest = more.trim_start(),
                None if rest.is_empty() => break,
                None => return Err(error(rest, "expected ',' or '.' after the name")),
            }
        }
        if fields.to_string().len() > MAX_FILTER_BYTES {
            return Err(FilterError::new(1, "the field list is longer than the limit of 8 KiB"));
        }
        if has_all && fields != Fields::default() {
            return Err(FilterError::new(1, "* is all fields, so only $publisher can be listed with it"));
        }
        Ok(Self { fields: (!has_all).then_some(fields), has_publisher })
    }
}

/// The first name in `text`, whether it was quoted, and what follows it.
fn take_name(text: &str) -> Result<(String, bool, &str), &'static str> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (name, rest) = text.split_at(text.find([',', '.', '"']).unwrap_or(text.len()));
        return if name.is_empty() { Err("expected a field name") } else { Ok((name.trim_end().into(), false, rest)) };
    };
    let mut name = String::new();
    loop {
        let (part, after) = rest.split_once('"').ok_or("this quote is never closed")?;
        name.push_str(part);
        match after.strip_prefix('"') {
            Some(more) => rest = more,
            None => return Ok((name, true, after.trim_start())),
        }
        name.push('"');
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let special = [(self.topic, "$topic"), (self.time, "$time")].into_iter().filter(|(named, _)| *named);
        let all: Vec<_> = self.paths().map(Path::to_string).chain(special.map(|(_, name)| name.to_owned())).collect();
        f.write_str(&all.join(","))
    }
}

impl fmt::Display for FieldList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.fields.as_ref().map_or("*".into(), Fields::to_string);
        write!(f, "{fields}{}", if self.has_publisher { ",$publisher" } else { "" })
    }
}

serde_as_text!(Fields);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_round_trip() {
        let fields: Fields = r#" b.c , a."Temp [C]", Wind [m/s],"x.""y", "",$time,"$topic""#.parse().unwrap();
        assert_eq!(fields.to_string(), r#""","$topic","Wind [m/s]",a."Temp [C]",b.c,"x.""y",$time"#);
        assert_eq!(fields.to_string().parse(), Ok(fields));
    }

    #[test]
    fn errors_point_at_their_column() {
        for (text, column) in [("", 1), ("a,,b", 3), ("a.", 3), ("a,\"b", 3), ("\"a\"b", 4), ("a,$tim", 3)] {
            assert_eq!(text.parse::<Fields>().unwrap_err().column(), column, "{text}");
        }
    }
}
