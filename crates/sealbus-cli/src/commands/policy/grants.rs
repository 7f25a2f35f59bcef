//! `grant`, `revoke`, `readmit` and `grants`.

use sealbus::describe_unserved;
use std::collections::BTreeSet;

use sealbus_authority::{GrantRequest, PolicyError, State};
use sealbus_model::{
    Action, FieldList, Fields, Filter, Grant, NodeName, Principal, Pseudonyms, Scope, StreamName, View,
};
use sealbus_net::system_time;
use sealbus_server::authority::Authority;
use serde_json::json;

use super::{access, member};
use crate::args::{self, GrantLimits};
use crate::commands::shared::discards::DiscardGuard;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::names::{local_name, node_by_id};
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, when};
use crate::values;

pub(crate) async fn grant(authority: &Authority, grant: args::Grant) -> Result<(), Failure> {
    let state = authority.state().await?;
    let domain = state.domain().clone();
    let request = request_of(&grant, &state)?;
    let committed = authority.change(|draft| draft.grant(request.clone())).await??;
    let (made, state) = (&committed.outcome, &*committed.after);
    let who = made.who.seen_from(&domain);
    say!("grant {}: {who} may {} on {}: {}", made.id, made.action, made.stream.seen_from(&domain), made.scope);
    let created_at =
        state.stream_named(&made.stream).and_then(|stream| stream.history_begins_at(&View::new([made.scope.clone()])));
    let history_from = created_at.filter(|_| made.history);
    if let Some(time) = history_from {
        say!(
            "history reaches back to {}, since when this view has been sealed and signed; nothing earlier can be given",
            when(time)
        );
    }
    explain_holder(state, made);
    if grant.topic.as_ref().is_some_and(|topic| ["//", "/'", "'/"].iter().any(|gap| topic.to_string().contains(gap))) {
        say!("warning: the topic has an empty level; if the shell has removed a $member, put it in single quotes");
    }
    let hides_topic = made.scope.fields.as_ref().is_some_and(|fields| !fields.has_topic());
    if grant.topic.is_some() && hides_topic && made.action == Action::Subscribe {
        say!("note: --fields hides the topic, which MQTT clients need; name $topic in the list to show it");
    }
    let mesh = state.stream_named(&made.stream).and_then(|stream| stream.settings.mesh.as_ref());
    if mesh.is_some_and(|mesh| mesh.schema.exact_regions(made.scope.filter.as_ref()).is_ok_and(|all| all.is_empty())) {
        say!("warning: no event within the stream's index can match that filter");
    }
    if let Some(Err(unserved)) =
        state.stream_named(&made.stream).and_then(|one| state.serving_broker(one, made.who.domain()))
    {
        say!("note: it cannot be used yet: {}", describe_unserved(&unserved));
    }
    await_effect(authority, &committed).await?;
    let details =
        json!({ "grant": access::grant_json(state, made), "history_from": history_from.map(|time| time.to_string()) });
    access::print(state, &made.who, Some(&made.stream), grant.json.json, details)
}

pub(crate) async fn revoke(authority: &Authority, revoke: args::Revoke) -> Result<(), Failure> {
    let state = authority.state().await?;
    let domain = state.domain().clone();
    let who = revoke.who.map(|who| principal(&state, &who)).transpose()?;
    let stream = revoke.stream.map(|stream| StreamName::parse_in(&stream, &domain)).transpose()?;
    let guard = DiscardGuard::new(authority.home(), revoke.discard)?;
    match (&who, &revoke.node) {
        (Some(Principal::Member(name)), Some(id)) => {
            state.member_named(name)?;
            return member::revoke_node(authority, node_by_id(&state, name, id)?, guard, revoke.json.json).await;
        }
        (_, Some(_)) => return Err(Failure::new(Exit::BadInput, "only a member has nodes, and a role has none")),
        (_, None) => {}
    }
    let committed = guard
        .change(authority, |draft| match (&who, &stream) {
            (Some(Principal::Member(name)), None) if *name.domain() == domain => draft.revoke_node(name),
            (Some(who), stream) => draft.revoke_grants_of(who, stream.as_ref()),
            (None, _) => draft.revoke_grant(revoke.grant.unwrap_or_default()).map(|grant| vec![grant]),
        })
        .await?;
    let (ended, state) = (&committed.outcome, &*committed.after);
    if let (Some(Principal::Member(name)), None) = (&who, &stream) {
        match committed.before.partner_named(name) {
            Some(partner) => {
                say!("{} is no longer a {} of {domain}, and the links to it are gone", partner.domain, partner.relation)
            }
            None if *name.domain() == domain => say!("revoked {} from {domain}", name.local()),
            None => {}
        }
    }
    ended.iter().for_each(|grant| {
        say!("revoked grant {}: {} on {}: {}", grant.id, grant.action, grant.stream.seen_from(&domain), grant.scope)
    });
    let excluded = state.exclusions().find(|(name, _)| who == Some(Principal::Member((*name).clone())));
    excluded.into_iter().for_each(|(name, streams)| say!("{}", access::describe_exclusion(name, streams)));
    await_effect(authority, &committed).await?;
    let Some(who) = who.as_ref().or(ended.first().map(|grant| &grant.who)) else { return Ok(()) };
    let details = json!({ "revoked": ended.iter().map(|grant| access::grant_json(state, grant)).collect::<Vec<_>>() });
    access::print(state, who, stream.as_ref(), revoke.json.json, details)
}

pub(crate) async fn readmit(authority: &Authority, member: &str, as_json: bool) -> Result<(), Failure> {
    let name = NodeName::parse_in(member, authority.state().await?.domain())?;
    let committed = authority.change(|draft| draft.readmit(&name)).await??;
    say!("readmitted {name}");
    await_effect(authority, &committed).await?;
    access::print(&committed.after, &Principal::Member(name), None, as_json, json!({}))
}

pub(crate) async fn list(authority: &Authority, stream: Option<&str>, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
    let stream = stream.map(|stream| StreamName::parse_in(stream, state.domain())).transpose()?;
    if let Some(unknown) =
        stream.as_ref().filter(|stream| stream.domain() == state.domain() && state.stream_named(stream).is_none())
    {
        return Err(PolicyError::NoSuchStream(unknown.clone()).into());
    }
    let subgrants = state.subgrants(system_time());
    let grants: Vec<&Grant> = state
        .grants(system_time())
        .chain(&subgrants)
        .filter(|grant| stream.as_ref().is_none_or(|stream| grant.stream == *stream))
        .collect();
    if grants.is_empty() && !as_json {
        say!("there are no grants; only admin has access");
    }
    let mut text = access::grant_table(&state, &grants);
    text.extend(state.exclusions().map(|(name, streams)| access::describe_exclusion(name, streams) + "\n"));
    report::print(as_json, &grants.iter().map(|grant| access::grant_json(&state, grant)).collect(), &text)
}

/// Turns the arguments of `grant` into a request to the authority.
pub(super) fn request_of(grant: &args::Grant, state: &State) -> Result<GrantRequest, Failure> {
    Ok(GrantRequest {
        who: principal(state, &grant.who)?,
        action: match grant.action {
            args::Action::Publish => Action::Publish,
            args::Action::Subscribe => Action::Subscribe,
        },
        stream: StreamName::parse_in(&grant.stream, state.domain())?,
        scope: scope_of(&grant.limits, grant.topic.as_ref())?,
        until: grant.limits.until,
        history: grant.limits.history,
        pin: grant.pin,
        replace: grant.limits.replace,
    })
}

pub(super) fn scope_of(limits: &GrantLimits, topic: Option<&Filter>) -> Result<Scope, Failure> {
    let filter = values::template(limits.filter.as_deref(), topic)?;
    let list: Option<FieldList> = values::expression("--fields", limits.fields.as_deref())?;
    let replaced = Some(limits.pseudonyms.join(",")).filter(|_| !limits.pseudonyms.is_empty());
    let (fields, pseudonyms) = match (list, values::expression::<Fields>("--pseudonym", replaced.as_deref())?) {
        (None, Some(_)) => {
            return Err(Failure::new(
                Exit::BadInput,
                "--pseudonym needs --fields, since other fields may identify too",
            )
            .help(
                "list the fields to show; --fields '*' shows all, and withholds an event that lacks the pseudonym's",
            ));
        }
        (Some(FieldList { mut fields, has_publisher }), Some(replaced)) => {
            fields.iter_mut().for_each(|fields| fields.extend(&replaced));
            (fields, Some(Pseudonyms { shows_publisher: has_publisher, ..Pseudonyms::new(replaced) }))
        }
        // Without pseudonyms, publishers' names are always shown.
        (list, None) => (list.and_then(|list| list.fields), None),
    };
    if fields == Some(Fields::default()) {
        return Err(Failure::new(Exit::BadInput, "--fields names no field").help("list one beside $publisher"));
    }
    Ok(Scope { filter, fields, rate: limits.rate, pseudonyms })
}

pub(super) fn principal(state: &State, text: &str) -> Result<Principal, Failure> {
    Ok(match Principal::parse_in(text, state.domain())? {
        Principal::Member(_) => Principal::Member(local_name(state, text)?),
        role => role,
    })
}

/// Says what may be surprising about who holds a new grant.
fn explain_holder(state: &State, grant: &Grant) {
    let (who, theirs) = (grant.who.seen_from(state.domain()), grant.who.domain());
    let nodes = || state.members_with(&grant.who);
    let unfit = nodes().filter(|node| node.holds(grant) && state.as_held_by(*node, grant).is_none());
    match BTreeSet::from_iter(unfit.map(|node| node.member_id)).len() as u64 {
        0 => {}
        count => say!(
            "warning: it gives nothing to {} with no attribute that fits; `sealbus member set NAME --attr` gives one",
            counted(count, "member")
        ),
    }
    if grant.stream.domain() != state.domain() {
        say!("note: it also has every limit of the grant that this domain holds from {}", grant.stream.domain());
    }
    match &grant.who {
        Principal::Member(name) if let Some(partner) = state.partner_named(name) => {
            say!(
                "note: no member gets anything yet; {} can now make its own grants on {}, within this one",
                partner.domain,
                grant.stream
            );
        }
        _ if grant.pin.is_some() && nodes().any(|one| one.keys.is_some()) && !nodes().any(|one| one.holds(grant)) => {
            say!("warning: the keys of {who} do not have that fingerprint, so this grant gives it nothing");
        }
        _ if theirs != state.domain() && grant.pin.is_none() => {
            say!("note: this trusts the authority of {theirs} to say who {who} is, and the name is not checked here")
        }
        Principal::Role(_) if nodes().next().is_none() => {
            say!("note: no member has {who} yet; `sealbus invite --role` or `sealbus member set` gives it")
        }
        _ => {}
    }
}
