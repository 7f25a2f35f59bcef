//! What the library logs, passed to Python's `logging` by whichever thread next drives an operation.

use std::fmt::Debug;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The most messages that wait while the program makes no call. More are dropped.
const MAX_WAITING: usize = 256;

/// The messages that Python has yet to get, each with its level in Python's numbers.
static WAITING: Mutex<Vec<(u8, String)>> = Mutex::new(Vec::new());

/// Starts to collect what the library logs.
pub(crate) fn collect() {
    let _ =
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(LevelFilter::INFO).with(Collector));
}

/// Passes the waiting messages to Python.
pub(crate) fn forward(py: Python<'_>) -> PyResult<()> {
    // In a forked child, a thread that is gone may hold the lock.
    let waiting = WAITING.try_lock().map(|mut waiting| std::mem::take(&mut *waiting));
    for (level, message) in waiting.unwrap_or_default() {
        py.import("logging")?.call_method1("getLogger", ("sealbus",))?.call_method1("log", (level, "%s", message))?;
    }
    Ok(())
}

/// A `tracing` layer that queues each message.
struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| message += &format!("{value:?}"));
        let mut waiting = WAITING.lock();
        if waiting.len() < MAX_WAITING {
            waiting.push((level, message));
        }
    }
}
