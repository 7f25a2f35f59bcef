//! Verifying a broker's evidence before the authority decides on it.

use sealbus_attest::{Simulator, verify};
use sealbus_authority::{Observation, State};
use sealbus_model::Time;
use sealbus_proto::wire::attest::Platform;

/// Turns a broker's evidence into what it proves, and leaves any other observation as it is.
pub(super) fn verify_observation(observation: Observation, state: &State, now: Time) -> Observation {
    match observation {
        Observation::Evidence { broker, claim, evidence } if state.brokers().any(|node| node.id == broker) => {
            let is_simulated = claim.configuration.platform == Platform::Simulated;
            let simulator = is_simulated.then(|| Simulator::new(state.settings().root.simulator_seed()));
            let proof = evidence.map(|evidence| verify(&evidence, simulator.as_ref(), now)).transpose();
            Observation::Verified { broker, claim, proof: proof.map_err(|rejected| rejected.to_string()) }
        }
        other => other,
    }
}
