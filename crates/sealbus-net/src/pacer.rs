//! The timing of the frames between a broker and a subscriber.

use std::future::poll_fn;

use bytes::Bytes;
use sealbus_model::TrafficShape;
use sealbus_proto::broker::Outbox;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::data::IDLE_SIGNAL_INTERVAL;

/// A source of an outbox's frames: one on each tick if the connection is shaped, and otherwise as they come.
pub struct Pacer {
    outbox: Outbox,
    /// `None` if the connection is not shaped.
    ticks: Option<Interval>,
}

impl Pacer {
    pub fn new(outbox: Outbox, shape: Option<TrafficShape>) -> Self {
        let mut ticks =
            shape.map(|shape| tokio::time::interval_at(Instant::now() + shape.interval(), shape.interval()));
        ticks.iter_mut().for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Skip));
        Self { outbox, ticks }
    }

    /// Waits for the next frame, which the caller must send at once. An idle connection without a shape gets an empty
    /// frame now and then, to show that this end is alive.
    pub async fn next(&mut self) -> Bytes {
        let Some(ticks) = &mut self.ticks else {
            let _ =
                tokio::time::timeout(IDLE_SIGNAL_INTERVAL, poll_fn(|context| self.outbox.poll_waiting(context))).await;
            return self.outbox.take();
        };
        // The cell is made a tick ahead, since the time that making it takes would show whether it holds anything.
        let cell = self.outbox.take();
        ticks.tick().await;
        cell
    }
}
