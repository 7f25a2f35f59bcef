//! `erase`: deletes some partitions of a stream wherever they are stored.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_authority::{Draft, Presence, State, Stream};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{Filter, NodeId, StreamName};
use sealbus_net::system_time;
use sealbus_server::authority::Authority;
use serde_json::json;
use tokio::time::Instant;

use crate::args::Erase;
use crate::caller;
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, or_dash};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long it waits for holders that are running. They go on without the command.
const PATIENCE: Duration = Duration::from_secs(20);
/// The most members that a line of text names. `--json` has all.
const MAX_NAMED: usize = 20;

pub(crate) async fn run(authority: &Authority, flags: Erase) -> Result<(), Failure> {
    let (state, filter) =
        (authority.state().await?, flags.filter.parse::<Filter>().map_err(sealbus_authority::PolicyError::from)?);
    let name = StreamName::parse_in(&flags.stream, state.domain())?;
    let describe =
        |count: usize| format!("{count} {} of {}", if count == 1 { "prefix" } else { "prefixes" }, name.local());
    let (_, count) = Draft::new(&state, system_time(), &mut SystemEntropy).erase(&name, &filter)?;
    if count > 0 && !flags.discard.discard {
        let cause = format!("this would discard all events under {}, and refuse any more for good", describe(count));
        return Err(Failure::new(Exit::BadInput, cause)
            .note("nothing was changed")
            .help("run it again with --discard"));
    }
    let committed = authority.change(|draft| draft.erase(&name, &filter)).await??;
    let (policy, count) = committed.outcome;
    match count {
        0 => say!("that had been erased from {} already", name.local()),
        _ => say!("ordered the erasure of {}", describe(count)),
    }
    let began = Instant::now();
    let (state, relays, members) = loop {
        caller::require_present()?;
        let (state, presence) = (authority.state().await?, authority.presence().await?);
        let Some(stream) = state.stream_named(&name) else { return Ok(()) };
        let relays = state.yet_to_erase(stream, policy);
        let members = unconfirmed_members(&state, stream, &filter, &presence, committed.after.revision());
        let is_running = |id: &NodeId| presence.iter().any(|one| one.node == *id && one.is_connected);
        let is_awaited = relays.iter().any(|id| is_running(id) || state.node(*id).is_none())
            || presence.iter().any(|one| members.contains(&one.node) && is_behind(one, committed.after.revision()));
        if !is_awaited || began.elapsed() >= PATIENCE || !authority.is_serving().await? {
            break (state, relays, members);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    let relay_name =
        |id: &NodeId| state.relay_name(*id).map_or_else(|| id.to_string(), |name| name.seen_from(state.domain()));
    let mut removed = Vec::new();
    for (id, done) in
        state.stream_named(&name).iter().flat_map(|stream| &stream.erased_at).filter(|(_, done)| done.through >= policy)
    {
        // A relay counts only the last erasures that it has done.
        let events = (done.through == policy).then_some(done.events);
        say!(
            "{} has removed {}",
            relay_name(id),
            events.map_or("them".into(), |events| counted(events, "sealed event"))
        );
        removed.push(json!({ "relay": relay_name(id), "events": events }));
    }
    let relays = Vec::from_iter(relays.iter().map(relay_name));
    for relay in &relays {
        say!("warning: {relay} has not confirmed it, and may still hold those events; it removes them once it hears");
    }
    let [members, revoked] = [false, true].map(|is_revoked| {
        let own =
            members.iter().filter(|id| state.node(**id).is_some_and(|node| node.revoked_at.is_some()) == is_revoked);
        BTreeSet::from_iter(own.filter_map(|id| Some(state.member(*id)?.name.seen_from(state.domain()))))
    });
    let remedies = [
        (&members, "A spool or a gateway of theirs removes those events when it next runs and hears of the order"),
        (&revoked, "They are revoked and will never hear, so ask them to delete any spool"),
    ];
    for (members, remedy) in remedies.into_iter().filter(|(members, _)| !members.is_empty()) {
        let rest =
            members.len().checked_sub(MAX_NAMED + 1).map(|more| format!(" and {} more, which --json lists", more + 1));
        say!(
            "note: not confirmed by {}{}. {remedy}",
            or_dash(members.iter().take(MAX_NAMED)),
            rest.unwrap_or_default()
        );
    }
    let json = json!({
        "stream": name.local(), "prefixes": count, "removed": removed,
        "unconfirmed_relays": relays, "unconfirmed_members": &members | &revoked,
    });
    report::print(flags.json.json, &json, "")
}

/// The members that could have had the erased events, and have a home, but no process on the stream that has
/// confirmed the order.
fn unconfirmed_members(
    state: &State,
    stream: &Stream,
    filter: &Filter,
    presence: &[Presence],
    revision: u64,
) -> BTreeSet<NodeId> {
    let behind = BTreeSet::from_iter(presence.iter().filter(|one| is_behind(one, revision)).map(|one| one.node));
    let uses_stream = |one: &&Presence| {
        let (runs, subscriptions) = (&one.report.publishing, &one.report.subscribing);
        let mut used = runs.iter().map(|run| run.stream).chain(subscriptions.iter().map(|one| one.stream));
        one.is_connected && !behind.contains(&one.node) && used.any(|id| id == stream.id)
    };
    let confirmed = BTreeSet::from_iter(presence.iter().filter(uses_stream).map(|one| one.node));
    &state.holders_of_partitions(stream, filter) - &confirmed
}

/// Whether a process is running, and has yet to confirm a revision.
fn is_behind(process: &Presence, revision: u64) -> bool {
    process.is_connected && process.confirmed < revision
}
