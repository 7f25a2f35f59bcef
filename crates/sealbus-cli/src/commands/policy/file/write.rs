//! Streams and grants as TOML. The keys are the flags of `stream add` and `grant`.

use sealbus_authority::{State, Stream, StreamSettings};
use sealbus_model::{Domain, Grant, describe_duration};
use sealbus_net::system_time;
use toml::Value;

use crate::values::describe_size;

/// The version of the policy file's format.
pub(super) const VERSION: i64 = 1;

/// The keys of one table, with their values, in the order in which they are written.
type TomlKeys = Vec<(&'static str, Value)>;

/// The whole policy file. Its order depends only on its content, so that a difference in git is a difference in policy.
pub(super) fn policy(state: &State) -> String {
    let mut text = format!("version = {VERSION}\ndomain = {}\n", Value::from(state.domain().to_string()));
    let mut streams: Vec<&Stream> = state.streams().collect();
    streams.sort_by_key(|stream| &stream.name);
    for Stream { name, settings, .. } in streams {
        let key = if name.local().contains('.') { format!("\"{}\"", name.local()) } else { name.local().into() };
        text += &format!("\n[streams.{key}]\n{}", lines(&stream_keys(settings)));
    }
    let table = |grant: &Grant| (grant.stream.clone(), lines(&grant_keys(grant, state.domain())));
    let mut grants: Vec<_> = state.grants(system_time()).map(table).collect();
    grants.sort();
    grants.iter().fold(text, |text, (_, table)| text + "\n[[grants]]\n" + table)
}

pub(super) fn stream_keys(settings: &StreamSettings) -> TomlKeys {
    let StreamSettings {
        stack,
        lease,
        retention,
        copies,
        rotate_every,
        rate,
        bandwidth,
        broker,
        mesh,
        carrier,
        trusts_foreign_publishers,
        partition_by,
    } = settings;
    let has_log = !retention.time.is_zero();
    let kept = if has_log { describe_duration(retention.time) } else { "0".into() };
    let index = mesh.as_ref().map(|mesh| mesh.schema.attributes().iter().map(ToString::to_string).collect::<Vec<_>>());
    let flag = |is_set: Option<bool>| is_set.filter(|is_set| *is_set).map(Value::from);
    present([
        ("mode", text(Some(settings.mode()))),
        ("partition-by", text(partition_by.as_ref())),
        ("stack", text(Some(stack))),
        ("lease", text(Some(describe_duration(*lease)))),
        ("retain", text(mesh.is_none().then_some(kept))),
        ("retain-size", text(retention.cap().filter(|_| has_log).map(describe_size))),
        ("copies", (*copies > 1).then(|| (*copies).into())),
        ("overflow", text((!has_log).then_some(retention.overflow))),
        ("rotate-every", text(rotate_every.map(describe_duration))),
        ("rate", text(*rate)),
        ("bandwidth", text(bandwidth.map(|bandwidth| format!("{}bit", bandwidth.0)))),
        ("trust-foreign-publishers", flag(Some(*trusts_foreign_publishers))),
        ("via", text(carrier.as_ref().map(|carrier| &carrier.url))),
        ("via-limit", text(carrier.as_ref().map(|carrier| describe_size(carrier.max_message_bytes.into())))),
        ("via-rate", carrier.as_ref().and_then(|carrier| carrier.max_rate).map(Value::from)),
        ("via-bandwidth", text(carrier.as_ref().and_then(|carrier| Some(format!("{}bit", carrier.max_bandwidth?.0))))),
        ("via-domain", text(carrier.as_ref().and_then(|carrier| carrier.jetstream_domain.as_ref()))),
        ("replicas", carrier.as_ref().filter(|_| has_log).map(|carrier| carrier.replicas.into())),
        ("shape", text(broker.and_then(|broker| broker.mode.shape))),
        ("share-per-event", flag(broker.map(|broker| broker.mode.shares_per_event))),
        ("trust-broker", flag(broker.map(|broker| broker.accepts_trusted))),
        ("danger-simulated", flag(broker.map(|broker| broker.accepts_simulated))),
        ("index", index.map(Value::from)),
        ("epoch", text(mesh.as_ref().map(|mesh| describe_duration(mesh.epoch)))),
        ("routing", text(mesh.as_ref().map(|mesh| mesh.strategy))),
        ("routing-depth", mesh.as_ref().map(|mesh| mesh.schema.depth().into())),
        ("events-per-capsule", text(mesh.as_ref().and_then(|mesh| mesh.events_per_capsule))),
    ])
}

fn grant_keys(Grant { who, action, stream, scope, until, history, pin, .. }: &Grant, home: &Domain) -> TomlKeys {
    let replaced = scope.pseudonyms.as_ref().map(|one| one.fields.paths().map(ToString::to_string).collect::<Vec<_>>());
    present([
        ("who", text(Some(who.seen_from(home)))),
        ("action", text(Some(action))),
        ("where", text(scope.filter.as_ref())),
        ("fields", text(scope.field_list())),
        ("rate", text(scope.rate)),
        ("pseudonym", replaced.map(Value::from)),
        ("until", text(*until)),
        ("history", history.then_some(true.into())),
        ("pin", text(*pin)),
        // The stream comes last, so that a file which is cut short cannot make a grant without its limits.
        ("stream", text(Some(stream.seen_from(home)))),
    ])
}

fn text(value: Option<impl ToString>) -> Option<Value> {
    value.map(|value| value.to_string().into())
}

fn present(keys: impl IntoIterator<Item = (&'static str, Option<Value>)>) -> TomlKeys {
    keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

fn lines(keys: &TomlKeys) -> String {
    keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
}
