//! A reader that can be given bytes back.

use std::io::{self, BufRead, BufReader, Read};

const BUFFER_BYTES: usize = 64 << 10;
/// Bytes that may be read again: at first, and for each new one. Malformed text could otherwise take quadratic time.
const FIRST_ALLOWANCE: usize = 16 << 20;
const ALLOWANCE_PER_BYTE: usize = 4;
const TOO_MALFORMED: &str =
    "too much of the input is malformed to go on; look for quotes or brackets that are not closed";

pub(super) struct Input {
    returned: Vec<u8>,
    returned_from: usize,
    /// `None` once it is spent.
    allowance: Option<usize>,
    source: BufReader<Box<dyn Read + Send>>,
}

impl Input {
    pub(super) fn new(source: impl Read + Send + 'static) -> Self {
        Self {
            returned: Vec::new(),
            returned_from: 0,
            allowance: Some(FIRST_ALLOWANCE),
            source: BufReader::with_capacity(BUFFER_BYTES, Box::new(source)),
        }
    }

    /// These bytes will be read next.
    pub(super) fn unread(&mut self, bytes: &[u8]) {
        self.allowance = self.allowance.and_then(|left| left.checked_sub(bytes.len()));
        match self.returned_from.checked_sub(bytes.len()) {
            Some(start) => {
                self.returned[start..self.returned_from].copy_from_slice(bytes);
                self.returned_from = start;
            }
            None => (self.returned, self.returned_from) = ([bytes, &self.returned[self.returned_from..]].concat(), 0),
        }
    }

    /// The next `count` bytes, or all that there are.
    pub(super) fn peek(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.take(count).read_to_end(&mut bytes)?;
        self.unread(&bytes);
        Ok(bytes)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.returned_from == self.returned.len() {
            return self.source.read(buffer);
        }
        (&self.returned[self.returned_from..]).read(buffer).inspect(|length| self.returned_from += length)
    }
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match &self.returned[self.returned_from..] {
            [] => self.source.fill_buf(),
            _ if self.allowance.is_none() => Err(io::Error::new(io::ErrorKind::InvalidData, TOO_MALFORMED)),
            returned => Ok(returned),
        }
    }

    fn consume(&mut self, amount: usize) {
        if self.returned_from < self.returned.len() {
            self.returned_from += amount
        } else {
            self.allowance = self.allowance.map(|left| left.saturating_add(ALLOWANCE_PER_BYTE * amount));
            self.source.consume(amount)
        }
    }
}
