//! Reading a capture of C37.118 frames.

use std::io::BufRead;

use sealbus_model::phasor::Frame;

use super::error::ReadError;
use crate::c37118::{Damage, DamageCause, Decoded, Decoder};

/// A reader of the data frames in a capture.
#[derive(Default)]
pub(super) struct FrameReader {
    decoder: Decoder,
    has_ended: bool,
    /// Whether any bytes were read. It is cleared at the end, so that a capture with no configuration is reported once.
    has_input: bool,
    has_config: bool,
}

impl FrameReader {
    /// Reads the next data frame. `None` at the end of the input.
    pub(super) fn next(&mut self, input: &mut impl BufRead) -> Result<Option<Frame>, ReadError> {
        loop {
            match self.decoder.poll() {
                Some(Decoded::Data(frame)) => return Ok(Some(frame)),
                Some(Decoded::Damage(Damage { cause: cause @ DamageCause::Version3, .. })) if !self.has_config => {
                    self.has_input = false;
                    return Err(ReadError::Unusable(format!("it begins with {cause}").into()));
                }
                Some(Decoded::Damage(damage) | Decoded::Unconfigured(_, damage)) => {
                    return Err(ReadError::Damaged(damage));
                }
                Some(Decoded::Config(_)) => self.has_config = true,
                Some(Decoded::Command(..)) => {}
                None if self.has_ended && std::mem::take(&mut self.has_input) && !self.has_config => {
                    return Err(ReadError::Unusable(
                        "it holds no sound CFG-2 or CFG-3 frame, without which no C37.118 data can be read".into(),
                    ));
                }
                None if self.has_ended => return Ok(None),
                None => {
                    let bytes = input.fill_buf()?;
                    let count = bytes.len();
                    self.decoder.push(bytes);
                    input.consume(count);
                    self.has_input |= count > 0;
                    self.has_ended = count == 0;
                    self.has_ended.then(|| self.decoder.mark_end());
                }
            }
        }
    }
}
