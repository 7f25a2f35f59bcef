//! Streams that travel on a carrier: NATS or an MQTT broker.

use sealbus_crypto::stack::Modules;
use sealbus_model::Bandwidth;
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::wire::carrier::{
    Carrier, CarrierUrl, Credentials, MAX_MESSAGE_BYTES, MAX_PAUSE, MAX_SERVERS, MIN_MESSAGE_BYTES, Protocol,
};
use sealbus_proto::wire::snapshot::Overflow;

use crate::policy::tables::{Stream, cutoff_requests};
use crate::state::{PolicyError, State, require};

/// The most replicas that JetStream keeps of a stream.
const MAX_REPLICAS: u8 = 5;

pub(crate) const CARRIER_IS_FOR_ONE_DOMAIN: &str =
    "a stream on a carrier that keeps no log is for its own domain's members; share one on JetStream or on relays";

/// Changes to a stream's carrier. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CarrierOptions {
    pub url: Option<CarrierUrl>,
    pub credentials: Option<Credentials>,
    pub setup_credentials: Option<Credentials>,
    pub replicas: Option<u8>,
    pub max_message_bytes: Option<u32>,
    /// Zero for no limit.
    pub max_rate: Option<u32>,
    /// Zero for no limit.
    pub max_bandwidth: Option<Bandwidth>,
    /// Empty for none.
    pub jetstream_domain: Option<String>,
    /// The addresses of the other servers in the carrier's cluster.
    pub cluster: Option<Vec<String>>,
}

impl CarrierOptions {
    /// Fills in what is left out with what a new stream has, if a carrier is named.
    pub(crate) fn or_defaults(self, has_log: bool) -> Self {
        if self.url.is_none() {
            return self;
        }
        Self {
            replicas: self.replicas.or(has_log.then_some(1)),
            max_rate: Some(self.max_rate.unwrap_or_default()),
            max_bandwidth: Some(self.max_bandwidth.unwrap_or_default()),
            jetstream_domain: Some(self.jetstream_domain.unwrap_or_default()),
            ..self
        }
    }
}

impl State {
    /// The scans that are due: one for each lost right to publish whose end has to be looked for in a JetStream log.
    pub fn cutoff_scans(&self) -> impl Iterator<Item = (&Stream, CutoffScan)> {
        self.streams_on_carriers().filter(|stream| stream.is_in_jetstream()).flat_map(move |stream| {
            cutoff_requests(stream, CutoffScan::id(stream.id)).into_iter().filter_map(move |awaited| {
                let publisher = stream.publishers.get(&awaited.publisher)?;
                let keys = publisher.signing_keys(&self.member(awaited.publisher)?.keys?.signing).clone();
                let modules = Modules { library: None, banned: self.settings.banned.clone() };
                let scan = CutoffScan::new(stream.id, awaited, keys, modules);
                Some((stream, scan.with_former_keys(publisher.former_keys().cloned().collect())))
            })
        })
    }
}

/// Applies the options to `stream`, a copy that the caller then stores. `before` is the stream without any of this
/// step's options, and `names_relay` is whether those include a relay.
pub(crate) fn apply_carrier_options(
    stream: &mut Stream,
    before: &Stream,
    options: &CarrierOptions,
    names_relay: bool,
) -> Result<(), PolicyError> {
    let old = stream.settings.carrier.clone();
    let Some(url) = options.url.clone().or(old.as_ref().map(|old| old.url.clone())) else {
        return require(*options == CarrierOptions::default(), PolicyError::NoCarrier);
    };
    let old = old.unwrap_or_else(|| Carrier::new(url.clone()));
    // Credentials must not go to servers for which they were not given, or without the TLS that they had.
    let is_elsewhere = (url.protocol, url.is_tls) != (old.url.protocol, old.url.is_tls)
        || !url.servers.iter().all(|one| old.url.servers.contains(one));
    let keeps_credentials = (options.credentials.is_none() && stream.carrier_credentials != Credentials::default())
        || (options.setup_credentials.is_none() && stream.carrier_setup_credentials.is_some());
    require(!is_elsewhere || !keeps_credentials, PolicyError::CredentialsForOtherServers)?;
    let cluster = options.cluster.clone().or((url == old.url).then_some(old.cluster));
    let carrier = Carrier {
        url,
        cluster: cluster.into_iter().flatten().take(MAX_SERVERS).collect(),
        replicas: options.replicas.unwrap_or(old.replicas),
        max_message_bytes: options.max_message_bytes.unwrap_or(old.max_message_bytes),
        max_rate: options.max_rate.or(old.max_rate).filter(|rate| *rate > 0),
        max_bandwidth: options.max_bandwidth.or(old.max_bandwidth).filter(|bandwidth| bandwidth.0 > 0),
        jetstream_domain: options.jetstream_domain.clone().or(old.jetstream_domain).filter(|name| !name.is_empty()),
    };
    stream.carrier_credentials = options.credentials.clone().unwrap_or(stream.carrier_credentials.clone());
    let setup_credentials = options.setup_credentials.clone().or(stream.carrier_setup_credentials.take());
    stream.carrier_setup_credentials = setup_credentials.filter(|credentials| *credentials != Credentials::default());
    require_fit_for_carrier(stream, &carrier, options, names_relay)?;
    stream.settings.carrier = Some(carrier);
    stream.relay = stream.relay.filter(|_| before.is_in_jetstream() && stream.is_in_jetstream());
    let has_moved = before.settings.carrier.is_none() || before.is_in_jetstream() != stream.is_in_jetstream();
    require(
        !has_moved || !stream.has_had_runs,
        "once a stream has been published on, it cannot move to a carrier, or gain or lose its log there; add another",
    )
}

fn require_fit_for_carrier(
    stream: &Stream,
    carrier: &Carrier,
    options: &CarrierOptions,
    names_relay: bool,
) -> Result<(), PolicyError> {
    let (settings, mut credentials) =
        (&stream.settings, stream.carrier_setup_credentials.iter().chain([&stream.carrier_credentials]));
    let is_subject_token =
        |name: &String| name.len() <= 64 && name.chars().all(|one| one.is_ascii_alphanumeric() || "-_".contains(one));
    let (is_nats, has_log) = (carrier.url.protocol == Protocol::Nats, !settings.retention.time.is_zero());
    require(settings.broker.is_none() && settings.mesh.is_none(), "only a stream in relay mode can have a carrier")?;
    require(has_log || !names_relay, "a stream on a carrier that keeps no log has no relay")?;
    require(is_nats || !has_log, PolicyError::RetentionOnMqtt)?;
    let rules = [
        (
            settings.retention.overflow == Overflow::Gap,
            "a carrier cannot make publishers wait for a subscriber; use JetStream, or a relay",
        ),
        (settings.bandwidth.is_none(), "only relays can hold a publisher to a bandwidth"),
        (has_log || options.replicas.is_none(), "only a stream that JetStream retains has replicas"),
        ((1..=MAX_REPLICAS).contains(&carrier.replicas), "JetStream keeps 1 to 5 replicas"),
        (
            (MIN_MESSAGE_BYTES..=MAX_MESSAGE_BYTES).contains(&carrier.max_message_bytes),
            "a carrier's limit on one message is from 64KiB to 2MiB",
        ),
        (
            is_nats || credentials.all(|one| one.token.is_none() && one.nats_creds.is_none() && one.nkey.is_none()),
            "an MQTT broker takes a user and a password, or a certificate; a token, an nkey or a .creds \
             file is for NATS",
        ),
        (!is_nats || carrier.pause_after(1).is_zero(), "only a stream on an MQTT broker is paced"),
        (
            carrier.pause_after(MIN_MESSAGE_BYTES as usize) <= MAX_PAUSE,
            "a carrier is paced at no less than 2 messages and 1.05Mbit a second",
        ),
        (has_log || carrier.jetstream_domain.is_none(), "only a stream that JetStream retains has a JetStream domain"),
        (
            carrier.jetstream_domain.iter().all(is_subject_token),
            "a JetStream domain has up to 64 letters, digits, - and _",
        ),
    ];
    rules.into_iter().try_for_each(|(holds, rule)| require(holds, rule))
}
