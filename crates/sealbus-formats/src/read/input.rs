//! A reader that can be given bytes back.

use std::io::{self, BufRead, BufReader, Cursor, Read};

const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Input(io::Chain<Cursor<Vec<u8>>, BufReader<Box<dyn Read + Send>>>);

impl Input {
    pub(super) fn new(source: impl Read + Send + 'static) -> Self {
        Self(Cursor::default().chain(BufReader::with_capacity(BUFFER_BYTES, Box::new(source))))
    }

    /// These bytes will be read next.
    pub(super) fn unread(&mut self, mut bytes: Vec<u8>) {
        let (waiting, source) = std::mem::replace(self, Self::new(io::empty())).0.into_inner();
        bytes.extend_from_slice(&waiting.get_ref()[waiting.position() as usize..]);
        self.0 = Cursor::new(bytes).chain(source);
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.0.consume(amount);
    }
}
