//! `export` and `apply`: the domain's streams and grants as one TOML file.

mod omissions;
mod read;
mod write;

use std::io::{self, Write};

use read::DeclaredStream;
use sealbus_authority::{Draft, GrantRequest, PolicyError, State, Stream, StreamOptions};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{Grant, StreamName};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::{access, carrier};
use crate::args::{Apply, Discard};
use crate::commands::shared::discards::DiscardGuard;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::modules;
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, when};
use crate::terminal::print_events;

pub(crate) async fn export(home: &Home) -> Result<(), Failure> {
    let state = Authority::open(home).await?.state().await?;
    Ok(print_events(&mut io::stdout(), write::policy(&state).as_bytes()).and_then(|()| io::stdout().flush())?)
}

pub(crate) async fn apply(home: &Home, flags: Apply) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    state.require_recovered()?;
    let read::DeclaredPolicy { mut streams, mut grants } = read::policy(&flags.file, &state)?;
    for ended in grants.extract_if(.., |grant| grant.until.is_some_and(|until| until <= system_time())) {
        say!(
            "note: a grant to {} on {} has expired, and can be taken out",
            ended.who.seen_from(state.domain()),
            ended.stream.local()
        );
    }
    for left in state.streams().filter(|stream| streams.iter().all(|wanted| wanted.name != stream.name)) {
        say!(
            "note: the file lacks the stream {}, which stays as it is, with the grants that the file has",
            left.name.local()
        );
    }
    // A dry run shows what would be discarded, so it needs no flag.
    let discard = Discard { discard: flags.discard.discard || flags.dry_run };
    let guard = DiscardGuard::new(home, discard)?;
    let rehearsed = rehearse(&state, &guard, &streams, &grants).map_err(|failure| failure.at(flags.file.display()))?;
    streams.retain(|wanted| state.stream_named(&wanted.name) != rehearsed.stream_named(&wanted.name));
    let mut differences = difference(&state, &rehearsed);
    if !flags.dry_run && !differences.is_empty() {
        for DeclaredStream { name, options, .. } in &streams {
            let stack = options.stack.clone().unwrap_or_default().resolve(&*state).map_err(PolicyError::from)?;
            modules::check_parameters(&state, stack.layers()).await.map_err(|failure| failure.at(name.local()))?;
            modules::warn_of_legacy(&state, stack.layers());
        }
        let mut logs = carrier::PendingLogs::new(&authority);
        for DeclaredStream { name, options, seed, dangers, .. } in &mut streams {
            let rehearse = |options: &_| rehearse_stream(&state, &grants, name, *seed, options).map_err(Failure::from);
            let prepared = carrier::prepare(&mut logs, options, state.stream_named(name), *dangers, rehearse).await;
            logs.check(prepared.map_err(|failure| failure.at(name.local()))).await?;
        }
        let committed = logs.conclude(guard.change(&authority, |draft| decide(draft, &streams, &grants)).await).await?;
        differences = difference(&committed.before, &committed.after);
        await_effect(&authority, &committed).await?;
    }
    for lost in guard.describe(&state, &rehearsed).iter().filter(|_| flags.dry_run) {
        say!("warning: this would discard {lost}, and so needs --discard");
    }
    let (json, lines): (Vec<Value>, Vec<String>) = differences.into_iter().unzip();
    report::print(flags.json.json, &json!({ "applied": !flags.dry_run, "changes": json }), &lines.concat())?;
    match (counted(lines.len() as u64, "change"), flags.dry_run) {
        _ if lines.is_empty() => say!("the policy is already as the file says"),
        (changes, true) => say!("this would make {changes}; nothing was changed"),
        (changes, false) => say!("made {changes}"),
    }
    Ok(())
}

/// The state that applying the file would give. Nothing is committed.
fn rehearse(
    state: &State,
    guard: &DiscardGuard,
    streams: &[DeclaredStream],
    grants: &[GrantRequest],
) -> Result<State, Failure> {
    let mut entropy = SystemEntropy;
    let mut draft = Draft::new(state, system_time(), &mut entropy);
    let step =
        |draft: &mut Draft<'_>| decide(draft, streams, grants).map_err(|failure| failure.note("nothing was changed"));
    guard.check(&mut draft, step).map(|()| draft.state().clone())
}

fn rehearse_stream(
    state: &State,
    grants: &[GrantRequest],
    name: &StreamName,
    seed: [u8; 16],
    options: &StreamOptions,
) -> Result<Stream, PolicyError> {
    let mut entropy = SystemEntropy;
    let mut draft = Draft::new(state, system_time(), &mut entropy);
    revoke_others(&mut draft, grants)?;
    put_stream(&mut draft, name, seed, options).cloned()
}

/// Makes the draft what the file says. Revocations come first, since a stream's new settings may rule those grants out.
fn decide(draft: &mut Draft<'_>, streams: &[DeclaredStream], grants: &[GrantRequest]) -> Result<(), Failure> {
    revoke_others(draft, grants)?;
    for DeclaredStream { name, given, options, seed, .. } in streams {
        let old = draft.state().stream_named(name).map(|stream| stream.settings.clone());
        let place = format!("the stream {}", name.local());
        let settings =
            &put_stream(draft, name, *seed, options).map_err(|refused| Failure::from(refused).at(&place))?.settings;
        let is_kept = [
            ("rate", settings.rate.is_some() && options.rate.is_none()),
            ("via", settings.carrier.is_some() && options.carrier.url.is_none()),
        ];
        if let Some((key, _)) = is_kept.into_iter().find(|(_, is_kept)| *is_kept) {
            return Err(Failure::new(Exit::BadInput, format!("its `{key}` cannot be taken away"))
                .at(place)
                .help("put it back, as `sealbus export` has it"));
        }
        if let Some(old) = old {
            omissions::check(name.local(), given, &old, settings).map_err(|failure| failure.at(place))?;
        }
    }
    for request in grants {
        if !draft.state().grants(system_time()).any(|grant| request.is_met_by(grant)) {
            let place =
                format!("the grant to {} on {}", request.who.seen_from(draft.state().domain()), request.stream.local());
            draft.grant(request.clone()).map_err(|refused| Failure::from(refused).at(place))?;
        }
    }
    Ok(())
}

fn revoke_others(draft: &mut Draft<'_>, wanted: &[GrantRequest]) -> Result<(), PolicyError> {
    let others = draft.state().grants(system_time()).filter(|grant| !wanted.iter().any(|one| one.is_met_by(grant)));
    others.map(|grant| grant.id).collect::<Vec<_>>().into_iter().try_for_each(|id| draft.revoke_grant(id).map(drop))
}

fn put_stream<'a>(
    draft: &'a mut Draft<'_>,
    name: &StreamName,
    seed: [u8; 16],
    options: &StreamOptions,
) -> Result<&'a Stream, PolicyError> {
    let id = match draft.state().stream_named(name) {
        Some(_) => draft.set_stream(name, options)?,
        None => draft.add_seeded_stream(name, seed, options)?,
    };
    draft.state().stream(id).ok_or_else(|| PolicyError::NoSuchStream(name.clone()))
}

/// The changes to streams and grants, each as JSON and as a line of text.
fn difference(before: &State, after: &State) -> Vec<(Value, String)> {
    let (now, mut streams) = (system_time(), after.streams().collect::<Vec<_>>());
    streams.sort_by_key(|stream| &stream.name);
    let mut all: Vec<_> =
        streams.into_iter().filter_map(|stream| stream_difference(before.stream(stream.id), stream, after)).collect();
    for (sign, change, state, other) in [('-', "revoke", before, after), ('+', "grant", after, before)] {
        for grant in state.grants(now).filter(|grant| other.grants(now).all(|same| same.id != grant.id)) {
            let Grant { who, action, stream, scope, until, history, pin, .. } = grant;
            let (who, stream) = (who.seen_from(state.domain()), stream.seen_from(state.domain()));
            let terms = [
                until.map(|until| format!(", until {}", when(until))),
                history.then(|| ", with history".into()),
                pin.map(|pin| format!(", pinned to {pin:.16}")),
            ];
            let terms: String = terms.into_iter().flatten().collect();
            all.push((
                json!({ "change": change, "grant": access::grant_json(state, grant) }),
                format!("{sign} {who} may {action} on {stream}: {scope}{terms}\n"),
            ));
        }
    }
    all
}

fn stream_difference(old: Option<&Stream>, new: &Stream, state: &State) -> Option<(Value, String)> {
    let (was, is) =
        (old.map(|old| write::stream_keys(&old.settings)).unwrap_or_default(), write::stream_keys(&new.settings));
    let earlier =
        |key| was.iter().find(|(name, _)| *name == key).map(|(_, value)| format!(" (was {value})")).unwrap_or_default();
    let set =
        is.iter().filter(|pair| !was.contains(pair)).map(|(key, value)| format!("{key} = {value}{}", earlier(*key)));
    let unset = was
        .iter()
        .filter(|(key, _)| is.iter().all(|(name, _)| name != key))
        .map(|(key, _)| format!("no {key}{}", earlier(*key)));
    let mut details: Vec<String> = set.chain(unset).collect();
    if let Some(old) = old {
        let (stack, credentials) = (&new.settings.stack, |stream: &Stream| {
            [stream.via(), stream.setup_via()].map(|via| Some(via?.credentials))
        });
        let is_newer = old.settings.stack != *stack && old.settings.stack.to_string() == stack.to_string();
        details.extend(is_newer.then(|| "a newer version of a module".into()));
        details.extend((credentials(old) != credentials(new)).then(|| "other credentials".into()));
        details.extend(
            new.relay
                .filter(|_| old.relay != new.relay)
                .and_then(|id| Some(format!("at {}", state.relay_name(id)?.local()))),
        );
    }
    let (sign, change, name) =
        if old.is_some() { ('~', "set", new.name.local()) } else { ('+', "add", new.name.local()) };
    let line = format!("{sign} stream {name}: {}\n", details.join(", "));
    (!details.is_empty()).then(|| (json!({ "change": change, "stream": name, "details": details }), line))
}
