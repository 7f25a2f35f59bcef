//! The five kinds of module, and the stage at which each runs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The purpose of a module, which fixes its place in a stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Filtering,
    Obfuscation,
    Integrity,
    Encryption,
    Authentication,
}

/// The unit of data that a module works on, in the order in which a publisher handles them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Events,
    Chunks,
    Batches,
}

impl Kind {
    pub fn stage(self) -> Stage {
        match self {
            Self::Filtering => Stage::Events,
            Self::Obfuscation | Self::Integrity | Self::Encryption => Stage::Chunks,
            Self::Authentication => Stage::Batches,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Filtering => "filtering",
            Self::Obfuscation => "obfuscation",
            Self::Integrity => "integrity",
            Self::Encryption => "encryption",
            Self::Authentication => "authentication",
        })
    }
}
