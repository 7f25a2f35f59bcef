//! The wording of why a stream has no broker, which this library's errors and the command share.

use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::broker::UnservedReason;

/// Says why no broker serves a stream, and names the flag that an administrator needs to change that.
pub fn describe_unserved(reason: &UnservedReason) -> String {
    match reason {
        UnservedReason::NoBroker(_) => format!("{reason}; one must join with an invite of --kind broker, and run"),
        UnservedReason::NoSandbox(_) => format!("{reason}; run a sealbus-broker built with --features wasm"),
        UnservedReason::Unattested(_) => reason.to_string(),
        UnservedReason::NotAccepted(_, Platform::Simulated) => format!("{reason} with --danger-simulated"),
        UnservedReason::NotAccepted(..) => format!("{reason} with --trust-broker"),
    }
}
