//! Attesting to the authority, and staying attested.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::{Backoff, blocking};
use sealbus_node::{Agent, AgentError};
use sealbus_proto::wire::attest::Provisioning;
use sealbus_proto::wire::management::ToAuthority;

use crate::error::BrokerError;
use crate::producer::EvidenceProducer;

/// How often a broker checks whether its attestation is due or has expired.
const TICK: Duration = Duration::from_millis(100);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// Asks the authority for a challenge, and answers it with evidence.
pub(crate) async fn attest(agent: &Agent, producer: &Arc<EvidenceProducer>) -> Result<(), BrokerError> {
    let token = FixedBytes(SystemEntropy.id());
    let is_own =
        |provisioning: &Provisioning| provisioning.challenge.as_ref().is_some_and(|challenge| challenge.token == token);
    let provisioning =
        ask(agent, ToAuthority::Challenge { token }, |provisioning| is_own(provisioning).then(|| provisioning.clone()))
            .await?;
    let mut claim = agent.claim(&provisioning).expect("the provisioning has a challenge, and has named an authority");
    claim.configuration.lacks_sandbox = !cfg!(feature = "wasm");
    let (producer, data, now) = (producer.clone(), claim.report_data(), agent.clock().now());
    let domain = agent.identity().name.domain().clone();
    let evidence = blocking(move || producer.evidence(&data, &domain, &provisioning.simulator, now)).await?;
    let verdict =
        |provisioning: &Arc<Provisioning>| provisioning.challenge.clone().filter(|_| is_own(provisioning))?.verdict;
    ask(agent, ToAuthority::Attest { claim: Arc::new(claim), evidence }, verdict)
        .await?
        .map_err(BrokerError::NotAttested)
}

/// Sends `message`, and waits for a snapshot in which `answer` finds the reply.
async fn ask<T>(
    agent: &Agent,
    message: ToAuthority,
    answer: impl Fn(&Arc<Provisioning>) -> Option<T>,
) -> Result<T, AgentError> {
    agent.check_link()?;
    agent.send(vec![message]);
    let (mut snapshots, deadline) = (agent.watch(), tokio::time::Instant::now() + ANSWER_LIMIT);
    while tokio::time::Instant::now() < deadline {
        if let Some(answer) = agent.snapshot().config.provisioning.as_ref().and_then(&answer) {
            return Ok(answer);
        }
        let _ = tokio::time::timeout(TICK, snapshots.changed()).await;
        agent.check_link()?;
    }
    Err(AgentError::Unreachable { address: agent.authority_addresses().join(", "), cause: "it did not answer".into() })
}

/// Attests again at the certificate's half-life, and for as long as the broker has no assignment.
pub(crate) async fn keep_attested(agent: Agent, producer: Arc<EvidenceProducer>) {
    let (mut backoff, mut last_failure) = (Backoff::default(), None);
    loop {
        tokio::time::sleep(TICK).await;
        let snapshot = agent.snapshot();
        let certificate = &snapshot.config.certificate;
        let half_life = certificate.issued_at + certificate.expires_at.since(certificate.issued_at) / 2;
        if snapshot.config.broker_assignment.is_some() && agent.clock().now() < half_life {
            continue;
        }
        drop(snapshot);
        let failure = attest(&agent, &producer).await.err().map(|error| error.to_string());
        match (&failure, &last_failure) {
            (Some(cause), last) if last.as_ref() != Some(cause) => tracing::warn!("{cause}; trying again"),
            (None, Some(_)) => tracing::info!("attested again"),
            _ => {}
        }
        if failure.is_some() {
            tokio::time::sleep(backoff.next_pause()).await
        } else {
            backoff.reset()
        }
        last_failure = failure;
    }
}

/// Drops the broker's keys and clients when its attestation expires, without waiting to hear from the authority.
pub(crate) async fn expire_attestation(agent: Agent) {
    let mut was_attested = true;
    loop {
        tokio::time::sleep(TICK).await;
        let until = agent.snapshot().config.broker_assignment.as_ref().map(|assignment| assignment.attested_until);
        if until.is_some_and(|until| until <= agent.clock().now()) {
            let agent = agent.clone();
            blocking(move || agent.expire_bundle()).await;
        }
        if std::mem::replace(&mut was_attested, until.is_some()) && until.is_none() {
            tracing::warn!("this broker's attestation has lapsed, so it has dropped its keys and its clients");
        }
    }
}
