//! The data link: frames over TLS, from a member or a relay to a relay, or between two peers of a mesh.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use sealbus_proto::wire;
use sealbus_proto::wire::data::{MAX_FRAME_BYTES, RelayFrame, Request, Signal};
use tokio::io::{ReadHalf, WriteHalf};

use crate::socket::{self, HANDSHAKE_TIMEOUT};
use crate::{FrameReader, FrameWriter, tls};

/// How often a relay with nothing to send says that it is alive.
pub const IDLE_SIGNAL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a relay may send nothing before its connection counts as dead.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);
/// How much of a frame must arrive within the timeout for the relay to count as alive.
const MIN_PROGRESS_BYTES: usize = 256;
/// The last part of `RELAY_TIMEOUT`, which is spent on a second read.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// The receiving half of a data link.
pub type Reader = FrameReader<ReadHalf<tls::Stream>>;
/// The sending half of a data link.
pub type Writer = FrameWriter<WriteHalf<tls::Stream>>;

/// Makes a data link of a TLS connection.
pub fn split(stream: tls::Stream) -> (Reader, Writer) {
    let (read, write) = tokio::io::split(stream);
    (FrameReader::new(read), FrameWriter::new(write))
}

/// Sends a link's opening request, and returns the relay's answer with the link.
pub async fn request(
    mut reader: Reader,
    mut writer: Writer,
    request: &Request,
) -> io::Result<(Signal, Reader, Writer)> {
    socket::within(HANDSHAKE_TIMEOUT, async {
        writer.send(&wire::encode(request)).await?;
        match receive(&mut reader).await? {
            RelayFrame::Signal(answer) => Ok((answer, reader, writer)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    })
    .await
}

/// Reads a relay's next frame. Fails if the relay stays silent for ten seconds.
pub async fn receive(reader: &mut Reader) -> io::Result<RelayFrame> {
    RelayFrame::decode(receive_bytes(reader).await?).map_err(io::Error::other)
}

/// Like [`receive`], without decoding. It returns the next frame and those that have come with it, up to about a MiB.
pub async fn receive_ready(reader: &mut Reader) -> io::Result<Vec<Bytes>> {
    let mut frames = vec![receive_bytes(reader).await?];
    let mut size = frames[0].len();
    while let Some(frame) =
        (size < 1 << 20 && frames.len() < 4096).then(|| reader.read(MAX_FRAME_BYTES).now_or_never()).flatten()
    {
        let frame = frame?;
        size += frame.len();
        frames.push(frame);
    }
    Ok(frames)
}

async fn receive_bytes(reader: &mut Reader) -> io::Result<Bytes> {
    let silent = |_| Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has sent nothing for {RELAY_TIMEOUT:?}")));
    let frame = loop {
        let before = reader.partial();
        match tokio::time::timeout(RELAY_TIMEOUT - RECHECK_TIMEOUT, reader.read(MAX_FRAME_BYTES)).await {
            Ok(frame) => break frame,
            // A large batch takes long on a narrow link.
            Err(_) if reader.partial() >= before + MIN_PROGRESS_BYTES => {}
            // This process may itself have been suspended. Its timers then fire before its sockets are polled.
            Err(_) => {
                break tokio::time::timeout(RECHECK_TIMEOUT, reader.read(MAX_FRAME_BYTES)).await.unwrap_or_else(silent);
            }
        }
    };
    frame.map_err(|error| match error.kind() {
        // The TLS library's own wording for this sends the reader to its manual.
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "it closed the connection"),
        _ => error,
    })
}
