//! Counting what one process publishes and is delivered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::StreamId;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::management::{Count, MAX_REPORTED, ToAuthority, Traffic};

/// Of one stream.
#[derive(Debug, Default)]
pub struct Meter {
    published: AtomicU64,
    delivered: AtomicU64,
    losses: AtomicU64,
    latency_micros: AtomicU64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub published: u64,
    pub delivered: u64,
    /// Notices of loss.
    pub losses: u64,
    /// From sealing to arrival, lately.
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

/// Each with what the authority has been told of it.
#[derive(Default)]
pub(super) struct Meters(Mutex<BTreeMap<StreamId, (Arc<Meter>, Totals)>>);

impl Meters {
    pub(super) fn of(&self, stream: StreamId) -> Arc<Meter> {
        self.0.lock().entry(stream).or_default().0.clone()
    }

    pub(super) fn totals(&self) -> Vec<(StreamId, Totals)> {
        self.0.lock().iter().map(|(stream, (meter, _))| (*stream, meter.totals())).collect()
    }

    /// For a new link. Events of hours would otherwise seem to have come in one round. Losses are still reported.
    pub(super) fn skip_events(&self) {
        self.0.lock().values_mut().for_each(|(meter, told)| *told = Totals { losses: told.losses, ..meter.totals() });
    }

    /// It is sent even if nothing has happened, so that it shows the network nothing.
    pub(super) fn report(&self) -> Option<ToAuthority> {
        let news = |(stream, (meter, told)): (&StreamId, &mut (Arc<Meter>, Totals))| {
            let now = meter.totals();
            let before = std::mem::replace(told, now);
            let is_in_use = Arc::strong_count(meter) > 1;
            Traffic {
                stream: *stream,
                published: Count::new(now.published - before.published),
                delivered: Count::new(now.delivered - before.delivered),
                losses: Count::new(now.losses - before.losses),
                latency_micros: Count::new(now.latency.filter(|_| is_in_use).unwrap_or_default().as_micros() as u64),
            }
        };
        let all: Vec<Traffic> = self.0.lock().iter_mut().take(MAX_REPORTED).map(news).collect();
        (!all.is_empty()).then_some(ToAuthority::Traffic(all))
    }
}
