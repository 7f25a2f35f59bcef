//! Reaching another domain's broker for one of this domain's members.
//!
//! A broker does this only for a member, and the other broker serves only its own domain's streams. So nothing travels
//! further than one link, and links can form no loop.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::task::Wake;

use parking_lot::Mutex;
use sealbus_model::{NodeId, StreamId};
use sealbus_net::blocking;
use sealbus_net::data::{self, Reader, Writer};
use sealbus_proto::broker::cells::{self, CellDecoder};
use sealbus_proto::broker::{Outbox, TransitSubscription};
use sealbus_proto::wire::broker::{BrokerRequest, MAX_MESSAGE_BYTES, Transit};
use sealbus_proto::wire::data::{Intent, MAX_FRAME_BYTES, RelayError, Request, Signal};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;

use super::broker_session;
use super::connection::{Connection, ConnectionError};
use super::service::Service;

impl Service {
    /// Passes a member's request on to the broker of the stream's own domain, for as long as the member may use it.
    pub(super) async fn fetch_for_member(
        &self,
        connection: &mut Connection,
        stream: StreamId,
        intent: Intent,
    ) -> Result<(), ConnectionError> {
        let (member, mut snapshots) = (connection.peer, self.agent.watch());
        let find = |snapshot: &Snapshot| transit_of(snapshot, stream, member).map(|one| (one.origin, one.shape));
        let (origin, shape) = find(&self.agent.snapshot()).ok_or(RelayError::NotCarried)?;
        let broken = RelayError::Broken { at: self.agent.identity().id };
        let serve = async {
            let asked = self.ask(origin, &Request::OnBehalf { member, stream, intent }).await;
            match asked.map_err(|_| broken)? {
                (Signal::Refused(refusal), ..) => Err(refusal.into()),
                (Signal::Matching, reader, writer) => {
                    let opening = broker_session::read_opening(connection).await?;
                    (opening.shape == shape).then_some(()).ok_or(RelayError::Changed)?;
                    let outbox = Outbox::new(shape);
                    let (relaying, opening) = TransitSubscription::open(opening, outbox.clone());
                    let relaying = Arc::new(Mutex::new(relaying));
                    let fetch = async {
                        let Err(_) = fetch(reader, writer, opening, &relaying, &outbox).await;
                        relaying.lock().handle_broken(broken);
                        std::future::pending().await
                    };
                    let take = |change| async { relaying.lock().handle_change(change) };
                    tokio::select! {
                        ended = broker_session::run_session(connection, &outbox, shape, take) => Ok(ended?),
                        () = fetch => Ok(()),
                    }
                }
                // What a publisher sends is sealed and signed from end to end, so it is copied as it is.
                (answer @ (Signal::Publishing | Signal::ShowingRun), mut reader, mut writer) => {
                    connection.signal(answer).await?;
                    let both = tokio::try_join!(
                        copy(&mut connection.reader, &mut writer),
                        copy(&mut reader, &mut connection.writer)
                    );
                    Ok(both.map(drop)?)
                }
                _ => Err(broken.into()),
            }
        };
        let withdrawn =
            async { drop(snapshots.wait_for(|new| new.as_deref().and_then(find) != Some((origin, shape))).await) };
        tokio::select! {
            ended = serve => ended,
            () = withdrawn => Ok(()),
        }
    }
}

fn transit_of(snapshot: &Snapshot, stream: StreamId, member: NodeId) -> Option<&Transit> {
    let mut all = snapshot.config.broker_assignment.as_ref()?.transits.iter();
    all.find(|transit| transit.stream == stream && transit.members.contains(&member))
}

/// A waker for when the member's outbox has room again.
#[derive(Default)]
struct RoomWaker(Notify);

impl Wake for RoomWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

async fn fetch(
    mut reader: Reader,
    mut writer: Writer,
    opening: BrokerRequest,
    relaying: &Arc<Mutex<TransitSubscription>>,
    outbox: &Outbox,
) -> io::Result<Infallible> {
    let shape = opening.shape;
    writer.send(&cells::encode_opening(opening)).await?;
    let (mut inbox, room, nothing) =
        (CellDecoder::new(MAX_MESSAGE_BYTES), Arc::new(RoomWaker::default()), Outbox::new(shape));
    outbox.set_filler(&room.clone().into());
    let receive = async {
        loop {
            while !outbox.has_room() {
                room.0.notified().await;
            }
            let (messages, relaying) =
                (inbox.handle(data::receive(&mut reader).await?).map_err(io::Error::other)?, relaying.clone());
            let handle = move || messages.into_iter().try_for_each(|message| relaying.lock().handle_message(message));
            blocking(handle).await.map_err(io::Error::other)?;
        }
    };
    tokio::select! {
        ended = receive => ended,
        ended = broker_session::send(&mut writer, &nothing, shape) => ended,
    }
}

async fn copy(reader: &mut Reader, writer: &mut Writer) -> io::Result<Infallible> {
    loop {
        writer.send(&reader.read(MAX_FRAME_BYTES).await?).await?;
    }
}
