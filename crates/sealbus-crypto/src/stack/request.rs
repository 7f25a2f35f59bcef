//! A stack as a person writes it, and how its names are looked up.

use std::str::FromStr;

use super::{Layer, MAX_LAYERS, Stack, StackError};
use crate::module::{Kind, ModuleId, ModuleSummary, Parameters};
use crate::{Digest, builtin};

const MAX_DOUBLINGS: usize = 2;

/// A domain's table of added and banned modules.
pub trait Catalogue {
    /// The newest version with that name.
    fn added(&self, name: &str) -> Option<(Digest, &ModuleSummary)>;
    fn is_banned(&self, module: &ModuleId) -> bool;
    /// Whether the domain's present approval key has not signed the module.
    fn lacks_approval(&self, hash: &Digest) -> bool;
}

/// A module as a person names it, with its parameters, as in `pad:to=256`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModuleRequest {
    name: String,
    parameters: Parameters,
}

impl ModuleRequest {
    /// Looks the name up, and checks the parameters, bans and approval.
    pub fn resolve(&self, catalogue: &dyn Catalogue) -> Result<Layer, StackError> {
        let Self { name, parameters } = self.clone();
        let (kind, hash, checked) = match (builtin::named(&name), catalogue.added(&name)) {
            // An added module comes first, so that a later release's new built-in takes over no one's name.
            (_, Some((hash, summary))) => {
                let known: Vec<&str> = summary.parameters.iter().map(String::as_str).collect();
                (summary.kind, Some(hash), parameters.allow_only(&known))
            }
            (Some(module), None) => (module.kind, None, module.with(&parameters).map(drop)),
            (None, None) => return Err(StackError::Unknown(name)),
        };
        checked.map_err(|cause| StackError::Parameters { module: name.clone(), cause })?;
        let layer = Layer { name, kind, hash, parameters };
        match hash {
            _ if catalogue.is_banned(&layer.id()) => Err(StackError::Banned(layer.name)),
            Some(hash) if catalogue.lacks_approval(&hash) => Err(StackError::Unapproved(layer.name)),
            _ => Ok(layer),
        }
    }
}

impl FromStr for ModuleRequest {
    type Err = StackError;

    fn from_str(text: &str) -> Result<Self, StackError> {
        let (name, parameters) = text.split_once(':').unwrap_or((text, ""));
        let name = name.trim().to_ascii_lowercase();
        let parameters = parameters.parse().map_err(|cause| StackError::Parameters { module: name.clone(), cause })?;
        Ok(Self { name, parameters })
    }
}

/// A stack as a person writes it: modules separated by commas.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StackRequest(Vec<ModuleRequest>);

impl StackRequest {
    /// Looks up every name, and adds a built-in cipher and a built-in authenticator where none is named. A cipher that
    /// is added gets padding before it.
    pub fn resolve(&self, catalogue: &dyn Catalogue) -> Result<Stack, StackError> {
        if self.0.len() > MAX_LAYERS {
            return Err(StackError::TooLong);
        }
        let mut layers = self.0.iter().map(|module| module.resolve(catalogue)).collect::<Result<Vec<_>, _>>()?;
        for kind in [Kind::Encryption, Kind::Authentication] {
            if !layers.iter().any(|layer| layer.is_built_in(kind)) {
                let candidates = builtin::ALL.iter().filter(|module| module.kind == kind);
                let default = (candidates.map(|module| Layer::built_in(module.name, kind)))
                    .find(|layer| !catalogue.is_banned(&layer.id()) && !layer.is_pairwise())
                    .ok_or(StackError::Unsealed)?;
                let index = layers.iter().rposition(|layer| layer.kind.stage() <= kind.stage());
                let (index, padding) = (index.map_or(0, |index| index + 1), Layer::default_padding());
                let is_named = layers.iter().any(|layer| layer.name == padding.name);
                let needs_padding = kind == Kind::Encryption && !is_named && !catalogue.is_banned(&padding.id());
                layers.splice(index..index, needs_padding.then_some(padding).into_iter().chain([default]));
            }
        }
        let doubles = |layer: &&Layer| catalogue.added(&layer.name).is_some_and(|(_, summary)| summary.doubles_size);
        if layers.iter().filter(doubles).count() > MAX_DOUBLINGS {
            return Err(StackError::TooMuchGrowth);
        }
        layers.try_into()
    }
}

impl FromStr for StackRequest {
    type Err = StackError;

    fn from_str(text: &str) -> Result<Self, StackError> {
        Parameters::split_outside_quotes(text, ',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

/// A domain with no added modules and no bans.
impl Catalogue for () {
    fn added(&self, _: &str) -> Option<(Digest, &ModuleSummary)> {
        None
    }

    fn is_banned(&self, _: &ModuleId) -> bool {
        false
    }

    fn lacks_approval(&self, _: &Digest) -> bool {
        true
    }
}
