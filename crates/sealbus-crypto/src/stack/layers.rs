//! A stack as it is recorded and sent, and the rules that every stack obeys.

use std::fmt;

use sealbus_model::check_label;
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::builtin::pairwise;
use crate::module::{Kind, ModuleId, Parameters, Stage};

pub const MAX_LAYERS: usize = 10;
/// The most authenticators in a stack. Their proofs must fit in a batch beside the largest chunk.
const MAX_AUTHENTICATORS: usize = 3;

/// One module in a stack, or on a link.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layer {
    #[serde(deserialize_with = "label")]
    pub name: String,
    pub kind: Kind,
    /// The hash of an added module's package, or `None` for a built-in module.
    pub hash: Option<Digest>,
    pub parameters: Parameters,
}

impl Layer {
    pub fn built_in(name: &str, kind: Kind) -> Self {
        Self { name: name.into(), kind, hash: None, parameters: Parameters::default() }
    }

    /// A stream's cipher unless another is named, and a link's first module.
    pub fn default_cipher() -> Self {
        Self::built_in("aes-256-gcm", Kind::Encryption)
    }

    /// The padding that hides the exact size of events, unless a stack names its own cipher.
    pub(super) fn default_padding() -> Self {
        Self::built_in("pad", Kind::Obfuscation)
    }

    pub fn id(&self) -> ModuleId {
        self.hash.map_or_else(|| ModuleId::BuiltIn(self.name.clone()), ModuleId::Added)
    }

    pub fn is_pairwise(&self) -> bool {
        self.hash.is_none() && self.name == pairwise::NAME
    }

    pub(super) fn is_built_in(&self, kind: Kind) -> bool {
        self.hash.is_none() && self.kind == kind
    }
}

/// Writes the name and the parameters. With `{:#}`, an added module's hash follows its name, and that form is bound
/// into keys.
impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(hash) = self.hash.filter(|_| f.alternate()) {
            write!(f, "@{hash}")?;
        }
        self.parameters.iter().try_for_each(|(name, value)| write!(f, ":{name}={value}"))
    }
}

/// Decodes a module's name, and refuses one that is not a valid label.
fn label<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    check_label("module", &name).map(|()| name.clone()).map_err(serde::de::Error::custom)
}

/// A stream's modules, in order: filters, then transforms of which the last is a built-in cipher, then authenticators
/// of which one is built in. Decoding checks those rules too, so no authority can give a node a weaker stack.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Layer>")]
pub struct Stack(Vec<Layer>);

impl Stack {
    pub fn layers(&self) -> &[Layer] {
        &self.0
    }

    /// The first module that is not built in.
    pub fn first_added(&self) -> Option<&Layer> {
        self.0.iter().find(|layer| layer.hash.is_some())
    }

    pub fn is_pairwise(&self) -> bool {
        self.0.iter().any(Layer::is_pairwise)
    }

    pub fn is_padded(&self) -> bool {
        self.0.iter().any(|layer| layer.id() == Layer::default_padding().id())
    }

    /// The stack as a subscriber is told it. Filters are left out, since their parameters may name hidden fields.
    pub fn without_filters(&self) -> Self {
        Self(self.0.iter().filter(|layer| layer.kind != Kind::Filtering).cloned().collect())
    }

    /// The layers that run at `stage`.
    pub fn at(&self, stage: Stage) -> impl Iterator<Item = &Layer> {
        self.0.iter().filter(move |layer| layer.kind.stage() == stage)
    }
}

impl Default for Stack {
    fn default() -> Self {
        Self(vec![Layer::default_padding(), Layer::default_cipher(), Layer::built_in("ed25519", Kind::Authentication)])
    }
}

impl TryFrom<Vec<Layer>> for Stack {
    type Error = StackError;

    fn try_from(layers: Vec<Layer>) -> Result<Self, StackError> {
        let stack = Self(layers);
        if stack.0.len() > MAX_LAYERS || stack.at(Stage::Batches).count() > MAX_AUTHENTICATORS {
            return Err(StackError::TooLong);
        }
        for (index, layer) in stack.0.iter().enumerate() {
            let earlier = &stack.0[..index];
            // One filter may serve twice, with different parameters.
            let is_same = |other: &Layer| other == layer || (other.name == layer.name && layer.kind != Kind::Filtering);
            if earlier.iter().any(is_same) {
                return Err(StackError::Repeated(layer.name.clone()));
            }
            if let Some(later) = earlier.iter().find(|other| other.kind.stage() > layer.kind.stage()) {
                return Err(StackError::order(layer, later));
            }
        }
        let cipher = stack.at(Stage::Chunks).filter(|layer| layer.is_built_in(Kind::Encryption)).last();
        let is_signed = stack.0.iter().any(|layer| layer.is_built_in(Kind::Authentication));
        match (cipher, stack.at(Stage::Chunks).last()) {
            (Some(cipher), Some(last)) if cipher != last => Err(StackError::order(last, cipher)),
            (Some(_), _) if is_signed => Ok(stack),
            _ => Err(StackError::Unsealed),
        }
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |layer: &Layer| if f.alternate() { format!("{layer:#}") } else { layer.to_string() };
        f.pad(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The reason why a stack is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StackError {
    #[error("there is no module {0:?}")]
    Unknown(String),
    #[error("the module {0} is banned in this domain")]
    Banned(String),
    #[error("the module {0} has not been approved with the domain's present key")]
    Unapproved(String),
    #[error("the module {0} is named twice")]
    Repeated(String),
    #[error("{module} ({kind}) must come before {later} ({later_kind})")]
    Order { module: String, kind: Kind, later: String, later_kind: Kind },
    #[error("wrong parameters for {module}: {cause}")]
    Parameters { module: String, cause: String },
    #[error("a stack has at most {MAX_LAYERS} modules, of which {MAX_AUTHENTICATORS} may authenticate")]
    TooLong,
    #[error("a stack has at most two modules that double the size of the data")]
    TooMuchGrowth,
    #[error("a stack needs a built-in cipher and a built-in authenticator that are not banned")]
    Unsealed,
}

impl StackError {
    fn order(layer: &Layer, later: &Layer) -> Self {
        Self::Order { module: layer.name.clone(), kind: layer.kind, later: later.name.clone(), later_kind: later.kind }
    }
}
