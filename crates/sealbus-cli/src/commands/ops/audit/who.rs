//! `audit who`: says who could read a stream or a field, and when.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use sealbus_authority::audit::{AccessHistory, AccessPeriod};
use sealbus_model::{Exposure, Fields, Scope, StreamName, Time};
use sealbus_net::system_time;
use serde_json::json;

use super::source::AuditReader;
use crate::failure::{Exit, Failure};
use crate::report::{self, or_dash, table, when};
use crate::values;

pub(super) async fn answer(
    log: AuditReader,
    stream: &str,
    field: Option<&str>,
    period: Option<RangeInclusive<Time>>,
    as_json: bool,
) -> Result<(), Failure> {
    let (domain, field) = (log.head.domain.clone(), values::expression::<Fields>("--field", field)?);
    let (name, now) = (StreamName::parse_in(stream, &domain)?, system_time().max(log.head.time.0));
    if period.as_ref().is_some_and(|period| *period.start() > now) {
        return Err(
            Failure::new(Exit::BadInput, "that time has not come yet").help("`sealbus grants` shows when grants end")
        );
    }
    let mut readers = AccessHistory::new(name.clone(), period.unwrap_or(now..=now));
    log.read(|entry| {
        readers.take(entry);
        Ok(())
    })
    .await?;
    if !readers.is_known {
        let remedy =
            if *name.domain() == domain { "`sealbus streams` lists them" } else { "only its own domain's log can say" };
        return Err(Failure::new(Exit::BadInput, format!("this log has no stream named {stream}")).help(remedy));
    }
    let own_suffix = format!("@{domain}");
    let (mut json, mut rows, mut foreign) = (Vec::new(), Vec::new(), BTreeSet::new());
    for AccessPeriod { who, view, from, to, is_history } in readers.readings() {
        let exposure = |scope: &Scope| field.as_ref().map_or(Some(Exposure::Whole), |field| scope.exposure_of(field));
        let Some(most) = view.scopes().iter().filter_map(exposure).max() else { continue };
        let through: Vec<String> =
            view.scopes().iter().filter(|scope| exposure(scope).is_some()).map(Scope::to_string).collect();
        let (who, (code, sight)) = (who.strip_suffix(&own_suffix).unwrap_or(who), describe(most));
        foreign.extend(who.split_once('@').map(|(_, domain)| domain));
        json.push(json!({
            "who": who, "from": from.to_string(), "to": to.map(|to| to.to_string()), "history": is_history,
            "sees": field.as_ref().map(|_| code), "through": through,
        }));
        let sight = if field.is_some() { sight } else { "events" };
        let sight = if *is_history { format!("{sight}, afterwards, as history") } else { sight.into() };
        rows.push([who.into(), when(*from), to.map_or("still".into(), when), sight, through.join("; and ")]);
    }
    if rows.is_empty() {
        say!("nobody could: {stream} did not exist yet");
    }
    if !foreign.is_empty() {
        say!(
            "note: unless a grant was pinned, so could the authority, and in broker mode the broker, of {}",
            or_dash(foreign)
        );
    }
    if readers.had_shares {
        say!("note: publishers chose what each event showed to other domains, within those limits");
    }
    let mut unrecorded = Vec::new();
    for (from, to) in readers.unrecorded() {
        let (start, end) = (when(from), to.map_or("now".into(), when));
        say!("warning: a restore lost the entries from {start} to {end}, so this may be wrong for that time");
        unrecorded.push(json!({ "from": from.to_string(), "to": to.map(|to| to.to_string()) }));
    }
    let json = json!({ "stream": stream, "field": field, "readers": json, "unrecorded": unrecorded });
    report::print(as_json, &json, &table(["WHO", "FROM", "TO", "COULD SEE", "THROUGH"], rows))
}

fn describe(exposure: Exposure) -> (&'static str, &'static str) {
    match exposure {
        Exposure::Whole => ("value", "its value"),
        Exposure::Part => ("part", "part of it"),
        Exposure::Pseudonym => ("pseudonym", "a pseudonym"),
        Exposure::Tested => ("test", "that it passed a test"),
    }
}
