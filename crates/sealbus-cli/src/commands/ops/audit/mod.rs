//! `audit`: lists, exports and verifies the audit log.

mod source;
mod who;

use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::time::Duration;

use sealbus_authority::audit::{AuditEntry, Fact};
use sealbus_model::{Principal, StreamName, Time};
use sealbus_node::Home;
use serde_json::json;
use source::AuditReader;

pub(crate) use self::source::send_log;
use crate::args::{AuditCommand, Period};
use crate::failure::{Exit, Failure};
use crate::report::{self, when};
use crate::terminal::{escape_controls, print_events};

pub(crate) async fn run(
    home: impl AsyncFnOnce() -> Result<Home, Failure>,
    command: AuditCommand,
) -> Result<(), Failure> {
    match command {
        AuditCommand::Log { stream, who, by, period, source } => {
            let period = span(&period)?.unwrap_or(Time::MIN..=Time::MAX);
            list(AuditReader::open(home, &source).await?, stream, [who, by], period, source.json.json).await
        }
        AuditCommand::Who { stream, field, period, source } => {
            who::answer(
                AuditReader::open(home, &source).await?,
                &stream,
                field.as_deref(),
                span(&period)?,
                source.json.json,
            )
            .await
        }
        AuditCommand::Verify(source) => {
            let log = AuditReader::open(home, &source).await?;
            let (head, key) = (log.head.clone(), log.read(|_| Ok(())).await?);
            if source.heads.is_empty() {
                say!(
                    "note: whoever has the authority's keys could have signed another log; only an earlier --head shows that"
                );
            }
            let json = json!({ "domain": head.domain, "entries": head.entries, "hash": head.hash, "time": head.time, "key": key.to_string() });
            let (entries, domain, time) = (head.entries, &head.domain, when(head.time.0));
            report::print(
                source.json.json,
                &json,
                &format!("all {entries} entries of {domain} are as the key {key:.16} signed them at {time}\n"),
            )
        }
        AuditCommand::Head => {
            let log = AuditReader::in_home(&home().await?).await?;
            let line = json!(log.head);
            log.read(|_| Ok(())).await?;
            Ok(writeln!(io::stdout(), "{line}")?)
        }
        AuditCommand::Export => export(&home().await?).await,
    }
}

/// The times that the flags cover, or `None` if none was given.
fn span(Period { on, from, to }: &Period) -> Result<Option<RangeInclusive<Time>>, Failure> {
    let day = on.map(|start| start..=start + (Duration::from_secs(86_400) - Duration::from_nanos(1)));
    match day.or(from.or(*to).map(|_| from.unwrap_or(Time::MIN)..=to.unwrap_or(Time::MAX))) {
        Some(span) if span.is_empty() => Err(Failure::new(Exit::BadInput, "--from is later than --to")),
        span => Ok(span),
    }
}

async fn list(
    log: AuditReader,
    stream: Option<String>,
    [who, by]: [Option<String>; 2],
    period: RangeInclusive<Time>,
    as_json: bool,
) -> Result<(), Failure> {
    let domain = log.head.domain.clone();
    let stream = stream.map(|stream| StreamName::parse_in(&stream, &domain)).transpose()?;
    // A name with no domain is a node's of this one, or a whole other domain's.
    let spellings = |name: String| Principal::parse_in(&name, &domain).map(|principal| [principal.to_string(), name]);
    let (who, by) = (who.map(spellings).transpose()?, by.map(spellings).transpose()?);
    let is_among = |names: &Option<[String; 2]>, name: &Option<String>| {
        names.as_ref().is_none_or(|names| name.as_ref().is_some_and(|name| names.contains(name)))
    };
    let own_suffix = format!("@{domain}");
    let (mut out, mut has_found) = (BufWriter::new(io::stdout()), false);
    let print = |entry: AuditEntry| {
        let is_wanted = period.contains(&entry.time.0)
            && (stream.is_none() || entry.fact.stream == stream)
            && is_among(&who, &entry.fact.who)
            && is_among(&by, &entry.fact.by);
        has_found |= is_wanted;
        let line = || match as_json {
            true => json!(entry).to_string(),
            false => {
                let Fact { kind, by, text, .. } = &entry.fact;
                let by = by.as_deref().map_or("-", |by| by.strip_suffix(&own_suffix).unwrap_or(by));
                format!("{:>6}  {}  {kind:<11}  {by:<10}  {text}", entry.number, when(entry.time.0))
            }
        };
        Ok(is_wanted.then(line).iter().try_for_each(|line| writeln!(out, "{}", escape_controls(line, false)))?)
    };
    let outcome = log.read(print).await;
    out.flush()?;
    if outcome.is_ok() && !has_found {
        say!("no entry matches; check the names and the times");
    }
    outcome.map(drop)
}

/// Prints the log, and then verifies it. One that does not verify is exported all the same, as evidence.
async fn export(home: &Home) -> Result<(), Failure> {
    let (log, mut out) = (AuditReader::in_home(home).await?, BufWriter::new(io::stdout()));
    writeln!(out, "{}", json!(log.head))?;
    log.read_unverified(|line| Ok(print_events(&mut out, &[line, b"\n"].concat())?)).await?;
    out.flush()?;
    AuditReader::in_home(home).await?.read(|_| Ok(())).await.map(drop)
}
