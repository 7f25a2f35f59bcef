//! Finding out whether the network can give a subscription what it asks for.

use std::time::Duration;

use sealbus_model::rate::includes;
use sealbus_model::{NodeName, describe_duration};
use sealbus_proto::wire::routing::{Duty, MAX_PATHS, Need, Route, Shortfall};
use sealbus_proto::wire::snapshot::{Expiry, Snapshot, StreamAccess};

use crate::Error;
use crate::transport::Target;

/// How long the authority is given to decide. It may have to ask another domain's.
const DECISION_LIMIT: Duration = Duration::from_secs(5);

/// The routes that were planned for this need, or failing that the ones that every reader has.
pub(super) fn routes<'a>(snapshot: &'a Snapshot, target: &Target, need: Need) -> &'a [Route] {
    let plan = snapshot.stream(target.stream).and_then(|access| access.plan(need).or(access.plan(Need::default())));
    plan.map_or(&[], |plan| &plan.routes)
}

/// What can be told without the authority.
pub(super) fn check_need(access: &StreamAccess, target: &Target, need: Need) -> Result<(), Error> {
    let (stream, granted) = (&target.purpose.stream, access.read.as_ref().and_then(|read| read.rate));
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
                target.purpose.member
            )
        }
        _ => return Ok(()),
    };
    Err(Error::NotAdmitted(refusal))
}

/// The process must already be reporting the need.
pub(super) async fn admit(target: &Target, need: Need) -> Result<(), Error> {
    let (agent, stream) = (&target.agent, &target.purpose.stream);
    let is_carried = agent.snapshot().stream(target.stream).is_some_and(|access| access.via.is_some());
    if need != Need::default() && !is_carried && agent.refresh().await.is_ok() {
        let is_decided = |snapshot: &Snapshot| {
            snapshot.stream(target.stream).is_none_or(|access| access.plan(need).is_some_and(|plan| plan.is_current))
        };
        let mut snapshots = agent.watch();
        let _ = tokio::time::timeout(
            DECISION_LIMIT,
            snapshots.wait_for(|snapshot| snapshot.as_deref().is_some_and(is_decided)),
        )
        .await;
    }
    let snapshot = agent.snapshot();
    let access = snapshot.stream(target.stream).ok_or_else(|| target.purpose.lapsed(Expiry::Revoked))?;
    let asks_of_routes = need.paths.is_some_and(|paths| paths > 1) || need.max_latency.is_some();
    if access.plan(need).is_none() && asks_of_routes {
        return Err(Error::Unreachable(format!(
            "only the authority of {stream} can plan such routes, and it has not answered"
        )));
    }
    let Some(plan) = access.plan(need).or(access.plan(Need::default())) else { return Ok(()) };
    match plan.shortfall.as_ref().and_then(|shortfall| explain(shortfall, target, need)) {
        Some(reason) if need == Need::default() && plan.routes.iter().any(|route| route.duty == Duty::Active) => {
            tracing::warn!("some publishers of {stream} cannot be heard: {reason}");
            Ok(())
        }
        Some(reason) => Err(Error::NotAdmitted(reason)),
        None if plan.shortfall.is_some() && asks_of_routes => Err(target.has_no_relay()),
        None => Ok(()),
    }
}

/// The cause, and what would remove it. `None` for a relay that may only be starting.
fn explain(shortfall: &Shortfall, target: &Target, need: Need) -> Option<String> {
    let name = |relay: &NodeName| relay.seen_from(target.agent.identity().name.domain());
    let list = |relays: &[NodeName], between| relays.iter().map(name).collect::<Vec<_>>().join(between);
    let (member, wanted) = (&target.purpose.member, usize::from(need.paths.unwrap_or(1)));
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
