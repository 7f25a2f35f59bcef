//! A member, and the arguments of its subscriptions.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use sealbus::{Filter, StartAt, SubscribeOptions, Time};

use crate::convert::{Failure, invalid};
use crate::operation::{Held, Operation};
use crate::publisher::Publisher;
use crate::subscription::Subscription;

#[pyfunction]
pub(crate) fn open(home: PathBuf, listen: Option<String>, advertise: Option<String>) -> Operation {
    Operation::new(async move {
        let client = listen.into_iter().fold(sealbus::Client::open(home).await?, sealbus::Client::listen);
        let client = advertise.into_iter().fold(client, sealbus::Client::advertise);
        Ok(Client { name: client.name(), inner: Held::new(client) })
    })
}

#[pyfunction]
pub(crate) fn join(home: PathBuf, invite: String) -> Operation {
    Operation::new(async move { Ok(sealbus::Client::join(home, &invite).await?) })
}

#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Client {
    #[pyo3(get)]
    name: String,
    inner: Held<sealbus::Client>,
}

#[pymethods]
impl Client {
    fn publisher(&self, stream: String) -> Operation {
        let client = self.inner.with(|client| client.clone());
        Operation::new(async move { Ok(Publisher::new(client?.publisher(&stream).await?)) })
    }

    fn subscribe(&self, stream: String, wishes: Wishes) -> Operation {
        let client = self.inner.with(|client| client.clone());
        Operation::new(async move { Ok(Subscription::new(client?.subscribe(&stream, wishes.parse()?).await?)) })
    }

    fn close(&self) {
        self.inner.release();
    }
}

#[derive(FromPyObject)]
struct Wishes {
    filter: Option<String>,
    topic: Option<String>,
    from_start: bool,
    from_time_ns: Option<i64>,
    durable: Option<String>,
    rate: Option<String>,
    paths: Option<u8>,
    max_latency: Option<f64>,
    follow: bool,
}

impl Wishes {
    fn parse(self) -> Result<SubscribeOptions, Failure> {
        let filter = self.filter.map(|text| text.parse::<Filter>()).transpose().map_err(invalid("where"))?;
        let filter = match (filter, self.topic.as_deref().map(Filter::topic).transpose().map_err(invalid("topic"))?) {
            (Some(filter), Some(topic)) => Some(topic.and(&filter).map_err(invalid("where"))?),
            (filter, topic) => filter.or(topic),
        };
        let start = match self.from_time_ns {
            Some(nanos) => StartAt::Time(Time::from_unix_nanos(nanos)),
            None if self.from_start => StartAt::Beginning,
            None => StartAt::Now,
        };
        let rate = self.rate.map(|text| text.parse()).transpose().map_err(invalid("rate"))?;
        let latency = self.max_latency.map(Duration::try_from_secs_f64).transpose().map_err(invalid("max_latency"))?;
        let options = filter.into_iter().fold(SubscribeOptions::default().start_at(start), SubscribeOptions::filter);
        let options = self.durable.into_iter().fold(options, SubscribeOptions::durable);
        let options = rate.into_iter().fold(options, SubscribeOptions::rate);
        let options = self.paths.into_iter().fold(options, SubscribeOptions::paths);
        let options = latency.into_iter().fold(options, SubscribeOptions::max_latency);
        Ok(if self.follow { options } else { options.stop_at_end() })
    }
}
