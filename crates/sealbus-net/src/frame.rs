//! Frames on a byte stream: a 32-bit big-endian length, then that many bytes.

use std::io;

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A writer that once sent more than this gives the memory back.
const KEPT_BUFFER_BYTES: usize = 512 << 10;

#[derive(Debug)]
pub struct FrameReader<R> {
    stream: R,
    length: [u8; 4],
    length_read: usize,
    body: Vec<u8>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, length: [0; 4], length_read: 0, body: Vec::new() }
    }

    /// How much of the next frame has come.
    pub fn partial(&self) -> usize {
        self.length_read + self.body.len()
    }

    /// Safe to cancel. Each frame gets an allocation of its own size, so keeping one keeps nothing else.
    pub async fn read(&mut self, limit: usize) -> io::Result<Bytes> {
        while self.length_read < self.length.len() {
            self.length_read += some(self.stream.read(&mut self.length[self.length_read..]).await?)?;
        }
        let length = u32::from_be_bytes(self.length) as usize;
        if length > limit {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end sent an oversized frame"));
        }
        self.body.reserve_exact(length - self.body.len());
        while self.body.len() < length {
            let missing = length - self.body.len();
            some(self.stream.read_buf(&mut (&mut self.body).limit(missing)).await?)?;
        }
        self.length_read = 0;
        Ok(std::mem::take(&mut self.body).into())
    }
}

fn some(bytes_read: usize) -> io::Result<usize> {
    match bytes_read {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection")),
        _ => Ok(bytes_read),
    }
}

#[derive(Debug)]
pub struct FrameWriter<W> {
    stream: W,
    queued: Vec<u8>,
    /// How much of that has been written.
    written: usize,
}

impl<W: AsyncWrite + Unpin> FrameWriter<W> {
    pub fn new(stream: W) -> Self {
        Self { stream, queued: Vec::new(), written: 0 }
    }

    /// Adds one frame, made of these parts, to the next `flush`.
    pub fn queue(&mut self, parts: &[&[u8]]) {
        self.queued.put_u32(parts.iter().map(|part| part.len() as u32).sum());
        parts.iter().for_each(|part| self.queued.extend_from_slice(part));
    }

    pub fn unsent(&self) -> usize {
        self.queued.len() - self.written
    }

    /// If this is cancelled, the writer must not be used again.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.flush_part(self.unsent()).await
    }

    /// Like `flush`, for the first `bytes` of what is unsent.
    pub async fn flush_part(&mut self, bytes: usize) -> io::Result<()> {
        self.stream.write_all(&self.queued[self.written..self.written + bytes]).await?;
        self.written += bytes;
        if self.unsent() == 0 {
            self.written = 0;
            self.queued.clear();
            self.queued.shrink_to(KEPT_BUFFER_BYTES);
        }
        self.stream.flush().await
    }

    pub async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.queue(&[frame]);
        self.flush().await
    }
}
