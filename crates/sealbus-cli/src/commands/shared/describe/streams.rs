//! Streams and their settings.

use sealbus_authority::{State, Stream};
use sealbus_model::describe_duration;
use serde_json::{Value, json};

use super::mesh;
use crate::report::{or_dash, table};
use crate::values::describe_size;

pub(crate) fn describe_streams(state: &State) -> (Value, String) {
    let mut streams: Vec<&Stream> = state.streams().collect();
    streams.sort_by_key(|stream| &stream.name);
    let json = |stream: &&Stream| {
        let (settings, retention) = (&stream.settings, stream.settings.retention);
        let views = stream
            .live_views()
            .map(|(id, view, key)| json!({ "id": id.0, "description": view.to_string(), "key_version": key }));
        json!({
            "name": stream.name.local(), "mode": settings.mode(), "relay": relay_of(state, stream),
            "broker": settings.broker.map(|broker| json!({
                "shape": broker.mode.shape, "share_per_event": broker.mode.shares_per_event,
                "danger_simulated": broker.accepts_simulated, "trust_broker": broker.accepts_trusted,
            })),
            "carrier": settings.carrier.as_ref().map(|carrier| json!({
                "url": carrier.url.to_string(), "replicas": carrier.replicas,
                "max_message_bytes": carrier.max_message_bytes, "max_rate": carrier.max_rate,
                "max_bandwidth_bits": carrier.max_bandwidth, "jetstream_domain": carrier.jetstream_domain,
            })),
            "mesh": stream.facts().mesh.as_deref().map(mesh::settings_json),
            "origins": origins_of(state, stream), "rate": settings.rate,
            "bandwidth_bits": settings.bandwidth.map(|bandwidth| bandwidth.0),
            "stack": settings.stack.to_string(),
            "lease_seconds": settings.lease.as_secs(), "retain_seconds": retention.time.as_secs(),
            "retain_bytes": retention.cap(), "copies": settings.copies,
            "rotate_seconds": settings.rotate_every.map(|interval| interval.as_secs()),
            "overflow": retention.overflow.to_string(), "policy_version": stream.policy,
            "views": views.collect::<Vec<_>>(), "trust_foreign_publishers": settings.trusts_foreign_publishers,
            "partition_by": settings.partition_by.as_ref().map(|fields| Vec::from_iter(fields.names())),
        })
    };
    let rows = streams.iter().map(|stream| {
        let mut row = stream_row(state, stream);
        row[1].extend(stream.settings.partition_by.as_ref().map(|fields| format!(" by {fields}")));
        row
    });
    (
        streams.iter().map(json).collect(),
        table(["STREAM", "MODE", "LOG AT", "RATE", "RETAINS", "LEASE", "STACK", "ROTATES", "VIEWS"], rows),
    )
}

pub(crate) fn stream_row(state: &State, stream: &Stream) -> [String; 9] {
    let (settings, retention) = (&stream.settings, stream.settings.retention);
    let retains = match retention.time.is_zero() {
        true => format!("nothing (overflow: {})", retention.overflow),
        false => {
            let cap = retention.cap().map(|cap| format!(" or {}", describe_size(cap))).unwrap_or_default();
            let copies = if settings.copies > 1 { format!(" in {} copies", settings.copies) } else { String::new() };
            format!("{}{cap}{copies}", describe_duration(retention.time))
        }
    };
    let (origins, views) = (origins_of(state, stream), stream.live_views().count());
    let rate = settings
        .rate
        .map(|rate| format!("{rate} Hz"))
        .into_iter()
        .chain(settings.bandwidth.map(|bandwidth| bandwidth.to_string()))
        .chain(settings.broker.and_then(|broker| broker.mode.shape).map(|shape| format!("shaped {shape}")));
    [
        stream.name.local().into(),
        settings.mode().into(),
        if origins.is_empty() && settings.mesh.is_none() { "none yet".into() } else { or_dash(origins) },
        or_dash(rate),
        retains,
        describe_duration(settings.lease),
        settings.stack.to_string(),
        or_dash(settings.rotate_every.map(describe_duration)),
        views.to_string(),
    ]
}

fn origins_of(state: &State, stream: &Stream) -> Vec<String> {
    if let Some(carrier) = &stream.settings.carrier {
        return vec![carrier.url.to_string()];
    }
    if stream.settings.broker.is_some() {
        return relay_of(state, stream).into_iter().map(str::to_owned).collect();
    }
    let origins = state.routing(stream.id).map(|routing| routing.origins()).unwrap_or_default();
    let mut names: Vec<String> =
        origins.into_iter().filter_map(|id| Some(state.relay_name(id)?.seen_from(state.domain()))).collect();
    names.sort();
    names
}

fn relay_of<'a>(state: &'a State, stream: &Stream) -> Option<&'a str> {
    state.node(stream.relay?).map(|relay| relay.name.local())
}
