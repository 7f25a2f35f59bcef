//! SQL's three-valued logic.

/// A truth value: true, false, or unknown with its reason.
pub(crate) type Truth = Result<bool, UnknownCause>;

/// The reason that a test is neither true nor false. Where several reasons apply, the last listed is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnknownCause {
    /// The field is absent or null.
    Absent,
    /// The field is compared with the literal `NULL`.
    NullLiteral,
    /// Two values have types that do not compare.
    Types,
    NotBoolean,
    NotText,
    NotNumber,
    NotTime,
    /// The time is a whole day or month, or has no offset, and the literal lies within what it could mean.
    CoarseTime,
    /// Two arrays have more pairs of elements than the limit.
    TooManyPairs,
}

pub(crate) fn not(truth: Truth) -> Truth {
    truth.map(|truth| !truth)
}

/// SQL's `OR`: true if any is true, otherwise unknown if any is unknown.
pub(crate) fn any(truths: impl IntoIterator<Item = Truth>) -> Truth {
    let mut result = Ok(false);
    for truth in truths {
        match truth {
            Ok(true) => return truth,
            Ok(false) => {}
            Err(cause) => result = Err(result.err().map_or(cause, |earlier: UnknownCause| earlier.max(cause))),
        }
    }
    result
}

/// SQL's `AND`: false if any is false, otherwise unknown if any is unknown.
pub(crate) fn all(truths: impl IntoIterator<Item = Truth>) -> Truth {
    not(any(truths.into_iter().map(not)))
}
