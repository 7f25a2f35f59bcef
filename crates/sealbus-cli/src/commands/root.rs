//! `root`.

use sealbus_authority::{MAX_OVERLAP, PolicyError, Settings};
use sealbus_crypto::certificate::{Algorithm, Certificate, fingerprint};
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::policy::await_effect;
use crate::args::{RootAlgorithm, RootCommand};
use crate::failure::{Exit, Failure};
use crate::report::{self, when};

pub(super) async fn run(home: &Home, command: RootCommand) -> Result<(), Failure> {
    let RootCommand::Rotate { algorithm, overlap, json } = command;
    if overlap > MAX_OVERLAP {
        return Err(Failure::new(Exit::BadInput, "an overlap is at most 366d"));
    }
    let algorithm = algorithm.map(|algorithm| match algorithm {
        RootAlgorithm::Ed25519 => Algorithm::Ed25519,
        RootAlgorithm::MlDsa65 => Algorithm::MlDsa65,
    });
    let authority = Authority::open(home).await?;
    let before = authority.state().await?;
    if before.settings().is_child()
        && algorithm.is_some_and(|algorithm| algorithm != before.settings().root.certificate.algorithm)
    {
        return Err(PolicyError::BeyondLimit("a root of another algorithm than its own".into()).into());
    }
    let committed = authority.always(|draft| draft.rotate_root(algorithm, overlap)).await?;
    let settings = committed.after.settings();
    say!("the root is now {}", describe(settings));
    if committed.before.settings().retiring_root.is_some() {
        say!("note: this ends the overlap of the root before last");
    }
    if overlap.is_zero() {
        say!("certificates under the old root are refused; each node gets a new one from the authority");
    }
    await_effect(&authority, &committed).await?;
    report::print(json.json, &to_json(settings), "")
}

pub(super) fn describe(settings: &Settings) -> String {
    let Certificate { algorithm, der, .. } = &settings.root.certificate;
    let overlap = settings.retiring_root.as_ref().map(|old| format!("; the old one works until {}", when(old.until())));
    format!("{algorithm} {:.16}{}", fingerprint(der), overlap.unwrap_or_default())
}

pub(super) fn to_json(settings: &Settings) -> Value {
    let Certificate { algorithm, der, issued_at, .. } = &settings.root.certificate;
    json!({
        "algorithm": algorithm.to_string(), "fingerprint": fingerprint(der).to_string(), "since": issued_at.to_string(),
        "old_root_until": settings.retiring_root.as_ref().map(|old| old.until().to_string()),
    })
}
