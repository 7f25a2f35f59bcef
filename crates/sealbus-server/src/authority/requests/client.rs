//! The client's end of a request.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use sealbus_net::sys::connect_local;
use sealbus_net::{FrameReader, FrameWriter};
use sealbus_node::Home;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::limits::{HEARTBEAT_INTERVAL, MAX_REQUEST_BYTES, MAX_UNSENT_BYTES, SOCKET, TRANSFER_LIMIT};

/// How long a server has to offer to take a request. It then has as long to read it, and more for a large one.
const OFFER_LIMIT: Duration = Duration::from_secs(2);
/// How many heartbeats in a row a server may miss. They are counted, and not timed, so that a client which was itself
/// suspended does not blame the server.
const MAX_MISSED_HEARTBEATS: u32 = 15;

/// The replies to a request.
pub struct Replies(FrameReader<Box<dyn AsyncRead + Send + Unpin>>);

/// The way back to the server, for replies that ask for something.
pub struct Answers(FrameWriter<Box<dyn AsyncWrite + Send + Unpin>>);

/// Sends a request to the server that runs in `home`. After an error, it is certain that the request will never run.
pub async fn send_request(home: &Home, request: &[u8]) -> io::Result<(Replies, Answers)> {
    send_request_on(connect_local(home.path(), SOCKET).await?, request).await
}

/// The same, on a connection to a server.
pub async fn send_request_on(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    request: &[u8],
) -> io::Result<(Replies, Answers)> {
    if request.len() > MAX_REQUEST_BYTES {
        return Err(io::Error::other("the request is too large"));
    }
    let (reader, writer) = tokio::io::split(stream);
    let (mut replies, mut answers) =
        (Replies(FrameReader::new(Box::new(reader))), Answers(FrameWriter::new(Box::new(writer))));
    timeout(OFFER_LIMIT, replies.0.read(0)).await??;
    // A server runs only a whole frame, and sending succeeds as soon as the last byte is written.
    timeout(
        TRANSFER_LIMIT.min(OFFER_LIMIT + Duration::from_micros(request.len() as u64 * 10)),
        answers.0.send(request),
    )
    .await??;
    Ok((replies, answers))
}

/// Makes the server in `home` look at its store, if one runs there. This never waits for it.
pub(in crate::authority) async fn nudge(home: &Home) {
    let _ = connect_local(home.path(), SOCKET).await;
}

impl Replies {
    /// Waits for the next reply, for as long as the server shows that it is alive.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        let mut missed = 0;
        while missed < MAX_MISSED_HEARTBEATS {
            let arrived = self.0.partial();
            match timeout(HEARTBEAT_INTERVAL, self.0.read(MAX_UNSENT_BYTES)).await {
                Ok(Ok(heartbeat)) if heartbeat.is_empty() => missed = 0,
                Ok(reply) => return reply,
                Err(_) if self.0.partial() > arrived => missed = 0,
                Err(_) => missed += 1,
            }
        }
        let silence = HEARTBEAT_INTERVAL * MAX_MISSED_HEARTBEATS;
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("it was silent for {silence:?}")))
    }
}

impl Answers {
    /// Sends an answer. One is small and the server waits for it, so this never finds the socket full.
    pub async fn send(&mut self, answer: &[u8]) -> io::Result<()> {
        self.0.send(answer).await
    }
}
