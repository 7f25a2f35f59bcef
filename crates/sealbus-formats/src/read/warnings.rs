//! Warnings about input that was read in a way that its author may not have meant.

/// A guess about the input that may be wrong.
///
/// As with [`InputFault`](crate::InputFault), a guess that an option settles has a variant of its own, whose text names
/// no option.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InputWarning {
    #[error("line {line} is taken as the header, {doubt}")]
    DoubtfulHeader { line: u64, doubt: &'static str },
    #[error("line {line} is taken as a row, but looks like a header below a title")]
    RowLikeHeader { line: u64 },
    #[error("the header is split at {chosen:?}, but has another delimiter too")]
    SeveralDelimiters { chosen: char },
    /// The rows from `line` on may be units or the real header. The last is this many `rows` below the header.
    #[error("line {line} has text where later rows have numbers")]
    TextAboveNumbers { line: u64, rows: u64 },
    #[error("column {name:?} {warning}")]
    Column { name: String, warning: ColumnWarning },
    #[error("a time is a small number, and is read as seconds after the start of 1970")]
    SmallUnixTime,
    #[error("the first time could be a date and an hour, and is read as a Unix time")]
    UnixTimeLikeDate,
    #[error("the times in {field:?} have no offset, and are read as UTC")]
    AssumedUtc { field: String },
    #[error("the name of the time field {field:?} has another offset than the zone that was named, which is used")]
    ZoneOverridden { field: String },
    /// A warning that no option bears on.
    #[error("{0}")]
    Other(String),
}

/// A doubt about the numbers in a CSV column. Its text is worded to follow the column's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ColumnWarning {
    #[error("has both numbers and text")]
    Mixed,
    #[error("has numbers in a notation that is not certain, which stay text")]
    LeftAsText,
    #[error("has numbers such as 1.234, which are read with a decimal point")]
    TakenAsPoint,
    #[error("has numbers such as 1,234, which are read as thousands, since earlier ones had a decimal point")]
    TakenAsGrouped,
    #[error("has numbers such as 1,5, which are read with a decimal comma")]
    TakenAsComma,
}

/// The warnings that the caller has yet to take.
#[derive(Default)]
pub(super) struct Warnings {
    pending: Vec<InputWarning>,
    /// The kinds that [`Self::once`] has given.
    given: Vec<&'static str>,
}

impl Warnings {
    pub(super) fn add(&mut self, warning: InputWarning) {
        self.pending.push(warning);
    }

    /// Adds only the first warning of each `kind`, so that a long file does not bury the rest.
    pub(super) fn once(&mut self, kind: &'static str, warning: impl FnOnce() -> InputWarning) {
        if !self.given.contains(&kind) {
            self.given.push(kind);
            self.pending.push(warning());
        }
    }

    pub(super) fn take(&mut self) -> Vec<InputWarning> {
        std::mem::take(&mut self.pending)
    }
}
