//! Where a subscription begins, and the file in which a durable one keeps its position.

use sealbus_model::{Time, check_label};
use sealbus_net::blocking;
use sealbus_net::files::Lock;
use sealbus_node::Home;
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::snapshot::StreamFacts;
use sealbus_proto::wire::stored::Stored;

use super::{StartAt, SubscribeOptions};
use crate::Error;
use crate::transport::Target;

pub(super) struct Durable {
    home: Home,
    /// `None` if the subscription is not durable.
    file: Option<(String, Lock)>,
    start: StartAt,
    has_log: bool,
    stream: String,
    pub(super) is_resumed: bool,
}

impl Durable {
    pub(super) fn claim(target: &Target, facts: &StreamFacts, options: &SubscribeOptions) -> Result<Self, Error> {
        let home = target.agent.home().clone();
        let claim = |name: &str| {
            check_label("durable", name).map_err(Error::from_name)?;
            let file =
                format!("positions/{}-{name}.{}", facts.id, if facts.broker.is_some() { "place" } else { "position" });
            let in_use = || Error::InUse(format!("the durable subscription {name} is already running in this home"));
            home.try_lock(&file).map_err(Error::from_home)?.ok_or_else(in_use).map(|lock| (file, lock))
        };
        let (file, has_log) = (options.durable.as_deref().map(claim).transpose()?, !facts.retention.time.is_zero());
        Ok(Self { home, file, start: options.start, has_log, stream: target.purpose.stream.clone(), is_resumed: false })
    }

    /// What was last saved, or else what `fresh` makes of the start that was asked for.
    pub(super) fn load<T: Stored>(&mut self, now: Time, fresh: impl FnOnce(Position) -> T) -> Result<T, Error> {
        let saved =
            self.file.as_ref().map(|(file, _)| self.home.read(file)).transpose().map_err(Error::from_home)?.flatten();
        self.is_resumed = saved.is_some();
        if !self.is_resumed && !self.has_log && self.start != StartAt::Now {
            tracing::warn!("{} retains nothing, so the subscription starts from now", self.stream);
        }
        Ok(saved.unwrap_or_else(|| {
            fresh(match self.start {
                StartAt::Beginning if self.has_log => Position::from_start(),
                StartAt::Time(time) if self.has_log => Position::from_time(time),
                _ => Position::from_now(now),
            })
        }))
    }

    pub(super) fn save<T: Stored + Send + 'static>(&self, position: impl FnOnce() -> T) -> Saving {
        let job = self.file.as_ref().map(|(file, _)| (self.home.clone(), file.clone(), position()));
        Box::pin(async move {
            let Some((home, file, position)) = job else { return Ok(()) };
            blocking(move || home.write(&file, &position)).await.map_err(Error::from_home)
        })
    }
}

pub(super) type Saving = std::pin::Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;
