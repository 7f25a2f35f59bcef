//! `stream`, `grant`, `revoke` and `rotate`.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{Action, Grant, NodeName, Principal, Scope, StreamName, View, describe_duration};
use sealbus_net::{Home, system_time};
use sealbus_proto::authority::{GrantRequest, MAX_SCHEDULED_KEYS, Refused, State, Stream, StreamOptions};
use sealbus_proto::wire::snapshot::Overflow;
use sealbus_server::authority::{Authority, Committed};
use serde_json::json;

use super::{listing, module};
use crate::args::{self, Limits, StreamCommand};
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, or_dash, when};
use crate::values;

pub(super) async fn stream(home: &Home, command: StreamCommand) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let domain = authority.state().await?.domain().clone();
    let (is_new, stream) = match command {
        StreamCommand::Add(stream) => (true, stream),
        StreamCommand::Set(stream) => (false, stream),
    };
    let name = StreamName::parse_in(&stream.name, &domain)?;
    let options = StreamOptions {
        stack: stream.stack,
        rotate_every: stream.rotate_every,
        lease: stream.lease,
        retain: stream.retain,
        retain_bytes: stream.retain_size,
        overflow: stream.overflow.map(|overflow| match overflow {
            args::Overflow::Gap => Overflow::Gap,
            args::Overflow::Block => Overflow::Block,
        }),
        relay: stream.relay.map(|relay| NodeName::parse_in(&relay, &domain)).transpose()?,
    };
    if !is_new && options == StreamOptions::default() {
        return Err(Failure::new(Exit::BadInput, "no setting was given").help("`sealbus stream set --help` lists them"));
    }
    if let Some(request) = &options.stack {
        let state = authority.state().await?;
        let stack = request.resolve(&*state).map_err(Refused::from)?;
        module::check_parameters(&state, stack.layers()).await?;
        module::warn_of_legacy(&state, stack.layers());
    }
    let committed = authority
        .change(|draft| if is_new { draft.add_stream(&name, &options) } else { draft.set_stream(&name, &options) })
        .await??;
    if let Some(stream) = committed.after.stream(committed.outcome) {
        let [name, relay, retention, lease, stack, rotation, _] = listing::stream_row(&committed.after, stream);
        say!(
            "{} {name}: relay {relay}; retains {retention}; lease {lease}; stack {stack}{}",
            if is_new { "added" } else { "changed" },
            stream.settings.rotate_every.map_or(String::new(), |_| format!("; rotates every {rotation}")),
        );
        let sustainable = Duration::from_secs(stream.key_memory().as_secs().div_ceil(MAX_SCHEDULED_KEYS as u64 - 1));
        if stream.settings.rotate_every.is_some_and(|interval| interval < sustainable) {
            say!(
                "warning: keys are kept as long as retained events need them, so rotation will pause at {MAX_SCHEDULED_KEYS} keys"
            );
            say!("help: rotate every {} or more, or shorten --retain and --lease", describe_duration(sustainable));
        }
    }
    await_effect(&authority, &committed).await
}

pub(super) async fn grant(home: &Home, grant: args::Grant) -> Result<(), Failure> {
    let scope = scope_of(&grant.limits)?;
    let authority = Authority::open(home).await?;
    let domain = authority.state().await?.domain().clone();
    let request = GrantRequest {
        who: Principal::parse_in(&grant.who, &domain)?,
        action: match grant.action {
            args::Action::Publish => Action::Publish,
            args::Action::Subscribe => Action::Subscribe,
        },
        stream: StreamName::parse_in(&grant.stream, &domain)?,
        scope,
        until: grant.limits.until,
        history: grant.limits.history,
        replace: grant.limits.replace,
    };
    let committed = authority.change(|draft| draft.grant(request.clone())).await??;
    let (made, state) = (&committed.outcome, &*committed.after);
    let who = made.who.seen_from(&domain);
    say!("grant {}: {who} may {} on {}: {}", made.id, made.action, made.stream.local(), made.scope);
    let created_at =
        state.stream_named(&made.stream).and_then(|stream| stream.view_created_at(&View::new([made.scope.clone()])));
    let history_from = created_at.filter(|_| made.history);
    if let Some(time) = history_from {
        say!("history reaches back to {}, when this view was created; nothing was sealed for it before", when(time));
    }
    if matches!(&made.who, Principal::Role(role) if !state.members().any(|node| node.roles.contains(role))) {
        say!("note: no member has {who} yet; `sealbus invite --role` gives it");
    }
    await_effect(&authority, &committed).await?;
    let details =
        json!({ "grant": listing::grant_json(state, made), "history_from": history_from.map(|time| time.to_string()) });
    print_access(state, &made.who, Some(&made.stream), grant.json.json, details)
}

pub(super) async fn revoke(home: &Home, revoke: args::Revoke) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let domain = authority.state().await?.domain().clone();
    let who = revoke.who.map(|who| Principal::parse_in(&who, &domain)).transpose()?;
    let stream = revoke.stream.map(|stream| StreamName::parse_in(&stream, &domain)).transpose()?;
    let committed = authority
        .change(|draft| match (&who, &stream) {
            (Some(Principal::Member(name)), None) => draft.revoke_node(name),
            (Some(who), stream) => draft.revoke_grants_of(who, stream.as_ref()),
            (None, _) => draft.revoke_grant(revoke.grant.unwrap_or_default()).map(|grant| vec![grant]),
        })
        .await??;
    let (ended, state) = (&committed.outcome, &*committed.after);
    if let (Some(Principal::Member(name)), None) = (&who, &stream) {
        say!("revoked {} from {domain}", name.local());
    }
    ended.iter().for_each(|grant| {
        say!("revoked grant {}: {} on {}: {}", grant.id, grant.action, grant.stream.local(), grant.scope)
    });
    await_effect(&authority, &committed).await?;
    let Some(who) = who.as_ref().or(ended.first().map(|grant| &grant.who)) else { return Ok(()) };
    let details = json!({ "revoked": ended.iter().map(|grant| listing::grant_json(state, grant)).collect::<Vec<_>>() });
    print_access(state, who, stream.as_ref(), revoke.json.json, details)
}

pub(super) async fn rotate(home: &Home, stream: &str, as_json: bool) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let name = StreamName::parse_in(stream, authority.state().await?.domain())?;
    let committed = authority.change(|draft| draft.rotate(&name)).await??;
    let views = || committed.after.stream_named(&name).into_iter().flat_map(|stream| stream.live_views());
    say!("rotated {}: {}", name.local(), or_dash(views().map(|(id, _, key)| format!("view {id} now has key {key}"))));
    await_effect(&authority, &committed).await?;
    let views: Vec<_> = views().map(|(id, _, key)| json!({ "id": id.0, "key_version": key })).collect();
    report::print(as_json, &json!({ "stream": name.local(), "views": views }), "")
}

pub(super) fn scope_of(limits: &Limits) -> Result<Scope, Failure> {
    let filter = values::expression("--where", limits.filter.as_deref())?;
    Ok(Scope { filter, fields: values::expression("--fields", limits.fields.as_deref())? })
}

/// The grants that apply to a member, its roles' included, or to a role.
pub(super) fn grants_of<'a>(state: &'a State, who: &'a Principal) -> impl Iterator<Item = &'a Grant> {
    let member = if let Principal::Member(name) = who { state.node_named(name) } else { None };
    state
        .grants(system_time())
        .filter(move |grant| grant.who == *who || member.is_some_and(|member| member.holds(grant)))
}

/// Waits for the change to take effect, and names whoever has not confirmed it.
pub(super) async fn await_effect<T>(authority: &Authority, committed: &Committed<T>) -> Result<(), Failure> {
    let Committed { before, after, .. } = committed;
    let has_moved =
        |stream: &&Stream| before.stream(stream.id).is_some_and(|old| old.relay.is_some() && old.relay != stream.relay);
    let moved: BTreeSet<&str> = after.streams().filter(has_moved).map(|stream| stream.name.local()).collect();
    if !moved.is_empty() {
        say!("warning: what the old relay retained of {} does not move to a new one", or_dash(moved));
    }
    let effect = authority.await_effect(committed).await?;
    let named: BTreeSet<String> = (effect.stragglers.iter())
        .map(|late| {
            let why = if late.is_connected { "has not confirmed the change" } else { "is not connected" };
            let (node, stream, end) = (late.node.local(), late.stream.local(), when(late.lease_end));
            format!("warning: {node} {why}, and may use the old policy of {stream} until its lease ends at {end}")
        })
        .collect();
    named.iter().for_each(|line| say!("{line}"));
    for stream in &effect.unpinned {
        say!(
            "warning: the relay of {} has yet to pin the end of the publisher's runs; readers of them wait until it does",
            stream.local()
        );
    }
    if !effect.is_serving && after.nodes().any(|node| !node.is_admin() && !node.is_built_in_relay()) {
        say!("note: the authority is not running, so nodes will hear of this when `sealbus serve` starts");
    }
    Ok(())
}

fn print_access(
    state: &State,
    who: &Principal,
    stream: Option<&StreamName>,
    as_json: bool,
    mut details: serde_json::Value,
) -> Result<(), Failure> {
    let on_stream = |grant: &&Grant| stream.is_none_or(|stream| grant.stream == *stream);
    let held: Vec<&Grant> = grants_of(state, who).filter(on_stream).collect();
    let place = stream.map_or(String::new(), |stream| format!(" on {}", stream.local()));
    let name = who.seen_from(state.domain());
    let mut text = match held.len() {
        0 => format!("{name} now has no access{place}\n"),
        count => {
            format!("{name} now has {}{place}:\n{}", counted(count as u64, "grant"), listing::grant_table(state, &held))
        }
    };
    // Ending a role's grant leaves its members whatever else they hold.
    let mut others: Vec<&Grant> = Vec::new();
    if let Principal::Role(role) = who {
        let is_members = |grant: &&Grant| state.members().any(|node| node.roles.contains(role) && node.holds(grant));
        others
            .extend(state.grants(system_time()).filter(|grant| grant.who != *who).filter(on_stream).filter(is_members));
    }
    if !others.is_empty() {
        text += &format!("some of its members also have:\n{}", listing::grant_table(state, &others));
    }
    details["access"] = held.iter().chain(&others).map(|grant| listing::grant_json(state, grant)).collect();
    report::print(as_json, &details, &text)
}
