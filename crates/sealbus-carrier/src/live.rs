//! Reading a carrier that keeps nothing, and the publishers' part in repairing what a reader missed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, ViewId};
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire;
use sealbus_proto::wire::carrier::Ask;
use sealbus_proto::wire::data::{Bookmark, Down, Signal, Start};
use tokio::time::Instant;

use crate::bus::Bus;
use crate::{CarrierSession, failure};

/// Publishers do not say when they have sent all, since a reader cannot know how many there are.
const ANSWERS_QUIET: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Reader {
    bus: Bus,
    answers: String,
    /// `None` once it has said so.
    caught_up_at: Option<Instant>,
}

impl Reader {
    pub(crate) async fn open(
        carrier_session: &CarrierSession,
        view: ViewId,
        asks: bool,
        start: &Start,
    ) -> io::Result<(Signal, Self)> {
        let token = FixedBytes(SystemEntropy.id());
        let live = start.follow.then_some(Topic::Batches { view: Some(view), signer: None, run: None });
        let topics: Vec<Topic> = live.into_iter().chain(asks.then_some(Topic::Answers(token))).collect();
        let bus = Bus::open(carrier_session, &topics).await?;
        if asks {
            let have = start.have.iter().map(|(_, run, batches)| (*run, *batches)).collect();
            let ask = Ask { token, asked_at: carrier_session.memory.clock.now(), view, since: start.since, have };
            bus.publish(carrier_session.wrapping.pack(Topic::Asks, &[wire::encode(&ask).into()]).map_err(failure)?)
                .await?;
        }
        let caught_up_at = Some(Instant::now() + if asks { ANSWERS_QUIET } else { Duration::ZERO });
        let start = Bookmark { log: FixedBytes([0; 16]), offset: 0 };
        let reader = Self { bus, answers: carrier_session.wrapping.name(Topic::Answers(token)), caught_up_at };
        Ok((Signal::Subscribed { start, from: 0, has_earlier: false }, reader))
    }

    pub(crate) async fn receive(&mut self) -> io::Result<Down> {
        let deadline = self.caught_up_at.unwrap_or_else(|| Instant::now() + IDLE_INTERVAL);
        let Ok(arrival) = tokio::time::timeout_at(deadline, self.bus.inbox.next()).await else {
            let signal = self.caught_up_at.take().map_or(Signal::Idle { resume: Some(0) }, |_| Signal::CaughtUp);
            return Ok(Down::Signal(signal));
        };
        let arrival = arrival?;
        if let Some(at) = self.caught_up_at.as_mut().filter(|_| *arrival.topic == self.answers) {
            *at = Instant::now() + ANSWERS_QUIET;
        }
        Ok(Down::Batch { resume: 0, end: 0, batch: arrival.part })
    }
}

/// Answers one ask at a time, until the connection fails.
pub(crate) async fn answer_asks(carrier_session: CarrierSession, bus: Arc<Bus>) {
    while let Ok(arrival) = bus.inbox.next().await {
        let Ok(ask) = wire::decode::<Ask>(&arrival.part) else { continue };
        let mut copies = carrier_session.memory.sent.lock().answer(&ask, carrier_session.memory.clock.now());
        // The limit may have been lowered since.
        copies.retain(|copy| copy.len() <= carrier_session.via.carrier.max_batch_bytes());
        // One at a time, so that new batches can go between them.
        for message in carrier_session.wrapping.pack(Topic::Answers(ask.token), &copies).unwrap_or_default() {
            if let Err(error) = bus.publish(vec![message]).await {
                return bus.inbox.health.fail(error);
            }
        }
    }
}
