//! A stack's loaded transforms, before they are given keys.

use std::sync::Arc;

use crate::Digest;
use crate::module::Transform;

/// The loaded transforms of a stack, in the order in which a publisher applies them.
#[derive(Clone)]
pub struct Transforms {
    /// The stack as text, without its filters. It is bound into the keys of a run.
    pub(crate) stack: String,
    pub(crate) stack_hash: Digest,
    pub(crate) modules: Vec<Arc<dyn Transform>>,
}

impl Transforms {
    /// The greatest length that they make of `length` bytes.
    pub fn max_output(&self, length: usize) -> usize {
        self.modules.iter().fold(length, |length, module| module.max_output(length))
    }
}
