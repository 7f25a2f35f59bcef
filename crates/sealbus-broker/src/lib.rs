//! The running broker: a relay that attests, and that is then given keys and policy.
//!
//! The program `sealbus-broker` holds only this and what it needs, since all of a program is trusted once it is in an
//! enclave. `sealbus broker` runs the same code. This library is internal.

mod attestation;
mod device;
mod error;
mod flags;
mod gramine;
mod producer;
mod tsm;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sealbus_net::OwnedTask;
use sealbus_node::Home;
use sealbus_program::flags::Addresses;
use sealbus_program::{StopSignal, say};
use sealbus_proto::wire::attest::Platform;
use sealbus_relay::{Monitor, Relay, open_home};

use attestation::{attest, expire_attestation, keep_attested};
pub use device::EvidenceError;
pub use error::BrokerError;
pub use flags::{BrokerFlags, PlatformFlag};
use producer::EvidenceProducer;
pub use producer::{hardware_evidence, simulated_measurement};

/// Attests, listens, and serves until it is told to stop. `when_ready` may start a task that lasts as long.
pub fn run(
    home: Home,
    flags: BrokerFlags,
    mut stop: StopSignal,
    when_ready: Box<dyn FnOnce(Monitor) -> Option<OwnedTask> + Send>,
) -> BoxFuture<'static, Result<(), BrokerError>> {
    Box::pin(async move {
        let (platform, Addresses { listen, advertise }) = (flags.platform.into(), flags.addresses);
        let (agent, lock) = open_home(home, Some(platform)).await?;
        let producer = Arc::new(EvidenceProducer::new(platform, flags.collateral));
        attest(&agent, &producer).await?;
        let _tasks = [
            OwnedTask::spawn(keep_attested(agent.clone(), producer)),
            OwnedTask::spawn(expire_attestation(agent.clone())),
        ];
        let (relay, address) = Relay::listen((agent, lock), sealbus_relay::Addresses { listen, advertise }).await?;
        if platform == Platform::Simulated {
            say!("warning: this broker is simulated, so whoever runs this machine can read all that it serves");
        }
        let (name, _task) = (relay.name(), when_ready(relay.monitor()));
        say!(
            "ready: the broker {} of {}, on the platform {platform}, listening on {address}",
            name.local(),
            name.domain()
        );
        tokio::select! {
            () = stop.requested() => Ok(()),
            error = relay.failure() => Err(error.into()),
        }
    })
}
