//! Showing the access that someone has: through its own grants, its roles', and those that other domains have made.

use std::collections::BTreeSet;

use sealbus_authority::{Exclusions, Member, State, is_subgrant};
use sealbus_model::{Grant, NodeName, Principal, StreamName};
use sealbus_net::system_time;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::report::{self, counted, or_dash, table, when};

/// The grants on record here that apply to a member, a role or a partner, on one stream or on all. A member's templates
/// are filled in.
pub(super) fn grants_of(state: &State, who: &Principal, stream: Option<&StreamName>) -> Vec<Grant> {
    held_and_unfit(state, who, stream).0
}

/// The same, and then the templates that the member does not hold for want of a fitting attribute.
fn held_and_unfit(state: &State, who: &Principal, stream: Option<&StreamName>) -> (Vec<Grant>, Vec<Grant>) {
    let nodes: Vec<Member<'_>> = state.members_with(who).filter(|_| matches!(who, Principal::Member(_))).collect();
    // A grant that names the member is listed even if its pin does not fit.
    let is_own = |grant: &Grant| grant.who == *who && !state.is_excluded_from(grant);
    let named = nodes.iter().flat_map(Member::principals).chain([who.clone()]).collect();
    let (mut held, mut unfit) = (Vec::new(), Vec::new());
    for grant in grants_naming(state, &named, stream) {
        let fill = |node: &Member<'_>| state.filled_scope(&grant.scope, &grant.stream, node.name, node.attributes);
        match nodes.first().map_or_else(|| Some(grant.scope.clone()), fill) {
            _ if !is_own(&grant) && !nodes.iter().any(|node| node.holds(&grant)) => {}
            Some(scope) => held.push(Grant { scope, ..grant }),
            None => unfit.push(grant),
        }
    }
    (held, unfit)
}

/// Prints what `who` has after a change. `details` is the rest of the JSON.
pub(super) fn print(
    state: &State,
    who: &Principal,
    stream: Option<&StreamName>,
    as_json: bool,
    details: Value,
) -> Result<(), Failure> {
    let (json, text) = describe(state, who, stream, "now has", details);
    report::print(as_json, &json, &text)
}

/// What `who` has, as JSON that is added to `details` and as text, in which `has` is the verb.
pub(super) fn describe(
    state: &State,
    who: &Principal,
    stream: Option<&StreamName>,
    has: &str,
    mut details: Value,
) -> (Value, String) {
    let is_asked = |name: &StreamName| stream.is_none_or(|stream| name == stream);
    let (held, unfit) = held_and_unfit(state, who, stream);
    // Ending a role's or a partner's grant leaves its members whatever else they hold.
    let mut others = grants_within(state, who, stream);
    others.retain(|grant| !held.contains(grant));
    let abroad: Vec<_> = (state.grants_from_abroad())
        .filter(|(holder, name)| {
            is_asked(name) && (holder == who || state.members_with(who).any(|member| member.is(holder)))
        })
        .collect();

    let (name, home) = (who.seen_from(state.domain()), state.domain());
    let place = stream.map_or(String::new(), |stream| format!(" on {}", stream.seen_from(home)));
    let tabulate = |grants: &[Grant]| grant_table(state, &Vec::from_iter(grants));
    let mut text = match held.len() {
        0 if others.is_empty() && abroad.is_empty() => format!("{name} {has} no access{place}\n"),
        0 => format!("{name} {has} no grant of its own here{place}\n"),
        count => format!("{name} {has} {}{place}:\n{}", counted(count as u64, "grant"), tabulate(&held)),
    };
    if !others.is_empty() {
        text += &format!("some of its members also have:\n{}", tabulate(&others));
    }
    if !unfit.is_empty() {
        text += &format!("it lacks an attribute that fits these, and does not hold them:\n{}", tabulate(&unfit));
    }
    for (holder, stream) in &abroad {
        let (owner, holder) = (stream.domain(), holder.seen_from(home));
        text += &format!("{owner} itself grants {holder} access to {stream}, which only it can revoke\n");
    }
    details["access"] = held.iter().chain(&others).map(|grant| grant_json(state, grant)).collect();
    details["foreign_access"] =
        abroad.iter().map(|(holder, stream)| json!({ "who": holder.seen_from(home), "stream": stream })).collect();
    (details, text)
}

pub(super) fn describe_exclusion(name: &NodeName, streams: &Exclusions) -> String {
    let named: Option<Vec<&str>> = streams.iter().map(|stream| stream.as_ref().map(StreamName::local)).collect();
    let place = named.map_or(String::new(), |names| format!(" on {}", or_dash(names)));
    format!("{name} is excluded from the grants of its roles and its domain{place}, until: sealbus readmit {name}")
}

/// The grants that name one of these, in order. Partners' own grants come last.
fn grants_naming(state: &State, named: &BTreeSet<Principal>, stream: Option<&StreamName>) -> Vec<Grant> {
    let now = system_time();
    let mut own: Vec<Grant> = match stream {
        Some(stream) => named.iter().flat_map(|who| state.grants_between(who, stream, now)).cloned().collect(),
        None => named.iter().flat_map(|who| state.grants_to(who, now)).cloned().collect(),
    };
    own.sort_by_key(|grant| grant.id);
    let partners = stream.map_or_else(|| state.subgrants(now), |stream| state.subgrants_on(stream, now));
    own.into_iter().chain(partners.into_iter().filter(|grant| named.contains(&grant.who))).collect()
}

/// The grants that some member of a role, or of a partner's domain, holds.
fn grants_within(state: &State, group: &Principal, stream: Option<&StreamName>) -> Vec<Grant> {
    match group {
        Principal::Role(_) => {
            let members: Vec<Member<'_>> = state.members_with(group).collect();
            let mut grants = grants_naming(state, &members.iter().flat_map(Member::principals).collect(), stream);
            grants.retain(|grant| state.members_with(&grant.who).any(|one| one.is(group) && one.holds(grant)));
            grants
        }
        Principal::Member(name) => {
            let (Some(partner), now) = (state.partner_named(name), system_time()) else { return Vec::new() };
            let is_asked = |grant: &Grant| {
                *grant.who.domain() == partner.domain && stream.is_none_or(|stream| grant.stream == *stream)
            };
            state.grants(now).cloned().chain(state.subgrants(now)).filter(is_asked).collect()
        }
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
