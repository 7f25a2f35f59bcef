//! A rate limit for warnings that a peer can cause at will, so that they cannot fill the log.

use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::Time;

const WINDOW: Duration = Duration::from_secs(10);
const MAX_PER_WINDOW: u32 = 10;

/// A logger that passes at most `MAX_PER_WINDOW` warnings in each `WINDOW`, and counts the rest.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<LogWindow>);

/// The counts of a [`Throttle`] in its present window.
#[derive(Default)]
struct LogWindow {
    began_at: Option<Time>,
    logged: u32,
    suppressed: u64,
}

impl Throttle {
    /// Logs the warning unless the limit is reached. Returns whether it was logged.
    pub(crate) fn warn(&self, now: Time, message: impl Display) -> bool {
        let mut window = self.0.lock();
        if window.began_at.is_none_or(|began_at| now.distance(began_at) >= WINDOW) {
            (window.began_at, window.logged) = (Some(now), 0);
        }
        if window.logged == MAX_PER_WINDOW {
            window.suppressed += 1;
            return false;
        }
        window.logged += 1;
        match std::mem::take(&mut window.suppressed) {
            0 => tracing::warn!("{message}"),
            suppressed => tracing::warn!("{message} (after {suppressed} more that were not logged)"),
        }
        true
    }
}
