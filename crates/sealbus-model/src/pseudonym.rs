//! Replacing fields by pseudonyms.

use serde::{Deserialize, Serialize};

use crate::json::{self, Json, Object, Raw};
use crate::{Fields, Path};

/// The fields that one grant shows only as keyed hashes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pseudonyms {
    pub fields: Fields,
    /// The id of the grant whose key makes the pseudonyms. Each grant has a key of its own, so what two grants show
    /// cannot be joined on these fields.
    pub grant: u64,
    /// Whether the reader is told publishers' names. Otherwise it gets labels, since a name can identify the subject.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shows_publisher: bool,
    /// Whether an event is withheld unless it has each of these fields, even those that the field list does not
    /// enclose. This is set when a scope is narrowed, so that a shorter field list lets no more events through.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub are_required: bool,
}

impl Pseudonyms {
    /// Makes the pseudonyms of a grant that has no id yet.
    pub fn new(fields: Fields) -> Self {
        Self { fields, grant: 0, shows_publisher: false, are_required: false }
    }

    /// Whether the event has each field that is to be replaced, wherever `shown` lets through an object around it. An
    /// event that lacks one must be withheld: the identifier may be under another name or in another shape, and would
    /// be shown as it is.
    pub(crate) fn are_present(&self, object: &Object<'_>, shown: Option<&Fields>) -> bool {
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

/// A maker of pseudonyms, which has the keys of a stream's grants.
pub trait Pseudonymiser {
    /// The pseudonym of `value` under a grant's key. `None` if that key is not known.
    fn pseudonym(&self, grant: u64, value: &[u8]) -> Option<String>;
}

/// A field to replace: the names that lead to it, and the grant whose key makes its pseudonym.
pub(crate) type PseudonymTarget<'a> = (&'a [String], u64);

/// Returns the JSON of `object` with each target replaced. `None` if a key is missing.
pub(crate) fn replace(
    object: &Object<'_>,
    targets: &[PseudonymTarget<'_>],
    keys: &dyn Pseudonymiser,
) -> Option<Vec<u8>> {
    let mut out = vec![b'{'];
    for (index, (name, value)) in object.0.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        json::write_string(&mut out, name);
        out.push(b':');
        let within = targets.iter().filter(|(names, _)| names.first().is_some_and(|first| first == name));
        let below: Vec<PseudonymTarget<'_>> = within.map(|(names, grant)| (&names[1..], *grant)).collect();
        replace_value(*value, &below, keys, &mut out)?;
    }
    out.push(b'}');
    Some(out)
}

fn replace_value(
    value: Raw<'_>,
    targets: &[PseudonymTarget<'_>],
    keys: &dyn Pseudonymiser,
    out: &mut Vec<u8>,
) -> Option<()> {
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
