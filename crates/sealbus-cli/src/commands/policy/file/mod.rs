//! `export` and `apply`: the domain's streams and grants as one TOML file.

mod omissions;
mod read;
mod wanted;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use read::DeclaredStream;
pub(crate) use read::{PolicyFile, read_file};
use sealbus_authority::{Draft, PolicyError, State, Stream, StreamOptions};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{Grant, StreamName};
use sealbus_net::system_time;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};
use wanted::WantedGrants;

use super::{access, carrier};
use crate::args::{Apply, Discard};
use crate::caller::{self, output::Output};
use crate::commands::shared::discards::DiscardGuard;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::modules;
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, when};

pub(crate) async fn export(authority: &Authority) -> Result<(), Failure> {
    let state = authority.state().await?;
    caller::show(Output::Document(write::policy(&state)))
}

pub(crate) async fn apply(authority: &Authority, flags: Apply, file: PolicyFile) -> Result<(), Failure> {
    let state = authority.state().await?;
    state.require_recovered()?;
    let read::DeclaredPolicy { mut streams, mut grants } = read::policy(&flags.file, &file, &state)?;
    for ended in grants.extract_if(.., |grant| grant.until.is_some_and(|until| until <= system_time())) {
        say!(
            "note: a grant to {} on {} has expired, and can be taken out",
            ended.who.seen_from(state.domain()),
            ended.stream.local()
        );
    }
    let (grants, declared) = (WantedGrants::new(grants), BTreeSet::from_iter(streams.iter().map(|one| &one.name)));
    for left in state.streams().filter(|stream| !declared.contains(&stream.name)) {
        say!(
            "note: the file lacks the stream {}, which stays as it is, with the grants that the file has",
            left.name.local()
        );
    }
    // A dry run shows what would be discarded, so it needs no flag.
    let discard = Discard { discard: flags.discard.discard || flags.dry_run };
    let guard = DiscardGuard::new(authority.home(), discard)?;
    let rehearsed = rehearse(&state, &guard, &streams, &grants).map_err(|failure| failure.at(flags.file.display()))?;
    streams.retain(|wanted| state.stream_named(&wanted.name) != rehearsed.stream_named(&wanted.name));
    let as_json = flags.json.json;
    let mut differences = difference(&state, &rehearsed, as_json);
    if flags.dry_run {
        for lost in guard.describe(&state, &rehearsed) {
            say!("warning: this would discard {lost}, and so needs --discard");
        }
    } else if !differences.is_empty() {
        for DeclaredStream { name, options, .. } in &streams {
            let stack = options.stack.clone().unwrap_or_default().resolve(&*state).map_err(PolicyError::from)?;
            modules::check_parameters(&state, stack.layers()).await.map_err(|failure| failure.at(name.local()))?;
            modules::warn_of_legacy(&state, stack.layers());
        }
        let mut logs = carrier::PendingLogs::new(authority);
        let mut unwanted = BTreeMap::<_, Vec<u64>>::new();
        grants.unwanted(&state).for_each(|grant| unwanted.entry(&grant.stream).or_default().push(grant.id));
        let has_carrier = |name: &StreamName| rehearsed.stream_named(name).and_then(Stream::via).is_some();
        for DeclaredStream { name, options, seed, dangers, .. } in
            streams.iter_mut().filter(|one| has_carrier(&one.name))
        {
            let unwanted = unwanted.get(name).map_or(&[][..], Vec::as_slice);
            let rehearse = |options: &_| rehearse_stream(&state, unwanted, name, *seed, options).map_err(Failure::from);
            let prepared = carrier::prepare(&mut logs, options, state.stream_named(name), *dangers, rehearse).await;
            logs.check(prepared.map_err(|failure| failure.at(name.local()))).await?;
        }
        // Each of these is as large as the file's policy, so the next step reuses their memory.
        drop((rehearsed, differences));
        let change = guard.change(authority, move |draft| decide(draft, &streams, &grants));
        let committed = logs.conclude(change.await).await?;
        await_effect(authority, &committed).await?;
        differences = difference(&committed.before, &committed.after, as_json);
    }
    let (json, lines): (Vec<Option<Value>>, Vec<String>) = differences.into_iter().unzip();
    report::print(as_json, &json!({ "applied": !flags.dry_run, "changes": json }), &lines.concat())?;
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
    grants: &WantedGrants,
) -> Result<State, Failure> {
    let mut entropy = SystemEntropy;
    let mut draft = Draft::new(state, system_time(), &mut entropy);
    let step =
        |draft: &mut Draft<'_>| decide(draft, streams, grants).map_err(|failure| failure.note("nothing was changed"));
    guard.check(&mut draft, step).map(|()| draft.state().clone())
}

/// The stream as it would be with these options, once its `unwanted` grants are revoked.
fn rehearse_stream(
    state: &State,
    unwanted: &[u64],
    name: &StreamName,
    seed: [u8; 16],
    options: &StreamOptions,
) -> Result<Stream, PolicyError> {
    let mut entropy = SystemEntropy;
    let mut draft = Draft::new(state, system_time(), &mut entropy);
    revoke(&mut draft, unwanted)?;
    put_stream(&mut draft, name, seed, options).cloned()
}

/// Makes the draft what the file says. Revocations come first, since a stream's new settings may rule those grants out.
fn decide(draft: &mut Draft<'_>, streams: &[DeclaredStream], grants: &WantedGrants) -> Result<(), Failure> {
    let unwanted: Vec<u64> = grants.unwanted(draft.state()).map(|grant| grant.id).collect();
    revoke(draft, &unwanted)?;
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
    for request in grants.missing(draft.state()) {
        let place =
            format!("the grant to {} on {}", request.who.seen_from(draft.state().domain()), request.stream.local());
        draft.grant(request.clone()).map_err(|refused| Failure::from(refused).at(place))?;
    }
    Ok(())
}

fn revoke(draft: &mut Draft<'_>, grants: &[u64]) -> Result<(), PolicyError> {
    grants.iter().try_for_each(|id| draft.revoke_grant(*id).map(drop))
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

/// The changes to streams and grants, each as a line of text, and as JSON if that is wanted.
fn difference(before: &State, after: &State, as_json: bool) -> Vec<(Option<Value>, String)> {
    let (now, mut streams) = (system_time(), after.streams().collect::<Vec<_>>());
    streams.sort_by_key(|stream| &stream.name);
    let changed = streams.into_iter().filter_map(|stream| stream_difference(before.stream(stream.id), stream, after));
    let mut all: Vec<_> = changed.map(|(json, line)| (as_json.then_some(json), line)).collect();
    for (sign, change, state, other) in [('-', "revoke", before, after), ('+', "grant", after, before)] {
        let in_other: BTreeSet<u64> = other.grants(now).map(|grant| grant.id).collect();
        for grant in state.grants(now).filter(|grant| !in_other.contains(&grant.id)) {
            let Grant { who, action, stream, scope, until, history, pin, .. } = grant;
            let (who, stream) = (who.seen_from(state.domain()), stream.seen_from(state.domain()));
            let terms = [
                until.map(|until| format!(", until {}", when(until))),
                history.then(|| ", with history".into()),
                pin.map(|pin| format!(", pinned to {pin:.16}")),
            ];
            let terms: String = terms.into_iter().flatten().collect();
            all.push((
                as_json.then(|| json!({ "change": change, "grant": access::grant_json(state, grant) })),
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
