//! The console: one web page, and the overview of the domain that it polls. Nothing can be changed through it.

mod expiring;
mod overview;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{
    AUTHORIZATION, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, ORIGIN, REFERRER_POLICY, WWW_AUTHENTICATE,
};
use axum::http::{HeaderValue, StatusCode, uri};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use sealbus_crypto::{Entropy, Secret, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::{Listener, OwnedTask, socket};
use subtle::ConstantTimeEq;

use crate::authority::{Authority, TrafficLog};
use crate::web;

/// What a console shows, and what it needs to know of its own address.
pub struct ConsoleOptions {
    pub authority: Arc<Authority>,
    pub traffic: Arc<TrafficLog>,
    /// The listener's address as the user wrote it. If that has a host name, requests may use the name.
    pub address: String,
    /// The answer to a request without the token, which says where to find the link.
    pub token_help: &'static str,
}

/// The state that a console's handlers share.
struct Console {
    options: ConsoleOptions,
    /// The secret that every request must bring. It is new for each run.
    token: String,
    /// The host in `options.address`.
    host: String,
}

/// Serves the console until the task is dropped. Returns the link to it, which holds the token.
pub fn serve(listener: Listener, options: ConsoleOptions) -> (String, OwnedTask) {
    let (token, mut address) =
        (FixedBytes(*Secret::generate(&mut SystemEntropy).expose()).to_string(), listener.address);
    if address.ip().is_unspecified() {
        address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port());
    }
    let link = format!("http://{address}/?token={token}");
    let host = socket::split_address(&options.address).unwrap_or_default().0.into();
    let console = Arc::new(Console { options, token, host });
    let router = Router::new()
        .route("/", get(page))
        .route("/overview", get(overview))
        .fallback(async || web::plain(StatusCode::NOT_FOUND, "there is no such page"))
        .layer(middleware::from_fn_with_state(console.clone(), authorise))
        .with_state(console);
    (link, web::serve(listener, router))
}

/// Lets a request through only if it comes from the console's own page, and has the token.
async fn authorise(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    if !console.is_from_own_page(&request) {
        return web::plain(StatusCode::FORBIDDEN, "this console answers only its own page, under its own address");
    }
    if !console.has_token(&request) {
        let refusal = web::plain(StatusCode::UNAUTHORIZED, console.options.token_help);
        return ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    next.run(request).await
}

impl Console {
    /// Whether the request's host and origin are the console's own. This defeats DNS rebinding: another site can have
    /// its name resolve to this machine, but cannot have an IP address as its name. Any port will do, for tunnels.
    fn is_from_own_page(&self, request: &Request) -> bool {
        let Some(host) = request.headers().get(HOST).and_then(|host| host.to_str().ok()) else { return false };
        let is_own = host.parse::<uri::Authority>().is_ok_and(|parsed| {
            let name = parsed.host();
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || ["localhost", &self.host].iter().any(|own| name.eq_ignore_ascii_case(own))
        });
        let is_same =
            |origin: &HeaderValue| ["http", "https"].iter().any(|scheme| *origin == format!("{scheme}://{host}"));
        is_own && request.headers().get_all(ORIGIN).iter().all(is_same)
    }

    /// Whether the token is in the request's header or its query. A cookie is not used, since it would also go to every
    /// other port of this host.
    fn has_token(&self, request: &Request) -> bool {
        let in_header =
            request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let in_link = || request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix("token="));
        in_header.or_else(in_link).is_some_and(|given| given.as_bytes().ct_eq(self.token.as_bytes()).into())
    }
}

async fn overview(State(console): State<Arc<Console>>) -> Response {
    let ConsoleOptions { authority, traffic, .. } = &console.options;
    let Some((state, presence)) = web::read_domain(authority).await else {
        return web::plain(StatusCode::SERVICE_UNAVAILABLE, "The authority's database does not answer.");
    };
    ([(CONTENT_TYPE, "application/json")], overview::describe(&state, &presence, traffic).to_string()).into_response()
}

/// The page, with its style and script inline. Its policy lets nothing else load or run.
async fn page() -> Response {
    let nonce = FixedBytes(SystemEntropy.id());
    let assets = format!(
        "<style nonce=\"{nonce}\">{}</style><script type=\"module\" nonce=\"{nonce}\">{}</script>",
        include_str!("page.css"),
        include_str!("page.js")
    );
    let html = include_str!("page.html").replace("<!-- assets -->", &assets);
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    ([(CONTENT_SECURITY_POLICY, policy), (REFERRER_POLICY, "no-referrer".into())], Html(html)).into_response()
}
