//! The keyed hashes behind `grant --pseudonym`.

use std::collections::BTreeMap;

use sealbus_model::{Pseudonymiser, View};
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::pad::MacKey;

/// The keys that turn values into pseudonyms, one for each grant that has them. Publishers hold these keys, and
/// subscribers never do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PseudonymKeys(BTreeMap<u64, Secret>);

impl PseudonymKeys {
    /// Derives the keys that `views` need. The stream's `seed` outlives every rotation, which keeps pseudonyms stable.
    pub fn derive<'a>(seed: &Secret, views: impl IntoIterator<Item = &'a View>) -> Self {
        let grants =
            views.into_iter().flat_map(View::scopes).filter_map(|scope| Some(scope.pseudonyms.as_ref()?.grant));
        Self(grants.map(|grant| (grant, seed.derive("sealbus/v1/pseudonym-key", &[&grant.to_be_bytes()]))).collect())
    }

    /// The name under which the holders of `grant` see a publisher. If that grant's key is missing, every publisher
    /// gets the same name.
    pub fn label(&self, grant: u64, publisher: &str) -> String {
        let key = self.0.get(&grant).map(|key| MacKey::new(&key.derive("sealbus/v1/publisher-label", &[])));
        key.map_or("publisher".into(), |key| format!("publisher-{:.16}", key.sign(&[publisher.as_bytes()])))
    }
}

impl Pseudonymiser for PseudonymKeys {
    /// 128 bits of HMAC-SHA-256, in hexadecimal.
    fn pseudonym(&self, grant: u64, value: &[u8]) -> Option<String> {
        Some(format!("{:.32}", MacKey::new(self.0.get(&grant)?).sign(&[value])))
    }
}
