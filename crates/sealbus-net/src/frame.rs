//! Frames on a byte stream: a 32-bit big-endian length, then that many bytes.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The size from which a body is queued by reference. Smaller ones are copied.
const MIN_SHARED_BYTES: usize = 512;
/// The most buffers in one vectored write.
const MAX_SLICES: usize = 32;

/// A reader of length-prefixed frames.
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

    /// How many bytes of the next frame have arrived.
    pub fn partial(&self) -> usize {
        self.length_read + self.body.len()
    }

    /// Reads the next frame, of at most `limit` bytes. Safe to cancel.
    ///
    /// Each frame gets an allocation of its own size, so keeping one keeps nothing else.
    pub async fn read(&mut self, limit: usize) -> io::Result<Bytes> {
        while self.length_read < self.length.len() {
            self.length_read += nonzero(self.stream.read(&mut self.length[self.length_read..]).await?)?;
        }
        let length = u32::from_be_bytes(self.length) as usize;
        if length > limit {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end sent an oversized frame"));
        }
        self.body.reserve_exact(length - self.body.len());
        while self.body.len() < length {
            let missing = length - self.body.len();
            nonzero(self.stream.read_buf(&mut (&mut self.body).limit(missing)).await?)?;
        }
        self.length_read = 0;
        Ok(std::mem::take(&mut self.body).into())
    }
}

/// Turns a read of no bytes into an error.
fn nonzero(bytes_read: usize) -> io::Result<usize> {
    match bytes_read {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection")),
        _ => Ok(bytes_read),
    }
}

/// A buffered writer of length-prefixed frames.
#[derive(Debug)]
pub struct FrameWriter<W> {
    stream: W,
    /// The unsent bytes that come before those in `copied`.
    parts: VecDeque<Bytes>,
    copied: BytesMut,
    unsent: usize,
}

impl<W: AsyncWrite + Unpin> FrameWriter<W> {
    pub fn new(stream: W) -> Self {
        Self { stream, parts: VecDeque::new(), copied: BytesMut::new(), unsent: 0 }
    }

    /// Adds one frame, made of these parts, to the next `flush`.
    pub fn queue(&mut self, parts: &[&[u8]]) {
        self.begin_frame(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| self.copied.extend_from_slice(part));
    }

    /// Like `queue`, but a large body is not copied, so a thousand connections that send it hold it once.
    pub fn queue_shared(&mut self, head: &[u8], body: &Bytes) {
        if body.len() < MIN_SHARED_BYTES {
            return self.queue(&[head, body]);
        }
        self.begin_frame(head.len() + body.len());
        self.copied.extend_from_slice(head);
        self.parts.extend([self.copied.split().freeze(), body.clone()]);
    }

    fn begin_frame(&mut self, length: usize) {
        self.copied.put_u32(length as u32);
        self.unsent += size_of::<u32>() + length;
    }

    /// How many bytes are queued.
    pub fn unsent(&self) -> usize {
        self.unsent
    }

    /// Writes all that is queued. If this is cancelled, the writer must not be used again.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.flush_part(self.unsent()).await
    }

    /// Like `flush`, for the first `bytes` of what is unsent.
    pub async fn flush_part(&mut self, mut bytes: usize) -> io::Result<()> {
        self.parts.extend(Some(std::mem::take(&mut self.copied).freeze()).filter(|copied| !copied.is_empty()));
        while bytes > 0 {
            let (mut slices, mut room) = ([IoSlice::new(&[]); MAX_SLICES], bytes);
            for (slice, part) in slices.iter_mut().zip(&self.parts) {
                *slice = IoSlice::new(&part[..part.len().min(room)]);
                room -= slice.len();
            }
            match self.stream.write_vectored(&slices[..self.parts.len().min(MAX_SLICES)]).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => bytes -= self.advance(written),
            }
        }
        self.stream.flush().await
    }

    fn advance(&mut self, written: usize) -> usize {
        let mut left = written;
        while let Some(whole) = self.parts.pop_front_if(|part| part.len() <= left) {
            left -= whole.len();
        }
        self.parts.front_mut().into_iter().for_each(|part| part.advance(left));
        self.unsent -= written;
        written
    }

    /// Queues one frame and flushes.
    pub async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.queue(&[frame]);
        self.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn copied_and_shared_frames_arrive_whole_however_they_are_cut() {
        let (near, far) = tokio::io::duplex(777);
        let (mut writer, mut reader) = (FrameWriter::new(near), FrameReader::new(far));
        let bodies: Vec<Bytes> = (0..60_u8).map(|number| vec![number; usize::from(number % 7) * 300].into()).collect();
        let writing = async {
            for body in &bodies {
                writer.queue_shared(b"head", body);
                writer.flush_part(writer.unsent().min(101)).await.unwrap();
            }
            writer.flush().await.unwrap();
        };
        let reading = async {
            for body in &bodies {
                assert_eq!(reader.read(4096).await.unwrap(), [b"head", &body[..]].concat());
            }
        };
        tokio::join!(writing, reading);
        assert_eq!(writer.unsent(), 0);
    }
}
