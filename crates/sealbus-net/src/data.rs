//! The data link: frames over TLS, from a member or a relay to a relay, or between two peers of a mesh.

use std::io;
use std::time::Duration;

use sealbus_proto::wire;
use sealbus_proto::wire::data::{Down, MAX_FRAME_BYTES, Request, Signal};
use tokio::io::{ReadHalf, WriteHalf};

use crate::socket::{self, HANDSHAKE_TIMEOUT};
use crate::tls;
use crate::{FrameReader, FrameWriter};

/// A relay with nothing to send says so this often.
pub const IDLE_SIGNAL_INTERVAL: Duration = Duration::from_secs(2);
/// A relay that sends nothing for this long is given up on.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_PROGRESS_BYTES: usize = 256;
const SECOND_CHANCE: Duration = Duration::from_secs(1);

pub type Reader = FrameReader<ReadHalf<tls::Stream>>;
pub type Writer = FrameWriter<WriteHalf<tls::Stream>>;

pub fn split(stream: tls::Stream) -> (Reader, Writer) {
    let (read, write) = tokio::io::split(stream);
    (FrameReader::new(read), FrameWriter::new(write))
}

pub async fn request(
    mut reader: Reader,
    mut writer: Writer,
    request: &Request,
) -> io::Result<(Signal, Reader, Writer)> {
    socket::within(HANDSHAKE_TIMEOUT, async {
        writer.send(&wire::encode(request)).await?;
        match receive(&mut reader).await? {
            Down::Signal(answer) => Ok((answer, reader, writer)),
            Down::Batch { .. } | Down::Cell(_) => Err(io::ErrorKind::InvalidData.into()),
        }
    })
    .await
}

/// A relay's next frame.
pub async fn receive(reader: &mut Reader) -> io::Result<Down> {
    let silent = |_| Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has sent nothing for {RELAY_TIMEOUT:?}")));
    let frame = loop {
        let before = reader.partial();
        match tokio::time::timeout(RELAY_TIMEOUT - SECOND_CHANCE, reader.read(MAX_FRAME_BYTES)).await {
            Ok(frame) => break frame,
            // A large batch takes long on a narrow link.
            Err(_) if reader.partial() >= before + MIN_PROGRESS_BYTES => {}
            // It may be this process that was stopped, and its timers fire before its sockets are looked at.
            Err(_) => {
                break tokio::time::timeout(SECOND_CHANCE, reader.read(MAX_FRAME_BYTES)).await.unwrap_or_else(silent);
            }
        }
    };
    let frame = frame.map_err(|error| match error.kind() {
        // The TLS library's own wording for this sends the reader to its manual.
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "it closed the connection"),
        _ => error,
    })?;
    Down::decode(frame).map_err(io::Error::other)
}
