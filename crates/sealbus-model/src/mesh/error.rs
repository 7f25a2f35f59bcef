//! The error for an invalid `--index`, which both an attribute and its axis can give.

/// The most bytes of a string that can be matched by prefix or by suffix.
pub(super) const MAX_AFFIX_BYTES: u8 = 32;

/// The reason that text is not an indexed attribute.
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
