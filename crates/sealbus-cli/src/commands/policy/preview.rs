//! `preview`: a view applied to a file, by the code that publishers use.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use sealbus_authority::{ADMIN, PolicyError, State, require_fit_scope};
use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::{Filters, Modules};
use sealbus_crypto::{PseudonymKeys, Stack};
use sealbus_formats::{EventWriter, OutputFormat};
use sealbus_model::{
    Action, Diagnosis, Domain, Fields, NodeName, ParsedEvent, Path, Principal, RoleName, Scope, StreamName, View, share,
};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use sealbus_wasm::ModuleCache;

use super::access::grants_of;
use super::grants::{principal, scope_of};
use crate::args::Preview;
use crate::commands::shared::input::{self, DamageCount, InputItem, InputSource};
use crate::diagnosis;
use crate::failure::{Exit, Failure};
use crate::report::{WITHHELD, counted, or_dash};
use crate::terminal::print_events;

pub(crate) async fn run(home: &Home, preview: Preview) -> Result<(), Failure> {
    let state = Authority::open(home).await?.state().await?;
    let stream = StreamName::parse_in(&preview.stream, state.domain())?;
    if stream.domain() != state.domain() {
        return Err(PolicyError::ForeignDomain(stream.domain().clone()).into());
    }
    let record = state.stream_named(&stream).ok_or_else(|| PolicyError::NoSuchStream(stream.clone()))?;
    let (stack, rate) = (&record.settings.stack, record.settings.rate);
    if rate.is_none() && preview.limits.rate.is_some() {
        return Err(PolicyError::NoRate(stream).into());
    }
    input::check_shares(&preview.input.shares, &record.facts())?;
    for domain in preview.input.shares.iter().map(share::domain_of).filter(|domain| state.partner(domain).is_none()) {
        say!("warning: a share names the domain {domain}, which is not a peer, child or parent of this one");
    }
    let (foreign, needs_share) = (
        foreign_reader(&state, &preview.who)?,
        record.settings.broker.is_some_and(|broker| broker.mode.shares_per_event),
    );
    let (view, mut filters) = (view_of(&state, &stream, &preview)?, filters_of(&state, stack)?);
    if let Some(mesh) = &record.settings.mesh {
        view.scopes().iter().try_for_each(|scope| require_fit_scope(&mesh.schema, scope, Action::Subscribe))?;
    }
    if preview.input.topic.as_ref().is_some_and(|topic| topic.contains(['+', '#'])) {
        return Err(Failure::new(
            Exit::BadInput,
            "here --topic gives the file's events a topic, which has no wildcard",
        )
        .help("try a grant's topic filter with --grant-topic"));
    }
    let mut source = InputSource::open(Some(&preview.file), &preview.input)?;
    let pseudonym_keys = PseudonymKeys::derive(record.pseudonym_seed(), [&view]);
    if !preview.limits.pseudonyms.is_empty() {
        say!("note: a real grant gets a key of its own, so its pseudonyms will differ from these");
    }
    if view.scopes().iter().any(|scope| scope.rate.is_some())
        && preview.input.time_field.is_none()
        && !source.is_c37118()
    {
        say!(
            "warning: a rate selects by event time, and without --time-field each event gets the \
             time at which it is read"
        );
    }
    source.require_cells(&record.facts());
    let name = source.name.clone();
    let mut diagnosis = Diagnosis::new(view.scopes());
    diagnosis.expect(view.scopes().iter().flat_map(Scope::paths).chain(filtered_paths(stack)));
    diagnosis.expect(preview.input.shares.iter().flat_map(share::paths_of));
    let (mut writer, mut out, mut line) =
        (EventWriter::new(OutputFormat::JsonLines), BufWriter::new(io::stdout()), Vec::new());
    let (mut read, mut shown, mut lost, mut withheld, mut damages) = (0, 0, 0, 0, DamageCount::default());
    let mut skipped = 0;
    for item in source.into_events()? {
        let event = match item? {
            InputItem::Event { event, .. } if event.time().is_none() => event.with_time(system_time()),
            InputItem::Event { event, .. } => event,
            InputItem::Damaged(damage) => {
                damages.add(&name, damage);
                continue;
            }
            InputItem::Bad(bad, _) if preview.input.skip_bad => {
                skipped += 1;
                if skipped <= input::MAX_WARNINGS {
                    say!("warning: skipped {}", input::describe_bad(&name, &bad));
                }
                continue;
            }
            InputItem::Bad(bad, _) => {
                return Err(input::refuse_bad(&name, &bad).note(format!("{} came before it", counted(read, "event"))));
            }
        };
        read += 1;
        let parsed = ParsedEvent::new(&event).in_stream(rate, &pseudonym_keys);
        diagnosis.observe(&parsed);
        let reader = foreign.as_ref().map(|(name, roles)| (name, roles));
        let granted = view.project(&parsed);
        withheld += u64::from(granted.is_none() && view.withholds(&parsed));
        let Some(seen) = granted.and_then(|seen| share::apply(&event, seen, reader, needs_share)) else { continue };
        let passes = filters.pass(&seen);
        lost += u64::from(passes.is_err());
        if passes == Ok(true) {
            shown += 1;
            line.clear();
            writer.write(&mut line, &seen, None).map_err(|error| Failure::new(Exit::Other, error))?;
            print_events(&mut out, &line)?;
        }
    }
    out.flush()?;
    damages.finish();
    if skipped > input::MAX_WARNINGS {
        say!("skipped {} in all", counted(skipped, "bad line"));
    }
    diagnosis::warn(&diagnosis, &name);
    say!("{} would get {shown} of {}: {view}", preview.who, counted(read, "event"));
    if withheld > 0 {
        say!("it withholds {} {WITHHELD}", counted(withheld, "event"));
    }
    if foreign.is_some() && (needs_share || !preview.input.shares.is_empty()) {
        say!("of that, another domain gets only what --share names");
    }
    if stack.at(Stage::Events).next().is_some() {
        say!("that is after the stream's filters: {}", or_dash(stack.at(Stage::Events)));
    }
    match lost {
        0 => Ok(()),
        _ => Err(Failure::new(Exit::Incomplete, format!("a filter failed on {}", counted(lost, "event")))),
    }
}

/// The name and the roles by which a share may name the reader, or `None` if it is of this domain. A role stands for
/// any of its holders, and a partner for any of its members.
fn foreign_reader(state: &State, who: &str) -> Result<Option<(NodeName, BTreeSet<RoleName>)>, Failure> {
    let anyone = |domain: &Domain| NodeName::parse_in(ADMIN, domain);
    let (name, roles) = match principal(state, who)? {
        Principal::Role(role) => (anyone(role.domain())?, [role.clone()].into()),
        Principal::Member(name) if let Some(partner) = state.partner_named(&name) => {
            (anyone(&partner.domain)?, [].into())
        }
        Principal::Member(name) => {
            let known = state.everyone().find(|member| *member.name == name);
            (name, known.map(|member| member.roles.clone()).unwrap_or_default())
        }
    };
    Ok((name.domain() != state.domain()).then_some((name, roles)))
}

fn filtered_paths(stack: &Stack) -> Vec<Path> {
    let built_in = stack.at(Stage::Events).filter(|layer| layer.hash.is_none());
    let named = built_in.flat_map(|layer| ["field", "per"].map(|name| layer.parameters.get(name))).flatten();
    named.filter_map(|text| text.parse::<Fields>().ok()?.paths().next().cloned()).collect()
}

fn filters_of(state: &State, stack: &Stack) -> Result<Filters, Failure> {
    let module_cache = ModuleCache::new(|module, misbehaviour| say!("warning: the module {module} {misbehaviour}"));
    let packages = stack.at(Stage::Events).filter_map(|layer| state.module(&layer.hash?)?.package());
    packages.for_each(|package| module_cache.add(package));
    let modules = Modules { library: Some(Arc::new(module_cache)), ..Modules::default() };
    modules.filters(stack).map_err(|unusable| Failure::new(Exit::Other, unusable))
}

/// The view that the reader would have: its present grants, with the one that the flags describe.
fn view_of(state: &State, stream: &StreamName, preview: &Preview) -> Result<View, Failure> {
    let who = principal(state, &preview.who)?;
    let (limits, scope) = (&preview.limits, scope_of(&preview.limits, preview.grant_topic.as_ref())?);
    let tried = (!scope.is_unlimited() || limits.replace || limits.history || limits.until.is_some()).then_some(scope);
    if let Principal::Member(name) = &who
        && name.domain() == state.domain()
        && state.partner_named(name).is_none()
    {
        match state.node_named(name) {
            Some(node) if node.is_admin() && tried.is_none() => return Ok(View::full()),
            None if tried.is_none() => return Err(PolicyError::NoSuchMember(name.clone()).into()),
            _ => {}
        }
    }
    let held = grants_of(state, &who, Some(stream));
    let held = held.iter().filter(|grant| grant.action == Action::Subscribe);
    let kept = held.filter(|grant| !limits.replace || grant.who != who).map(|grant| grant.scope.clone());
    let scopes: Vec<Scope> = kept.chain(tried).collect();
    if scopes.is_empty() {
        let (who, stream) = (&preview.who, &preview.stream);
        return Err(Failure::new(Exit::Denied, format!("{who} may not subscribe to {stream}, and would get nothing"))
            .help(format!(
                "try a grant by adding --where or --fields, or make one with: sealbus grant {who} subscribe {stream}"
            )));
    }
    Ok(View::new(scopes))
}
