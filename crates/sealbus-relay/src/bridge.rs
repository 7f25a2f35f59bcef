//! Serving another domain's relays from a stream that JetStream keeps.

use std::io;
use std::sync::Arc;

use sealbus_carrier::{CarrierSession, SessionState};
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, StreamId, ViewId};
use sealbus_proto::relay::Requester;
use sealbus_proto::wire::data::{RelayError, RelayFrame, Signal, SubscribeRequest};

use super::carried::CarriedStream;
use super::connection::{Connection, ConnectionError};
use super::service::Service;
use super::shaper::Priority;

impl Service {
    /// The carrier and the view that a route comes from, if this relay is its bridge.
    pub(super) fn bridged(&self, stream: StreamId, upstream: &[NodeId]) -> Option<(CarrierSession, ViewId)> {
        let snapshot = self.agent.snapshot();
        let bridge = snapshot.config.carried.get(stream)?.bridge.as_ref()?;
        let (_, view) = bridge.views.iter().find(|(head, _)| upstream == [*head])?;
        let state = Arc::new(SessionState::new(self.agent.clock().clone()));
        Some((CarrierSession::new(stream, bridge.via.clone(), state), *view))
    }

    /// Sends one view from the carrier, pruned as it would be from a log here.
    pub(super) async fn serve_bridged(
        &self,
        connection: &mut Connection,
        stream: &CarriedStream,
        (carrier, view): (CarrierSession, ViewId),
        start: SubscribeRequest,
    ) -> Result<(), ConnectionError> {
        let mut requester = Requester::new(connection.peer, &start);
        stream.machine.lock().check_requester(&mut requester, connection.now())?;
        let broken = |error: io::Error| {
            tracing::debug!("cannot read {} from its carrier: {error}", stream.name());
            RelayError::Broken { at: self.agent.identity().id }
        };
        let (answer, mut reader) = carrier.subscribe(view, false, &start).await.map_err(broken)?;
        let (mut frame, mut sent_to, mut priority) = (RelayFrame::Signal(answer), 0, Priority::Replay);
        loop {
            stream.machine.lock().check_requester(&mut requester, connection.now())?;
            let is_caught_up = frame == RelayFrame::Signal(Signal::CaughtUp);
            let wanted = match frame {
                RelayFrame::Batch { resume, end, batch } => {
                    sent_to = end;
                    let reduced = |batch: Batch| requester.demand().reduce(&batch, connection.now());
                    let pruned = Batch::decode(batch).ok().and_then(reduced);
                    pruned.map_or(RelayFrame::Signal(Signal::Idle { resume: None }), |batch| RelayFrame::Batch {
                        resume,
                        end,
                        batch,
                    })
                }
                other => other,
            };
            connection.send(&[wanted], priority).await?;
            if is_caught_up && !start.follow {
                return Ok(());
            }
            priority = if is_caught_up { Priority::Live } else { priority };
            if let Some(demand) = connection.poll_demand()? {
                requester.renew(demand)?;
                connection.signal(Signal::Adjusted { from: sent_to }).await?;
            }
            frame = reader.receive().await.map_err(broken)?;
        }
    }
}
