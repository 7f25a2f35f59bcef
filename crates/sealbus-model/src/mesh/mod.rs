//! What a mesh routes on and grants by: indexed attributes, the cell in which an event lies, and regions of cells.

mod attribute;
mod axis;
mod cell;
mod credential;
mod region;

use serde::{Deserialize, Serialize};

pub use attribute::{Attribute, AttributeError};
pub(crate) use attribute::{Kind, Subject};
pub(crate) use axis::Axis;
pub use cell::{Cell, OutsideIndex};
pub use credential::{Credential, MAX_CREDENTIALS};
pub(crate) use region::Bound;
pub use region::{Inexpressible, MAX_CANDIDATES, MAX_REGIONS, Region};

use crate::Scope;

pub const MAX_ATTRIBUTES: usize = 8;
pub const DEFAULT_DEPTH: u8 = 4;
pub const MAX_DEPTH: u8 = 8;

/// A stream's indexed attributes, in order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(Vec<Attribute>, u8)", into = "(Vec<Attribute>, u8)")]
pub struct Schema {
    pub(crate) attributes: Vec<Attribute>,
    /// How many levels of each attribute peers can route on, and so learn.
    depth: u8,
}

/// A hidden value in one of a capsule's slots.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    pub slot: usize,
    pub value: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SchemaError {
    #[error("a stream has at most {MAX_ATTRIBUTES} indexed attributes")]
    TooMany,
    #[error("{0} is indexed twice; only a string can be, and once each whole, by prefix and by suffix")]
    Repeated(String),
    #[error("the routing depth is from 1 to {MAX_DEPTH}")]
    Depth,
}

impl Schema {
    pub fn new(attributes: Vec<Attribute>, depth: u8) -> Result<Self, SchemaError> {
        if attributes.len() > MAX_ATTRIBUTES {
            return Err(SchemaError::TooMany);
        }
        for (place, attribute) in attributes.iter().enumerate() {
            if attributes[..place].iter().any(|earlier| earlier.clashes_with(attribute)) {
                return Err(SchemaError::Repeated(attribute.subject.to_string()));
            }
        }
        (1..=MAX_DEPTH).contains(&depth).then_some(Self { attributes, depth }).ok_or(SchemaError::Depth)
    }

    pub fn attributes(&self) -> &[Attribute] {
        &self.attributes
    }

    pub fn depth(&self) -> u8 {
        self.depth
    }

    pub fn slots(&self) -> usize {
        self.first_slot(self.attributes.len())
    }

    /// The attributes that a scope hides or disguises. Opening a capsule would show their cells all the same.
    pub fn hidden_by(&self, scope: &Scope) -> Vec<String> {
        let is_shown = |subject: &Subject| match subject {
            Subject::Field(path) => scope.shows_plainly(path.names()),
            Subject::Topic => scope.fields.as_ref().map_or(scope.pseudonyms.is_none(), |fields| fields.topic),
        };
        let subjects = self.attributes.iter().map(|attribute| &attribute.subject);
        let mut hidden: Vec<String> = subjects.filter(|subject| !is_shown(subject)).map(ToString::to_string).collect();
        hidden.dedup();
        hidden
    }

    fn first_slot(&self, attribute: usize) -> usize {
        self.attributes[..attribute].iter().map(|attribute| usize::from(attribute.kind.levels())).sum()
    }
}

impl Default for Schema {
    fn default() -> Self {
        Self { attributes: Vec::new(), depth: DEFAULT_DEPTH }
    }
}

impl TryFrom<(Vec<Attribute>, u8)> for Schema {
    type Error = SchemaError;

    fn try_from((attributes, depth): (Vec<Attribute>, u8)) -> Result<Self, SchemaError> {
        Self::new(attributes, depth)
    }
}

impl From<Schema> for (Vec<Attribute>, u8) {
    fn from(schema: Schema) -> Self {
        (schema.attributes, schema.depth)
    }
}
