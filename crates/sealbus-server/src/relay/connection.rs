//! One member's connection to a relay.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::{NodeId, RunId, Time};
use sealbus_net::data::{self, IDLE_SIGNAL_INTERVAL, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::{Clock, blocking};
use sealbus_proto::relay::{Cursor, IngestError, Ingested};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Down, Intent, MAX_REQUEST_BYTES, Refusal, Request, Signal, Start};
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior};

use super::Service;
use super::carried::Carried;
use crate::listener::HandshakePermit;

/// A publisher sends a heartbeat every five seconds, so one that says nothing for this long has gone.
const PUBLISHER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

struct Connection {
    member: NodeId,
    clock: Arc<Clock>,
    reader: Reader,
    writer: Writer,
}

impl Service {
    /// A connection lasts only as long as every root under which it might have been accepted.
    pub(crate) async fn serve(self: Arc<Self>, stream: TcpStream, permit: HandshakePermit) {
        let mut roots = self.roots.subscribe();
        let trusted = roots.borrow_and_update().clone();
        let distrusted =
            async { roots.wait_for(|roots| !trusted.iter().all(|root| roots.contains(root))).await.is_ok() };
        tokio::select! {
            () = self.converse(stream, permit) => {}
            true = distrusted => tracing::debug!("closed a connection that was made under the old root"),
        }
    }

    async fn converse(&self, stream: TcpStream, permit: HandshakePermit) {
        let (mut connection, request) = match within(HANDSHAKE_TIMEOUT, self.handshake(stream)).await {
            Ok(opened) => opened,
            Err(error) => return tracing::debug!("a handshake failed: {error}"),
        };
        drop(permit);
        let ended = match request
            .and_then(|request| Ok((self.stream(request.stream).ok_or(Refusal::NotCarried)?, request.intent)))
        {
            Ok((stream, Intent::Publish)) => connection.ingest(&stream).await,
            Ok((stream, Intent::Subscribe(start))) => connection.deliver(stream, start).await,
            Ok((stream, Intent::ShowRun(run))) => connection.show_run(&stream, run).await,
            Err(refusal) => Err(refusal.into()),
        };
        if let Err(ended) = &ended {
            tracing::debug!("the connection of {} ended: {ended}", connection.member);
        }
        if let Err(Ended::Refused(refusal)) = ended {
            let _ = within(HANDSHAKE_TIMEOUT, connection.refuse(refusal)).await;
        }
    }

    async fn handshake(&self, stream: TcpStream) -> io::Result<(Connection, Result<Request, Refusal>)> {
        let acceptor = self.acceptor.lock().clone().ok_or(io::ErrorKind::NotConnected)?;
        let (stream, member) = acceptor.accept(stream).await?;
        let (mut reader, writer) = data::split(stream);
        let request = wire::decode(&reader.read(MAX_REQUEST_BYTES).await?).map_err(|_| Refusal::Malformed);
        Ok((Connection { member, clock: self.agent.clock().clone(), reader, writer }, request))
    }
}

impl Connection {
    async fn ingest(&mut self, stream: &Carried) -> Result<(), Ended> {
        let mut ingress = stream.machine.lock().accept_publisher(self.member, self.now())?;
        self.signal(Signal::Publishing).await?;
        let (mut synced, mut drained) = (stream.synced.subscribe(), stream.drained.subscribe());
        let mut ticks = tokio::time::interval_at(Instant::now() + IDLE_SIGNAL_INTERVAL, IDLE_SIGNAL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut offered, mut heard_at) = (None, Instant::now());
        loop {
            tokio::select! {
                frame = self.reader.read(MAX_BATCH_BYTES), if offered.is_none() => {
                    offered = Some(Batch::decode(frame?).map_err(|_| Refusal::Malformed)?);
                }
                _ = drained.changed(), if offered.is_some() => {}
                _ = synced.changed(), if ingress.is_owed() => {}
                _ = ticks.tick() => {
                    stream.machine.lock().check_publisher(self.member, self.now())?;
                    if heard_at.elapsed() >= PUBLISHER_TIMEOUT {
                        return Err(io::Error::from(io::ErrorKind::TimedOut).into());
                    }
                    self.signal(Signal::Idle { resume: None }).await?;
                }
            }
            let acknowledgement = {
                let mut machine = stream.machine.lock();
                if let Some(batch) = offered.take() {
                    heard_at = Instant::now();
                    match machine.ingest(&mut ingress, batch, self.now()) {
                        Ok(Ingested::Taken) => stream.news.send_replace(()),
                        Ok(Ingested::NoRoom(batch)) => offered = Some(*batch),
                        Err(IngestError::Refused(refusal)) => return Err(refusal.into()),
                        Err(IngestError::Disk(error)) => {
                            tracing::error!("cannot write the log of {}: {error}", stream.name);
                            return Err(Refusal::Storage.into());
                        }
                    }
                }
                ingress.poll_acknowledgement(machine.secured())
            };
            if let Some(batch) = acknowledgement {
                self.signal(Signal::Acknowledged { batch }).await?;
            }
        }
    }

    async fn deliver(&mut self, stream: Arc<Carried>, start: Start) -> Result<(), Ended> {
        let mut news = stream.news.subscribe();
        let (cursor, accepted) = stream.machine.lock().accept_subscriber(self.member, start, self.now())?;
        let mut place = Place { stream: stream.clone(), cursor };
        self.signal(accepted).await?;
        let mut sent_at = Instant::now();
        while !place.cursor.is_finished() {
            news.mark_unchanged();
            let reading = stream.machine.lock().poll_reading(&place.cursor, self.now())?;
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
                    // A subscriber has nothing more to say, so anything from it is the end.
                    _ = self.reader.read(0) => return Ok(()),
                    () = tokio::time::sleep_until(sent_at + IDLE_SIGNAL_INTERVAL) => Vec::new(),
                },
            };
            if frames.is_empty() && sent_at.elapsed() >= IDLE_SIGNAL_INTERVAL {
                frames.push(Down::Signal(stream.machine.lock().idle_signal(&place.cursor)));
            }
            if frames.is_empty() {
                tokio::task::coop::consume_budget().await;
            } else {
                // No limit on this wait: a stopped subscriber costs only its buffers, and may come back.
                self.send(&frames).await?;
                sent_at = Instant::now();
            }
        }
        Ok(())
    }

    async fn show_run(&mut self, stream: &Carried, run: RunId) -> Result<(), Ended> {
        let mut synced = stream.synced.subscribe();
        stream.machine.lock().check_publisher(self.member, self.now())?;
        let (evidence, offset) = stream.machine.lock().show_run(self.member, run);
        while stream.machine.lock().secured() < offset {
            within(HANDSHAKE_TIMEOUT, async { synced.changed().await.map_err(io::Error::other) }).await?;
        }
        let batches = evidence.into_iter().map(|batch| Down::Batch { resume: 0, batch });
        let frames: Vec<Down> = [Down::Signal(Signal::ShowingRun)]
            .into_iter()
            .chain(batches)
            .chain([Down::Signal(Signal::CaughtUp)])
            .collect();
        Ok(within(PUBLISHER_TIMEOUT, self.send(&frames)).await?)
    }

    /// Closing with data unread would reset the connection, and the refusal might never be seen.
    async fn refuse(&mut self, refusal: Refusal) -> io::Result<()> {
        self.signal(Signal::Refused(refusal)).await?;
        loop {
            self.reader.read(MAX_BATCH_BYTES).await?;
        }
    }

    async fn signal(&mut self, signal: Signal) -> io::Result<()> {
        within(PUBLISHER_TIMEOUT, self.send(&[Down::Signal(signal)])).await
    }

    async fn send(&mut self, frames: &[Down]) -> io::Result<()> {
        frames.iter().map(Down::encode).for_each(|(head, batch)| self.writer.queue(&[&head, batch]));
        self.writer.flush().await
    }

    fn now(&self) -> Time {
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
