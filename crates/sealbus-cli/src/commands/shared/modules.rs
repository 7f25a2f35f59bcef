//! Running a module's tests in the sandbox, and checking the modules that a stack or a link is about to use.

use std::time::Duration;

use sealbus_authority::State;
use sealbus_crypto::module::{ModuleSummary, Package, Parameters};
use sealbus_crypto::stack::Layer;
use sealbus_net::blocking;
use sealbus_wasm::Defect;

use crate::failure::{Exit, Failure};
use crate::report::or_dash;

/// How long testing a module may take. Fuel bounds a module's running, but not its compiling.
const VETTING_LIMIT: Duration = Duration::from_secs(60);

pub(crate) const GUIDE: &str = "docs/writing-modules.md describes a module and its policy";

/// Tries added modules with the parameters that they were given, so that a wrong value reaches no node.
pub(crate) async fn check_parameters(state: &State, layers: &[Layer]) -> Result<(), Failure> {
    for layer in layers.iter().filter(|layer| layer.parameters != Parameters::default()) {
        if let Some(package) = layer.hash.and_then(|hash| state.module(&hash)?.package()) {
            rehearse(layer, package, layer.parameters.clone()).await?;
        }
    }
    Ok(())
}

/// Says which of `layers` are legacy modules, if any.
pub(crate) fn warn_of_legacy(state: &State, layers: &[Layer]) {
    let is_legacy =
        |layer: &&Layer| layer.hash.and_then(|hash| state.module(&hash)).is_some_and(|module| module.summary.is_legacy);
    if layers.iter().any(|layer| is_legacy(&layer)) {
        say!(
            "note: legacy modules add no security: {}",
            or_dash(layers.iter().filter(is_legacy).map(|layer| &layer.name))
        );
    }
}

/// Tests a module in the sandbox, with these parameters.
pub(crate) async fn rehearse(
    name: impl ToString,
    package: Package,
    parameters: Parameters,
) -> Result<ModuleSummary, Failure> {
    within_limit(name.to_string(), move || sealbus_wasm::vet_with_parameters(&package, &parameters)).await
}

pub(crate) async fn within_limit<T: Send + 'static>(
    name: impl std::fmt::Display,
    test: impl FnOnce() -> Result<T, Defect> + Send + 'static,
) -> Result<T, Failure> {
    match tokio::time::timeout(VETTING_LIMIT, blocking(test)).await {
        Ok(outcome) => outcome.map_err(|defect| refusal(name, &defect)),
        Err(_) => {
            Err(Failure::new(Exit::BadInput, format!("{name} is refused: testing it took over {VETTING_LIMIT:?}")))
        }
    }
}

pub(crate) fn refusal(name: impl std::fmt::Display, defect: &Defect) -> Failure {
    Failure::new(Exit::BadInput, format!("{name} is refused: {defect}")).help(match defect {
        Defect::Imports(_) => "build it for wasm32-unknown-unknown, without WASI or wasm-bindgen",
        Defect::TooLarge => "build it with --release, and strip it",
        _ => GUIDE,
    })
}
