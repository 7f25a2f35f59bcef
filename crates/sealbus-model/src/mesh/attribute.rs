//! One indexed attribute, as `--index` writes it.

use std::fmt;
use std::mem::discriminant;
use std::str::FromStr;

use super::Axis;
use crate::{Fields, Path};

/// Bytes of a string that can be matched by prefix or by suffix.
const MAX_AFFIX_BYTES: u8 = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribute {
    pub(crate) subject: Subject,
    pub(crate) kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Subject {
    Field(Path),
    Topic,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    Number(Axis),
    Text,
    Prefix(u8),
    Suffix(u8),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AttributeError {
    #[error(
        "write FIELD for a string, FIELD=prefix:4 or FIELD=suffix:4 for part of one, FIELD=-20..44/4 for a number \
         in cells 4 wide, or FIELD=int:0..100/1 for a whole number"
    )]
    Form,
    #[error("it must name one field, or $topic as a string; put a name with a comma, a dot or an = in double quotes")]
    Subject,
    #[error("a prefix or a suffix is 1 to {MAX_AFFIX_BYTES} bytes")]
    Affix,
    #[error("{0}")]
    Range(&'static str),
}

impl Attribute {
    pub fn name(&self) -> String {
        self.subject.to_string()
    }

    /// What a grant can say of it.
    pub fn describe_tests(&self) -> String {
        match &self.kind {
            Kind::Number(axis) if axis.is_whole => "comparisons with numbers that end at its cells' edges".into(),
            Kind::Number(_) => ">= and < with the numbers at its cells' edges".into(),
            Kind::Text => "= and IN with strings".into(),
            Kind::Prefix(bytes) => format!("LIKE 'start%' with up to {bytes} bytes, and = with fewer"),
            Kind::Suffix(bytes) => format!("LIKE '%end' with up to {bytes} bytes, and = with fewer"),
        }
    }

    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        let has_number = [self, other].iter().any(|one| matches!(one.kind, Kind::Number(_)));
        self.subject == other.subject && (has_number || discriminant(&self.kind) == discriminant(&other.kind))
    }
}

impl Kind {
    /// Each has a slot in every capsule.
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
            None => (text, Kind::Text),
            Some((name, kind)) => match kind.trim().split_once(':') {
                Some(("prefix", bytes)) => (name, Kind::Prefix(affix(bytes)?)),
                Some(("suffix", bytes)) => (name, Kind::Suffix(affix(bytes)?)),
                _ => (name, Kind::Number(kind.trim().parse()?)),
            },
        };
        let Fields { mut paths, topic, time } = name.parse().map_err(|_| AttributeError::Subject)?;
        let subject = match (paths.pop_first(), paths.is_empty() && !time, topic) {
            (Some(path), true, false) => Subject::Field(path),
            (None, true, true) if !matches!(kind, Kind::Number(_)) => Subject::Topic,
            _ => return Err(AttributeError::Subject),
        };
        Ok(Self { subject, kind })
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Number(axis) => write!(f, "{}={axis}", self.subject),
            Kind::Text => self.subject.fmt(f),
            Kind::Prefix(bytes) => write!(f, "{}=prefix:{bytes}", self.subject),
            Kind::Suffix(bytes) => write!(f, "{}=suffix:{bytes}", self.subject),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(path) => path.fmt(f),
            Self::Topic => f.write_str("$topic"),
        }
    }
}

serde_as_text!(Attribute);
