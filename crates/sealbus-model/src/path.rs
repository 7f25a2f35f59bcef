//! Paths to fields.

use std::fmt;

use crate::json::{Json, Object, Raw};

/// The keywords of the filter language.
const RESERVED: [&str; 11] = ["AND", "OR", "NOT", "BETWEEN", "IN", "LIKE", "ESCAPE", "IS", "NULL", "TRUE", "FALSE"];

/// A path to a field: the names that lead to it, outermost first. Where it meets an array, it goes on in every element.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path(pub(crate) Vec<String>);

impl Path {
    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// Whether `inner` lies strictly under this path.
    pub(crate) fn encloses(&self, inner: &Self) -> bool {
        inner.0.len() > self.0.len() && inner.0.starts_with(&self.0)
    }

    /// Every value at this path. `None` stands for a branch that ends before the path does.
    pub fn values<'a>(&self, object: &Object<'a>) -> Vec<Option<Raw<'a>>> {
        let mut found = Vec::new();
        descend(object, &self.0, &mut found);
        found
    }

    /// Like `values`, but with arrays replaced by their elements. An empty array, at the path or on the way to it,
    /// gives `None`.
    pub(crate) fn leaves<'a>(&self, object: &Object<'a>) -> Vec<Option<Raw<'a>>> {
        let mut found = Vec::new();
        if let Some((name, rest)) = self.0.split_first() {
            collect_leaves(object.get(name), rest, &mut found);
        }
        found
    }
}

fn collect_leaves<'a>(value: Option<Raw<'a>>, names: &[String], found: &mut Vec<Option<Raw<'a>>>) {
    let container = value.filter(|value| !names.is_empty() || value.text().starts_with('['));
    match (container.map(Raw::open), names) {
        (None, []) => found.push(value),
        (Some(Json::Array(elements)), _) if !elements.is_empty() => {
            elements.into_iter().for_each(|element| collect_leaves(Some(element), names, found));
        }
        (Some(Json::Object(object)), [name, rest @ ..]) => collect_leaves(object.get(name), rest, found),
        _ => found.push(None),
    }
}

fn descend<'a>(object: &Object<'a>, names: &[String], found: &mut Vec<Option<Raw<'a>>>) {
    let Some((name, rest)) = names.split_first() else { return };
    match object.get(name) {
        Some(value) if !rest.is_empty() => enter(value, rest, found),
        value => found.push(value),
    }
}

fn enter<'a>(value: Raw<'a>, names: &[String], found: &mut Vec<Option<Raw<'a>>>) {
    match value.open() {
        Json::Object(object) => descend(&object, names, found),
        Json::Array(elements) => elements.into_iter().for_each(|element| enter(element, names, found)),
        _ => found.push(None),
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, name) in self.0.iter().enumerate() {
            if index > 0 {
                f.write_str(".")?;
            }
            let plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
                && !is_reserved(name);
            if plain { f.write_str(name)? } else { write!(f, "\"{}\"", name.replace('"', "\"\""))? }
        }
        Ok(())
    }
}

/// Whether a field of this name needs quotes. SQL's other keywords (`date`, `value`, `user`) are ordinary names.
pub(crate) fn is_reserved(name: &str) -> bool {
    RESERVED.iter().any(|word| word.eq_ignore_ascii_case(name))
}
