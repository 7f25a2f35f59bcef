//! `stream`, `streams` and `rotate`.

use std::time::Duration;

use sealbus::describe_unserved;
use sealbus_authority::{BrokerOptions, Draft, MAX_SCHEDULED_KEYS, PolicyError, State, StreamOptions};
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{Domain, NodeName, StreamName, describe_duration};
use sealbus_net::system_time;
use sealbus_proto::wire::snapshot::Overflow;
use sealbus_server::authority::Authority;
use serde_json::json;

use super::carrier::{self, CredentialFiles};
use crate::args::{self, StreamCommand};
use crate::commands::shared::describe::mesh;
use crate::commands::shared::describe::streams::{describe_streams, stream_row};
use crate::commands::shared::discards::DiscardGuard;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::modules;
use crate::commands::shared::moves::{await_moves, check_targets};
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, or_dash};

pub(crate) async fn run(authority: &Authority, command: StreamCommand, files: CredentialFiles) -> Result<(), Failure> {
    let domain = authority.state().await?.domain().clone();
    let (is_new, stream, discard) = match command {
        StreamCommand::Add(stream) => (true, stream, args::Discard::default()),
        StreamCommand::Set { stream, discard } => (false, stream, discard),
        StreamCommand::Permissions { name, json } => {
            let (state, name) = (authority.state().await?, StreamName::parse_in(&name, &domain)?);
            let stream = state.stream_named(&name).ok_or(PolicyError::NoSuchStream(name))?;
            return carrier::print_permissions(stream, json.json);
        }
        StreamCommand::Remove { name, discard } => {
            return remove(authority, &StreamName::parse_in(&name, &domain)?, discard).await;
        }
    };
    let name = StreamName::parse_in(&stream.name, &domain)?;
    let dangers = stream.carrier_flags.dangers;
    let mut options = options_of(stream, &domain, &files)?;
    if !is_new && options == StreamOptions::default() {
        return Err(Failure::new(Exit::BadInput, "no setting was given").help("`sealbus stream set --help` lists them"));
    }
    if let Some(request) = &options.stack {
        let state = authority.state().await?;
        let stack = request.resolve(&*state).map_err(PolicyError::from)?;
        modules::check_parameters(&state, stack.layers()).await?;
        modules::warn_of_legacy(&state, stack.layers());
    }
    let (seed, state) = (SystemEntropy.id(), authority.state().await?);
    let decide = |draft: &mut Draft<'_>, options: &StreamOptions| match is_new {
        true => draft.add_seeded_stream(&name, seed, options),
        false => draft.set_stream(&name, options),
    };
    let guard = DiscardGuard::new(authority.home(), discard)?;
    // The rehearsal is checked too, so that a change which will be refused leaves the carrier alone.
    let rehearse = |options: &StreamOptions| {
        let mut entropy = SystemEntropy;
        let mut draft = Draft::new(&state, system_time(), &mut entropy);
        let id = guard.check(&mut draft, |draft| decide(draft, options))?;
        draft.state().stream(id).cloned().ok_or_else(|| PolicyError::NoSuchStream(name.clone()).into())
    };
    let mut logs = carrier::PendingLogs::new(authority);
    let prepared = carrier::prepare(&mut logs, &mut options, state.stream_named(&name), dangers, rehearse).await;
    logs.check(prepared).await?;
    let may_move = options.relay.is_some() || options.copies.is_some();
    if may_move {
        let remedy = "start it, or name a relay that runs with --relay";
        logs.check(check_targets(authority, |draft| decide(draft, &options), remedy).await).await?;
    }
    let committed = logs.conclude(guard.change(authority, |draft| decide(draft, &options)).await).await?;
    if let Some(stream) = committed.after.stream(committed.outcome) {
        let [name, mode, relay, rate, retention, lease, stack, rotation, _] = stream_row(&committed.after, stream);
        let delivery = match stream.facts().mesh {
            Some(facts) => format!("{mode} with {}", mesh::describe_settings(&facts)),
            None if stream.settings.carrier.is_some() => format!("via {relay}; retains {retention}"),
            None => {
                let fields = stream.settings.partition_by.as_ref().map(|fields| format!("; partitioned by {fields}"));
                format!("{mode} {relay}; retains {retention}{}", fields.unwrap_or_default())
            }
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
        if options.stack.is_some() && !stream.settings.stack.is_padded() {
            say!("note: without `pad` before the cipher, a relay sees the exact size of what is published");
        }
        if let Some(Err(unserved)) = committed.after.serving_broker(stream, &domain) {
            say!("warning: nothing can be published yet: {}", describe_unserved(&unserved));
        }
        let sustainable = Duration::from_secs(stream.key_memory().as_secs().div_ceil(MAX_SCHEDULED_KEYS as u64 - 1));
        if stream.settings.rotate_every.is_some_and(|interval| interval < sustainable) {
            say!(
                "warning: keys are kept as long as retained events need them, so rotation will \
                 pause at {MAX_SCHEDULED_KEYS} keys"
            );
            say!("help: rotate every {} or more, or shorten --retain and --lease", describe_duration(sustainable));
            if let Some(former) = stream.facts().former_lease {
                say!("note: the earlier lease of {} counts until its events expire", describe_duration(former));
            }
        }
    }
    await_effect(authority, &committed).await?;
    if may_move {
        await_moves(authority, |stream, _| stream.name == name).await?;
    }
    if options.relay.is_some() {
        note_log_left(&committed.before, &*authority.state().await?, &name);
    }
    Ok(())
}

/// Says so if the stream's earlier relay still has its log.
fn note_log_left(before: &State, after: &State, name: &StreamName) -> Option<()> {
    let (old, stream) = (before.stream_named(name)?.relay?, after.stream_named(name)?);
    let is_left =
        stream.relay != Some(old) && !stream.copy_relays.contains(&old) && stream.settings.has_log_on_relays();
    (is_left && after.routing(stream.id)?.origins().contains(&old)).then_some(())?;
    let old = after.relay_name(old)?.local();
    say!("note: {old} keeps its log, since a publisher attaches there; `sealbus drain {old}` moves both");
    Some(())
}

async fn remove(authority: &Authority, name: &StreamName, discard: args::Discard) -> Result<(), Failure> {
    let (guard, state, mut entropy) =
        (DiscardGuard::new(authority.home(), discard)?, authority.state().await?, SystemEntropy);
    guard.check(&mut Draft::new(&state, system_time(), &mut entropy), |draft| draft.remove_stream(name))?;
    // Once the stream is gone, nothing remembers how to reach its carrier.
    let stream = state.stream_named(name).expect("its removal has been tried");
    carrier::delete_log(stream).await?;
    let committed = guard.change(authority, |draft| draft.remove_stream(name)).await?;
    say!("removed {} with {}", name.local(), counted(committed.outcome.len() as u64, "grant"));
    await_effect(authority, &committed).await?;
    // The running authority may have posted the policies again meanwhile. They hold no event.
    let _ = carrier::delete_log(stream).await;
    let holders = state.routing(stream.id).map(|routing| routing.origins());
    let away = holders.into_iter().flatten().filter_map(|id| state.node(id)).filter(|relay| relay.health.is_away);
    away.for_each(|relay| {
        say!("note: {} is away, and deletes its log when it next reaches the authority", relay.name.local())
    });
    Ok(())
}

pub(crate) async fn rotate(authority: &Authority, stream: &str, as_json: bool) -> Result<(), Failure> {
    let name = StreamName::parse_in(stream, authority.state().await?.domain())?;
    let committed = authority.change(|draft| draft.rotate(&name)).await??;
    let views = || committed.after.stream_named(&name).into_iter().flat_map(|stream| stream.live_views());
    say!("rotated {}: {}", name.local(), or_dash(views().map(|(id, _, key)| format!("view {id} now has key {key}"))));
    await_effect(authority, &committed).await?;
    let views: Vec<_> = views().map(|(id, _, key)| json!({ "id": id.0, "key_version": key })).collect();
    report::print(as_json, &json!({ "stream": name.local(), "views": views }), "")
}

pub(super) fn options_of(
    stream: args::Stream,
    domain: &Domain,
    files: &CredentialFiles,
) -> Result<StreamOptions, Failure> {
    Ok(StreamOptions {
        stack: stream.stack,
        rotate_every: stream.rotate_every,
        rate: stream.rate,
        bandwidth: stream.bandwidth,
        lease: stream.lease,
        retain: stream.retain,
        retain_bytes: stream.retain_size,
        copies: stream.copies,
        overflow: stream.overflow.map(|overflow| match overflow {
            args::Overflow::Gap => Overflow::Gap,
            args::Overflow::Block => Overflow::Block,
        }),
        relay: stream.relay.map(|relay| NodeName::parse_in(&relay, domain)).transpose()?,
        trusts_foreign_publishers: stream.trust_foreign_publishers,
        partition_by: stream.partition_by.map(|given| given.0),
        broker: BrokerOptions {
            is_brokered: stream.mode.map(|mode| mode == args::Mode::Broker),
            broker: stream.broker_flags.broker.map(|broker| NodeName::parse_in(&broker, domain)).transpose()?,
            shape: stream.broker_flags.shape.map(|shaping| shaping.0),
            shares_per_event: stream.broker_flags.share_per_event,
            accepts_simulated: stream.broker_flags.danger_simulated,
            accepts_trusted: stream.broker_flags.trust_broker,
        },
        carrier: carrier::options(stream.carrier_flags, files)?,
        mesh: stream.mesh_flags.into_options(stream.mode),
    })
}

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
    if state.streams().next().is_none() && !as_json {
        say!("there are no streams; `sealbus stream add NAME` makes one");
    }
    let (json, text) = describe_streams(&state);
    report::print(as_json, &json, &text)
}
