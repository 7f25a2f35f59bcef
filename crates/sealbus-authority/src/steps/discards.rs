//! Which stored events a change would delete or put out of reach.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{NodeId, NodeName, StreamName, Time};
use sealbus_proto::wire::carrier::CarrierUrl;

use crate::audit::tables::AlarmCause;
use crate::policy::tables::{Stream, StreamSettings};
use crate::state::State;

/// How long after its start an authority knows which relays are away, and what the others lack.
const REPORTING_TIME: Duration = Duration::from_secs(15);

/// Stored events of one stream that no one could read after a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Discard {
    pub stream: StreamName,
    pub events: Discarded,
    /// False if the authority has heard of no publishing on the stream, but may have missed some.
    pub is_published: bool,
}

/// Which of a stream's events go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Discarded {
    /// The stream is removed.
    Removed,
    /// The stream no longer has a log.
    WholeLog,
    /// Retention falls from `was` to `age`.
    OlderThan { age: Duration, was: Duration },
    /// The retained size falls from `was`, or from no limit, to `bytes`.
    BeyondSize { bytes: u64, was: Option<u64> },
    /// The stream changes its mode, or moves to a carrier, and its log does not follow.
    InEarlierMode,
    /// The stream moves to other servers, and its log stays on these.
    OnCarrier(CarrierUrl),
    /// What only this relay or broker holds. It is gone from the network, or is no longer the stream's broker.
    HeldBy(NodeName),
}

/// Compares a domain before and after a change. `after` may be a draft whose routes have not been planned yet.
///
/// `up_since` is when the authority last started, if it is running. Publishers go on without it, so a stream that is
/// older than that may hold events of which it never heard.
pub fn discards(before: &State, after: &State, up_since: Option<Time>, now: Time) -> Vec<Discard> {
    let relays = after.network().relays;
    let mut all = Vec::new();
    let concerned: Vec<&Stream> = match after.differs_for_all(before) {
        true => before.streams().collect(),
        false => after.stream_changes(before).filter_map(|(old, _)| old).collect(),
    };
    for old in concerned.into_iter().filter(|old| !old.settings.retention.time.is_zero()) {
        let log_holders = log_holders_of(before, old);
        if !old.has_had_runs && !may_have_unreported_runs(before, old, &log_holders, up_since) {
            continue;
        }
        let discard = |events| Discard { stream: old.name.clone(), events, is_published: old.has_had_runs };
        let Some(new) = after.stream(old.id) else {
            all.push(discard(Discarded::Removed));
            continue;
        };
        let is_kept_elsewhere = |lost: NodeId| {
            let mut left = old.copy_relays.iter().filter(|id| relays.contains_key(id));
            let is_informed =
                up_since.is_some_and(|start| added_at(old) >= start || now.since(start) >= REPORTING_TIME);
            is_informed && !before.is_recovering() && left.any(|copy| has_all_of(before, old, *copy, lost))
        };
        let is_gone = |id: &&NodeId| match new.settings.broker {
            Some(_) => new.relay != Some(**id) || after.brokers().all(|broker| broker.id != **id),
            None => !relays.contains_key(id) && !is_kept_elsewhere(**id),
        };
        let lost = match whole_loss(&old.settings, &new.settings) {
            Some(whole) => vec![whole],
            None => {
                let gone = log_holders.iter().filter(is_gone).filter_map(|id| before.relay_name(*id).cloned());
                shrinkage(&old.settings, &new.settings).chain(gone.map(Discarded::HeldBy)).collect()
            }
        };
        all.extend(lost.into_iter().map(discard));
    }
    all.sort_by(|one, other| one.stream.cmp(&other.stream));
    all
}

/// Whether a copy has all that another holds: it is complete, and is sent all that the other is. Only a running authority
/// knows of alarms.
fn has_all_of(state: &State, stream: &Stream, copy: NodeId, other: NodeId) -> bool {
    let mut origins = stream.publishers.values().map(|publisher| &publisher.origins);
    stream.copy_relays.contains(&other)
        && !state.has_alarm(copy, &AlarmCause::FewCopies { stream: stream.name.clone() })
        && origins.all(|origins| origins.contains(&copy) || !origins.contains(&other))
}

/// The relays, or the broker, that may hold a log of the stream.
fn log_holders_of(state: &State, stream: &Stream) -> BTreeSet<NodeId> {
    match stream.settings.broker {
        Some(_) => stream.relay.into_iter().collect(),
        None => state
            .routing(stream.id)
            .iter()
            .flat_map(|routing| routing.origins())
            .filter(|id| !stream.has_bridge_at(*id))
            .collect(),
    }
}

/// Whether the stream may have had runs of which the authority has not heard. A restore forgets runs, another domain
/// reports its members' runs late, and every log but the built-in relay's takes events while the authority is away.
fn may_have_unreported_runs(
    state: &State,
    stream: &Stream,
    log_holders: &BTreeSet<NodeId>,
    up_since: Option<Time>,
) -> bool {
    let added_at = added_at(stream);
    let was_restored = added_at < state.backups.history_lost_at();
    let has_foreign_publisher = stream.publishers.keys().any(|id| state.node(*id).is_none());
    let is_separate = |id: &NodeId| !state.node(*id).is_some_and(|node| node.is_built_in_relay());
    let outlives_authority = stream.is_in_jetstream() || log_holders.iter().any(is_separate);
    was_restored || has_foreign_publisher || (outlives_authority && up_since.is_none_or(|start| added_at < start))
}

fn added_at(stream: &Stream) -> Time {
    stream.views.values().map(|view| view.created_at).min().unwrap_or(Time::MIN)
}

/// Why none of the log would be left under the new settings. `None` if it stays.
fn whole_loss(old: &StreamSettings, new: &StreamSettings) -> Option<Discarded> {
    match (&old.carrier, &new.carrier) {
        _ if new.retention.time.is_zero() => Some(Discarded::WholeLog),
        (Some(old), Some(new)) => {
            let is_known = |server| old.url.servers.contains(server) || old.cluster.contains(server);
            (!new.url.servers.iter().any(is_known) || old.jetstream_domain != new.jetstream_domain)
                .then(|| Discarded::OnCarrier(old.url.clone()))
        }
        (None, None) if old.mode() == new.mode() => None,
        _ => Some(Discarded::InEarlierMode),
    }
}

/// What a shorter or smaller retention would drop.
fn shrinkage(old: &StreamSettings, new: &StreamSettings) -> impl Iterator<Item = Discarded> {
    let (old, new) = (old.retention, new.retention);
    let by_age = (new.time < old.time).then_some(Discarded::OlderThan { age: new.time, was: old.time });
    by_age
        .into_iter()
        .chain((new.bytes < old.bytes).then_some(Discarded::BeyondSize { bytes: new.bytes, was: old.cap() }))
}
