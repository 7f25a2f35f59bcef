//! MQTT over WebSocket (5.0, chapter 6).

use std::future::ready;
use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use sealbus_net::socket;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::header::{HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use tokio_tungstenite::tungstenite::http::{HeaderValue, Uri};
use tokio_tungstenite::tungstenite::protocol::{Message, WebSocketConfig};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use super::wire::MAX_PACKET_BYTES;

/// The first byte of a WebSocket's request, which no MQTT connection begins with.
pub(super) const FIRST_BYTE: u8 = b'G';
/// The names of the subprotocol: the standard's, and that of version 3.1.
const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];
/// The largest WebSocket message, which may hold several packets.
const MAX_MESSAGE_BYTES: usize = 2 * MAX_PACKET_BYTES;
const MAX_UNSENT_BYTES: usize = 1 << 20;

/// What answers a WebSocket's request, and notes whose page has sent it.
struct Upgrade<'a> {
    has_tls: bool,
    is_cross_site: &'a mut bool,
}

/// Accepts a WebSocket. Returns the bytes of its messages as a stream, and whether it is from a page of another site.
pub(super) async fn accept(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin,
    has_tls: bool,
) -> io::Result<(impl AsyncRead + AsyncWrite + Send + Unpin, bool)> {
    let config = WebSocketConfig::default()
        .read_buffer_size(4 << 10)
        .write_buffer_size(0)
        // Otherwise the answers to pings would pile up, for a client that does not read.
        .max_write_buffer_size(MAX_UNSENT_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let mut is_cross_site = true;
    let upgrade = Upgrade { has_tls, is_cross_site: &mut is_cross_site };
    let accepted = tokio_tungstenite::accept_hdr_async_with_config(stream, upgrade, Some(config)).await;
    let (sink, messages) = accepted.map_err(|error| io::Error::other(format!("WebSocket failed: {error}")))?.split();
    let payloads = messages.map_err(io::Error::other).try_filter_map(|message| {
        ready(match message {
            Message::Binary(bytes) => Ok(Some(bytes)),
            Message::Text(_) => Err(io::Error::other("it sent text, and MQTT needs binary WebSocket messages")),
            _ => Ok(None),
        })
    });
    let sink = sink.sink_map_err(io::Error::other).with(|bytes: Bytes| ready(io::Result::Ok(Message::Binary(bytes))));
    Ok((tokio::io::join(StreamReader::new(payloads), SinkWriter::new(CopyToBytes::new(sink))), is_cross_site))
}

impl Callback for Upgrade<'_> {
    fn on_request(self, request: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        let headers = request.headers();
        let is_own = |origin: &HeaderValue| {
            let Ok(origin) = Uri::try_from(origin.as_bytes()) else { return false };
            let Some(site) = origin.authority() else { return false };
            // Without TLS, any site can point its own name at this address.
            let is_this_server = self.has_tls && headers.get(HOST).is_some_and(|host| host == site.as_str());
            is_this_server || socket::is_local_only(&format!("{}:1", site.host()))
        };
        *self.is_cross_site = !headers.get_all(ORIGIN).iter().all(is_own);
        let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
        let offered: Vec<&str> = lists.flat_map(|list| list.split(',')).map(str::trim).collect();
        if let Some(name) = SUBPROTOCOLS.into_iter().find(|name| offered.contains(name)) {
            response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
        }
        Ok(response)
    }
}
