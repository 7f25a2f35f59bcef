//! Replacing fields by pseudonyms.

use serde::{Deserialize, Serialize};

use crate::json::{self, Json, Object, Raw};
use crate::{Fields, Path};

/// The fields that one grant shows only as keyed hashes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pseudonyms {
    pub fields: Fields,
    /// Each grant has a key of its own, so what two grants show cannot be joined on these fields.
    pub grant: u64,
    /// Whether the reader is told publishers' names. Otherwise it gets labels, since a name can identify the subject.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shows_publisher: bool,
    /// Whether an event must have each of these fields, whatever else is shown. A grant within a grant keeps that rule.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub are_required: bool,
}

impl Pseudonyms {
    /// For a grant that has yet to be numbered.
    pub fn new(fields: Fields) -> Self {
        Self { fields, grant: 0, shows_publisher: false, are_required: false }
    }

    /// Whether each pseudonym's field is there, in all that `shown` lets through around it. If one is not, the
    /// identifier may be under another name or in another shape, and would be shown as it is.
    pub(crate) fn are_in_place(&self, object: &Object<'_>, shown: Option<&Fields>) -> bool {
        let is_blank = |text: &str| text == "null" || text.trim_matches(['"', '{', '}']).trim().is_empty();
        let is_there =
            |path: &Path| path.leaves(object).iter().all(|leaf| leaf.is_some_and(|value| !is_blank(value.text())));
        self.fields.paths().all(|path| {
            let Some(shown) = shown.filter(|_| !self.are_required) else { return is_there(path) };
            let is_absent = |outer: &Path| outer.leaves(object).iter().flatten().all(|value| value.text() == "null");
            shown.paths().filter(|outer| outer.encloses(path)).all(|outer| is_absent(outer) || is_there(path))
        })
    }
}

/// Holds the keys of a stream's grants.
pub trait Pseudonymiser {
    /// `None` without that grant's key.
    fn pseudonym(&self, grant: u64, value: &[u8]) -> Option<String>;
}

/// The names that lead to a field, and the grant whose pseudonym replaces it.
pub(crate) type Target<'a> = (&'a [String], u64);

/// The object with each target replaced. `None` if a key is missing.
pub(crate) fn replace(object: &Object<'_>, targets: &[Target<'_>], keys: &dyn Pseudonymiser) -> Option<Vec<u8>> {
    let mut out = vec![b'{'];
    for (index, (name, value)) in object.0.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        json::write_string(&mut out, name);
        out.push(b':');
        let within = targets.iter().filter(|(names, _)| names.first().is_some_and(|first| first == name));
        let below: Vec<Target<'_>> = within.map(|(names, grant)| (&names[1..], *grant)).collect();
        replace_value(*value, &below, keys, &mut out)?;
    }
    out.push(b'}');
    Some(out)
}

fn replace_value(value: Raw<'_>, targets: &[Target<'_>], keys: &dyn Pseudonymiser, out: &mut Vec<u8>) -> Option<()> {
    let here = targets.iter().find(|(names, _)| names.is_empty()).map(|(_, grant)| *grant);
    match ((!targets.is_empty() && value.text() != "null").then(|| value.open()), here) {
        (Some(Json::Array(elements)), _) => {
            out.push(b'[');
            for (index, element) in elements.into_iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                replace_value(element, targets, keys, out)?;
            }
            out.push(b']');
        }
        // Hashing the text itself gives one pseudonym however it was escaped.
        (Some(Json::Text(text)), Some(grant)) => json::write_string(out, &keys.pseudonym(grant, text.as_bytes())?),
        (Some(_), Some(grant)) => {
            let mut compact = Vec::new();
            json::write_compact(&mut compact, value.text().as_bytes());
            json::write_string(out, &keys.pseudonym(grant, &compact)?);
        }
        (Some(Json::Object(object)), None) => out.extend(replace(&object, targets, keys)?),
        _ => json::write_compact(out, value.text().as_bytes()),
    }
    Some(())
}
