//! The domain's root key.

use sealbus_authority::Settings;
use sealbus_crypto::certificate::{Certificate, fingerprint};
use serde_json::{Value, json};

use crate::report::when;

pub(crate) fn describe(settings: &Settings) -> String {
    let Certificate { algorithm, der, .. } = &settings.root.certificate;
    let overlap = settings.retiring_root.as_ref().map(|old| format!("; the old one works until {}", when(old.until())));
    format!("{algorithm} {:.16}{}", fingerprint(der), overlap.unwrap_or_default())
}

pub(crate) fn to_json(settings: &Settings) -> Value {
    let Certificate { algorithm, der, issued_at, .. } = &settings.root.certificate;
    json!({
        "algorithm": algorithm.to_string(), "fingerprint": fingerprint(der).to_string(), "since": issued_at.to_string(),
        "old_root_until": settings.retiring_root.as_ref().map(|old| old.until().to_string()),
    })
}
