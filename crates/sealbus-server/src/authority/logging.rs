//! Logging the changes in a domain that an operator should see: relays, attestations and partners.

use sealbus_authority::{Attestation, State};

pub(super) fn log_changes(before: &State, after: &State) {
    for relay in after
        .relays()
        .filter(|relay| before.node(relay.id).is_some_and(|old| old.health.is_away != relay.health.is_away))
    {
        let (node, state) = (relay.name.local(), if relay.health.is_away { "away" } else { "back" });
        tracing::info!(event = "relay", node, state, "the relay {node} is {state}");
    }
    for (broker, known) in after.brokers().filter_map(|node| Some((node, after.attestation(node.id)?))) {
        log_attestation(broker.name.local(), before.attestation(broker.id), known);
    }

    for partner in after.all_partners() {
        let (old, relation, domain) = (before.partner_on(partner.link), partner.relation, &partner.domain);
        if let Some(fingerprint) = partner.fingerprint.filter(|_| old.is_none_or(|old| old.fingerprint.is_none())) {
            tracing::info!("{domain} is now a {relation} of this domain; fingerprint {fingerprint:.32}");
        }
        if partner.ended_at.is_some() && old.is_some_and(|old| old.ended_at.is_none()) {
            tracing::info!("{domain} is no longer a {relation} of this domain");
        }
    }
}

fn log_attestation(broker: &str, before: Option<&Attestation>, after: &Attestation) {
    let summary = |known: &Attestation| (known.failure.clone(), known.pass.is_some());
    if before.map(summary) == Some(summary(after)) {
        return;
    }
    match (&after.failure, after.pass.as_ref().and(after.platform)) {
        (Some(reason), Some(_)) => tracing::warn!(
            event = "attestation",
            node = broker,
            state = "failed",
            "the broker {broker} failed to attest: {reason}"
        ),
        (Some(reason), None) => tracing::warn!(
            event = "attestation",
            node = broker,
            state = "lapsed",
            "the broker {broker} is not attested: {reason}"
        ),
        (None, Some(on)) => tracing::info!(
            event = "attestation",
            node = broker,
            state = "passed",
            "the broker {broker} is attested, on the platform {}",
            on.marking()
        ),
        (None, None) => {}
    }
}
