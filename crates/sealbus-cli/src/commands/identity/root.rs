//! `root`: replaces the domain's root key.

use sealbus_authority::{MAX_OVERLAP, PolicyError};
use sealbus_crypto::certificate::Algorithm;
use sealbus_server::authority::Authority;

use crate::args::{RootAlgorithm, RootCommand};
use crate::commands::shared::describe::roots;
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report;

pub(crate) async fn run(authority: &Authority, command: RootCommand) -> Result<(), Failure> {
    let RootCommand::Rotate { algorithm, overlap, json } = command;
    if overlap > MAX_OVERLAP {
        return Err(Failure::new(Exit::BadInput, "an overlap is at most 366d"));
    }
    let algorithm = algorithm.map(|algorithm| match algorithm {
        RootAlgorithm::Ed25519 => Algorithm::Ed25519,
        RootAlgorithm::MlDsa65 => Algorithm::MlDsa65,
    });
    let before = authority.state().await?;
    if before.settings().is_child()
        && algorithm.is_some_and(|algorithm| algorithm != before.settings().root.certificate.algorithm)
    {
        return Err(PolicyError::BeyondLimit("a root of another algorithm than its own".into()).into());
    }
    let committed = authority.change_infallible(|draft| draft.rotate_root(algorithm, overlap)).await?;
    let settings = committed.after.settings();
    say!("the root is now {}", roots::describe(settings));
    if committed.before.settings().retiring_root.is_some() {
        say!("note: this ends the overlap of the root before last");
    }
    if overlap.is_zero() {
        say!("certificates under the old root are refused; each node gets a new one from the authority");
    }
    await_effect(authority, &committed).await?;
    report::print(json.json, &roots::to_json(settings), "")
}
