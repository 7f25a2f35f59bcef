//! A publisher that several threads or tasks may share.

use std::sync::Arc;

use pyo3::prelude::*;
use sealbus::{Event, Time};
use tokio::sync::RwLock;

use crate::convert::{Failure, Summarised, invalid};
use crate::operation::{Held, Operation};

/// `None` once the run is finished.
type Shared = Arc<RwLock<Option<sealbus::Publisher>>>;

#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Publisher {
    #[pyo3(get)]
    run: String,
    inner: Held<Shared>,
}

impl Publisher {
    pub(crate) fn new(publisher: sealbus::Publisher) -> Self {
        Self { run: publisher.run().to_string(), inner: Held::new(Arc::new(RwLock::new(Some(publisher)))) }
    }

    fn shared(&self) -> Result<Shared, Failure> {
        self.inner.with(|shared| shared.clone())
    }
}

#[pymethods]
impl Publisher {
    fn publish(
        &self,
        content: &[u8],
        is_json: bool,
        topic: Option<String>,
        time_ns: Option<i64>,
        metadata: Vec<(String, String)>,
        shares: Vec<String>,
    ) -> Operation {
        let (shared, content) = (self.shared(), content.to_vec());
        Operation::new(async move {
            let event = match is_json {
                true => Event::json(content).map_err(invalid("data, which is JSON unless it is bytes"))?,
                false => Event::opaque(content).map_err(invalid("data"))?,
            };
            let event = time_ns.map(Time::from_unix_nanos).into_iter().fold(event, Event::with_time);
            let event =
                topic.iter().try_fold(event, |event, topic| event.with_topic(topic)).map_err(invalid("topic"))?;
            let event = metadata.iter().try_fold(event, |event, (name, value)| event.with_metadata(name, value));
            let event = event.map_err(invalid("metadata"))?;
            let event = shares.iter().try_fold(event, |event, text| event.with_share(text.parse()?));
            let event = event.map_err(invalid("shares"))?;
            Ok(shared?.read().await.as_ref().ok_or(Failure::Closed)?.publish(event).await?)
        })
    }

    fn flush(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move { Ok(shared?.read().await.as_ref().ok_or(Failure::Closed)?.flush().await?) })
    }

    fn finish(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let shared = shared?;
            let mut held = shared.write().await;
            // Until this is done, a timeout or an outage leaves the publisher usable.
            held.as_ref().ok_or(Failure::Closed)?.flush().await?;
            Ok(Summarised(held.take().ok_or(Failure::Closed)?.finish().await?))
        })
    }

    fn close(&self) {
        self.inner.release();
    }
}
