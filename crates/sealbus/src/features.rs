//! The crate's Cargo features, and which of them a stream needs.
//!
//! The code behind a feature is one module, chosen where it is declared. A `no_*.rs` file with the same interface takes
//! its place when the feature is off.

use std::fmt;

use sealbus_crypto::Stack;
use sealbus_crypto::module::Stage;
use sealbus_model::Action;
use sealbus_proto::wire::carrier::Protocol;
use sealbus_proto::wire::snapshot::StreamAccess;

/// A Cargo feature of this crate. It prints as its name in `Cargo.toml`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Added modules, which run in a WebAssembly sandbox.
    Wasm,
    /// Streams in mesh mode.
    Mesh,
    /// Streams that NATS carries.
    Nats,
    /// Streams that an MQTT broker carries.
    Mqtt,
}

impl Feature {
    pub(crate) fn is_disabled(self) -> bool {
        !match self {
            Self::Wasm => cfg!(feature = "wasm"),
            Self::Mesh => cfg!(feature = "mesh"),
            Self::Nats => cfg!(feature = "nats"),
            Self::Mqtt => cfg!(feature = "mqtt"),
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wasm => "wasm",
            Self::Mesh => "mesh",
            Self::Nats => "nats",
            Self::Mqtt => "mqtt",
        })
    }
}

/// The first feature that is off, of those that this use of a stream needs under its present settings.
pub(crate) fn first_missing(access: &StreamAccess, action: Action) -> Option<Feature> {
    let runs_added_module = || match action {
        Action::Publish => access.publish.as_ref().is_some_and(|rights| rights.stack.first_added().is_some()),
        // A broker opens batches for its subscribers.
        Action::Subscribe if access.stream.broker.is_some() => false,
        Action::Subscribe => {
            let keys = access.read.iter().flat_map(|rights| &rights.keys);
            keys.max_by_key(|key| key.from_policy).is_some_and(|newest| needs_wasm_to_open(&newest.stack))
        }
    };
    let mesh = access.stream.mesh.as_ref().map(|_| Feature::Mesh);
    (mesh.into_iter().chain(of_carrier(access)).find(|feature| feature.is_disabled()))
        .or_else(|| (Feature::Wasm.is_disabled() && runs_added_module()).then_some(Feature::Wasm))
}

/// The feature for a stream's carrier. `None` if it has no carrier.
pub(crate) fn of_carrier(access: &StreamAccess) -> Option<Feature> {
    access.via.as_ref().map(|via| match via.carrier.url.protocol {
        Protocol::Nats => Feature::Nats,
        Protocol::Mqtt => Feature::Mqtt,
    })
}

/// Whether a subscriber must run an added module of this stack. Filtering modules run only at the publisher.
fn needs_wasm_to_open(stack: &Stack) -> bool {
    stack.layers().iter().any(|layer| layer.hash.is_some() && layer.kind.stage() != Stage::Events)
}
