//! Waiting for logs to move from one relay to another.

use std::collections::BTreeSet;
use std::time::Duration;

use indicatif::HumanBytes;
use sealbus_authority::{Draft, PolicyError, Presence, State, Stream};
use sealbus_crypto::SystemEntropy;
use sealbus_model::NodeId;
use sealbus_net::system_time;
use sealbus_proto::wire::management::{CopyProgress, LogReport};
use sealbus_server::authority::Authority;
use tokio::time::Instant;

use crate::caller::{self, output::Output};
use crate::failure::{Exit, Failure};
use crate::report::or_dash;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a move may be held up before the command stops waiting for it.
const PATIENCE: Duration = Duration::from_secs(15);

/// Refuses a change that would move a log from a running relay to one that is not, which would stop the stream.
pub(crate) async fn check_targets<T>(
    authority: &Authority,
    step: impl FnOnce(&mut Draft<'_>) -> Result<T, PolicyError>,
    remedy: &str,
) -> Result<(), Failure> {
    let (before, presence, mut entropy) = (authority.state().await?, authority.presence().await?, SystemEntropy);
    let mut draft = Draft::new(&before, system_time(), &mut entropy);
    step(&mut draft)?;
    let Some(after) = draft.finish().map(|commit| commit.state) else { return Ok(()) };
    let is_running = |relay: &NodeId| presence.iter().any(|one| one.node == *relay && one.is_connected);
    for stream in after.stream_changes(&before).filter_map(|(_, new)| new) {
        let is_new = |from| before.stream(stream.id).is_none_or(|old| !old.moves.contains_key(from));
        let mut begun = stream.moves.iter().filter(|(from, _)| is_new(from) && is_running(from));
        let has_log = |id| before.routing(stream.id).is_some_and(|routing| routing.origins().contains(&id));
        let can_take =
            |to: &BTreeSet<NodeId>| to.iter().any(is_running) && to.iter().all(|id| is_running(id) || has_log(*id));
        if let Some((from, _)) = begun.find(|(_, one)| !can_take(&one.to)) {
            let cause = format!(
                "this would move {}, and a relay that is to take it is not running",
                describe(&after, stream, *from)
            );
            return Err(Failure::new(Exit::Unreachable, cause).note("nothing was changed").help(remedy));
        }
    }
    Ok(())
}

/// Waits for the moves that `is_awaited` selects, by their stream and their old relay, and shows their progress. The
/// relays go on without the command.
pub(crate) async fn await_moves(
    authority: &Authority,
    is_awaited: impl Fn(&Stream, NodeId) -> bool,
) -> Result<(), Failure> {
    let (mut copied_at, mut begun) = (Instant::now(), Vec::new());
    let outcome = loop {
        caller::require_present()?;
        let (state, presence) = (authority.state().await?, authority.presence().await?);
        let each = state.streams().flat_map(|stream| stream.moves.keys().map(move |from| (stream, *from)));
        let moves: Vec<(&Stream, NodeId)> = each.filter(|(stream, from)| is_awaited(stream, *from)).collect();
        let Some(&(stream, from)) = moves.first() else { break Ok(state.clone()) };
        if begun.is_empty() {
            begun = moves.iter().map(|(stream, from)| (stream.id, *from, describe(&state, stream, *from))).collect();
            begun.iter().for_each(|(.., one)| say!("moving {one}"));
        }
        let left: Vec<u64> = moves.iter().flat_map(|(stream, from)| bytes_left(&presence, stream, *from)).collect();
        if !left.is_empty() {
            copied_at = Instant::now();
            let left = HumanBytes(left.into_iter().fold(0, u64::saturating_add));
            caller::show(Output::Progress(Some(format!("copying, with up to {left} left"))))?;
        }
        let is_serving = authority.is_serving().await?;
        if copied_at.elapsed() >= PATIENCE || !is_serving {
            let cause = if is_serving {
                obstacle(&state, &presence, stream, from)
            } else {
                "the authority is not running".into()
            };
            break Err(Failure::new(
                Exit::Unreachable,
                format!("{} has not moved yet: {cause}", describe(&state, stream, from)),
            )
            .note("the move goes on by itself once it can, and nothing is deleted before it is complete")
            .help("keep the old relay until `sealbus status` no longer shows a log there"));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    caller::show(Output::Progress(None))?;
    let state = outcome?;
    for (stream, from, one) in begun {
        let is_left = state.routing(stream).is_some_and(|routing| !routing.origins().contains(&from));
        if !is_left || state.node(from).is_some_and(|node| node.revoked_at.is_some()) {
            return Err(Failure::new(Exit::Other, format!("another change has called off the move of {one}")));
        }
        say!("moved {one}");
    }
    Ok(())
}

fn describe(state: &State, stream: &Stream, from: NodeId) -> String {
    let to = or_dash(stream.moves[&from].to.iter().map(|id| name_of(state, *id)));
    format!("the log of {} from {} to {to}", stream.name.local(), name_of(state, from))
}

/// What each relay that is copying this log has yet to go through.
fn bytes_left(presence: &[Presence], stream: &Stream, from: NodeId) -> Vec<u64> {
    let left = |to: &NodeId| match log_at(presence, stream, *to)?.sources.get(&from)? {
        CopyProgress::Copying { left, .. } => Some(*left),
        _ => None,
    };
    stream.moves[&from].to.iter().filter_map(left).collect()
}

/// Why a move that copies nothing is not over.
fn obstacle(state: &State, presence: &[Presence], stream: &Stream, from: NodeId) -> String {
    let (old, targets) = (name_of(state, from), &stream.moves[&from].to);
    let has_failed = |to: &&NodeId| {
        let progress = log_at(presence, stream, **to).and_then(|log| log.sources.get(&from));
        matches!(progress, Some(CopyProgress::Failed | CopyProgress::Unreachable))
    };
    let away = [&from].into_iter().chain(targets).find(|id| log_at(presence, stream, **id).is_none());
    match (away, targets.iter().find(has_failed)) {
        (Some(relay), _) => format!("{} is not running, or cannot reach the authority", name_of(state, *relay)),
        (_, Some(to)) => format!("{} cannot reach {old}, or has no room on its disk", name_of(state, *to)),
        _ => format!("a publisher that has not heard of the move is still connected to {old}"),
    }
}

fn log_at<'a>(presence: &'a [Presence], stream: &Stream, relay: NodeId) -> Option<&'a LogReport> {
    let running = presence.iter().filter(|one| one.node == relay && one.is_connected);
    running.flat_map(|one| &one.report.storage).flat_map(|storage| &storage.logs).find(|log| log.stream == stream.id)
}

fn name_of(state: &State, relay: NodeId) -> String {
    state.relay_name(relay).map_or_else(|| relay.to_string(), |name| name.seen_from(state.domain()))
}
