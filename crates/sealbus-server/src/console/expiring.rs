//! The console's list of what is running out, the most pressing first.

use std::time::Duration;

use sealbus_authority::{Enrolment, Presence, State};
use sealbus_model::Time;
use sealbus_proto::link::REFRESH_INTERVAL;
use serde_json::{Value, json};

use crate::status;

const MAX_ROWS: usize = 50;
/// How long before its end a grant or an allowance is listed.
const NOTICE_PERIOD: Duration = Duration::from_secs(7 * 86_400);

/// One thing that is running out. The order of the fields is the order of the list.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    /// Whether it needs nobody's attention yet.
    is_fine: bool,
    /// `None` if it ends at no known time.
    ends: Option<Time>,
    what: &'static str,
    whose: String,
    note: String,
}

pub(super) fn describe(state: &State, presence: &[Presence], now: Time) -> Vec<Value> {
    let mut all: Vec<Expiry> =
        pads(state).chain(leases(state, presence, now)).chain(attestations(state, now)).collect();
    all.extend(enrolments(state, now));
    all.extend(state.grants(now).filter(|grant| grant.until.is_some_and(|until| until < now + NOTICE_PERIOD)).map(
        |grant| {
            let note = format!("to {} on {}", grant.action, grant.stream.seen_from(state.domain()));
            Expiry { is_fine: true, ends: grant.until, what: "grant", whose: grant.who.seen_from(state.domain()), note }
        },
    ));
    all.sort();
    let describe = |expiry: &Expiry| {
        let ends = expiry.ends.map(unix_millis);
        json!({ "fine": expiry.is_fine, "ends": ends, "what": expiry.what, "whose": expiry.whose, "note": expiry.note })
    };
    all.iter().take(MAX_ROWS).map(describe).collect()
}

fn pads(state: &State) -> impl Iterator<Item = Expiry> {
    state.linked_nodes().filter(|node| node.link.is_low).map(|node| {
        let note = format!("switches left: {}; its next switch refills it", node.link.switches_left);
        Expiry { is_fine: false, ends: None, what: "pad", whose: node.name.local().into(), note }
    })
}

/// The leases of publishers that are cut off, and of other domains that have fallen silent. The rest are being renewed.
fn leases(state: &State, presence: &[Presence], now: Time) -> impl Iterator<Item = Expiry> {
    let lost = presence.iter().filter(|one| !one.is_connected);
    let runs = lost.flat_map(|one| one.report.publishing.iter().map(move |run| (one, run.stream)));
    let of_publishers = runs.filter_map(|(one, stream)| {
        let ends = Some(state.stream(stream)?.leases_end(one.leased_at));
        let note = format!("cut off, or killed, while publishing on {}", status::stream_name(state, stream));
        Some(Expiry { is_fine: false, ends, what: "lease", whose: state.node(one.node)?.name.local().into(), note })
    });
    let of_partners = state.partners().filter_map(move |partner| {
        let heard_at =
            state.last_contact_with(&partner.domain).filter(|at| now.since(*at) > REFRESH_INTERVAL * 3 / 2)?;
        let shared = state.grants(now).filter(|grant| *grant.who.domain() == partner.domain);
        let lease = shared.filter_map(|grant| Some(state.stream_named(&grant.stream)?.settings.lease)).min();
        let (ends, whose) = (lease.map(|lease| heard_at + lease), partner.domain.to_string());
        Some(Expiry { is_fine: false, ends, what: "lease", whose, note: "its authority is silent".into() })
    });
    of_publishers.chain(of_partners)
}

fn attestations(state: &State, now: Time) -> impl Iterator<Item = Expiry> {
    let of_brokers = state.brokers().filter_map(move |node| {
        let (known, ends) = (state.attestation(node.id)?, state.attested(node.id).map(|(_, until)| until));
        let is_renewed = ends.is_some_and(|end| now + state.settings().attestation_period / 2 < end);
        let note = known
            .failure
            .clone()
            .unwrap_or(if is_renewed { "renews by itself" } else { "has not been renewed" }.into());
        Some(Expiry { is_fine: is_renewed, ends, what: "attestation", whose: node.name.local().into(), note })
    });
    let ending = state
        .settings()
        .allowances
        .iter()
        .filter(move |one| one.until.is_some_and(|until| until < now + NOTICE_PERIOD));
    of_brokers.chain(ending.map(|one| {
        let (whose, note) =
            (one.measurement.to_string().chars().take(16).collect(), "brokers that run it then lapse".into());
        Expiry { is_fine: false, ends: one.until, what: "allowance", whose, note }
    }))
}

/// Open invites, and the certificate that ends first.
fn enrolments(state: &State, now: Time) -> impl Iterator<Item = Expiry> {
    let is_used = |node: &&sealbus_authority::Node| state.settings().has_relay || !node.is_built_in_relay();
    let all = state.nodes().filter(|node| node.revoked_at.is_none()).filter(is_used).map(|node| {
        let (ends, what, note, is_fine) = match &node.enrolment {
            Enrolment::Invited { expires_at, .. } => (*expires_at, "invite", "has not been used", true),
            Enrolment::Joined { certificate, .. } => {
                let end = certificate.expires_at;
                let is_renewed = now + end.since(certificate.issued_at) / 4 < end;
                (
                    end,
                    "certificate",
                    "the first to end; each is renewed at half-life, and fetched at the next contact",
                    is_renewed,
                )
            }
        };
        Expiry { is_fine, ends: Some(ends), what, whose: node.name.local().into(), note: note.into() }
    });
    let (invites, certificates): (Vec<Expiry>, Vec<Expiry>) = all.partition(|expiry| expiry.what == "invite");
    invites.into_iter().filter(move |expiry| expiry.ends > Some(now)).chain(certificates.into_iter().min())
}

/// A time as JavaScript counts it.
pub(super) fn unix_millis(time: Time) -> i64 {
    time.unix_nanos() / 1_000_000
}
