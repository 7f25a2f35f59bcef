//! `--metrics`: a server's figures for Prometheus, and its health.

mod authority;
mod node;
mod reading;

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use reading::Reading;
use sealbus_net::{Listener, OwnedTask, blocking};
use sealbus_node::Agent;
use sealbus_server::authority::{Authority, TrafficLog};
use sealbus_server::relay::Monitor;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::args::Monitoring;
use crate::failure::Failure;
use crate::http::{self, Response};

/// Anyone who reaches the port can ask, and must not be able to keep the server busy.
const FRESH_FOR: Duration = Duration::from_millis(500);

pub(super) enum Source {
    Authority(Arc<Authority>, Arc<TrafficLog>),
    Relay(Monitor),
    Member(Agent),
}

/// It is bound before its server starts, so that a port which is taken changes nothing.
pub(super) struct Port(Option<Listener>);

struct Sources {
    all: Vec<Source>,
    latest: Mutex<Option<(Instant, Arc<Reading>)>>,
}

impl Port {
    pub(super) async fn bind(flags: &Monitoring) -> Result<Self, Failure> {
        bind("--metrics", flags.metrics.as_deref()).await.map(Self)
    }

    pub(super) fn serve(self, sources: impl IntoIterator<Item = Source>) -> Option<OwnedTask> {
        let (listener, sources) =
            (self.0?, Arc::new(Sources { all: sources.into_iter().collect(), latest: Mutex::default() }));
        say!("metrics: http://{}/metrics", listener.address);
        Some(http::serve(listener, move |request| {
            let sources = sources.clone();
            async move { sources.answer(request.uri.path()).await }
        }))
    }
}

pub(super) async fn bind(flag: &str, address: Option<&str>) -> Result<Option<Listener>, Failure> {
    let Some(address) = address else { return Ok(None) };
    Listener::bind(address).await.map(Some).map_err(|error| Failure::unable_to_listen(error, flag))
}

impl Sources {
    async fn answer(&self, path: &str) -> Response {
        match path {
            "/healthz" => http::plain(StatusCode::OK, "running"),
            "/readyz" => match &self.read().await.problems[..] {
                [] => http::plain(StatusCode::OK, "ready"),
                problems => http::plain(StatusCode::SERVICE_UNAVAILABLE, &problems.join("\n")),
            },
            "/metrics" => http::respond(StatusCode::OK, "text/plain; version=0.0.4", self.read().await.to_string()),
            _ => http::plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        }
    }

    async fn read(&self) -> Arc<Reading> {
        let mut latest = self.latest.lock().await;
        if let Some((_, reading)) = latest.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return reading.clone();
        }
        let mut reading = Reading::default();
        for source in &self.all {
            match source {
                Source::Authority(server, traffic) => authority::read(server, traffic, &mut reading).await,
                Source::Relay(relay) => {
                    let shared = relay.clone();
                    node::read_relay(relay, &blocking(move || shared.logs()).await, &mut reading);
                }
                Source::Member(agent) => node::read_member(agent, &mut reading),
            }
        }
        reading.gauge("build_info", "The release.", &[("version", env!("CARGO_PKG_VERSION"))], 1);
        reading.gauge("ready", "Whether /readyz says that it can serve.", &[], u8::from(reading.problems.is_empty()));
        latest.insert((Instant::now(), reading.into())).1.clone()
    }
}
