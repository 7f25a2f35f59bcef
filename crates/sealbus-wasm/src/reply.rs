//! The decoder of a module's replies. It imports nothing, so that it can be fuzzed without building the sandbox.

/// A module's reply to one call, borrowed from its instance's memory. A rejection reads as the default.
#[derive(Default, PartialEq)]
pub(crate) struct Reply<'a> {
    pub(crate) verdict: bool,
    pub(crate) state: &'a [u8],
    pub(crate) data: &'a [u8],
    pub(crate) extra: &'a [u8],
}

pub(crate) fn decode(reply: &[u8]) -> Option<Reply<'_>> {
    let (verdict, mut rest) = reply.split_first().filter(|(verdict, _)| **verdict <= 1)?;
    let mut next = || {
        let (length, after) = rest.split_first_chunk()?;
        let field;
        (field, rest) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(field)
    };
    let reply = Reply { verdict: *verdict == 1, state: next()?, data: next()?, extra: next()? };
    rest.is_empty().then_some(reply)
}
