//! One subscriber's connection to a broker. Nothing here is logged, or done sooner or later, because of a match.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sealbus_model::{NodeId, StreamId, TrafficShape};
use sealbus_net::data::{Reader, Writer};
use sealbus_net::socket::within;
use sealbus_net::{Pacer, blocking};
use sealbus_proto::broker::cells::{self, CellDecoder};
use sealbus_proto::broker::{Outbox, SubscriptionId};
use sealbus_proto::wire;
use sealbus_proto::wire::broker::{BrokerRequest, FilterChange, MAX_CHANGE_BYTES, MAX_MESSAGE_BYTES};
use sealbus_proto::wire::data::{MAX_FRAME_BYTES, RelayError, RelayFrame, Signal};

use super::broker_context::BrokerContext;
use super::connection::{Connection, ConnectionError};
use super::service::Service;

const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// A subscriber that has been refused has between one and two times this long to read why.
const REFUSAL_GRACE: Duration = Duration::from_secs(5);

impl Service {
    /// Serves a subscriber the events that match its filters. `peer` is the member, or the broker that acts for it.
    pub(super) async fn serve_matches(
        &self,
        connection: &mut Connection,
        peer: NodeId,
        stream: StreamId,
    ) -> Result<(), ConnectionError> {
        let (broker_policy, member) = (self.broker_policy(stream)?, connection.peer);
        let context =
            self.brokers.lock().get(&stream).map(|(context, _)| context.clone()).ok_or(RelayError::NotCarried)?;
        if !broker_policy.readers.contains_key(&member) {
            return Err(RelayError::Denied { policy: broker_policy.stream.policy }.into());
        }
        let opening = read_opening(connection).await?;
        let (shape, outbox) = (opening.shape, Outbox::new(opening.shape));
        outbox.set_filler(&context.clone().into());
        let guard = SessionGuard { id: context.subscriptions_made.fetch_add(1, Relaxed), context };
        let (id, own) = (guard.id, outbox.clone());
        let opened = guard
            .context
            .with_core(move |core, log, now| core.handle_opening(id, [peer, member], opening, own, log, now));
        opened.await.ok_or(RelayError::LeaseEnded)?;
        guard.context.has_work.notify_one();
        let context = guard.context.clone();
        let take = move |change| {
            let context = context.clone();
            async move { _ = context.with_core(move |core, log, _| core.handle_change(id, change, log)).await }
        };
        Ok(run_session(connection, &outbox, shape, take).await?)
    }
}

/// A guard that ends a subscription, however its connection ends.
struct SessionGuard {
    context: Arc<BrokerContext>,
    id: SubscriptionId,
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        let (context, id) = (self.context.clone(), self.id);
        tokio::spawn(async move { context.with_core(move |core, log, _| core.handle_closed(id, log)).await });
    }
}

/// Accepts the request, and reads the subscriber's first message.
pub(super) async fn read_opening(connection: &mut Connection) -> Result<BrokerRequest, ConnectionError> {
    connection.signal(Signal::Matching).await?;
    let frame = within(OPENING_TIMEOUT, connection.reader.read(MAX_MESSAGE_BYTES)).await?;
    Ok(blocking(|| cells::decode_opening(frame)).await.map_err(|_| RelayError::Malformed)?)
}

/// Sends what comes into `outbox`, and hands the subscriber's changes to `take`, until the connection ends.
pub(super) async fn run_session<F: Future<Output = ()>>(
    connection: &mut Connection,
    outbox: &Outbox,
    shape: Option<TrafficShape>,
    take: impl Fn(FilterChange) -> F,
) -> io::Result<()> {
    let refusal_grace = async {
        while !outbox.is_refused() {
            tokio::time::sleep(REFUSAL_GRACE).await;
        }
        tokio::time::sleep(REFUSAL_GRACE).await;
    };
    tokio::select! {
        Err(error) = send(&mut connection.writer, outbox, shape) => Err(error),
        Err(error) = read_changes(&mut connection.reader, take) => Err(error),
        () = refusal_grace => Ok(()),
    }
}

/// Sends what comes into `outbox`, at the pace of `shape`. There is no limit on the wait for a peer that has stopped
/// reading, since it costs only its outbox.
pub(super) async fn send(writer: &mut Writer, outbox: &Outbox, shape: Option<TrafficShape>) -> io::Result<Infallible> {
    let mut pacer = Pacer::new(outbox.clone(), shape);
    loop {
        writer.send(&pacer.next().await).await?;
    }
}

async fn read_changes<F: Future<Output = ()>>(
    reader: &mut Reader,
    take: impl Fn(FilterChange) -> F,
) -> io::Result<Infallible> {
    let mut inbox = CellDecoder::new(MAX_CHANGE_BYTES);
    loop {
        let messages = RelayFrame::decode(reader.read(MAX_FRAME_BYTES).await?).and_then(|frame| inbox.handle(frame));
        for message in messages.map_err(io::Error::other)? {
            take(blocking(move || wire::decode(&message)).await.map_err(io::Error::other)?).await;
        }
    }
}
