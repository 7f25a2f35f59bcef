//! The console: one page, and the overview that it asks for. Nothing can be changed through it.

mod expiring;
mod overview;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{
    AUTHORIZATION, CONTENT_SECURITY_POLICY, HOST, HeaderValue, ORIGIN, REFERRER_POLICY, WWW_AUTHENTICATE,
};
use hyper::http::request::Parts;
use hyper::http::uri;
use sealbus_crypto::{Entropy, Secret, SystemEntropy};
use sealbus_net::{Listener, OwnedTask, socket};
use sealbus_server::authority::{Authority, TrafficLog};
use subtle::ConstantTimeEq;

use crate::http::{self, Response};

struct Console {
    authority: Arc<Authority>,
    traffic: Arc<TrafficLog>,
    token: String,
    /// As it was asked for, which may be a name.
    host: String,
}

/// Returns the link, with its token.
pub(super) fn serve(
    listener: Listener,
    asked_for: &str,
    authority: Arc<Authority>,
    traffic: Arc<TrafficLog>,
) -> (String, OwnedTask) {
    let (token, mut address) = (hex::encode(Secret::generate(&mut SystemEntropy).expose()), listener.address);
    if !address.ip().to_canonical().is_loopback() {
        say!("warning: the console has no TLS, so its token and the domain's policy cross the network in the clear");
        say!("help: keep it on 127.0.0.1, and reach it with: ssh -L {0}:127.0.0.1:{0} HOST", address.port());
    }
    if address.ip().is_unspecified() {
        address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port());
    }
    let (link, host) =
        (format!("http://{address}/?token={token}"), socket::split_address(asked_for).unwrap_or_default().0);
    let console = Arc::new(Console { authority, traffic, token, host: host.into() });
    (link, http::serve(listener, move |request| console.clone().answer(request)))
}

impl Console {
    async fn answer(self: Arc<Self>, request: Parts) -> Response {
        if !self.is_from_own_page(&request) {
            return http::plain(StatusCode::FORBIDDEN, "this console answers only its own page, under its own address");
        }
        if !self.has_token(&request) {
            let mut refusal =
                http::plain(StatusCode::UNAUTHORIZED, "open the link, with its token, that `sealbus serve` printed");
            refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            return refusal;
        }
        match request.uri.path() {
            "/" => page(),
            "/overview" => match (self.authority.state().await, self.authority.presence().await) {
                (Ok(state), Ok(presence)) => {
                    let overview = overview::describe(&state, &presence, &self.traffic);
                    http::respond(StatusCode::OK, "application/json", overview.to_string())
                }
                _ => http::plain(StatusCode::SERVICE_UNAVAILABLE, "The authority's database does not answer."),
            },
            _ => http::plain(StatusCode::NOT_FOUND, "there is no such page"),
        }
    }

    /// Another site can have its own name resolve to this machine, but it cannot be called by an address. Any port will
    /// do, for tunnels.
    fn is_from_own_page(&self, request: &Parts) -> bool {
        let Some(host) = request.headers.get(HOST).and_then(|host| host.to_str().ok()) else { return false };
        let is_own = host.parse::<uri::Authority>().is_ok_and(|parsed| {
            let name = parsed.host();
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || ["localhost", &self.host].iter().any(|own| name.eq_ignore_ascii_case(own))
        });
        let is_same =
            |origin: &HeaderValue| ["http", "https"].iter().any(|scheme| *origin == format!("{scheme}://{host}"));
        is_own && request.headers.get_all(ORIGIN).iter().all(is_same)
    }

    /// A cookie would also go to every other port of this host.
    fn has_token(&self, request: &Parts) -> bool {
        let in_header =
            request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let in_link = || request.uri.query()?.split('&').find_map(|pair| pair.strip_prefix("token="));
        in_header.or_else(in_link).is_some_and(|given| given.as_bytes().ct_eq(self.token.as_bytes()).into())
    }
}

fn page() -> Response {
    let nonce = hex::encode(SystemEntropy.id());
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
    let mut response = http::respond(StatusCode::OK, "text/html; charset=utf-8", html);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy.try_into().expect("it is ASCII"));
    response.headers_mut().insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    response
}
