//! One connection to a relay, and the requests that the relay's own log can answer.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::{NodeId, RunId, Time};
use sealbus_net::data::{self, IDLE_SIGNAL_INTERVAL, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::{Clock, HandshakePermit, blocking};
use sealbus_proto::relay::{Cursor, IngestError, Ingested};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Down, Intent, MAX_REQUEST_BYTES, RelayError, Request, Signal, Start};
use sealbus_proto::wire::demand::Demand;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::Service;
use super::carried::Carried;
use super::links::Link;
use super::shaper::Class;

/// A publisher sends a heartbeat every five seconds, so one that says nothing for this long has gone.
const PUBLISHER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub(super) enum Ended {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] RelayError),
}

pub(super) struct Connection {
    /// Or the member for which another domain's broker speaks.
    pub(super) peer: NodeId,
    /// If the peer is a neighbour.
    link: Option<Arc<Link>>,
    clock: Arc<Clock>,
    pub(super) reader: Reader,
    pub(super) writer: Writer,
}

impl Service {
    pub(crate) async fn serve(self: Arc<Self>, stream: TcpStream, permit: HandshakePermit) {
        let trust = self.trust.subscribe();
        let at_handshake = trust.borrow().clone();
        let Some(acceptor) = self.acceptor.lock().clone() else { return };
        let (stream, peer) = match within(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
            Ok(accepted) => accepted,
            Err(error) => return tracing::debug!("a handshake failed: {error}"),
        };
        let (reader, writer) = data::split(stream);
        if trust.borrow().still_vouches(&at_handshake, peer) {
            super::while_trusted(trust, peer, self.answer(peer, reader, writer, Some(permit))).await;
        }
    }

    /// Reads one request, and serves it.
    pub(super) async fn answer(
        self: &Arc<Self>,
        peer: NodeId,
        mut reader: Reader,
        writer: Writer,
        permit: Option<HandshakePermit>,
    ) {
        let Ok(frame) = within(HANDSHAKE_TIMEOUT, reader.read(MAX_REQUEST_BYTES)).await else { return };
        drop(permit);
        let (request, link) = match (wire::decode(&frame), self.link(peer)) {
            (Ok(Request::Link), Some(link)) => return drop(link.converse(reader, writer, false).await),
            (Ok(Request::Callback { token }), Some(link)) => return link.take_callback(token, reader, writer),
            (Ok(Request::Stream { stream, intent }), link) => (Ok((peer, stream, intent)), link),
            (Ok(Request::OnBehalf { member, stream, intent }), Some(link)) => {
                (self.check_proxy([peer, member], stream).map(|()| (member, stream, intent)), Some(link))
            }
            (Ok(_), None) => return tracing::debug!("{peer} is not a neighbour"),
            (Err(_), link) => (Err(RelayError::Malformed), link),
        };
        let member = request.as_ref().map_or(peer, |(member, ..)| *member);
        let mut connection = Connection { peer: member, link, clock: self.agent.clock().clone(), reader, writer };
        let ended = match request.map(|(_, id, intent)| (id, self.stream(id), intent)) {
            Ok((id, None, intent)) => self.fetch_for_member(&mut connection, id, intent).await,
            Ok((id, _, Intent::Match)) => self.match_for(&mut connection, peer, id).await,
            Ok((_, Some(stream), Intent::Publish)) => connection.ingest(&stream).await,
            Ok((_, Some(stream), Intent::Subscribe(start))) if start.upstream.is_empty() => {
                connection.deliver(stream, start).await
            }
            Ok((_, Some(stream), Intent::Subscribe(start))) => self.forward(&mut connection, &stream, start).await,
            Ok((_, Some(stream), Intent::ShowRun(run))) => connection.show_run(&stream, run).await,
            Err(refusal) => Err(refusal.into()),
        };
        if let Err(ended) = &ended {
            tracing::debug!("the connection of {peer} ended: {ended}");
        }
        if let Err(Ended::Refused(refusal)) = ended {
            let _ = within(HANDSHAKE_TIMEOUT, connection.refuse(refusal)).await;
        }
    }
}

impl Connection {
    async fn ingest(&mut self, stream: &Carried) -> Result<(), Ended> {
        let mut ingress = stream.machine.lock().accept_publisher(self.peer, self.now())?;
        self.signal(Signal::Publishing).await?;
        let (mut synced, mut drained) = (stream.synced.subscribe(), stream.drained.subscribe());
        let mut ticks = tokio::time::interval_at(Instant::now() + IDLE_SIGNAL_INTERVAL, IDLE_SIGNAL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut offered, mut heard_at, mut not_before) = (None, Instant::now(), None);
        loop {
            tokio::select! {
                frame = self.reader.read(MAX_BATCH_BYTES), if offered.is_none() => {
                    let batch = Batch::decode(frame?).map_err(|_| RelayError::Malformed)?;
                    // The table of runs needs these, and they are better found before the stream is locked.
                    batch.chunks().for_each(|chunk| _ = chunk.link());
                    offered = Some(batch);
                }
                _ = drained.changed(), if offered.is_some() => {}
                () = async { sleep_until(not_before.unwrap_or(heard_at)).await }, if not_before.is_some() => {}
                _ = synced.changed(), if ingress.is_owed() => {}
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
                        Ok(Ingested::Taken) => stream.announce(machine.secured() < machine.end().offset),
                        Ok(Ingested::NoRoom(batch)) => offered = Some(*batch),
                        Ok(Ingested::TooSoon(batch, wait)) => {
                            (offered, not_before) = (Some(*batch), Some(heard_at + wait))
                        }
                        Err(IngestError::Refused(refusal)) => return Err(refusal.into()),
                        Err(IngestError::Disk(error)) => {
                            tracing::error!("cannot write the log of {}: {error}", stream.name);
                            return Err(RelayError::Storage.into());
                        }
                    }
                }
                ingress.poll_acknowledgement(machine.secured())
            };
            if let Some(batch) = acknowledgement {
                // Subscribers are sent the batch first, since the publisher is not waiting for each answer.
                tokio::task::yield_now().await;
                self.signal(Signal::Acknowledged { batch }).await?;
            }
        }
    }

    async fn deliver(&mut self, stream: Arc<Carried>, start: Start) -> Result<(), Ended> {
        let mut news = stream.news.subscribe();
        let (cursor, accepted) = stream.machine.lock().accept_subscriber(self.peer, start, self.now())?;
        let mut place = Place { stream: stream.clone(), cursor };
        self.signal(accepted).await?;
        let mut sent_at = Instant::now();
        while !place.cursor.is_finished() {
            news.mark_unchanged();
            if let Some(demand) = self.poll_demand()? {
                self.signal(place.cursor.renew(demand)?).await?;
            }
            let class = match (place.cursor.is_replaying(), place.cursor.requester().is_reserved()) {
                (true, _) => Class::Replay,
                (false, true) => Class::Reserved,
                (false, false) => Class::Live,
            };
            let reading = stream.machine.lock().poll_reading(&mut place.cursor, self.now())?;
            stream.drained.send_replace(());
            let mut frames = match reading {
                Some(reading) if reading.may_block() => {
                    let frames;
                    (frames, place) = blocking(move || (place.cursor.advance(reading), place)).await;
                    frames?
                }
                Some(reading) => place.cursor.advance(reading)?,
                None => tokio::select! {
                    _ = news.changed() => continue,
                    demand = self.next_demand() => vec![Down::Signal(place.cursor.renew(demand?)?)],
                    () = sleep_until(sent_at + IDLE_SIGNAL_INTERVAL) => Vec::new(),
                },
            };
            if frames.is_empty() && sent_at.elapsed() >= IDLE_SIGNAL_INTERVAL {
                frames.push(Down::Signal(stream.machine.lock().idle_signal(&place.cursor)));
            }
            if frames.is_empty() {
                tokio::task::coop::consume_budget().await;
            } else {
                // No limit on this wait: a stopped subscriber costs only its buffers, and may come back.
                self.send(&frames, class).await?;
                sent_at = Instant::now();
            }
        }
        Ok(())
    }

    async fn show_run(&mut self, stream: &Carried, run: RunId) -> Result<(), Ended> {
        let mut synced = stream.synced.subscribe();
        stream.machine.lock().check_publisher(self.peer, self.now())?;
        let (evidence, offset) = stream.machine.lock().show_run(self.peer, run);
        while stream.machine.lock().secured() < offset {
            within(HANDSHAKE_TIMEOUT, async { synced.changed().await.map_err(io::Error::other) }).await?;
        }
        let batches = evidence.into_iter().map(|batch| Down::Batch { resume: 0, end: 0, batch });
        let frames: Vec<Down> = [Down::Signal(Signal::ShowingRun)]
            .into_iter()
            .chain(batches)
            .chain([Down::Signal(Signal::CaughtUp)])
            .collect();
        Ok(within(PUBLISHER_TIMEOUT, self.send(&frames, Class::Live)).await?)
    }

    /// Closing with data unread would reset the connection, and the refusal might never be seen.
    async fn refuse(&mut self, refusal: RelayError) -> io::Result<()> {
        self.signal(Signal::Refused(refusal)).await?;
        loop {
            self.reader.read(MAX_BATCH_BYTES).await?;
        }
    }

    /// Safe to cancel. Only a neighbour has anything more to say, so for a subscriber this is how its connection ends.
    pub(super) async fn next_demand(&mut self) -> io::Result<Demand> {
        let limit = if self.link.is_some() { MAX_REQUEST_BYTES } else { 0 };
        wire::decode(&self.reader.read(limit).await?).map_err(io::Error::other)
    }

    /// A busy stream never waits, and must still hear of a change.
    pub(super) fn poll_demand(&mut self) -> io::Result<Option<Demand>> {
        match std::pin::pin!(self.next_demand()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(demand) => demand.map(Some),
            Poll::Pending => Ok(None),
        }
    }

    pub(super) async fn signal(&mut self, signal: Signal) -> io::Result<()> {
        self.queue(&Down::Signal(signal));
        within(PUBLISHER_TIMEOUT, self.writer.flush()).await
    }

    pub(super) fn queue(&mut self, frame: &Down) {
        match (frame, frame.encode()) {
            (Down::Batch { batch, .. }, (head, _)) => self.writer.queue_shared(&head, batch),
            (_, (head, rest)) => self.writer.queue(&[&head, rest]),
        }
    }

    pub(super) async fn send(&mut self, frames: &[Down], class: Class) -> io::Result<()> {
        frames.iter().for_each(|frame| self.queue(frame));
        match self.link.as_ref().filter(|_| frames.iter().any(|frame| matches!(frame, Down::Batch { .. }))) {
            Some(link) => link.shaper.flush(&mut self.writer, class).await,
            None => self.writer.flush().await,
        }
    }

    pub(super) fn now(&self) -> Time {
        self.clock.now()
    }
}

/// A cursor that is given back however its connection ends.
struct Place {
    stream: Arc<Carried>,
    cursor: Cursor,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.stream.machine.lock().close_cursor(&self.cursor);
        self.stream.drained.send_replace(());
    }
}
