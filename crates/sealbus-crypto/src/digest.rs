//! Hashing.

use aws_lc_rs::digest::{Context, SHA256};
use bytes::BufMut;
use sealbus_model::FixedBytes;

/// A 256-bit hash.
pub type Digest = FixedBytes<32>;

/// SHA-256 of the parts, concatenated. The caller must make the concatenation unambiguous.
pub fn digest(parts: &[&[u8]]) -> Digest {
    let (length, mut short) = (parts.iter().map(|part| part.len()).sum(), [0; 384]);
    // One call on the stack takes half the time of a context, which allocates. Each chunk needs several.
    let hash = if let Some(mut rest) = short.get_mut(..length) {
        parts.iter().for_each(|part| rest.put_slice(part));
        aws_lc_rs::digest::digest(&SHA256, &short[..length])
    } else {
        let mut context = Context::new(&SHA256);
        parts.iter().for_each(|part| context.update(part));
        context.finish()
    };
    FixedBytes(hash.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
}

/// BLAKE3, for chunks' bodies. Publisher, relay and subscriber each hash every byte, and SHA-256 would cost them more
/// than all their ciphers.
pub(crate) fn bulk_digest(data: &[u8]) -> Digest {
    FixedBytes(blake3::hash(data).into())
}
