//! One indexed attribute, as `--index` writes it.

use std::fmt;
use std::mem::discriminant;
use std::str::FromStr;

use super::axis::Axis;
use super::error::{AttributeError, MAX_AFFIX_BYTES};
use crate::{Fields, Path};

/// A field, or the topic, that a mesh's stream is indexed by, and how its values are quantised.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribute {
    pub(super) subject: AttributeSubject,
    pub(super) kind: AttributeKind,
}

/// The part of an event that an attribute reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum AttributeSubject {
    Field(Path),
    Topic,
}

/// The way that an attribute's values are indexed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum AttributeKind {
    /// A number, indexed by its cell on an axis.
    Number(Axis),
    /// A string, indexed whole.
    Text,
    /// A string, indexed by this many bytes at its start.
    Prefix(u8),
    /// A string, indexed by this many bytes at its end.
    Suffix(u8),
}

impl Attribute {
    /// The field's path, or `$topic`.
    pub fn name(&self) -> String {
        self.subject.to_string()
    }

    /// The tests that a grant can make of this attribute, in words for a message.
    pub fn describe_tests(&self) -> String {
        match &self.kind {
            AttributeKind::Number(axis) if axis.is_whole => {
                "comparisons with numbers that end at its cells' edges".into()
            }
            AttributeKind::Number(_) => ">= and < with the numbers at its cells' edges".into(),
            AttributeKind::Text => "= and IN with strings".into(),
            AttributeKind::Prefix(bytes) => format!("LIKE 'start%' with up to {bytes} bytes, and = with fewer"),
            AttributeKind::Suffix(bytes) => format!("LIKE '%end' with up to {bytes} bytes, and = with fewer"),
        }
    }

    /// Whether a schema cannot have both: they have one subject, and are of the same kind or one is a number.
    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        let has_number = [self, other].iter().any(|one| matches!(one.kind, AttributeKind::Number(_)));
        self.subject == other.subject && (has_number || discriminant(&self.kind) == discriminant(&other.kind))
    }
}

impl AttributeKind {
    /// The depth of the attribute's tree of values. Each level has a slot in every capsule.
    pub(super) fn levels(&self) -> u8 {
        match self {
            Self::Number(axis) => axis.bits(),
            Self::Text => 1,
            Self::Prefix(bytes) | Self::Suffix(bytes) => *bytes,
        }
    }
}

impl FromStr for Attribute {
    type Err = AttributeError;

    fn from_str(text: &str) -> Result<Self, AttributeError> {
        let affix = |bytes: &str| {
            bytes.parse().ok().filter(|bytes| (1..=MAX_AFFIX_BYTES).contains(bytes)).ok_or(AttributeError::Affix)
        };
        let (name, kind) = match text.rsplit_once('=').filter(|(_, kind)| !kind.contains('"')) {
            None => (text, AttributeKind::Text),
            Some((name, kind)) => match kind.trim().split_once(':') {
                Some(("prefix", bytes)) => (name, AttributeKind::Prefix(affix(bytes)?)),
                Some(("suffix", bytes)) => (name, AttributeKind::Suffix(affix(bytes)?)),
                _ => (name, AttributeKind::Number(kind.trim().parse()?)),
            },
        };
        let Fields { mut paths, topic, time } = name.parse().map_err(|_| AttributeError::Subject)?;
        let subject = match (paths.pop_first(), paths.is_empty() && !time, topic) {
            (Some(path), true, false) => AttributeSubject::Field(path),
            (None, true, true) if !matches!(kind, AttributeKind::Number(_)) => AttributeSubject::Topic,
            _ => return Err(AttributeError::Subject),
        };
        Ok(Self { subject, kind })
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            AttributeKind::Number(axis) => write!(f, "{}={axis}", self.subject),
            AttributeKind::Text => self.subject.fmt(f),
            AttributeKind::Prefix(bytes) => write!(f, "{}=prefix:{bytes}", self.subject),
            AttributeKind::Suffix(bytes) => write!(f, "{}=suffix:{bytes}", self.subject),
        }
    }
}

impl fmt::Display for AttributeSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(path) => path.fmt(f),
            Self::Topic => f.write_str("$topic"),
        }
    }
}

serde_as_text!(Attribute);
