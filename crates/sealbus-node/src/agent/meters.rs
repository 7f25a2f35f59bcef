//! Counting what one process publishes and is delivered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::StreamId;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::management::{Count, MAX_REPORTED, ToAuthority, Traffic};

/// The counters of one process's use of one stream.
#[derive(Debug, Default)]
pub struct Meter {
    published: AtomicU64,
    delivered: AtomicU64,
    losses: AtomicU64,
    /// Zero if the latency has not been measured.
    latency_micros: AtomicU64,
}

/// The values of a [`Meter`] at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub published: u64,
    pub delivered: u64,
    /// How many notices of loss were delivered.
    pub losses: u64,
    /// The recent time from sealing to arrival. `None` if it has not been measured.
    pub latency: Option<Duration>,
}

impl Meter {
    #[inline]
    pub fn count_published(&self) {
        self.published.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn count_delivery(&self, delivery: &Delivery) {
        match delivery {
            Delivery::Event(_) => self.delivered.fetch_add(1, Relaxed),
            Delivery::Notice(notice) => self.losses.fetch_add(notice.is_loss().into(), Relaxed),
        };
    }

    pub fn set_latency(&self, latency: Option<Duration>) {
        self.latency_micros.store(latency.map_or(0, |latency| (latency.as_micros() as u64).max(1)), Relaxed);
    }

    fn totals(&self) -> Totals {
        let [published, delivered, losses, micros] =
            [&self.published, &self.delivered, &self.losses, &self.latency_micros].map(|count| count.load(Relaxed));
        Totals { published, delivered, losses, latency: (micros > 0).then(|| Duration::from_micros(micros)) }
    }
}

/// A process's meters, each with the totals that were last reported to the authority.
#[derive(Default)]
pub(super) struct Meters(Mutex<BTreeMap<StreamId, (Arc<Meter>, Totals)>>);

impl Meters {
    /// The meter of a stream, made on first use.
    pub(super) fn of(&self, stream: StreamId) -> Arc<Meter> {
        self.0.lock().entry(stream).or_default().0.clone()
    }

    pub(super) fn totals(&self) -> Vec<(StreamId, Totals)> {
        self.0.lock().iter().map(|(stream, (meter, _))| (*stream, meter.totals())).collect()
    }

    /// Leaves the events so far out of the next report. A new link does this, or the events of hours would seem to have
    /// come in one round. Losses are still reported.
    pub(super) fn skip_events(&self) {
        self.0
            .lock()
            .values_mut()
            .for_each(|(meter, reported)| *reported = Totals { losses: reported.losses, ..meter.totals() });
    }

    /// The traffic since the last report, or `None` if no stream was ever used. An idle stream is reported too, so that
    /// the network cannot tell it from a busy one.
    pub(super) fn report(&self) -> Option<ToAuthority> {
        let traffic = |(stream, (meter, reported)): (&StreamId, &mut (Arc<Meter>, Totals))| {
            let now = meter.totals();
            let before = std::mem::replace(reported, now);
            let is_in_use = Arc::strong_count(meter) > 1;
            Traffic {
                stream: *stream,
                published: Count::new(now.published - before.published),
                delivered: Count::new(now.delivered - before.delivered),
                losses: Count::new(now.losses - before.losses),
                latency_micros: Count::new(now.latency.filter(|_| is_in_use).unwrap_or_default().as_micros() as u64),
            }
        };
        let all: Vec<Traffic> = self.0.lock().iter_mut().take(MAX_REPORTED).map(traffic).collect();
        (!all.is_empty()).then_some(ToAuthority::Traffic(all))
    }
}
