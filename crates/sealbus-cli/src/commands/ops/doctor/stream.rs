//! The checks of one stream, in a member's home.

use sealbus::{Client, Error, Fault, Notice, describe_unserved};
use sealbus_authority::ADMIN;
use sealbus_model::{Filter, Scope, StreamName, Time, ViewId};
use sealbus_net::system_time;
use sealbus_node::Agent;
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_proto::wire::snapshot::{Path, ReadRights, StreamAccess};

use super::findings::{Check, FIX_THE_EVENTS, Findings, START_THE_AUTHORITY};
use super::sample::Sample;
use crate::diagnosis;
use crate::failure::Failure;
use crate::remedies::MORE_CONSUMERS;
use crate::report::{WITHHELD, counted, or_dash};

const START_THE_SERVER: &str =
    "start it, or open the way to it; its --advertise must be an address that this machine can dial";
const FIX_THE_NETWORK: &str =
    "`sealbus status` in the authority's home shows the relays and links; `link add` and `attach` change them";
const FIX_BOTH_NETWORKS: &str = "each domain's administrator can see its relays and links with `sealbus status`, and a link between them takes `sealbus link add` in both";

/// Checks the member's grants and routes, and a sample of the events. `grants` are those of other members, which only
/// the authority's home knows.
pub(super) async fn examine(
    client: &Client,
    name: &StreamName,
    filter: Option<&Filter>,
    grants: &[Scope],
    findings: &mut Findings,
) {
    let agent = client.internal_agent();
    let (snapshot, member) = (agent.snapshot(), &agent.identity().name);
    let stream = name.seen_from(member.domain());
    let Some(access) = snapshot.stream_named(name) else {
        let (detail, remedy) = match member.local() {
            ADMIN if name.domain() == member.domain() => {
                (format!("there is no stream named {stream}"), format!("sealbus stream add {stream}"))
            }
            own => (format!("{own} has no grant on {stream}, or there is no such stream"), ask_for_grant(agent, name)),
        };
        return findings.fault(Check::Grant, detail, remedy);
    };
    if let Some(rights) = &access.publish {
        findings.ok(Check::Grant, format!("{} may publish on {stream}: {}", member.local(), rights.allowed));
        examine_paths(agent, access, findings).await;
    }
    match &access.read {
        Some(rights) => {
            findings.ok(Check::Grant, format!("{} may subscribe to {stream}", member.local()));
            match Sample::take(client, &stream, &access.stream, filter, grants).await {
                Ok(sample) => examine_sample(&sample, access, rights, filter, findings),
                Err(error) => explain(error, access, name.domain() != member.domain(), findings),
            }
        }
        None => {
            let detail = format!("{} may not subscribe to {stream}", member.local());
            match filter {
                Some(_) => findings.fault(Check::Grant, detail, ask_for_grant(agent, name)),
                None => findings.ok(Check::Grant, format!("{detail}, so no events were read")),
            }
        }
    }
}

fn ask_for_grant(agent: &Agent, stream: &StreamName) -> String {
    let (who, owner) = (agent.identity().name.seen_from(stream.domain()), stream.domain());
    format!(
        "check the name, or ask an administrator of {owner} to run: sealbus grant {who} subscribe {}",
        stream.local()
    )
}

/// Checks that a publisher can reach its relays. It dials without asking for anything, since a run would stay in the
/// log.
async fn examine_paths(agent: &Agent, access: &StreamAccess, findings: &mut Findings) {
    if access.paths.is_empty() && access.stream.mesh.is_none() {
        let unserved = access.broker.as_ref().and_then(|served| served.as_ref().err());
        findings.fault(
            Check::Route,
            unserved.map_or("there is no relay to publish at".into(), describe_unserved),
            FIX_THE_NETWORK,
        );
    }
    for path in access.paths.iter().filter(|path| matches!(path, Path::Relay { .. })) {
        let place = format!("{} at {}", path.name().local(), agent.relay_addresses(path).join(", "));
        match agent.connect(path).await {
            Ok(_) => findings.ok(Check::Reachability, format!("{place} answers")),
            Err(error) => {
                findings.fault(Check::Reachability, format!("cannot reach {place}: {error}"), START_THE_SERVER)
            }
        }
    }
}

fn explain(error: Error, access: &StreamAccess, is_foreign: bool, findings: &mut Findings) {
    let network_remedy = if is_foreign { FIX_BOTH_NETWORKS } else { FIX_THE_NETWORK };
    let has_no_way = match &access.broker {
        Some(served) => served.is_err(),
        None => {
            access.stream.mesh.is_none()
                && access.plan(RouteRequirements::default()).is_none_or(|plan| plan.routes.is_empty())
        }
    };
    match &error {
        Error::NotAdmitted(_) => findings.fault(Check::Route, error, network_remedy),
        Error::Unreachable(_) if has_no_way => findings.fault(Check::Route, error, network_remedy),
        Error::Unreachable(cause) if cause.contains("max_consumers") => {
            findings.fault(Check::Reachability, error, MORE_CONSUMERS)
        }
        Error::Unreachable(_) => findings.fault(Check::Reachability, error, START_THE_SERVER),
        _ => {
            let check = match error {
                Error::LeaseEnded { .. } => Check::Lease,
                Error::ModuleUnusable(_) => Check::Key,
                _ => Check::Grant,
            };
            let (cause, remedy) = Failure::from(error).into_parts();
            findings.fault(check, cause, remedy);
        }
    }
}

fn examine_sample(
    sample: &Sample,
    access: &StreamAccess,
    rights: &ReadRights,
    filter: Option<&Filter>,
    findings: &mut Findings,
) {
    let plan = access.plan(RouteRequirements::default());
    match plan.filter(|plan| plan.shortfall.is_some()) {
        Some(_) => findings.warning(Check::Route, "no route leads from some of its publishers", FIX_THE_NETWORK),
        None => findings.ok(Check::Route, "the subscription was accepted"),
    }
    let view = rights.intervals.iter().find(|interval| interval.to.is_none()).map(|interval| interval.view);
    let held = rights.keys.iter().filter(|key| Some(key.view) == view).map(|key| key.version).max();
    let held = view.zip(held).map(|(view, version)| format!("its newest is key {version} of view {view}"));
    for notice in &sample.notices {
        match notice {
            Notice::AwaitingAuthority { .. } => {
                let detail =
                    format!("events are sealed under a later key or policy than this member has; {}", or_dash(&held));
                findings.fault(
                    Check::Key,
                    detail,
                    format!("only the authority can hand it out: {START_THE_AUTHORITY}"),
                );
            }
            Notice::CannotOpen { fault, .. } | Notice::Rejected { fault, .. } => {
                let remedy = match fault {
                    Fault::NoKey => {
                        "the publisher may be cut off with an old key, or a restore lost the key; `sealbus status` in the authority's home shows both"
                    }
                    _ => "`sealbus status` in the authority's home shows each process's stack, and any alarm",
                };
                if sample.events == 0 {
                    findings.fault(Check::Key, notice, remedy)
                } else {
                    findings.warning(Check::Key, notice, remedy)
                }
            }
            Notice::PublisherSilent { .. } => {
                findings.warning(Check::Events, notice, "run `sealbus doctor` in that publisher's home")
            }
            _ => findings.warning(Check::Events, notice, ""),
        }
    }
    if findings.has_fault(Check::Key) {
        return;
    }
    held.into_iter().for_each(|held| findings.ok(Check::Key, held));
    if rights.withheld > 0 {
        let detail =
            format!("this member's grant has lately withheld {} {WITHHELD}", counted(rights.withheld, "event"));
        findings.warning(Check::Filter, detail, FIX_THE_EVENTS);
    }
    for finding in sample.grants.findings() {
        let (cause, remedy) = diagnosis::describe(&finding, "the sample");
        findings.warning(Check::Filter, format!("in a grant, {cause}"), remedy);
    }
    if sample.events == 0 {
        return explain_silence(access, rights, view, findings);
    }
    findings.ok(Check::Events, format!("read {}", counted(sample.events, "event")));
    if filter.is_none() {
        return;
    }
    let causes: Vec<_> = sample.filter.findings().iter().map(|one| diagnosis::describe(one, "the sample")).collect();
    let none = format!("it matches none of {}", counted(sample.events, "event"));
    match (sample.matches, causes.is_empty()) {
        (0, true) => findings.fault(
            Check::Filter,
            &none,
            "compare it with what `sealbus sub` prints without it; text is case-sensitive",
        ),
        (0, false) => {}
        (matches, _) => findings.ok(Check::Filter, format!("it matches {matches} of them")),
    }
    for (cause, remedy) in causes {
        match sample.matches {
            0 => findings.fault(
                Check::Filter,
                format!("{none}: {cause}"),
                format!("{remedy}. A field outside this member's grant is absent"),
            ),
            _ => findings.warning(Check::Filter, cause, remedy),
        }
    }
}

fn explain_silence(access: &StreamAccess, rights: &ReadRights, view: Option<ViewId>, findings: &mut Findings) {
    let began = rights.intervals.iter().map(|interval| interval.from).min().unwrap_or(0);
    let keeps_nothing = access.stream.retention.time.is_zero();
    let is_retained = |ended_at: Time| !keeps_nothing && system_time() < ended_at + access.stream.retention.time;
    let mut runs = rights.runs.iter().filter(|run| run.ended_at.is_none_or(is_retained)).peekable();
    if runs.peek().is_none() {
        let detail = if keeps_nothing {
            "nobody is publishing, and the stream retains nothing"
        } else {
            "nobody has published lately"
        };
        findings.fault(Check::Events, detail, "start a publisher, or run `sealbus doctor` in its home");
    } else if runs.all(|run| run.policy < began && run.ended_at.is_some()) {
        let (detail, remedy) = match rights.has_unread_past {
            true => ("this member's grant", "wait for later events, or ask for the grant again with --history"),
            false => (
                "this member's view was sealed",
                "wait for later events, or have the earlier ones published again; no history can reach them",
            ),
        };
        findings.fault(Check::Grant, format!("all that is retained was published before {detail}"), remedy);
    } else if rights.partitions.is_some() {
        let detail = "publishers have run, but this member's partitions have no events that it may read and that were not \
                      erased";
        findings.fault(Check::Events, detail, "compare the events' partition fields with this member's grant");
    } else if view == Some(ViewId::FULL) && access.stream.mesh.is_none() {
        findings.fault(Check::Events, "its publishers have sent no events", "look at their input");
    } else {
        let detail = "publishers have run, but nothing that they sent lies within this member's grant";
        findings.fault(
            Check::Filter,
            detail,
            format!("an administrator can see why with: sealbus doctor {}", access.stream.name.local()),
        );
    }
}
