//! How a connection to a carrier fails: its time limits, its errors and its recorded failure.

use std::io;
use std::time::Duration;

use tokio::sync::watch;

/// The limit on any one answer from a carrier.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// The error for a login that a carrier does not accept.
pub(crate) const REFUSED: &str = "it refused the credentials";

/// A connection's first failure, shared by all its users. A connection that has failed never recovers.
#[derive(Clone, Default)]
pub(crate) struct Health(watch::Sender<Option<String>>);

impl Health {
    /// Records a failure, unless one is recorded already.
    pub(crate) fn fail(&self, cause: impl std::fmt::Display) {
        self.0.send_modify(|known| _ = known.get_or_insert_with(|| cause.to_string()));
    }

    /// Runs `work` until it ends or the connection fails. A recorded failure replaces any result of the work.
    pub(crate) async fn guard<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut watcher = self.0.subscribe();
        let failed = async { watcher.wait_for(Option::is_some).await.map(drop) };
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = failed => Err(io::ErrorKind::NotConnected.into()),
        };
        self.0.borrow().as_ref().map_or(outcome, |cause| Err(failure(cause)))
    }
}

/// The limit on sending so many bytes and getting an answer. It allows for a link of 64 KiB a second.
pub(crate) fn timeout_for(bytes: usize) -> Duration {
    ANSWER_TIMEOUT + Duration::from_secs((bytes >> 16) as u64)
}

/// Makes an error of text that may come from a carrier. It is cut short, and loses anything that a terminal would act
/// on.
pub(crate) fn failure(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(cause.to_string().chars().filter(|one| !one.is_control()).take(400).collect::<String>())
}
