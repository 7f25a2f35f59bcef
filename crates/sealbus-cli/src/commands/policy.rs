//! `stream`, `grant`, `revoke` and `rotate`.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{
    Action, Domain, Fields, Filter, Grant, NodeName, Principal, Pseudonyms, Scope, StreamName, View, describe_duration,
};
use sealbus_net::{Home, system_time};
use sealbus_proto::authority::{
    BrokerOptions, Draft, GrantRequest, MAX_SCHEDULED_KEYS, Member, Refused, State, StreamOptions,
};
use sealbus_proto::wire::snapshot::Overflow;
use sealbus_server::authority::{Authority, Committed};
use serde_json::json;

use super::{carrier, listing, mesh, module, partners};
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
    let mut options = options_of(stream, &domain)?;
    if !is_new && options == StreamOptions::default() {
        return Err(Failure::new(Exit::BadInput, "no setting was given").help("`sealbus stream set --help` lists them"));
    }
    if let Some(request) = &options.stack {
        let state = authority.state().await?;
        let stack = request.resolve(&*state).map_err(Refused::from)?;
        module::check_parameters(&state, stack.layers()).await?;
        module::warn_of_legacy(&state, stack.layers());
    }
    let (seed, state) = (SystemEntropy.id(), authority.state().await?);
    let decide = |draft: &mut Draft<'_>, options: &StreamOptions| match is_new {
        true => draft.add_seeded_stream(&name, seed, options),
        false => draft.set_stream(&name, options),
    };
    let rehearse = |options: &StreamOptions| {
        let mut entropy = SystemEntropy;
        let mut draft = Draft::new(&state, system_time(), &mut entropy);
        let id = decide(&mut draft, options)?;
        draft.state().stream(id).cloned().ok_or_else(|| Refused::NoSuchStream(name.clone()))
    };
    carrier::prepare(&mut options, rehearse).await?;
    let committed = authority.change(|draft| decide(draft, &options)).await??;
    if let Some(stream) = committed.after.stream(committed.outcome) {
        let [name, mode, relay, rate, retention, lease, stack, rotation, _] =
            listing::stream_row(&committed.after, stream);
        let delivery = match stream.facts().mesh {
            Some(facts) => format!("{mode} with {}", mesh::describe_settings(&facts)),
            None if stream.settings.carrier.is_some() => format!("via {relay}; retains {retention}"),
            None => format!("{mode} {relay}; retains {retention}"),
        };
        say!(
            "{} {name}: {delivery}; lease {lease}; stack {stack}{}{}",
            if is_new { "added" } else { "changed" },
            stream.settings.rotate_every.map_or(String::new(), |_| format!("; rotates every {rotation}")),
            if rate == "-" { String::new() } else { format!("; {rate}") },
        );
        if options.carrier.url.is_some() && stream.settings.retention.time.is_zero() {
            say!(
                "note: this carrier keeps nothing, so a subscriber that is away gets only what running publishers can resend"
            );
        }
        if let Some(Err(unserved)) = committed.after.service(stream, &domain) {
            say!("warning: nothing can be published yet: {unserved}");
        }
        let keeper = |state: &State| state.stream(stream.id)?.relay;
        if options.broker.broker.is_some() && keeper(&committed.before).is_some_and(|old| Some(old) != stream.relay) {
            say!("warning: the log stays with the earlier broker, and cannot be read unless the stream moves back");
        }
        let sustainable = Duration::from_secs(stream.key_memory().as_secs().div_ceil(MAX_SCHEDULED_KEYS as u64 - 1));
        if stream.settings.rotate_every.is_some_and(|interval| interval < sustainable) {
            say!(
                "warning: keys are kept as long as retained events need them, so rotation will \
                 pause at {MAX_SCHEDULED_KEYS} keys"
            );
            say!("help: rotate every {} or more, or shorten --retain and --lease", describe_duration(sustainable));
        }
    }
    await_effect(&authority, &committed).await
}

pub(super) async fn grant(home: &Home, grant: args::Grant) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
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
    let hides_topic = made.scope.fields.as_ref().is_some_and(|fields| !fields.has_topic());
    if grant.topic.is_some() && hides_topic && made.action == Action::Subscribe {
        say!("note: --fields hides the topic, which MQTT clients need; name $topic in the list to show it");
    }
    let mesh = state.stream_named(&made.stream).and_then(|stream| stream.settings.mesh.as_ref());
    if mesh.is_some_and(|mesh| mesh.schema.exactly(made.scope.filter.as_ref()).is_ok_and(|all| all.is_empty())) {
        say!("warning: no event within the stream's index can match that filter");
    }
    if let Some(Err(unserved)) = state.stream_named(&made.stream).and_then(|one| state.service(one, made.who.domain()))
    {
        say!("note: it cannot be used yet: {unserved}");
    }
    await_effect(&authority, &committed).await?;
    let details =
        json!({ "grant": listing::grant_json(state, made), "history_from": history_from.map(|time| time.to_string()) });
    print_access(state, &made.who, Some(&made.stream), grant.json.json, details)
}

pub(super) async fn revoke(home: &Home, revoke: args::Revoke) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let domain = state.domain().clone();
    let who = revoke.who.map(|who| principal(&state, &who)).transpose()?;
    let stream = revoke.stream.map(|stream| StreamName::parse_in(&stream, &domain)).transpose()?;
    let committed = authority
        .change(|draft| match (&who, &stream) {
            (Some(Principal::Member(name)), None) if *name.domain() == domain => draft.revoke_node(name),
            (Some(who), stream) => draft.revoke_grants_of(who, stream.as_ref()),
            (None, _) => draft.revoke_grant(revoke.grant.unwrap_or_default()).map(|grant| vec![grant]),
        })
        .await??;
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

pub(super) fn options_of(stream: args::Stream, domain: &Domain) -> Result<StreamOptions, Failure> {
    Ok(StreamOptions {
        stack: stream.stack,
        rotate_every: stream.rotate_every,
        rate: stream.rate,
        bandwidth: stream.bandwidth,
        lease: stream.lease,
        retain: stream.retain,
        retain_bytes: stream.retain_size,
        overflow: stream.overflow.map(|overflow| match overflow {
            args::Overflow::Gap => Overflow::Gap,
            args::Overflow::Block => Overflow::Block,
        }),
        relay: stream.relay.map(|relay| NodeName::parse_in(&relay, domain)).transpose()?,
        broker: BrokerOptions {
            is_brokered: stream.mode.map(|mode| mode == args::Mode::Broker),
            broker: stream.brokering.broker.map(|broker| NodeName::parse_in(&broker, domain)).transpose()?,
            shape: stream.brokering.shape.map(|shaping| shaping.0),
            shares_per_event: stream.brokering.share_per_event,
            accepts_simulated: stream.brokering.danger_simulated,
            accepts_trusted: stream.brokering.trust_broker,
        },
        carrier: carrier::options(stream.carrying)?,
        mesh: stream.meshing.into_options(stream.mode),
    })
}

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

pub(super) fn scope_of(limits: &Limits, topic: Option<&Filter>) -> Result<Scope, Failure> {
    let filter = values::filter(limits.filter.as_deref(), topic)?;
    let mut fields: Option<Fields> = values::expression("--fields", limits.fields.as_deref())?;
    let replaced = Some(limits.pseudonyms.join(",")).filter(|_| !limits.pseudonyms.is_empty());
    let replaced: Option<Fields> = values::expression("--pseudonym", replaced.as_deref())?;
    if let (Some(fields), Some(replaced)) = (&mut fields, &replaced) {
        fields.extend(replaced);
    }
    // The authority fills in the grant's number.
    Ok(Scope { filter, fields, rate: limits.rate, pseudonyms: replaced.map(|fields| Pseudonyms { fields, grant: 0 }) })
}

pub(super) fn principal(state: &State, text: &str) -> Result<Principal, Failure> {
    Ok(match Principal::parse_in(text, state.domain())? {
        Principal::Member(_) => Principal::Member(partners::local_name(state, text)?),
        role => role,
    })
}

fn explain_holder(state: &State, grant: &Grant) {
    let (who, theirs) = (grant.who.seen_from(state.domain()), grant.who.domain());
    let known = state.everyone().find(|member| member.is(&grant.who));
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
        _ if grant.pin.is_some() && known.is_some_and(|member| member.keys.is_some() && !member.holds(grant)) => {
            say!("warning: the keys of {who} do not have that fingerprint, so this grant gives it nothing");
        }
        _ if theirs != state.domain() && grant.pin.is_none() => {
            say!("note: this trusts the authority of {theirs} to say who {who} is, and the name is not checked here")
        }
        Principal::Role(_) if known.is_none() => {
            say!("note: no member has {who} yet; `sealbus invite --role` gives it")
        }
        _ => {}
    }
}

/// The grants that apply to a member, its roles' included, or to a role.
pub(super) fn grants_of<'a>(state: &'a State, who: &'a Principal) -> impl Iterator<Item = &'a Grant> {
    let member: Option<Member<'_>> =
        state.everyone().find(|member| matches!(who, Principal::Member(_)) && member.is(who));
    state
        .grants(system_time())
        .filter(move |grant| grant.who == *who || member.is_some_and(|member| member.holds(grant)))
}

/// Waits for the change to take effect, and names whoever has not confirmed it.
pub(super) async fn await_effect<T>(authority: &Authority, committed: &Committed<T>) -> Result<(), Failure> {
    let Committed { before, after, .. } = committed;
    let relays = after.network().relays;
    let has_lost_a_log = |id| {
        before.routing(id).is_some_and(|routing| routing.origins().iter().any(|relay| !relays.contains_key(relay)))
    };
    let bereft: BTreeSet<&str> =
        after.streams().filter(|stream| has_lost_a_log(stream.id)).map(|stream| stream.name.local()).collect();
    if !bereft.is_empty() {
        say!("warning: what only a relay that is now gone retained of {} can no longer be read", or_dash(bereft));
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
            "warning: the end of the publisher's runs on {} has yet to be pinned from its log; readers of \
             them wait until it is",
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
    let place = stream.map_or(String::new(), |stream| format!(" on {}", stream.seen_from(state.domain())));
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
        let is_members =
            |grant: &&Grant| state.everyone().any(|member| member.roles.contains(role) && member.holds(grant));
        others
            .extend(state.grants(system_time()).filter(|grant| grant.who != *who).filter(on_stream).filter(is_members));
    }
    if !others.is_empty() {
        text += &format!("some of its members also have:\n{}", listing::grant_table(state, &others));
    }
    details["access"] = held.iter().chain(&others).map(|grant| listing::grant_json(state, grant)).collect();
    report::print(as_json, &details, &text)
}
