//! `attest`: says which code brokers may run, and checks evidence.

use std::path::PathBuf;
use std::time::Duration;

use sealbus_attest::Rejected;
use sealbus_authority::{Allowance, Draft, PolicyError};
use sealbus_broker::{BrokerError, hardware_evidence, simulated_measurement};
use sealbus_model::{Time, describe_duration};
use sealbus_net::{blocking, system_time};
use sealbus_node::Home;
use sealbus_proto::wire::attest::{Evidence, MAX_EVIDENCE_BYTES, Measurement, PatchLevel, Platform, VerifiedEvidence};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use crate::args::Verify;
use crate::commands::shared::describe::brokers::describe_brokers;
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report::{self, or_dash, table, when};

pub(crate) async fn allow(
    authority: &Authority,
    measurement: Measurement,
    min_patch: Option<PatchLevel>,
    accept: Vec<String>,
    until: Option<Time>,
) -> Result<(), Failure> {
    let done = format!(
        "allowed {measurement}, on these terms alone: least patch level {}; concerns accepted {}; until {}",
        or_dash(&min_patch),
        or_dash(&accept),
        or_dash(until.map(when))
    );
    let allowance = Allowance { measurement, min_patch, accepted: accept.into_iter().collect(), until };
    change(authority, |draft| draft.allow(allowance.clone()), &done).await
}

pub(crate) async fn deny(authority: &Authority, measurement: Measurement) -> Result<(), Failure> {
    change(authority, |draft| draft.deny(&measurement), &format!("{measurement} is no longer allowed")).await
}

pub(crate) async fn set_period(authority: &Authority, period: Duration) -> Result<(), Failure> {
    let done = format!("brokers attest every {}, from their next attestation on", describe_duration(period));
    change(authority, |draft| draft.set_attestation_period(period), &done).await
}

async fn change(
    authority: &Authority,
    decide: impl Fn(&mut Draft<'_>) -> Result<(), PolicyError> + Sync,
    done: &str,
) -> Result<(), Failure> {
    let committed = authority.change(decide).await??;
    say!("{done}");
    let (before, after) = (&committed.before, &committed.after);
    for broker in after.brokers().filter(|node| before.attested(node.id).is_some() && after.attested(node.id).is_none())
    {
        say!(
            "warning: the broker {} no longer passes, so its streams have new keys and no broker",
            broker.name.local()
        );
    }
    await_effect(authority, &committed).await
}

pub(crate) async fn measure(
    home: &Home,
    platform: Platform,
    program: Option<PathBuf>,
    as_json: bool,
) -> Result<(), Failure> {
    if platform == Platform::Trusted {
        return Err(Failure::new(Exit::BadInput, "a trusted broker is not measured")
            .help("a stream accepts one with --trust-broker"));
    }
    if program.is_some() && platform != Platform::Simulated {
        return Err(Failure::new(Exit::BadInput, "hardware measures only what runs on it")
            .help("start the broker; the authority refuses it, and says which measurement to allow"));
    }
    let domain = home.identity()?.name.domain().clone();
    let measurement = match blocking(move || hardware_evidence(platform, &[0; 64])).await.map_err(BrokerError::from)? {
        Some(evidence) => {
            sealbus_attest::claimed_measurement(&evidence.report).map_err(|error| Failure::new(Exit::Other, error))?
        }
        None => {
            let measured = simulated_measurement(&program.map_or_else(std::env::current_exe, Ok)?, &domain);
            Measurement(measured.map_err(|error| Failure::new(Exit::BadInput, error))?.0.to_vec())
        }
    };
    report::print(
        as_json,
        &json!({ "measurement": measurement, "platform": platform.to_string() }),
        &format!("{measurement}\n"),
    )
}

pub(crate) fn verify(flags: &Verify) -> Result<(), Failure> {
    let read = |path: &PathBuf| {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path).map(|file| std::io::Read::take(file, MAX_EVIDENCE_BYTES as u64 + 1));
        let read = file.and_then(|mut file| std::io::Read::read_to_end(&mut file, &mut bytes));
        read.map(|_| bytes.into())
            .map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", path.display())))
    };
    let evidence = Evidence {
        report: read(&flags.evidence)?,
        collateral: flags.collateral.iter().map(read).collect::<Result<_, _>>()?,
    };
    let at =
        flags.at.map_or_else(system_time, |seconds| Time::from_unix_nanos(0) + Duration::from_secs(seconds.into()));
    let refused = |exit, cause: &dyn std::fmt::Display| {
        Failure::new(exit, format!("{} is refused: {cause}", flags.evidence.display()))
    };
    let proof = sealbus_attest::verify(&evidence, None, at).map_err(|rejected| match rejected {
        Rejected::Malformed(_) => refused(Exit::BadInput, &rejected),
        Rejected::OutOfDate(_) => {
            refused(Exit::Denied, &rejected).help("fetch fresh collateral, or name a time at which it held with --at")
        }
        _ => refused(Exit::Denied, &rejected),
    })?;
    if flags.measurement.as_ref().is_some_and(|expected| *expected != proof.measurement) {
        return Err(refused(Exit::Denied, &format_args!("it has another measurement, {}", proof.measurement)));
    }
    let least = (proof.platform == Platform::Snp).then(|| format!(" --min-patch {}", proof.patch_level));
    let terms: String = least.into_iter().chain(proof.concerns.iter().map(|one| format!(" --accept {one}"))).collect();
    if !terms.is_empty() {
        say!("note: a broker with this evidence would pass only with: sealbus attest allow ...{terms}");
    }
    print_proof(&proof, flags.json.json)
}

fn print_proof(proof: &VerifiedEvidence, as_json: bool) -> Result<(), Failure> {
    let general = [
        ("platform", proof.platform.to_string()),
        ("measurement", proof.measurement.to_string()),
        ("report_data", sealbus_model::FixedBytes(proof.report_data).to_string()),
        ("patch_level", proof.patch_level.to_string()),
        ("good_until", when(proof.good_until)),
    ];
    let (mut json, mut text) = (json!({}), String::new());
    for (name, value) in general.iter().chain(&proof.details) {
        json[name] = value.as_str().into();
        text += &format!("{:<18}{value}\n", name.replace('_', " "));
    }
    json["concerns"] = json!(proof.concerns);
    report::print(as_json, &json, &format!("{text}{:<18}{}\n", "concerns", or_dash(&proof.concerns)))
}

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
    let (allowances, period) = (&state.settings().allowances, state.settings().attestation_period);
    let json = |one: &Allowance| {
        json!({
            "measurement": one.measurement, "min_patch": one.min_patch, "accepted": one.accepted,
            "until": one.until.map(|until| until.to_string()),
        })
    };
    let row = |one: &Allowance| {
        [one.measurement.to_string(), or_dash(&one.min_patch), or_dash(&one.accepted), or_dash(one.until.map(when))]
    };
    if allowances.is_empty() && !as_json {
        say!("no measurement is allowed; `sealbus attest allow` adds one");
    }
    let (brokers, broker_table) = describe_brokers(&state);
    let allowed: Vec<Value> = allowances.iter().map(json).collect();
    let text = table(["MEASUREMENT", "MIN PATCH", "ACCEPTS", "UNTIL"], allowances.iter().map(row));
    let text = format!("{text}{broker_table}brokers attest every {}\n", describe_duration(period));
    report::print(
        as_json,
        &json!({ "allowed": allowed, "brokers": brokers, "period_seconds": period.as_secs() }),
        &text,
    )
}
