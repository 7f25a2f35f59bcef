//! Just enough HTTP for the console and for metrics: one GET on each connection.

use std::convert::Infallible;
use std::time::Duration;

use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use sealbus_net::{Listener, OwnedTask};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) type Response = hyper::Response<String>;

pub(crate) fn serve<F>(listener: Listener, answer: impl Fn(Parts) -> F + Clone + Send + Sync + 'static) -> OwnedTask
where
    F: Future<Output = Response> + Send + 'static,
{
    OwnedTask::spawn(listener.run(move |stream, permit| {
        let answer = answer.clone();
        let service = service_fn(move |request: Request<_>| {
            let is_read = [Method::GET, Method::HEAD].contains(request.method());
            let answering = is_read.then(|| answer(request.into_parts().0));
            async move {
                Ok::<_, Infallible>(match answering {
                    Some(answering) => answering.await,
                    None => not_allowed(),
                })
            }
        });
        async move {
            // It is kept to the end, so that these connections are as few as handshakes are.
            let _permit = permit;
            let mut builder = http1::Builder::new();
            builder.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES).header_read_timeout(None);
            let _ = tokio::time::timeout(TIME_LIMIT, builder.serve_connection(TokioIo::new(stream), service)).await;
        }
    }))
}

pub(crate) fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub(crate) fn plain(status: StatusCode, text: &str) -> Response {
    respond(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

fn not_allowed() -> Response {
    let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, "nothing can be changed here");
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
