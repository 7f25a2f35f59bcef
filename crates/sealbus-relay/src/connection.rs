//! One connection to a relay, and the requests that the relay's own log can answer.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::{NodeId, RunId, Time};
use sealbus_net::Clock;
use sealbus_net::data::{IDLE_SIGNAL_INTERVAL, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_proto::relay::{Cursor, INGEST_WEIGHT, IngestError, Ingested};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{MAX_REQUEST_BYTES, RelayError, RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::demand::Demand;
use sealbus_proto::wire::policy::OFFER_DELAY;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::carried::CarriedStream;
use super::link::Link;
use super::shaper::Priority;
use super::turns::Share;

/// A publisher sends a heartbeat every five seconds, so one that says nothing for this long has gone.
const PUBLISHER_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a request to show a run waits for a log to be moved here. Its sender waits a little longer.
const MOVE_WAIT: Duration = Duration::from_secs(4);

/// Why a connection ended: it failed, or the relay refused it.
#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectionError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] RelayError),
}

/// An authenticated connection from a member or a neighbour, whose request has been read.
pub(super) struct Connection {
    /// The node at the other end, or the member for which another domain's broker acts.
    pub(super) peer: NodeId,
    /// The link to the peer, or `None` if it is not a neighbour.
    pub(super) link: Option<Arc<Link>>,
    pub(super) share: Share,
    /// The neighbour's label for the member whose replay this is.
    pub(super) label: Option<u64>,
    pub(super) clock: Arc<Clock>,
    pub(super) reader: Reader,
    pub(super) writer: Writer,
}

impl Connection {
    /// Stores a publisher's batches, and acknowledges each once it is safe.
    pub(super) async fn ingest(&mut self, stream: &CarriedStream) -> Result<(), ConnectionError> {
        let mut ingress = stream.machine.lock().accept_publisher(self.peer, self.now())?;
        let mut rights = stream.rights.subscribe();
        self.queue(&RelayFrame::Signal(Signal::Publishing));
        let (mut offered_policy, mut offer_at) = (self.offer_policy(stream).await?, None);
        let (mut synced, mut drained) = (stream.synced.subscribe(), stream.drained.subscribe());
        let mut ticks = tokio::time::interval_at(Instant::now() + IDLE_SIGNAL_INTERVAL, IDLE_SIGNAL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut offered, mut heard_at, mut not_before, mut refused) = (None, Instant::now(), None, None);
        loop {
            tokio::select! {
                frame = self.reader.read(MAX_BATCH_BYTES), if offered.is_none() && refused.is_none() => {
                    let frame = frame?;
                    offered = Some(self.share.run(INGEST_WEIGHT * frame.len(), async { decode(frame) }).await?);
                }
                _ = drained.changed(), if offered.is_some() => {}
                () = async { sleep_until(not_before.unwrap_or(heard_at)).await }, if not_before.is_some() => {}
                _ = synced.changed(), if ingress.is_owed() => {}
                _ = rights.changed(), if offer_at.is_none() => offer_at = Some(Instant::now() + OFFER_DELAY),
                () = async { sleep_until(offer_at.unwrap_or(heard_at)).await }, if offer_at.is_some() => {
                    offer_at = None;
                    if stream.machine.lock().policy_for(self.peer) != offered_policy {
                        offered_policy = self.offer_policy(stream).await?;
                    }
                }
                _ = ticks.tick() => {
                    stream.machine.lock().check_publisher(self.peer, self.now())?;
                    if heard_at.elapsed() >= PUBLISHER_TIMEOUT {
                        return Err(io::Error::from(io::ErrorKind::TimedOut).into());
                    }
                    self.signal(Signal::Idle { resume: None }).await?;
                }
            }
            let acknowledgement = {
                let mut machine = stream.machine.lock();
                if let Some(batch) = offered.take() {
                    (heard_at, not_before) = (Instant::now(), None);
                    match machine.ingest(&mut ingress, batch, self.now()) {
                        Ok(Ingested::Taken) => stream.announce(),
                        Ok(Ingested::NoRoom(batch)) => offered = Some(*batch),
                        Ok(Ingested::TooSoon(batch, wait)) => {
                            (offered, not_before) = (Some(*batch), Some(heard_at + wait))
                        }
                        // What was taken before is acknowledged first, so that the publisher knows where it stands.
                        Err(IngestError::Refused(refusal @ RelayError::DiskLow)) if ingress.is_owed() => {
                            refused = Some(refusal)
                        }
                        Err(IngestError::Refused(refusal)) => return Err(refusal.into()),
                        Err(error @ IngestError::Superseded) => return Err(io::Error::other(error).into()),
                    }
                }
                machine.poll_acknowledgement(&mut ingress)?
            };
            if ingress.poll_lacks_table() {
                self.signal(Signal::LacksTable).await?;
            }
            if let Some(batch) = acknowledgement {
                // Subscribers are sent the batch first, since the publisher is not waiting for each answer.
                tokio::task::yield_now().await;
                self.signal(Signal::Acknowledged { batch }).await?;
            }
            refused.filter(|_| !ingress.is_owed()).map_or(Ok(()), Err)?;
        }
    }

    /// Sends a publisher the newest policy, and returns its version.
    async fn offer_policy(&mut self, stream: &CarriedStream) -> Result<u64, ConnectionError> {
        let offer = stream.machine.lock().offer_for(self.peer, self.now())?;
        let version = offer.version;
        self.queue(&RelayFrame::Policy(offer.into()));
        Ok(within(PUBLISHER_TIMEOUT, self.writer.flush()).await.map(|()| version)?)
    }

    /// Sends a subscriber the log from `start`, and then what is appended, if it follows.
    pub(super) async fn deliver(
        &mut self,
        stream: Arc<CarriedStream>,
        start: SubscribeRequest,
    ) -> Result<(), ConnectionError> {
        let mut updates = stream.updates.subscribe();
        let (cursor, accepted) = stream.machine.lock().accept_subscriber(self.peer, start, self.now())?;
        let mut guard = CursorGuard { stream: stream.clone(), cursor };
        self.signal(accepted).await?;
        let mut sent_at = Instant::now();
        while !guard.cursor.is_finished() {
            updates.mark_unchanged();
            if let Some(demand) = self.poll_demand()? {
                self.signal(guard.cursor.renew(demand)?).await?;
            }
            let priority = match (guard.cursor.is_replaying(), guard.cursor.requester().is_reserved()) {
                (true, _) => Priority::Replay,
                (false, true) => Priority::Reserved,
                (false, false) => Priority::Live,
            };
            let reading = stream.machine.lock().poll_read(&mut guard.cursor, self.now())?;
            stream.drained.send_replace(());
            let mut frames = match reading {
                Some(reading) if reading.may_block() => {
                    let frames;
                    (frames, guard) = self.share.read(move || (guard.cursor.advance(reading), guard)).await;
                    frames?
                }
                Some(reading) => guard.cursor.advance(reading)?,
                None => tokio::select! {
                    _ = updates.changed() => continue,
                    demand = self.next_demand() => vec![RelayFrame::Signal(guard.cursor.renew(demand?)?)],
                    () = sleep_until(sent_at + IDLE_SIGNAL_INTERVAL) => Vec::new(),
                },
            };
            if frames.is_empty() && sent_at.elapsed() >= IDLE_SIGNAL_INTERVAL {
                frames.push(RelayFrame::Signal(stream.machine.lock().idle_signal(&guard.cursor)));
            }
            if frames.is_empty() {
                tokio::task::coop::consume_budget().await;
            } else {
                // No limit on this wait: a stopped subscriber costs only its buffers, and may come back.
                self.send(&frames, priority).await?;
                sent_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Sends a publisher the batches that show how far one of its runs got, once they are safe.
    pub(super) async fn show_run(&mut self, stream: &CarriedStream, run: RunId) -> Result<(), ConnectionError> {
        let mut synced = stream.synced.subscribe();
        stream.machine.lock().check_publisher(self.peer, self.now())?;
        let (round, asked_at) = (stream.machine.lock().round(), Instant::now());
        while !stream.machine.lock().may_show_run(round) {
            (asked_at.elapsed() < MOVE_WAIT).then_some(()).ok_or(RelayError::Moving)?;
            tokio::time::sleep(MOVE_WAIT / 64).await;
        }
        let (evidence, offset) = stream.machine.lock().show_run(self.peer, run);
        while stream.machine.lock().secured() < offset {
            within(HANDSHAKE_TIMEOUT, async { synced.changed().await.map_err(io::Error::other) }).await?;
        }
        let batches = evidence.into_iter().map(|batch| RelayFrame::Batch { resume: 0, end: 0, batch });
        let frames: Vec<RelayFrame> = [RelayFrame::Signal(Signal::ShowingRun)]
            .into_iter()
            .chain(batches)
            .chain([RelayFrame::Signal(Signal::CaughtUp)])
            .collect();
        Ok(within(PUBLISHER_TIMEOUT, self.send(&frames, Priority::Live)).await?)
    }

    /// Sends a refusal, and then reads until the peer closes. Closing with data unread would reset the connection, and
    /// the refusal might never be seen.
    pub(super) async fn refuse(&mut self, refusal: RelayError) -> io::Result<()> {
        self.signal(Signal::Refused(refusal)).await?;
        loop {
            self.reader.read(MAX_BATCH_BYTES).await?;
        }
    }

    /// Waits for a neighbour to change its demand. A member has nothing more to send, so for a member this returns only
    /// when the connection ends. It is safe to cancel.
    pub(super) async fn next_demand(&mut self) -> io::Result<Demand> {
        let limit = if self.link.is_some() { MAX_REQUEST_BYTES } else { 0 };
        wire::decode(&self.reader.read(limit).await?).map_err(io::Error::other)
    }

    /// Takes a new demand if one has come, without waiting. A busy stream never waits, and must still notice a change.
    pub(super) fn poll_demand(&mut self) -> io::Result<Option<Demand>> {
        match std::pin::pin!(self.next_demand()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(demand) => demand.map(Some),
            Poll::Pending => Ok(None),
        }
    }

    pub(super) async fn signal(&mut self, signal: Signal) -> io::Result<()> {
        self.queue(&RelayFrame::Signal(signal));
        within(PUBLISHER_TIMEOUT, self.writer.flush()).await
    }

    pub(super) fn queue(&mut self, frame: &RelayFrame) {
        match (frame, frame.encode()) {
            (RelayFrame::Batch { batch, .. }, (head, _)) => self.writer.queue_shared(&head, batch),
            (_, (head, rest)) => self.writer.queue(&[&head, rest]),
        }
    }

    /// Sends frames, within the peer's share. Batches for a neighbour go through the link's shaper too.
    pub(super) async fn send(&mut self, frames: &[RelayFrame], priority: Priority) -> io::Result<()> {
        frames.iter().for_each(|frame| self.queue(frame));
        let bytes = self.writer.unsent();
        match self.link.as_ref().filter(|_| frames.iter().any(|frame| matches!(frame, RelayFrame::Batch { .. }))) {
            Some(link) => link.shaper.flush(&mut self.writer, priority, self.label, Some(&self.share)).await,
            None => self.share.send(&mut self.writer, bytes).await,
        }
    }

    pub(super) fn now(&self) -> Time {
        self.clock.now()
    }
}

/// Decodes a publisher's batch. The relay needs its hashes, so this computes those with no lock held.
fn decode(frame: Bytes) -> Result<Batch, RelayError> {
    let batch = Batch::decode(frame).map_err(|_| RelayError::Malformed)?;
    batch.root();
    Ok(batch)
}

/// A cursor that is given back however its connection ends.
struct CursorGuard {
    stream: Arc<CarriedStream>,
    cursor: Cursor,
}

impl Drop for CursorGuard {
    fn drop(&mut self) {
        self.stream.machine.lock().close_cursor(&self.cursor);
        self.stream.drained.send_replace(());
    }
}
