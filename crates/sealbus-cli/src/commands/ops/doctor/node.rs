//! The checks that concern a node as a whole.

use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::State;
use sealbus_model::{StreamName, describe_duration};
use sealbus_node::{Agent, Home};
use sealbus_proto::pad::ParentLink;
use sealbus_server::authority::Authority;

use super::findings::{Check, FIX_THE_EVENTS, Findings, START_THE_AUTHORITY};
use crate::failure::Failure;
use crate::report::{WITHHELD, counted, when};

const JOIN_AGAIN: &str = "ask for a new invite, and join with it in an empty home";
const NOTABLE_OFFSET: Duration = Duration::from_secs(2);
const WRONG_OFFSET: Duration = Duration::from_secs(300);

/// Checks the node's link, clock, leases, pad and neighbours. With a `stream`, the leases on others do not count.
pub(super) async fn examine(agent: &Agent, stream: Option<&StreamName>, findings: &mut Findings) {
    let (identity, link) = (agent.identity(), agent.check_link());
    match &link {
        Ok(()) => findings
            .ok(Check::Reachability, format!("the authority answers at {}", agent.authority_addresses().join(", "))),
        Err(error) if agent.is_unknown_to_authority() => findings.fault(
            Check::Grant,
            error,
            format!("if it was restored from a backup that is older than this node, {JOIN_AGAIN}"),
        ),
        Err(error) => findings.unreachable_authority(error),
    }
    examine_clock(agent, link.is_ok(), findings);
    let (snapshot, now) = (agent.snapshot(), agent.clock().now());
    if snapshot.config.revoked {
        let detail = format!("this node of {} has been revoked from {}", identity.name.local(), identity.name.domain());
        return findings.fault(Check::Grant, detail, JOIN_AGAIN);
    }
    for (name, end) in snapshot.leases().into_iter().filter(|(name, _)| stream.is_none_or(|stream| stream == *name)) {
        let (shown, time) = (name.seen_from(identity.name.domain()), when(end));
        let remedy = match link {
            Ok(()) => format!(
                "the authority of {} must be in touch with this one; `sealbus peers` there shows it",
                name.domain()
            ),
            Err(_) => format!("{START_THE_AUTHORITY}. If it is not really {} now, set this machine's clock", when(now)),
        };
        match end > now {
            true => findings.ok(Check::Lease, format!("on {shown} until {time}")),
            false => findings.fault(Check::Lease, format!("the lease on {shown} ended at {time}"), remedy),
        }
    }
    let expires_at = snapshot.config.certificate.expires_at;
    if expires_at <= now {
        findings.fault(Check::Lease, format!("its certificate expired at {}", when(expires_at)), START_THE_AUTHORITY);
    }
    let pad = agent.home().pad().ok().filter(|_| !agent.home().is_in_memory());
    if let Some(link) = pad.map(ParentLink::new).filter(ParentLink::is_low) {
        let detail = format!("its pad is running out (switches left: {})", link.switches_left());
        findings.warning(Check::Upkeep, detail, "its next switch refills it, and so does `sealbus pad refill`");
    }
    for (neighbour, path) in snapshot.config.neighbours.iter().filter_map(|one| Some((one, one.path.as_ref()?))) {
        let (name, addresses) = (neighbour.name.seen_from(identity.name.domain()), agent.relay_addresses(path));
        match sealbus_net::socket::connect(&addresses).await {
            Ok(_) => findings.ok(Check::Reachability, format!("the neighbour {name} has its port open")),
            Err(error) => {
                let detail = format!("cannot reach the neighbour {name} at {}: {error}", addresses.join(", "));
                findings.warning(
                    Check::Reachability,
                    detail,
                    "start it, or open the way to it; the link also works if it can dial here",
                );
            }
        }
    }
}

fn examine_clock(agent: &Agent, is_measured: bool, findings: &mut Findings) {
    let offset = agent.clock().system_offset();
    let (size, side) = (Duration::from_nanos(offset.unsigned_abs()), if offset > 0 { "behind" } else { "ahead of" });
    let seconds = size.as_secs_f64().round() as u64;
    let rounded = if size >= WRONG_OFFSET { (seconds + 30) / 60 * 60 } else { seconds };
    let detail =
        format!("this machine's is {} {side} the authority's", describe_duration(Duration::from_secs(rounded)));
    let remedy = "set whichever is wrong, as with NTP. Nodes follow the authority's, but `--from` does not";
    match size {
        _ if size >= WRONG_OFFSET => findings.fault(Check::Clock, detail, remedy),
        _ if size >= NOTABLE_OFFSET => findings.warning(Check::Clock, detail, remedy),
        _ if is_measured => findings.ok(Check::Clock, "this machine's agrees with the authority's"),
        _ => {}
    }
}

/// Checks that a relay carries the stream.
pub(super) fn examine_assignment(agent: &Agent, stream: &StreamName, findings: &mut Findings) {
    let (snapshot, name) = (agent.snapshot(), stream.seen_from(agent.identity().name.domain()));
    if snapshot.config.carried.iter().any(|assignment| assignment.stream.name == *stream) {
        findings.ok(Check::Route, format!("it carries {name}"));
    } else if snapshot.config.provisioning.is_none() {
        let remedy =
            "run `sealbus doctor` in a subscriber's home; `sealbus status` in the authority's shows the routes";
        findings.fault(Check::Route, format!("no route of {name} passes through this relay"), remedy);
    }
}

/// The domain's state, in an authority's home. It is `None` in any other, or if the store cannot be read, which is a
/// fault.
pub(super) async fn open_authority(home: &Home, findings: &mut Findings) -> Option<Arc<State>> {
    Authority::is_in(home).then_some(())?;
    let state = async { Ok::<_, Failure>(Authority::open(home).await?.state().await?) }.await;
    let report = |failure: Failure| {
        let (cause, remedy) = failure.into_parts();
        findings.fault(
            Check::Reachability,
            cause,
            if remedy.is_empty() { "`sealbus restore` a backup" } else { &remedy },
        );
    };
    state.map_err(report).ok()
}

pub(super) fn examine_authority(state: &State, asked: Option<&StreamName>, findings: &mut Findings) {
    for stream in state.streams().filter(|stream| asked.is_none_or(|name| stream.name == *name)) {
        let counts = stream.live_views().map(|(view, ..)| (view, state.withheld_from(stream.id, view)));
        for (view, count) in counts.filter(|(_, count)| *count > 0) {
            let (name, count) = (stream.name.local(), counted(count, "event"));
            findings.warning(
                Check::Filter,
                format!("view {view} of {name} has lately withheld {count} {WITHHELD}"),
                FIX_THE_EVENTS,
            );
        }
    }
    for (node, alarm) in state.alarms() {
        let detail = format!("an alarm at {}: {}", node.name.local(), alarm.cause);
        findings.warning(Check::Upkeep, detail, "once it is dealt with, run: sealbus status --clear-alarms");
    }
    for relay in state.network().relays.values().filter(|relay| !relay.is_up) {
        let detail = format!("the relay {} is away", relay.name.seen_from(state.domain()));
        findings.warning(
            Check::Reachability,
            detail,
            "start `sealbus relay` in its home, and run `sealbus doctor` there",
        );
    }
    match state.last_backup() {
        Some(time) => findings.ok(Check::Upkeep, format!("the last backup was made at {}", when(time))),
        None => findings.warning(Check::Upkeep, "there is no backup", "sealbus backup FILE --new-key KEYFILE"),
    }
}
