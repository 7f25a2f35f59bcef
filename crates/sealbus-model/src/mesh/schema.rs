//! The list of attributes that a mesh's stream is indexed by.

use serde::{Deserialize, Serialize};

use super::attribute::Attribute;

/// The most indexed attributes of one stream.
pub const MAX_ATTRIBUTES: usize = 8;
/// The routing depth of a stream that names none.
pub const DEFAULT_DEPTH: u8 = 4;
/// The greatest routing depth.
pub const MAX_DEPTH: u8 = 8;

/// A stream's indexed attributes, in order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(Vec<Attribute>, u8)", into = "(Vec<Attribute>, u8)")]
pub struct Schema {
    pub(super) attributes: Vec<Attribute>,
    /// The routing depth: how many levels of each attribute peers can route on, and so learn.
    pub(super) depth: u8,
}

/// The reason that attributes and a depth do not make a schema.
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
        for (position, attribute) in attributes.iter().enumerate() {
            if attributes[..position].iter().any(|earlier| earlier.clashes_with(attribute)) {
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

    /// The number of slots in a capsule: one for each level of each attribute.
    pub fn slots(&self) -> usize {
        self.first_slot(self.attributes.len())
    }

    pub(super) fn first_slot(&self, attribute: usize) -> usize {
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
