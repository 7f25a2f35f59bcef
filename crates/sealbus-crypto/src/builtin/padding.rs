//! Length hiding: one marker byte, then zeros (ISO/IEC 7816-4).

use std::sync::Arc;

use crate::Secret;
use crate::module::{Failure, KeyedTransform, Module, Parameters, Transform};

const MARKER: u8 = 0x80;
const MAX_MULTIPLE: usize = 64 << 10;

/// The `pad` transform, which rounds a chunk's length up to a multiple.
#[derive(Clone, Copy)]
struct Padding {
    multiple: usize,
}

pub(super) fn make(parameters: &Parameters) -> Result<Module, String> {
    let multiple = (parameters.get("to").unwrap_or("256").parse().ok())
        .filter(|multiple| (2..=MAX_MULTIPLE).contains(multiple))
        .ok_or(format!("`to` is a number of bytes from 2 to {MAX_MULTIPLE}, as in pad:to=256"))?;
    Ok(Module::Transform(Arc::new(Padding { multiple })))
}

impl Transform for Padding {
    fn max_output(&self, length: usize) -> usize {
        (length + 1).next_multiple_of(self.multiple)
    }

    fn with_key(&self, _: &Secret) -> Box<dyn KeyedTransform> {
        Box::new(*self)
    }
}

impl KeyedTransform for Padding {
    fn forward(&mut self, _: u64, _: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        let padded = self.max_output(data.len());
        data.push(MARKER);
        data.resize(padded, 0);
        Ok(())
    }

    fn reverse(&mut self, _: u64, _: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        let last = data.iter().rposition(|byte| *byte != 0).filter(|last| data[*last] == MARKER);
        data.truncate(last.ok_or(Failure::NotAuthentic)?);
        Ok(())
    }
}
