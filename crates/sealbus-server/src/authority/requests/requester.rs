//! The server's end of one request: a thread that runs it, and a task that does its I/O.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use sealbus_model::SignerId;
use sealbus_net::{FrameReader, FrameWriter};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use super::limits::{HEARTBEAT_INTERVAL, MAX_REQUEST_BYTES, MAX_UNSENT_BYTES, TRANSFER_LIMIT};
use crate::authority::handle::Authority;
use crate::authority::operator::OPERATOR;

/// How long a client has to answer. It may have thousands of files to sync first.
const ANSWER_LIMIT: Duration = Duration::from_secs(600);
const MAX_ANSWER_BYTES: usize = 64 << 10;
/// The stack of a request's thread. It is that of a main thread, on which a command runs when there is no server.
const STACK_BYTES: usize = 8 << 20;

/// The function that runs a request. It has a thread to itself, so it may compute for long, and a panic ends only it.
pub type RequestHandler = fn(Arc<Authority>, Bytes, Requester) -> LocalBoxFuture<'static, ()>;

/// A reply, with its share of `MAX_UNSENT_BYTES`. `None` for one that did not fit, which ends the connection.
type Queued = Option<(Bytes, OwnedSemaphorePermit)>;

/// The client that sent a request, as its handler sees it.
pub struct Requester {
    replies: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    answers: Mutex<mpsc::Receiver<Bytes>>,
}

impl Requester {
    /// Queues a reply, which must not be empty. This never waits, so a slow client holds up no lock.
    pub fn reply(&self, reply: Vec<u8>) {
        let room = u32::try_from(reply.len()).ok().and_then(|size| self.room.clone().try_acquire_many_owned(size).ok());
        let _ = self.replies.send(room.map(|room| (reply.into(), room)));
    }

    /// Sends a reply that asks for something, and waits for the answer. `None` if the client has gone, or is too slow.
    pub async fn ask(&self, question: Vec<u8>) -> Option<Bytes> {
        let mut answers = self.answers.lock().await;
        self.reply(question);
        let answer = timeout(ANSWER_LIMIT, answers.recv()).await;
        if answer.is_err() {
            // A late answer must not pass for that to another question.
            let _ = self.replies.send(None);
            answers.close();
        }
        answer.ok()?
    }

    /// Whether the connection has ended.
    pub fn is_gone(&self) -> bool {
        self.replies.is_closed()
    }
}

/// Takes one request from `stream`, and returns once it has run. It runs to its end even if the client goes, so that no
/// commit is cut short. Only dropping this future stops it.
pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite,
    operator: Option<SignerId>,
    authority: Arc<Authority>,
    handler: RequestHandler,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(stream);
    let (mut reader, mut writer) = (FrameReader::new(reader), FrameWriter::new(writer));
    writer.send(&[]).await?;
    let request = timeout(TRANSFER_LIMIT, reader.read(MAX_REQUEST_BYTES)).await??;

    let ((replies, queued), (answered, answers)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let requester = Requester { replies, room: Semaphore::new(MAX_UNSENT_BYTES).into(), answers: answers.into() };
    let ((mut running, ended), runtime) = (oneshot::channel::<()>(), Handle::current());
    std::thread::Builder::new().name("request".into()).stack_size(STACK_BYTES).spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                biased;
                () = running.closed() => {}
                () = OPERATOR.scope(operator, handler(authority, request, requester)) => {}
            }
        })
    })?;
    let outcome = tokio::select! {
        outcome = write_replies(writer, queued) => outcome,
        outcome = read_answers(reader, answered) => outcome,
    };
    let _ = ended.await;
    outcome
}

/// Sends replies and heartbeats, until the handler has ended.
async fn write_replies(
    mut writer: FrameWriter<impl AsyncWrite + Unpin>,
    mut queued: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    loop {
        let (frame, _room) = match timeout(HEARTBEAT_INTERVAL, queued.recv()).await {
            Ok(Some(Some((reply, room)))) => (reply, Some(room)),
            Ok(Some(None)) => return Err(io::Error::other("the client fell too far behind")),
            Ok(None) => return Ok(()),
            Err(_) => (Bytes::new(), None),
        };
        writer.queue_shared(&[], &frame);
        timeout(TRANSFER_LIMIT, writer.flush()).await??;
    }
}

/// Passes answers to the handler, until the client has gone.
async fn read_answers(
    mut reader: FrameReader<impl AsyncRead + Unpin>,
    answered: mpsc::Sender<Bytes>,
) -> io::Result<()> {
    loop {
        let answer = reader.read(MAX_ANSWER_BYTES).await?;
        answered.try_send(answer).map_err(|_| io::Error::other("the client answered what was not asked"))?;
    }
}
