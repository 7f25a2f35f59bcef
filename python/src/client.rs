//! A client, and the arguments that open one and its subscriptions.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use sealbus::{ClientOptions, Filter, StartAt, SubscribeOptions, Time};

use crate::failure::{Failure, invalid};
use crate::operation::Operation;
use crate::publisher::Publisher;
use crate::runtime::RuntimeBound;
use crate::subscription::Subscription;

#[pyfunction]
pub(crate) fn open(home: PathBuf, arguments: OpenArguments) -> Operation {
    Operation::new(
        async move { Ok(Client::new(sealbus::Client::open_with(home, arguments.options()?).await?, arguments)) },
    )
}

#[pyfunction]
pub(crate) fn open_in_memory(invite: String, arguments: OpenArguments) -> Operation {
    Operation::new(async move {
        Ok(Client::new(sealbus::Client::open_in_memory(&invite, arguments.options()?).await?, arguments))
    })
}

#[pyfunction]
pub(crate) fn join(home: PathBuf, invite: String) -> Operation {
    Operation::new(async move { Ok(sealbus::Client::join(home, &invite).await?) })
}

/// The native half of a Python client.
#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Client {
    #[pyo3(get)]
    name: String,
    inner: RuntimeBound<sealbus::Client>,
}

impl Client {
    fn new(client: sealbus::Client, arguments: OpenArguments) -> Self {
        let client = arguments.listen.into_iter().fold(client, sealbus::Client::listen);
        let client = arguments.advertise.into_iter().fold(client, sealbus::Client::advertise);
        Self { name: client.name(), inner: RuntimeBound::new(client) }
    }
}

#[pymethods]
impl Client {
    fn publisher(&self, stream: String) -> Operation {
        let client = self.inner.with(|client| client.clone());
        Operation::new(async move { Ok(Publisher::new(client?.publisher(&stream).await?)) })
    }

    fn subscribe(&self, stream: String, arguments: SubscribeArguments) -> Operation {
        let client = self.inner.with(|client| client.clone());
        Operation::new(async move { Ok(Subscription::new(client?.subscribe(&stream, arguments.parse()?).await?)) })
    }

    fn stored_events(&self, stream: String, run: String) -> Operation {
        let client = self.inner.with(|client| client.clone());
        Operation::new(async move { Ok(client?.stored_events(&stream, run.parse().map_err(invalid("run"))?).await?) })
    }

    fn close(&self) {
        self.inner.release();
    }
}

/// The keywords of `Client.open`. Timeouts are in seconds, and `None` stands for the default.
#[derive(FromPyObject)]
pub(crate) struct OpenArguments {
    listen: Option<String>,
    advertise: Option<String>,
    authority_timeout: Option<f64>,
    connect_timeout: Option<f64>,
    outage_timeout: Option<f64>,
    admission_timeout: Option<f64>,
    publish_buffer: Option<usize>,
    read_ahead: Option<usize>,
    spool: Option<u64>,
}

impl OpenArguments {
    fn options(&self) -> Result<ClientOptions, Failure> {
        let options = ClientOptions::default();
        let options = duration("authority_timeout", self.authority_timeout)?
            .into_iter()
            .fold(options, ClientOptions::authority_timeout);
        let options = duration("connect_timeout", self.connect_timeout)?
            .into_iter()
            .fold(options, ClientOptions::connect_timeout);
        let options =
            duration("outage_timeout", self.outage_timeout)?.into_iter().fold(options, ClientOptions::outage_timeout);
        let options = duration("admission_timeout", self.admission_timeout)?
            .into_iter()
            .fold(options, ClientOptions::admission_timeout);
        let options = self.publish_buffer.into_iter().fold(options, ClientOptions::publish_buffer);
        let options = self.spool.into_iter().fold(options, ClientOptions::spool);
        Ok(self.read_ahead.into_iter().fold(options, ClientOptions::read_ahead))
    }
}

/// The keywords of `subscribe`, not yet parsed.
#[derive(FromPyObject)]
struct SubscribeArguments {
    filter: Option<String>,
    topic: Option<String>,
    from_start: bool,
    from_last: bool,
    from_time_ns: Option<i64>,
    durable: Option<String>,
    rate: Option<String>,
    paths: Option<u8>,
    max_latency: Option<f64>,
    follow: bool,
}

impl SubscribeArguments {
    fn parse(self) -> Result<SubscribeOptions, Failure> {
        let filter = self.filter.map(|text| text.parse::<Filter>()).transpose().map_err(invalid("where"))?;
        let filter = match (filter, self.topic.as_deref().map(Filter::topic).transpose().map_err(invalid("topic"))?) {
            (Some(filter), Some(topic)) => Some(topic.and(&filter).map_err(invalid("where"))?),
            (filter, topic) => filter.or(topic),
        };
        let start = match self.from_time_ns {
            Some(nanos) => StartAt::Time(Time::from_unix_nanos(nanos)),
            None if self.from_start => StartAt::Beginning,
            None if self.from_last => StartAt::Last,
            None => StartAt::Now,
        };
        let rate = self.rate.map(|text| text.parse()).transpose().map_err(invalid("rate"))?;
        let latency = duration("max_latency", self.max_latency)?;
        let options = filter.into_iter().fold(SubscribeOptions::default().start_at(start), SubscribeOptions::filter);
        let options = self.durable.into_iter().fold(options, SubscribeOptions::durable);
        let options = rate.into_iter().fold(options, SubscribeOptions::rate);
        let options = self.paths.into_iter().fold(options, SubscribeOptions::paths);
        let options = latency.into_iter().fold(options, SubscribeOptions::max_latency);
        Ok(if self.follow { options } else { options.stop_at_end() })
    }
}

fn duration(argument: &str, seconds: Option<f64>) -> Result<Option<Duration>, Failure> {
    seconds.map(Duration::try_from_secs_f64).transpose().map_err(invalid(argument))
}
