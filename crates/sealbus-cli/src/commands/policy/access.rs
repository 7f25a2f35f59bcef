//! Showing the access that someone has: through its own grants, its roles', and those that other domains have made.

use sealbus_authority::{Exclusions, Member, State, is_subgrant};
use sealbus_model::{Grant, NodeName, Principal, StreamName};
use sealbus_net::system_time;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::report::{self, counted, or_dash, table, when};

/// The grants on record here that apply to a member, a role or a partner.
pub(super) fn grants_of(state: &State, who: &Principal) -> Vec<Grant> {
    let member = state.everyone().find(|member| matches!(who, Principal::Member(_)) && member.is(who));
    // A grant that names the member is listed even if its pin does not fit.
    let is_own = |grant: &Grant| grant.who == *who && !state.is_excluded_from(grant);
    all_grants(state).filter(|grant| is_own(grant) || member.is_some_and(|member| member.holds(grant))).collect()
}

/// Prints what `who` has after a change. `details` is the rest of the JSON.
pub(super) fn print(
    state: &State,
    who: &Principal,
    stream: Option<&StreamName>,
    as_json: bool,
    mut details: Value,
) -> Result<(), Failure> {
    let is_asked = |name: &StreamName| stream.is_none_or(|stream| name == stream);
    let held: Vec<Grant> = grants_of(state, who).into_iter().filter(|grant| is_asked(&grant.stream)).collect();
    // Ending a role's or a partner's grant leaves its members whatever else they hold.
    let others: Vec<Grant> = all_grants(state)
        .filter(|grant| is_asked(&grant.stream) && !held.contains(grant) && is_held_within(state, who, grant))
        .collect();
    let members: Vec<Member<'_>> = state.everyone().filter(|member| member.is(who)).collect();
    let abroad: Vec<_> = (state.grants_from_abroad())
        .filter(|(holder, name)| is_asked(name) && (holder == who || members.iter().any(|member| member.is(holder))))
        .collect();

    let (name, home) = (who.seen_from(state.domain()), state.domain());
    let place = stream.map_or(String::new(), |stream| format!(" on {}", stream.seen_from(home)));
    let tabulate = |grants: &[Grant]| grant_table(state, &Vec::from_iter(grants));
    let mut text = match held.len() {
        0 if others.is_empty() && abroad.is_empty() => format!("{name} now has no access{place}\n"),
        0 => format!("{name} now has no grant of its own here{place}\n"),
        count => format!("{name} now has {}{place}:\n{}", counted(count as u64, "grant"), tabulate(&held)),
    };
    if !others.is_empty() {
        text += &format!("some of its members also have:\n{}", tabulate(&others));
    }
    for (holder, stream) in &abroad {
        let (owner, holder) = (stream.domain(), holder.seen_from(home));
        text += &format!("{owner} itself grants {holder} access to {stream}, which only it can revoke\n");
    }
    details["access"] = held.iter().chain(&others).map(|grant| grant_json(state, grant)).collect();
    details["foreign_access"] =
        abroad.iter().map(|(holder, stream)| json!({ "who": holder.seen_from(home), "stream": stream })).collect();
    report::print(as_json, &details, &text)
}

pub(super) fn describe_exclusion(name: &NodeName, streams: &Exclusions) -> String {
    let named: Option<Vec<&str>> = streams.iter().map(|stream| stream.as_ref().map(StreamName::local)).collect();
    let place = named.map_or(String::new(), |names| format!(" on {}", or_dash(names)));
    format!("{name} is excluded from the grants of its roles and its domain{place}, until: sealbus readmit {name}")
}

fn all_grants(state: &State) -> impl Iterator<Item = Grant> {
    let now = system_time();
    state.grants(now).cloned().chain(state.subgrants(now))
}

/// Whether some member of a role, or of a partner's domain, holds the grant.
fn is_held_within(state: &State, group: &Principal, grant: &Grant) -> bool {
    match group {
        Principal::Role(_) => state.everyone().any(|member| member.is(group) && member.holds(grant)),
        Principal::Member(name) => state.partner_named(name).is_some_and(|one| one.domain == *grant.who.domain()),
    }
}

pub(super) fn grant_json(state: &State, grant: &Grant) -> Value {
    json!({
        "id": (!is_subgrant(grant)).then_some(grant.id), "who": grant.who.seen_from(state.domain()),
        "action": grant.action.to_string(),
        "stream": grant.stream.seen_from(state.domain()), "where": grant.scope.filter, "fields": grant.scope.fields,
        "until": grant.until.map(|until| until.to_string()), "history": grant.history,
        "rate": grant.scope.rate, "pseudonyms": grant.scope.pseudonyms.as_ref().map(|pseudonyms| &pseudonyms.fields),
        "shows_publisher": grant.scope.pseudonyms.as_ref().is_none_or(|pseudonyms| pseudonyms.shows_publisher),
        "pin": grant.pin.map(|pin| pin.to_string()),
    })
}

pub(super) fn grant_table(state: &State, grants: &[&Grant]) -> String {
    let row = |grant: &&Grant| {
        let pin = grant.pin.map(|pin| format!(", pinned to {pin:.16}")).unwrap_or_default();
        let covers = format!("{}{}{pin}", grant.scope, if grant.history { ", with history" } else { "" });
        let id = if is_subgrant(grant) { format!("by {}", grant.who.domain()) } else { grant.id.to_string() };
        let (who, until) = (grant.who.seen_from(state.domain()), or_dash(grant.until.map(when)));
        [id, who, grant.action.to_string(), grant.stream.seen_from(state.domain()), until, covers]
    };
    table(["ID", "WHO", "MAY", "STREAM", "UNTIL", "COVERS"], grants.iter().map(row))
}
