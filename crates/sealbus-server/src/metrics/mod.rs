//! A server's metrics for Prometheus, and its health checks: `/metrics`, `/healthz` and `/readyz`.

mod authority;
mod node;
mod scrape;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use scrape::Scrape;
use sealbus_net::{Listener, OwnedTask};
use sealbus_node::Agent;
use sealbus_relay::Monitor;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::authority::{Authority, TrafficLog};
use crate::web;

/// How long one scrape is reused. Anyone who reaches the port can ask, and must not be able to keep the server busy.
const CACHE_TIME: Duration = Duration::from_millis(500);

/// A part of this process that has metrics.
pub enum MetricsSource {
    Authority(Arc<Authority>, Arc<TrafficLog>),
    /// A relay or a broker.
    Relay(Monitor),
    /// The member that a gateway runs as.
    Member(Agent),
}

/// The state that the handlers share.
struct Exporter {
    sources: Vec<MetricsSource>,
    /// `None` until the first request.
    latest: Mutex<Option<Arc<CachedScrape>>>,
}

/// A finished scrape.
struct CachedScrape {
    taken_at: Instant,
    /// The reasons why the server is not ready.
    problems: Vec<String>,
    text: String,
}

/// Serves the metrics of `sources` until the task is dropped.
pub fn serve(listener: Listener, sources: Vec<MetricsSource>) -> OwnedTask {
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || web::plain(StatusCode::OK, "running")))
        .route("/readyz", get(readiness))
        .fallback(async || web::plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"))
        .with_state(Arc::new(Exporter { sources, latest: Mutex::default() }));
    web::serve(listener, router)
}

async fn metrics(State(exporter): State<Arc<Exporter>>) -> Response {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], exporter.scrape().await.text.clone()).into_response()
}

async fn readiness(State(exporter): State<Arc<Exporter>>) -> Response {
    match &exporter.scrape().await.problems[..] {
        [] => web::plain(StatusCode::OK, "ready"),
        problems => web::plain(StatusCode::SERVICE_UNAVAILABLE, &problems.join("\n")),
    }
}

impl Exporter {
    async fn scrape(&self) -> Arc<CachedScrape> {
        let mut latest = self.latest.lock().await;
        if let Some(fresh) = latest.as_ref().filter(|latest| latest.taken_at.elapsed() < CACHE_TIME) {
            return fresh.clone();
        }
        let mut scrape = Scrape::default();
        for source in &self.sources {
            match source {
                MetricsSource::Authority(server, traffic) => authority::read(server, traffic, &mut scrape).await,
                MetricsSource::Relay(relay) => node::read_relay(relay, &mut scrape),
                MetricsSource::Member(agent) => node::read_member(agent, &mut scrape),
            }
        }
        let problems = std::mem::take(&mut scrape.problems);
        scrape.gauge("build_info", "The release.", &[("version", env!("CARGO_PKG_VERSION"))], 1);
        scrape.gauge("ready", "Whether /readyz says that it can serve.", &[], problems.is_empty().into());
        let text = scrape.into_text();
        latest.insert(Arc::new(CachedScrape { taken_at: Instant::now(), problems, text })).clone()
    }
}
