//! The running broker: a relay that attests, and that is then given keys and policy.

mod device;
mod error;
mod gramine;
mod producer;
mod tsm;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, NodeName};
use sealbus_net::{Backoff, OwnedTask, blocking};
use sealbus_node::{Agent, AgentError, Home};
use sealbus_proto::wire::attest::Provisioning;
use sealbus_proto::wire::management::ToAuthority;
use sealbus_relay::{Addresses, Monitor, Relay, open_home};

pub use device::EvidenceError;
pub use error::BrokerError;
pub use producer::EvidenceProducer;

/// How often a broker checks whether its attestation is due or has expired.
const TICK: Duration = Duration::from_millis(100);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// A running broker. It serves until it is dropped.
pub struct Broker {
    relay: Relay,
    _tasks: [OwnedTask; 2],
}

impl Broker {
    /// Attests, and then listens. Returns once the authority has accepted the first attestation.
    pub fn start(
        home: Home,
        given: Addresses,
        producer: EvidenceProducer,
    ) -> BoxFuture<'static, Result<(Self, SocketAddr), BrokerError>> {
        Box::pin(async move {
            let (agent, lock) = open_home(home, Some(producer.platform())).await?;
            let producer = Arc::new(producer);
            attest(&agent, &producer).await?;
            let _tasks = [
                OwnedTask::spawn(keep_attested(agent.clone(), producer)),
                OwnedTask::spawn(expire_attestation(agent.clone())),
            ];
            let (relay, address) = Relay::listen((agent, lock), given).await?;
            Ok((Self { relay, _tasks }, address))
        })
    }

    pub fn name(&self) -> &NodeName {
        self.relay.name()
    }

    pub fn monitor(&self) -> Monitor {
        self.relay.monitor()
    }

    /// Waits until the broker cannot go on, and returns why.
    pub async fn failure(&self) -> BrokerError {
        self.relay.failure().await.into()
    }
}

/// Asks the authority for a challenge, and answers it with evidence.
async fn attest(agent: &Agent, producer: &Arc<EvidenceProducer>) -> Result<(), BrokerError> {
    let token = FixedBytes(SystemEntropy.id());
    let is_own =
        |provisioning: &Provisioning| provisioning.challenge.as_ref().is_some_and(|challenge| challenge.token == token);
    let provisioning =
        ask(agent, ToAuthority::Challenge { token }, |provisioning| is_own(provisioning).then(|| provisioning.clone()))
            .await?;
    let claim =
        Arc::new(agent.claim(&provisioning).expect("the provisioning has a challenge, and has named an authority"));
    let (producer, data, now) = (producer.clone(), claim.report_data(), agent.clock().now());
    let domain = agent.identity().name.domain().clone();
    let evidence = blocking(move || producer.evidence(&data, &domain, &provisioning.simulator, now)).await?;
    let verdict =
        |provisioning: &Arc<Provisioning>| provisioning.challenge.clone().filter(|_| is_own(provisioning))?.verdict;
    ask(agent, ToAuthority::Attest { claim, evidence }, verdict).await?.map_err(BrokerError::NotAttested)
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
async fn keep_attested(agent: Agent, producer: Arc<EvidenceProducer>) {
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
async fn expire_attestation(agent: Agent) {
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
