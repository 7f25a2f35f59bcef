//! Reading lines of bounded length.

use std::io::{self, BufRead, Read};

use sealbus_model::limits::MAX_EVENT_BYTES;

#[derive(Default)]
pub(super) struct Lines {
    /// The rest of an oversized line is skipped only when the next is wanted, so that it is refused at once.
    is_mid_line: bool,
}

impl Lines {
    /// Reads one line, if there is one, without its ending. A line over the limit is cut short, but to a length that is still over it.
    pub(super) fn next(&mut self, input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
        if self.is_mid_line {
            input.skip_until(b'\n')?;
        }
        line.clear();
        if input.take(MAX_EVENT_BYTES as u64 + 2).read_until(b'\n', line)? == 0 {
            return Ok(false);
        }
        let is_whole = line.pop_if(|last| *last == b'\n').is_some();
        line.pop_if(|last| is_whole && *last == b'\r');
        self.is_mid_line = !is_whole && line.len() > MAX_EVENT_BYTES;
        Ok(true)
    }
}

/// Everything up to the end of the first line that is not blank. It waits for no byte beyond that.
pub(super) fn read_head(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut head, mut has_text) = (Vec::new(), false);
    for byte in input.take(MAX_EVENT_BYTES as u64).bytes() {
        let byte = byte?;
        head.push(byte);
        has_text |= !byte.is_ascii_whitespace();
        if has_text && matches!(byte, b'\n' | b'\r') {
            break;
        }
    }
    Ok(head)
}
