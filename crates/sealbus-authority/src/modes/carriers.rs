//! Streams that travel on a carrier: NATS or an MQTT broker.

use sealbus_crypto::stack::Modules;
use sealbus_proto::carrier::CutoffScan;
use sealbus_proto::wire::carrier::{
    Carrier, CarrierUrl, Credentials, DEFAULT_MESSAGE_BYTES, MAX_MESSAGE_BYTES, MAX_SERVERS, MIN_MESSAGE_BYTES,
    Protocol,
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
    pub replicas: Option<u8>,
    pub max_message_bytes: Option<u32>,
    /// The addresses of the other servers in the carrier's cluster.
    pub cluster: Option<Vec<String>>,
}

impl State {
    /// The scans that are due: one for each lost right to publish whose end has to be looked for in a JetStream log.
    pub fn cutoff_scans(&self) -> impl Iterator<Item = (&Stream, CutoffScan)> {
        self.streams().filter(|stream| stream.is_in_jetstream()).flat_map(move |stream| {
            cutoff_requests(stream, CutoffScan::id(stream.id)).into_iter().filter_map(move |awaited| {
                let keys = self.member(awaited.publisher)?.keys?.signing.clone();
                let modules = Modules { library: None, banned: self.settings.banned.clone() };
                Some((stream, CutoffScan::new(stream.id, awaited, keys, modules)))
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
    let CarrierOptions { url, credentials, replicas, max_message_bytes, cluster } = options.clone();
    let old = stream.settings.carrier.as_ref();
    let Some(url) = url.or(old.map(|old| old.url.clone())) else {
        return require(*options == CarrierOptions::default(), PolicyError::NoCarrier);
    };
    // Credentials must not go to servers for which they were not given, or without the TLS that they had.
    let is_elsewhere = old.is_some_and(|Carrier { url: old, .. }| {
        (url.protocol, url.is_tls) != (old.protocol, old.is_tls)
            || !url.servers.iter().all(|one| old.servers.contains(one))
    });
    require(
        credentials.is_some() || !is_elsewhere || stream.carrier_credentials == Credentials::default(),
        PolicyError::CredentialsForOtherServers,
    )?;
    let carrier = Carrier {
        url,
        cluster: cluster.into_iter().flatten().take(MAX_SERVERS).collect(),
        replicas: replicas.or(old.map(|old| old.replicas)).unwrap_or(1),
        max_message_bytes: max_message_bytes.or(old.map(|old| old.max_message_bytes)).unwrap_or(DEFAULT_MESSAGE_BYTES),
    };
    let kept = old.filter(|old| old.url == carrier.url && options.cluster.is_none());
    let carrier = Carrier { cluster: kept.map_or(carrier.cluster, |old| old.cluster.clone()), ..carrier };
    stream.carrier_credentials = credentials.unwrap_or(stream.carrier_credentials.clone());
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
    let (settings, credentials) = (&stream.settings, &stream.carrier_credentials);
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
            is_nats || (credentials.token.is_none() && credentials.nats_creds.is_none()),
            "an MQTT broker takes a user and a password, or a certificate; a token or a .creds file is for NATS",
        ),
    ];
    rules.into_iter().try_for_each(|(holds, rule)| require(holds, rule))
}
