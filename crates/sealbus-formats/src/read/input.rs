//! A reader into which bytes can be pushed back.

use std::io::{self, BufRead, BufReader, Read};

const BUFFER_BYTES: usize = 64 << 10;
/// How many bytes may be pushed back at first. Each new byte adds `BUDGET_PER_BYTE`. Without such a budget, malformed
/// text could take quadratic time.
const INITIAL_BUDGET: usize = 16 << 20;
const BUDGET_PER_BYTE: usize = 4;
const TOO_MALFORMED: &str =
    "too much of the input is malformed to go on; look for quotes or brackets that are not closed";

/// A buffered reader into which bytes can be pushed back, to be read again.
pub(super) struct PushbackReader {
    /// The bytes that were pushed back. Those from `returned_from` on have yet to be read.
    returned: Vec<u8>,
    returned_from: usize,
    /// How many more bytes may be pushed back. `None` once that has been exceeded.
    budget: Option<usize>,
    source: BufReader<Box<dyn Read + Send>>,
}

impl PushbackReader {
    pub(super) fn new(source: impl Read + Send + 'static) -> Self {
        Self {
            returned: Vec::new(),
            returned_from: 0,
            budget: Some(INITIAL_BUDGET),
            source: BufReader::with_capacity(BUFFER_BYTES, Box::new(source)),
        }
    }

    /// Pushes bytes back, so that they are read next.
    pub(super) fn unread(&mut self, bytes: &[u8]) {
        self.budget = self.budget.and_then(|left| left.checked_sub(bytes.len()));
        match self.returned_from.checked_sub(bytes.len()) {
            Some(start) => {
                self.returned[start..self.returned_from].copy_from_slice(bytes);
                self.returned_from = start;
            }
            None => (self.returned, self.returned_from) = ([bytes, &self.returned[self.returned_from..]].concat(), 0),
        }
    }

    /// Returns the next `count` bytes, or all that there are, without consuming them.
    pub(super) fn peek(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.take(count).read_to_end(&mut bytes)?;
        self.unread(&bytes);
        Ok(bytes)
    }
}

impl Read for PushbackReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.returned_from == self.returned.len() {
            return self.source.read(buffer);
        }
        (&self.returned[self.returned_from..]).read(buffer).inspect(|length| self.returned_from += length)
    }
}

impl BufRead for PushbackReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match &self.returned[self.returned_from..] {
            [] => self.source.fill_buf(),
            _ if self.budget.is_none() => Err(io::Error::new(io::ErrorKind::InvalidData, TOO_MALFORMED)),
            returned => Ok(returned),
        }
    }

    fn consume(&mut self, amount: usize) {
        if self.returned_from < self.returned.len() {
            self.returned_from += amount
        } else {
            self.budget = self.budget.map(|left| left.saturating_add(BUDGET_PER_BYTE * amount));
            self.source.consume(amount)
        }
    }
}
