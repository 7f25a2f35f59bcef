//! `preview`: a view applied to a file, by the code that publishers use.

mod plan;

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use sealbus_crypto::Stack;
use sealbus_crypto::module::{Package, Stage};
use sealbus_crypto::stack::{Filters, Modules};
use sealbus_formats::{EventWriter, OutputFormat};
use sealbus_model::{Diagnosis, Fields, ParsedEvent, Path, Scope, share};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use sealbus_wasm::ModuleCache;

use self::plan::Plan;
pub(crate) use self::plan::send_plan;
use crate::args::Preview;
use crate::caller::exchange::Operator;
use crate::commands::shared::input::{self, DamageCount, InputItem, InputSource};
use crate::diagnosis;
use crate::failure::{Exit, Failure};
use crate::report::{WITHHELD, counted, or_dash};
use crate::terminal::print_events;

pub(crate) async fn run(home: &Home, preview: Preview) -> Result<(), Failure> {
    let is_own = Authority::is_in(home);
    let Plan { facts, partition_by, stack, packages, view, pseudonym_keys, foreign, needs_share } = match is_own {
        true => Plan::new(&*Authority::open(home).await?.state().await?, &preview)?,
        false => {
            let mut exchange = Operator::connect(home).await?.fetch().await?;
            let plan = exchange.expect().await?;
            exchange.finish().await.map(|()| plan)?
        }
    };
    let (stack, rate) = (&stack, facts.rate);
    let mut filters = filters_of(packages, stack)?;
    if preview.input.topic.as_ref().is_some_and(|topic| topic.contains(['+', '#'])) {
        return Err(Failure::new(
            Exit::BadInput,
            "here --topic gives the file's events a topic, which has no wildcard",
        )
        .help("try a grant's topic filter with --grant-topic"));
    }
    let mut source = InputSource::open(Some(&preview.file), &preview.input)?;
    if !preview.limits.pseudonyms.is_empty() {
        say!("note: a real grant gets a key of its own, so its pseudonyms will differ from these");
    } else if !is_own && view.scopes().iter().any(|scope| scope.pseudonyms.is_some()) {
        say!("note: an operator is not given the grant's key, so its real pseudonyms differ from these");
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
    source.require_place(&facts, partition_by.as_ref());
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

fn filtered_paths(stack: &Stack) -> Vec<Path> {
    let built_in = stack.at(Stage::Events).filter(|layer| layer.hash.is_none());
    let named = built_in.flat_map(|layer| ["field", "per"].map(|name| layer.parameters.get(name))).flatten();
    named.filter_map(|text| text.parse::<Fields>().ok()?.paths().next().cloned()).collect()
}

fn filters_of(packages: Vec<Package>, stack: &Stack) -> Result<Filters, Failure> {
    let module_cache = ModuleCache::new(|module, misbehaviour| say!("warning: the module {module} {misbehaviour}"));
    packages.into_iter().for_each(|package| module_cache.add(package));
    let modules = Modules { library: Some(Arc::new(module_cache)), ..Modules::default() };
    modules.filters(stack).map_err(|unusable| Failure::new(Exit::Other, unusable))
}
