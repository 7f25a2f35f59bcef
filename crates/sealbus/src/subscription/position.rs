//! Where a subscription begins, and the file in which a durable one keeps its position.

use std::time::Duration;

use sealbus_model::{Time, check_label};
use sealbus_net::blocking;
use sealbus_net::files::Lock;
use sealbus_node::Home;
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::snapshot::StreamInfo;
use sealbus_proto::wire::stored::Stored;

use super::options::{StartAt, SubscribeOptions};
use crate::error::Error;
use crate::handle::StreamHandle;

/// The source of a subscription's starting position, and the place where a durable one saves its progress.
pub(super) struct PositionStore {
    home: Home,
    /// The name of the position's file, and its lock. `None` if the subscription is not durable.
    file: Option<(String, Lock)>,
    start: StartAt,
    /// Zero if the stream has no log.
    retention: Duration,
    stream: String,
    /// Whether `load` found a saved position.
    pub(super) is_resumed: bool,
}

impl PositionStore {
    /// Locks the file of a durable subscription, so that no other process uses its name.
    pub(super) fn claim(handle: &StreamHandle, facts: &StreamInfo, options: &SubscribeOptions) -> Result<Self, Error> {
        let home = handle.agent.home().clone();
        let claim = |name: &str| {
            check_label("durable", name).map_err(Error::from_name)?;
            if home.is_in_memory() && !options.may_be_in_memory {
                return Err(Error::needs_home("a durable subscription"));
            }
            let file =
                format!("positions/{}-{name}.{}", facts.id, if facts.broker.is_some() { "place" } else { "position" });
            let in_use = || {
                Error::InUse(
                    handle.usage.detail(format!("the durable subscription {name} is already running in this home")),
                )
            };
            home.try_lock(&file).map_err(Error::from_home)?.ok_or_else(in_use).map(|lock| (file, lock))
        };
        if options.start == StartAt::Last && facts.broker.is_some() {
            let stream = &handle.usage.stream;
            return Err(handle
                .usage
                .invalid(format!("{stream} is in broker mode, which has no last values; start from a time")));
        }
        let (file, retention) = (options.durable.as_deref().map(claim).transpose()?, facts.retention.time);
        Ok(Self { home, file, start: options.start, retention, stream: handle.usage.stream.clone(), is_resumed: false })
    }

    /// Returns the saved position, or else what `fresh` makes of the start that was asked for.
    pub(super) fn load<T: Stored>(&mut self, now: Time, fresh: impl FnOnce(Position) -> T) -> Result<T, Error> {
        let saved =
            self.file.as_ref().map(|(file, _)| self.home.read(file)).transpose().map_err(Error::from_home)?.flatten();
        self.is_resumed = saved.is_some();
        let has_log = !self.retention.is_zero();
        if !self.is_resumed && !has_log && self.start != StartAt::Now {
            tracing::warn!("{} retains nothing, so the subscription starts from now", self.stream);
        }
        Ok(saved.unwrap_or_else(|| {
            fresh(match self.start {
                StartAt::Beginning if has_log => Position::from_start(),
                StartAt::Last if has_log => Position::from_last(now - self.retention),
                StartAt::Time(time) if has_log => Position::from_time(time),
                _ => Position::from_now(now),
            })
        }))
    }

    /// Takes the position now, and returns the future that writes it.
    pub(super) fn save<T: Stored + Send + 'static>(&self, position: impl FnOnce() -> T) -> CommitFuture {
        let job = self.file.as_ref().map(|(file, _)| (self.home.clone(), file.clone(), position()));
        Box::pin(async move {
            let Some((home, file, position)) = job else { return Ok(()) };
            blocking(move || home.write(&file, &position)).await.map_err(Error::from_home)
        })
    }
}

/// A write of a subscription's position, which happens when it is awaited.
pub(super) type CommitFuture = std::pin::Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;
