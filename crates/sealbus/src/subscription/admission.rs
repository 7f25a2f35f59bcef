//! Finding out whether the network can give a subscription what it asks for.

use sealbus_model::rate::includes;
use sealbus_model::{NodeName, describe_duration};
use sealbus_proto::wire::routing::{MAX_PATHS, Route, RouteRequirements, RouteRole, Shortfall};
use sealbus_proto::wire::snapshot::{Expiry, Snapshot, StreamAccess};

use super::options::{StartAt, SubscribeOptions};
use crate::error::Error;
use crate::handle::StreamHandle;

/// The routes that were planned for this need, or failing that the ones that every reader has.
pub(super) fn routes<'a>(snapshot: &'a Snapshot, handle: &StreamHandle, need: RouteRequirements) -> &'a [Route] {
    let plan = snapshot
        .stream(handle.stream)
        .and_then(|access| access.plan(need).or(access.plan(RouteRequirements::default())));
    plan.map_or(&[], |plan| &plan.routes)
}

/// Refuses a need that the stream's settings or the member's grant rule out. The authority is not asked.
pub(super) fn check_need(access: &StreamAccess, handle: &StreamHandle, need: RouteRequirements) -> Result<(), Error> {
    let (stream, granted) = (&handle.usage.stream, access.read.as_ref().and_then(|read| read.rate));
    let refusal = match (need.rate, access.stream.rate, granted) {
        _ if need.paths.is_some_and(|paths| !(1..=MAX_PATHS).contains(&paths)) => {
            format!("a subscription has 1 to {MAX_PATHS} paths")
        }
        _ if access.via.is_some() && (need.paths.is_some_and(|paths| paths > 1) || need.max_latency.is_some()) => {
            format!("{stream} is on a carrier, whose own routes cannot be chosen from here")
        }
        (Some(_), None, _) => {
            format!("{stream} has no declared rate, so it cannot be read at a lower one; its owner can declare one")
        }
        (Some(wanted), Some(declared), _) if wanted > declared => {
            format!("{stream} has {declared} Hz, so ask for that or less")
        }
        (Some(wanted), _, Some(granted)) if !includes(Some(granted), Some(wanted)) => {
            format!(
                "{} is granted {granted} Hz of {stream}, so ask for that, or for a rate that divides it",
                handle.usage.member
            )
        }
        _ => return Ok(()),
    };
    Err(handle.usage.not_admitted(refusal))
}

/// Refuses the options that a mesh cannot meet, and warns of those that have no effect in one.
pub(super) fn check_mesh_options(options: &SubscribeOptions, handle: &StreamHandle) -> Result<(), Error> {
    let stream = &handle.usage.stream;
    let refusal = match options.need {
        _ if options.durable.is_some() => "has no log for a durable subscription to resume from",
        RouteRequirements { rate: Some(_), .. } => "has no relay to thin it; a grant with a rate gives the same ticks",
        RouteRequirements { paths: Some(2..), .. } | RouteRequirements { max_latency: Some(_), .. } => {
            "plans no routes, and mends its own"
        }
        _ => {
            if options.start != StartAt::Now {
                tracing::warn!("{stream} retains nothing, so the subscription starts from now");
            }
            if options.stop_at_end {
                tracing::warn!("{stream} retains nothing, so its end is reached at once");
            }
            return Ok(());
        }
    };
    Err(handle.usage.invalid(format!("{stream} is a mesh, which {refusal}")))
}

/// Waits for the authority to plan routes for a need, and fails if they fall short. The process must already be
/// reporting that need.
pub(super) async fn admit(handle: &StreamHandle, need: RouteRequirements) -> Result<(), Error> {
    let (agent, stream) = (&handle.agent, &handle.usage.stream);
    let is_carried = agent.snapshot().stream(handle.stream).is_some_and(|access| access.via.is_some());
    if need != RouteRequirements::default() && !is_carried && agent.refresh().await.is_ok() {
        let is_decided = |snapshot: &Snapshot| {
            snapshot.stream(handle.stream).is_none_or(|access| access.plan(need).is_some_and(|plan| plan.is_current))
        };
        let mut snapshots = agent.watch();
        let _ = tokio::time::timeout(
            handle.options.admission_timeout,
            snapshots.wait_for(|snapshot| snapshot.as_deref().is_some_and(is_decided)),
        )
        .await;
    }
    let snapshot = agent.snapshot();
    let access = snapshot.stream(handle.stream).ok_or_else(|| handle.usage.expired(Expiry::Revoked))?;
    let asks_of_routes = need.paths.is_some_and(|paths| paths > 1) || need.max_latency.is_some();
    if access.plan(need).is_none() && asks_of_routes {
        return Err(handle
            .usage
            .unreachable(format!("only the authority of {stream} can plan such routes, and it has not answered")));
    }
    let Some(plan) = access.plan(need).or(access.plan(RouteRequirements::default())) else { return Ok(()) };
    match plan.shortfall.as_ref().and_then(|shortfall| explain(shortfall, handle, need)) {
        Some(reason)
            if need == RouteRequirements::default()
                && plan.routes.iter().any(|route| route.duty == RouteRole::Active) =>
        {
            tracing::warn!("some publishers of {stream} cannot be heard: {reason}");
            Ok(())
        }
        Some(reason) => Err(handle.usage.not_admitted(reason)),
        None if plan.shortfall.is_some() && asks_of_routes => Err(handle.no_relay_error()),
        None => Ok(()),
    }
}

/// Describes a shortfall, and what would remove it. `None` for a missing relay, which may only be starting.
fn explain(shortfall: &Shortfall, handle: &StreamHandle, need: RouteRequirements) -> Option<String> {
    let name = |relay: &NodeName| relay.seen_from(handle.agent.identity().name.domain());
    let list = |relays: &[NodeName], between| relays.iter().map(name).collect::<Vec<_>>().join(between);
    let (member, wanted) = (&handle.usage.member, usize::from(need.paths.unwrap_or(1)));
    Some(match shortfall {
        Shortfall::NoRelay => return None,
        Shortfall::Paths { found, from, to } => {
            let exist = match found {
                0 => "no path exists".into(),
                1 => "only one path exists".into(),
                many => format!("only {many} paths exist"),
            };
            let ends = [("the publisher", from), (member, to)].into_iter().filter(|(_, relays)| relays.len() < wanted);
            let remedy = match (found, ends.map(|(who, _)| who).collect::<Vec<_>>()) {
                (0, _) => "a link must join them".into(),
                (_, ends) if ends.is_empty() => {
                    "paths share no relay, so more links are needed, by way of other relays".into()
                }
                (_, ends) => format!("paths share no relay, so {} must attach at {wanted} relays", ends.join(" and ")),
            };
            format!("{exist} between {} and {}; {remedy}", list(from, "/"), list(to, "/"))
        }
        Shortfall::Latency { route, takes } => {
            let (limit, takes) = (describe_duration(need.max_latency.unwrap_or_default()), describe_duration(*takes));
            format!(
                "the path {} takes {takes}, which is more than {limit}; allow {takes}, or add a quicker link",
                list(route, " > ")
            )
        }
        Shortfall::Capacity { from, to, needed, spare } => format!(
            "the link from {} to {} has {spare} to spare, and this needs {needed}; ask for a lower \
             rate, or give the link more bandwidth",
            name(from),
            name(to)
        ),
    })
}
