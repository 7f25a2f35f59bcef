//! Attestation: deciding which broker processes are what they should be, and for how long.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::bundle::BundleKey;
use sealbus_crypto::certificate::{Certificate, Subject};
use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::wire::attest::{AttestationClaim, BrokerKeys, Challenge, Platform, VerifiedEvidence, process_id};

use super::allowances::check_allowed;
use super::tables::{Attestation, AttestationPass, AttestedProcess, Measured, OWNER};
use crate::state::{Change, Draft, PolicyError, State, require};

/// How long a broker has to answer a challenge. A TDX quote can take half of this.
const CHALLENGE_LIFETIME: Duration = Duration::from_secs(60);

impl State {
    pub fn attestation(&self, broker: NodeId) -> Option<&Attestation> {
        self.attestations.get(&broker).map(Arc::as_ref)
    }

    /// The broker's platform, and when its attestation expires. `None` if it has no pass in force.
    pub fn attested(&self, broker: NodeId) -> Option<(Platform, Time)> {
        let attestation = self.attestation(broker)?;
        Some((attestation.platform?, attestation.pass.as_ref()?.certificate.expires_at))
    }
}

impl Draft<'_> {
    /// Sets how often brokers attest. A certificate lasts for two periods, so it is renewed at half-life.
    pub fn set_attestation_period(&mut self, period: Duration) -> Result<(), PolicyError> {
        require(
            (Duration::from_secs(2)..=Duration::from_secs(7 * 86_400)).contains(&period),
            "the period is from 2s to 7d",
        )?;
        *self.state.settings.edit_attestation_period(OWNER) = period;
        self.changes.push(Change::AttestationPeriodSet(period));
        Ok(())
    }
}

/// Gives a broker a fresh nonce to bind into its evidence.
pub(crate) fn issue_challenge(draft: &mut Draft<'_>, broker: NodeId, token: FixedBytes<16>) -> Option<()> {
    let mut nonce = FixedBytes([0; 32]);
    draft.entropy.fill(&mut nonce.0);
    let challenge = Challenge { token, nonce, issued_at: draft.now, verdict: None };
    let known = Attestation { challenge: Some(challenge), ..attestation_of(draft, broker)? };
    draft.state.attestations.edit(OWNER).insert(broker, known);
    Some(())
}

/// Judges a broker's answer to its challenge, and records the outcome. A failure leaves an earlier pass to run out.
///
/// `proof` is what a verifier made of the evidence, if there was any.
pub(crate) fn record_attestation(
    draft: &mut Draft<'_>,
    broker: NodeId,
    claim: &AttestationClaim,
    proof: &Result<Option<VerifiedEvidence>, String>,
) -> Option<()> {
    let (name, now, platform) = (draft.state.node(broker)?.name.clone(), draft.now, claim.configuration.platform);
    let mut known = attestation_of(draft, broker)?;
    let earlier = known.process.clone().filter(|process| process.keys == claim.keys);
    let outcome = check_claim(&draft.state, broker, claim, proof, now).and_then(|measured| {
        let new = || {
            Wrapper::to(&claim.keys.mailbox).map(|wrapper| AttestedProcess {
                keys: claim.keys.clone(),
                wrapper,
                bundle_key: draft.state.settings.root.bundle_key(),
            })
        };
        let process = earlier.map_or_else(new, Ok).map_err(|_| "its keys are malformed")?;
        let good_until = proof.iter().flatten().next().map_or(Time::MAX, |proof| proof.good_until);
        let valid = now..good_until.min(now + draft.state.settings.attestation_period * 2);
        let certificate = certify_broker(&draft.state, broker, &claim.keys, platform, valid);
        Ok((process, AttestationPass { measured, attested_at: now, certificate }))
    });
    let answered = known.challenge.as_mut().filter(|challenge| challenge.nonce == claim.nonce);
    answered.map(|challenge| challenge.verdict.get_or_insert(outcome.as_ref().map(drop).map_err(String::clone)));
    let change = match outcome {
        Ok((process, pass)) => {
            let measurement = pass.measured.as_ref().map(|measured| measured.measurement.clone());
            (known.platform, known.process, known.pass, known.failure) =
                (Some(platform), Some(process), Some(pass), None);
            known.lacks_sandbox = claim.configuration.lacks_sandbox;
            Some(Change::Attested { name, platform, measurement })
        }
        Err(reason) if known.failure.as_ref() == Some(&reason) => None,
        Err(reason) => Some(Change::AttestationFailed { name, reason: known.failure.insert(reason).clone() }),
    };
    draft.changes.extend(change);
    draft.state.attestations.edit(OWNER).insert(broker, known);
    Some(())
}

/// Ends each attestation that has run out, or whose allowance no longer covers it.
pub(crate) fn review_attestations(draft: &mut Draft<'_>) {
    let (state, now) = (draft.state.clone(), draft.now);
    if state.settings.allowances.iter().any(|one| one.until.is_some_and(|until| until <= now)) {
        draft.state.settings.edit_allowances(OWNER).retain(|one| one.until.is_none_or(|until| now < until));
    }
    draft.state.attestations.edit(OWNER).retain(|id, _| state.brokers().any(|node| node.id == *id));
    draft.state.attestations.edit(OWNER).update_where(
        |known| known.pass.is_some(),
        |id, known| {
            let (Some(pass), Some(platform)) = (&known.pass, known.platform) else { return };
            let reason = match (&pass.measured, pass.certificate.expires_at) {
                (_, end) if end <= now => {
                    Some(known.failure.clone().unwrap_or(format!("it did not attest again by {end}")))
                }
                (measured, _) => measured.as_ref().and_then(|one| check_allowed(&state, one, platform, now).err()),
            };
            if let Some(reason) = reason {
                draft
                    .changes
                    .push(Change::AttestationExpired { name: state.nodes[id].name.clone(), reason: reason.clone() });
                (known.pass, known.failure) = (None, Some(reason));
            }
        },
    );
}

/// Certifies each attested broker under a new root. Each certificate expires when the old one would have.
pub(crate) fn certify_brokers_again(draft: &mut Draft<'_>) {
    let state = draft.state.clone();
    draft.state.attestations.edit(OWNER).update_where(
        |known| known.pass.is_some(),
        |id, known| {
            if let Attestation { pass: Some(pass), process: Some(process), platform: Some(platform), .. } = known {
                pass.certificate =
                    certify_broker(&state, *id, &process.keys, *platform, draft.now..pass.certificate.expires_at);
            }
        },
    );
}

/// When each attestation and each allowance expires.
pub(crate) fn attestation_deadlines(state: &State) -> impl Iterator<Item = Time> {
    let ends = state.attestations.keys().filter_map(|id| Some(state.attested(*id)?.1));
    ends.chain(state.settings.allowances.iter().filter_map(|allowance| allowance.until))
}

/// Checks a claim and its proof, and returns what was measured, which is `None` for a trusted broker.
fn check_claim(
    state: &State,
    broker: NodeId,
    claim: &AttestationClaim,
    proof: &Result<Option<VerifiedEvidence>, String>,
    now: Time,
) -> Result<Option<Measured>, String> {
    let (known, platform) = (state.attestation(broker).cloned().unwrap_or_default(), claim.configuration.platform);
    let check = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
    let open = known.challenge.filter(|challenge| challenge.nonce == claim.nonce && challenge.verdict.is_none());
    let challenge = open.ok_or("its evidence is replayed: it answers no challenge that is open")?;
    check(now < challenge.issued_at + CHALLENGE_LIFETIME, "its evidence is stale: it came over a minute late")?;
    let is_renewal = known.pass.is_some() && known.process.is_some_and(|process| process.keys == claim.keys);
    check(!is_renewal || claim.informed_at >= challenge.issued_at, "it is being kept from hearing of the policy")?;
    let may_descend = platform.is_hardware() || !known.platform.is_some_and(Platform::is_hardware);
    check(may_descend, "it has run on hardware, and cannot go back; invite another broker")?;
    let own_key = bundle_key_for(state, broker, &claim.keys).verifier();
    let is_ours = (claim.configuration.node, &claim.configuration.authority) == (broker, &own_key);
    check(is_ours, "it is configured for another node or authority, or for a root that is gone; start it again")?;
    let Some(proof) = proof.as_ref().map_err(|cause| format!("its evidence is refused: {cause}"))? else {
        return check(platform == Platform::Trusted, "it gave no evidence").map(|()| None);
    };
    check(proof.platform == platform, "its evidence is from another platform than it claims")?;
    check(proof.report_data == claim.report_data(), "its evidence is replayed: it binds another nonce or key")?;
    let VerifiedEvidence { measurement, patch_level, concerns, .. } = proof.clone();
    let measured = Measured { measurement, patch_level, concerns };
    check_allowed(state, &measured, platform, now).map(|()| Some(measured))
}

/// The key that signs this process's bundles: the one that it already has, or else the present root's.
fn bundle_key_for(state: &State, broker: NodeId, keys: &BrokerKeys) -> BundleKey {
    let known = state.attestation(broker).and_then(|known| known.process.as_ref());
    known
        .filter(|process| process.keys == *keys)
        .map_or_else(|| state.settings.root.bundle_key(), |process| process.bundle_key.clone())
}

fn certify_broker(
    state: &State,
    broker: NodeId,
    keys: &BrokerKeys,
    platform: Platform,
    valid: Range<Time>,
) -> Certificate {
    let unit = format!("broker on {}", platform.marking());
    state.settings.root.issue(
        &Subject { node: process_id(broker, keys.digest()), keys: &keys.certified, is_server: true, unit: Some(&unit) },
        valid,
    )
}

/// A copy of the broker's record, or a new one. `None` unless the node is a broker that is not revoked.
fn attestation_of(draft: &Draft<'_>, broker: NodeId) -> Option<Attestation> {
    draft.state.brokers().any(|node| node.id == broker).then_some(())?;
    Some(draft.state.attestation(broker).cloned().unwrap_or_default())
}
