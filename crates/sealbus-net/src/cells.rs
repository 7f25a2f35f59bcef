//! When the frames of an outbox are sent.

use std::future::poll_fn;

use bytes::Bytes;
use sealbus_model::Shape;
use sealbus_proto::broker::Outbox;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::data::IDLE_SIGNAL_INTERVAL;

pub struct Pacer {
    outbox: Outbox,
    ticks: Option<Interval>,
}

impl Pacer {
    pub fn new(outbox: Outbox, shape: Option<Shape>) -> Self {
        let mut ticks =
            shape.map(|shape| tokio::time::interval_at(Instant::now() + shape.interval(), shape.interval()));
        ticks.iter_mut().for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Skip));
        Self { outbox, ticks }
    }

    /// Send it at once, and call this again. Without a shape, an empty frame now and then shows that this end is alive.
    pub async fn next(&mut self) -> Bytes {
        let Some(ticks) = &mut self.ticks else {
            let _ =
                tokio::time::timeout(IDLE_SIGNAL_INTERVAL, poll_fn(|context| self.outbox.poll_waiting(context))).await;
            return self.outbox.take();
        };
        // It is made a tick ahead, since the time that making it takes would show whether it holds anything.
        let cell = self.outbox.take();
        ticks.tick().await;
        cell
    }
}
