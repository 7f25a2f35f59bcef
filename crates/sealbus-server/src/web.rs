//! Serving an axum router on a listener, within the limits that the console and metrics share.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::header::{ALLOW, CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS};
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use sealbus_authority::{Presence, State};
use sealbus_net::{Listener, OwnedTask};

use crate::authority::Authority;

/// The most that a request's line and headers may take.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// How long a connection may last, however slowly its client sends or reads.
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// How long a request waits for the authority's database, before it says that the database does not answer.
const DATABASE_WAIT: Duration = Duration::from_secs(2);

/// Answers one GET or HEAD on each connection, until the task is dropped.
///
/// `axum::serve` is not used, because it limits neither the connections nor their time and headers.
pub(crate) fn serve(listener: Listener, router: Router) -> OwnedTask {
    let service = TowerToHyperService::new(router.layer(middleware::from_fn(allow_only_reads)));
    OwnedTask::spawn(listener.run(move |stream, permit| {
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .header_read_timeout(None)
            .serve_connection(TokioIo::new(stream), service.clone());
        async move {
            // Holding the permit to the end applies the listener's limit on handshakes to whole connections.
            let _permit = permit;
            let _ = tokio::time::timeout(TIME_LIMIT, connection).await;
        }
    }))
}

/// The domain and its connected processes, or `None` if the database does not answer in time.
pub(crate) async fn read_domain(authority: &Authority) -> Option<(Arc<State>, Vec<Presence>)> {
    let reading = async { Some((authority.state().await.ok()?, authority.presence().await.ok()?)) };
    tokio::time::timeout(DATABASE_WAIT, reading).await.ok()?
}

/// A response of plain text, with a line feed at its end.
pub(crate) fn plain(status: StatusCode, text: &str) -> Response {
    (status, format!("{text}\n")).into_response()
}

/// Refuses every method but GET and HEAD, and forbids caching any response or guessing its type.
async fn allow_only_reads(request: Request, next: Next) -> Response {
    let response = match *request.method() {
        Method::GET | Method::HEAD => next.run(request).await,
        _ => {
            let refusal = plain(StatusCode::METHOD_NOT_ALLOWED, "nothing can be changed here");
            ([(ALLOW, "GET, HEAD")], refusal).into_response()
        }
    };
    ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response).into_response()
}
