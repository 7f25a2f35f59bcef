//! Replacing fields by pseudonyms.

use serde::{Deserialize, Serialize};

use crate::Fields;
use crate::json::{self, Json, Object, Raw};

/// The fields that one grant shows only as keyed hashes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pseudonyms {
    pub fields: Fields,
    /// Each grant has a key of its own, so what two grants show cannot be joined on these fields.
    pub grant: u64,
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
