//! The settings of a carrier: a NATS cluster or an MQTT broker that carries a stream in place of relays.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use sealbus_crypto::Secret;
use sealbus_model::{Bandwidth, RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::token::CallbackToken;

/// The most servers in one carrier's URL.
pub const MAX_SERVERS: usize = 16;
/// The least and the most that a carrier's limit on one message is taken to be.
pub const MIN_MESSAGE_BYTES: u32 = 64 << 10;
pub const MAX_MESSAGE_BYTES: u32 = 2 << 20;
/// The limit on one message for a carrier that states none of its own.
pub const DEFAULT_MESSAGE_BYTES: u32 = 1 << 20;
/// The longest that pacing may hold a message back, since a subscriber waits only so long for what is resent.
pub const MAX_PAUSE: Duration = Duration::from_millis(500);

/// The protocol that a carrier speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Nats,
    Mqtt,
}

/// A carrier's address. It never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarrierUrl {
    pub protocol: Protocol,
    pub is_tls: bool,
    /// The servers, each as `host:port`.
    pub servers: Vec<String>,
}

/// A carrier's address and limits, without credentials.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Carrier {
    pub url: CarrierUrl,
    /// Other servers that a NATS cluster named when the stream was set up.
    pub cluster: Vec<String>,
    /// How many copies of the stream JetStream keeps.
    pub replicas: u8,
    /// The largest message, counting its subject or topic and the carrier's own framing.
    pub max_message_bytes: u32,
    /// The most messages that one connection sends in a second.
    #[serde(default)]
    pub max_rate: Option<u32>,
    /// The most that one connection sends.
    #[serde(default)]
    pub max_bandwidth: Option<Bandwidth>,
    /// The JetStream domain that keeps the log, if it is not that of the server which is dialled.
    #[serde(default)]
    pub jetstream_domain: Option<String>,
}

/// The secrets with which to log in to a carrier. Certificates and keys are PEM.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
    /// The text of a NATS credentials file.
    pub nats_creds: Option<String>,
    /// The seed of a NATS user's key.
    #[serde(default)]
    pub nkey: Option<String>,
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

/// All that a member needs to use a stream's carrier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarrierAccess {
    pub carrier: Carrier,
    pub credentials: Credentials,
    /// Whether JetStream keeps the stream.
    pub has_log: bool,
    /// The key of the envelope around each message, which keeps the carrier's other tenants out. No event's secrecy or
    /// authenticity rests on it.
    pub key: Secret,
}

/// A subscriber's request that publishers resend batches, on a carrier with no log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResendRequest {
    /// A random name for the topic on which the answers come.
    pub token: CallbackToken,
    pub asked_at: Time,
    pub view: ViewId,
    /// For runs that `have` does not list, the earliest sealing time that is wanted.
    pub since: Time,
    /// How many batches of each run the subscriber has.
    pub have: Vec<(RunId, u64)>,
}

impl ResendRequest {
    /// How long a request is valid. An older one is treated as a replay.
    pub const LIFETIME: Duration = Duration::from_secs(30);
}

impl Carrier {
    /// A carrier at this address, with the default limits.
    pub fn new(url: CarrierUrl) -> Self {
        let (cluster, max_rate, max_bandwidth, jetstream_domain) = Default::default();
        let max_message_bytes = DEFAULT_MESSAGE_BYTES;
        Self { url, cluster, replicas: 1, max_message_bytes, max_rate, max_bandwidth, jetstream_domain }
    }

    /// The servers of the URL, and then the others of their cluster.
    pub fn servers(&self) -> impl Iterator<Item = &String> {
        self.url.servers.iter().chain(self.cluster.iter().filter(|server| !self.url.servers.contains(server)))
    }

    /// How long a connection must wait after it has sent a message of this size.
    pub fn pause_after(&self, bytes: usize) -> Duration {
        let by_rate = self.max_rate.and_then(|rate| Duration::from_secs(1).checked_div(rate));
        by_rate.max(self.max_bandwidth.map(|bandwidth| bandwidth.time_for(bytes))).unwrap_or_default()
    }
}

impl CarrierAccess {
    pub fn uses_tls(&self) -> bool {
        self.carrier.url.is_tls || self.credentials.calls_for_tls()
    }
}

impl Credentials {
    pub fn calls_for_tls(&self) -> bool {
        self.ca.is_some() || self.certificate.is_some()
    }

    /// Whether they name anyone, and do not only say which servers to trust.
    pub fn has_login(&self) -> bool {
        *self != Self { ca: self.ca.clone(), ..Self::default() }
    }

    /// Whether logging in sends a secret that an eavesdropper could use.
    pub fn sends_secret(&self) -> bool {
        self.password.is_some() || self.token.is_some()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

/// The reason why a carrier's URL is invalid. It never quotes the URL, which may hold a password.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("a carrier's URL begins with nats://, tls:// (NATS with TLS), mqtt:// or mqtts://")]
    Scheme,
    #[error("a carrier's URL must not hold a user or a password, since URLs are shown and logged")]
    HasSecret,
    #[error(
        "a carrier's URL names 1 to 16 servers, each as HOST or HOST:PORT with a port up to 65535, with commas between and no path"
    )]
    Servers,
}

/// Each URL scheme, with its protocol, whether it uses TLS, and its default port.
const SCHEMES: [(&str, Protocol, bool, u16); 4] = [
    ("nats://", Protocol::Nats, false, 4222),
    ("tls://", Protocol::Nats, true, 4222),
    ("mqtt://", Protocol::Mqtt, false, 1883),
    ("mqtts://", Protocol::Mqtt, true, 8883),
];

impl FromStr for CarrierUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        if text.contains('@') {
            return Err(UrlError::HasSecret);
        }
        let known = SCHEMES.into_iter().find(|(scheme, ..)| text.starts_with(scheme));
        let (scheme, protocol, is_tls, port) = known.ok_or(UrlError::Scheme)?;
        let server = |part: &str| {
            let part = part.strip_prefix(scheme).unwrap_or(part);
            let part = part.strip_suffix('/').unwrap_or(part);
            [part.to_owned(), format!("{part}:{port}")].into_iter().find(|one| super::split_address(one).is_some())
        };
        let servers: Option<Vec<String>> = text.split(',').map(|part| server(part.trim())).collect();
        let servers = servers.filter(|servers| servers.len() <= MAX_SERVERS).ok_or(UrlError::Servers)?;
        Ok(Self { protocol, is_tls, servers })
    }
}

impl fmt::Display for CarrierUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let own = SCHEMES.iter().find(|(_, protocol, is_tls, _)| (*protocol, *is_tls) == (self.protocol, self.is_tls));
        write!(f, "{}{}", own.map_or("", |(scheme, ..)| scheme), self.servers.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_servers_of_one_kind_and_no_secret() {
        let read = |text: &str| text.parse::<CarrierUrl>().map(|url| url.to_string());
        assert_eq!(read("nats://a,nats://b:1/, [::1]").unwrap(), "nats://a:4222,b:1,[::1]:4222");
        assert_eq!(read("mqtts://broker.example").unwrap(), "mqtts://broker.example:8883");
        assert_eq!(read("nats://user:secret@a"), Err(UrlError::HasSecret));
        assert_eq!(read("http://a"), Err(UrlError::Scheme));
        for bad in ["nats://", "nats://a,mqtt://b", "mqtt://a/topic", "mqtt://a:port", "nats://a:70000"] {
            assert_eq!(read(bad), Err(UrlError::Servers), "{bad}");
        }
    }
}
