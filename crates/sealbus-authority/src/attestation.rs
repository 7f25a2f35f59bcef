//! Deciding which broker processes are what they should be, and for how long.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::bundle::BundleKey;
use sealbus_crypto::certificate::{Certificate, Subject};
use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{FixedBytes, NodeId, Time};
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::draft::Draft;
use super::records::Node;
use super::refused::{PolicyError, require};
use super::state::State;
use sealbus_proto::wire::attest::{BrokerKeys, Challenge, Claim, Measurement, PatchLevel, Platform, Proof, process_id};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::stored::Stored;

pub(super) const DEFAULT_PERIOD: Duration = Duration::from_secs(1800);
/// A TDX quote can take half of this.
const CHALLENGE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_ALLOWANCES: usize = 256;

/// Code that a broker may run, and the least that its platform must be.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub measurement: Measurement,
    pub min_patch: Option<PatchLevel>,
    /// Concerns about a platform that do not rule it out.
    pub accepted: BTreeSet<String>,
    pub until: Option<Time>,
}

/// All that is known of one broker.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Attestation {
    /// As of the last time that it passed.
    pub platform: Option<Platform>,
    /// `None` while it is given no keys.
    pub standing: Option<Standing>,
    /// Why it last failed or lapsed, unless it has passed since.
    pub failure: Option<String>,
    pub(super) challenge: Option<Challenge>,
    pub(super) process: Option<Process>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// `None` for a trusted broker.
    pub measured: Option<Measured>,
    pub attested_at: Time,
    pub certificate: Certificate,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub measurement: Measurement,
    pub patch_level: PatchLevel,
    pub concerns: BTreeSet<String>,
}

/// The process that last passed. It keeps its charter key for life, even if the root is replaced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) keys: BrokerKeys,
    pub(super) wrapper: Wrapper,
    #[serde(rename = "charter_key")]
    pub(super) bundle_key: BundleKey,
}

impl Stored for Attestation {
    const KIND: [u8; 4] = *b"atst";
}

impl State {
    /// Those that are not revoked, whether or not they have joined yet.
    pub fn brokers(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.kind == NodeKind::Broker && node.revoked_at.is_none())
    }

    pub fn attestation(&self, broker: NodeId) -> Option<&Attestation> {
        self.attestations.get(&broker).map(Arc::as_ref)
    }

    /// Its platform, and when its attestation ends, if it has one.
    pub fn attested(&self, broker: NodeId) -> Option<(Platform, Time)> {
        let attestation = self.attestation(broker)?;
        Some((attestation.platform?, attestation.standing.as_ref()?.certificate.expires_at))
    }

    pub(super) fn attestation_deadlines(&self) -> impl Iterator<Item = Time> {
        let ends = self.attestations.keys().filter_map(|id| Some(self.attested(*id)?.1));
        ends.chain(self.settings.allowances.iter().filter_map(|allowance| allowance.until))
    }

    fn check_allowed(&self, measured: &Measured, platform: Platform, now: Time) -> Result<(), String> {
        let Measured { measurement, patch_level, concerns } = measured;
        let mut current = self.settings.allowances.iter().filter(|one| one.until.is_none_or(|until| now < until));
        let allowance = current.find(|one| one.measurement == *measurement).ok_or_else(|| {
            format!("its measurement is not on the list; if it is right, run: sealbus attest allow {measurement}")
        })?;
        let unaccepted: Vec<&str> = concerns.difference(&allowance.accepted).map(String::as_str).collect();
        match &allowance.min_patch {
            Some(least) if !patch_level.is_at_least(least) => {
                Err(format!("its patch level is {patch_level}, and at least {least} is required"))
            }
            None if platform == Platform::Snp => Err(format!(
                "AMD gives no verdict on a patch level, so its allowance needs --min-patch; it has {patch_level}"
            )),
            _ if !unaccepted.is_empty() => Err(format!(
                "its platform has concerns that its allowance does not --accept: {}",
                unaccepted.join(", ")
            )),
            _ => Ok(()),
        }
    }

    /// What it has measured, if that is all as it should be.
    fn judge(
        &self,
        broker: NodeId,
        claim: &Claim,
        proof: &Result<Option<Proof>, String>,
        now: Time,
    ) -> Result<Option<Measured>, String> {
        let (known, platform) = (self.attestation(broker).cloned().unwrap_or_default(), claim.configuration.platform);
        let check = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
        let open = known.challenge.filter(|challenge| challenge.nonce == claim.nonce && challenge.verdict.is_none());
        let challenge = open.ok_or("its evidence is replayed: it answers no challenge that is open")?;
        check(now < challenge.issued_at + CHALLENGE_LIFETIME, "its evidence is stale: it came over a minute late")?;
        let is_renewal = known.standing.is_some() && known.process.is_some_and(|process| process.keys == claim.keys);
        check(!is_renewal || claim.informed_at >= challenge.issued_at, "it is being kept from hearing of the policy")?;
        let may_descend = platform.is_hardware() || !known.platform.is_some_and(Platform::is_hardware);
        check(may_descend, "it has run on hardware, and cannot go back; invite another broker")?;
        let own_key = self.bundle_key_for(broker, &claim.keys).verifier();
        let is_ours = (claim.configuration.node, &claim.configuration.authority) == (broker, &own_key);
        check(is_ours, "it is configured for another node or authority, or for a root that is gone; start it again")?;
        let Some(proof) = proof.as_ref().map_err(|cause| format!("its evidence is refused: {cause}"))? else {
            return check(platform == Platform::Trusted, "it gave no evidence").map(|()| None);
        };
        check(proof.platform == platform, "its evidence is from another platform than it claims")?;
        check(proof.report_data == claim.report_data(), "its evidence is replayed: it binds another nonce or key")?;
        let Proof { measurement, patch_level, concerns, .. } = proof.clone();
        let measured = Measured { measurement, patch_level, concerns };
        self.check_allowed(&measured, platform, now).map(|()| Some(measured))
    }

    fn bundle_key_for(&self, broker: NodeId, keys: &BrokerKeys) -> BundleKey {
        let known = self.attestation(broker).and_then(|known| known.process.as_ref());
        known
            .filter(|process| process.keys == *keys)
            .map_or_else(|| self.settings.root.bundle_key(), |process| process.bundle_key.clone())
    }

    fn certify_broker(
        &self,
        broker: NodeId,
        keys: &BrokerKeys,
        platform: Platform,
        valid: std::ops::Range<Time>,
    ) -> Certificate {
        let unit = format!("broker on {}", platform.marking());
        self.settings.root.issue(
            &Subject {
                node: process_id(broker, keys.digest()),
                keys: &keys.certified,
                is_server: true,
                unit: Some(&unit),
            },
            valid,
        )
    }
}

impl Draft<'_> {
    /// Allowing a measurement again replaces its terms.
    pub fn allow(&mut self, allowance: Allowance) -> Result<(), PolicyError> {
        require(allowance.until.is_none_or(|until| until > self.now), "the allowance would already have expired")?;
        let all = &mut Arc::make_mut(&mut self.state.settings).allowances;
        all.retain(|known| known.measurement != allowance.measurement);
        require(all.len() < MAX_ALLOWANCES, "at most 256 measurements can be allowed")?;
        all.push(allowance.clone());
        self.changes.push(Change::MeasurementAllowed(allowance));
        Ok(())
    }

    pub fn deny(&mut self, measurement: &Measurement) -> Result<(), PolicyError> {
        let all = &mut Arc::make_mut(&mut self.state.settings).allowances;
        let removed = all.extract_if(.., |known| known.measurement == *measurement).count();
        self.changes.push(Change::MeasurementDenied(measurement.clone()));
        require(removed > 0, "that measurement is not on the list, which `sealbus attest list` shows")
    }

    /// A certificate lasts for two periods, so it is renewed at half-life.
    pub fn set_attestation_period(&mut self, period: Duration) -> Result<(), PolicyError> {
        require(
            (Duration::from_secs(2)..=Duration::from_secs(7 * 86_400)).contains(&period),
            "the period is from 2s to 7d",
        )?;
        Arc::make_mut(&mut self.state.settings).attestation_period = period;
        self.changes.push(Change::AttestationPeriodSet(period));
        Ok(())
    }

    pub(super) fn challenge(&mut self, broker: NodeId, token: FixedBytes<16>) -> Option<()> {
        let mut nonce = FixedBytes([0; 32]);
        self.entropy.fill(&mut nonce.0);
        let challenge = Challenge { token, nonce, issued_at: self.now, verdict: None };
        self.attestation_mut(broker)?.challenge = Some(challenge);
        Some(())
    }

    /// `proof` is what a verifier made of the evidence, if there was any. A failure leaves an earlier pass to run out.
    pub(super) fn attest(
        &mut self,
        broker: NodeId,
        claim: &Claim,
        proof: &Result<Option<Proof>, String>,
    ) -> Option<()> {
        let (name, now, platform) = (self.state.node(broker)?.name.clone(), self.now, claim.configuration.platform);
        let earlier = self.attestation_mut(broker)?.process.clone().filter(|process| process.keys == claim.keys);
        let outcome = self.state.judge(broker, claim, proof, now).and_then(|measured| {
            let new = || {
                Wrapper::to(&claim.keys.mailbox).map(|wrapper| Process {
                    keys: claim.keys.clone(),
                    wrapper,
                    bundle_key: self.state.settings.root.bundle_key(),
                })
            };
            let process = earlier.map_or_else(new, Ok).map_err(|_| "its keys are malformed")?;
            let good_until = proof.iter().flatten().next().map_or(Time::MAX, |proof| proof.good_until);
            let valid = now..good_until.min(now + self.state.settings.attestation_period * 2);
            let certificate = self.state.certify_broker(broker, &claim.keys, platform, valid);
            Ok((process, Standing { measured, attested_at: now, certificate }))
        });
        let known = self.attestation_mut(broker)?;
        let answered = known.challenge.as_mut().filter(|challenge| challenge.nonce == claim.nonce);
        answered.map(|challenge| challenge.verdict.get_or_insert(outcome.as_ref().map(drop).map_err(String::clone)));
        let change = match outcome {
            Ok((process, standing)) => {
                let measurement = standing.measured.as_ref().map(|measured| measured.measurement.clone());
                (known.platform, known.process, known.standing, known.failure) =
                    (Some(platform), Some(process), Some(standing), None);
                Change::Attested { name, platform, measurement }
            }
            Err(reason) if known.failure.as_ref() == Some(&reason) => return None,
            Err(reason) => Change::AttestationFailed { name, reason: known.failure.insert(reason).clone() },
        };
        self.changes.push(change);
        Some(())
    }

    /// Ends each attestation that has run out, or whose allowance no longer covers it.
    pub(super) fn review_attestations(&mut self) {
        let (state, now) = (self.state.clone(), self.now);
        if state.settings.allowances.iter().any(|one| one.until.is_some_and(|until| until <= now)) {
            Arc::make_mut(&mut self.state.settings).allowances.retain(|one| one.until.is_none_or(|until| now < until));
        }
        self.state.attestations.retain(|id, _| state.brokers().any(|node| node.id == *id));
        for (id, known) in &mut self.state.attestations {
            let (Some(standing), Some(platform)) = (&known.standing, known.platform) else { continue };
            let reason = match (&standing.measured, standing.certificate.expires_at) {
                (_, end) if end <= now => {
                    Some(known.failure.clone().unwrap_or(format!("it did not attest again by {end}")))
                }
                (measured, _) => measured.as_ref().and_then(|one| state.check_allowed(one, platform, now).err()),
            };
            if let Some(reason) = reason {
                self.changes
                    .push(Change::AttestationLapsed { name: state.nodes[id].name.clone(), reason: reason.clone() });
                *known = Attestation { standing: None, failure: Some(reason), ..Attestation::clone(known) }.into();
            }
        }
    }

    /// For a new root. Each ends when it would have.
    pub(super) fn certify_brokers_again(&mut self) {
        let state = self.state.clone();
        for (id, known) in &mut self.state.attestations {
            if let Attestation { standing: Some(standing), process: Some(process), platform: Some(platform), .. } =
                Arc::make_mut(known)
            {
                standing.certificate =
                    state.certify_broker(*id, &process.keys, *platform, self.now..standing.certificate.expires_at);
            }
        }
    }

    fn attestation_mut(&mut self, broker: NodeId) -> Option<&mut Attestation> {
        self.state.brokers().any(|node| node.id == broker).then_some(())?;
        Some(Arc::make_mut(self.state.attestations.entry(broker).or_default()))
    }
}
