//! The ways other than relays in which a stream can travel: through a broker, a mesh or a carrier.

mod allowances;
mod attestation;
mod brokers;
mod carriers;
mod key_server;
mod mesh;
pub(crate) mod tables;

pub(crate) use allowances::{deny_all_but, restore_allowances};
pub(crate) use attestation::{
    attestation_deadlines, certify_brokers_again, issue_challenge, record_attestation, review_attestations,
};
pub use brokers::BrokerOptions;
pub(crate) use brokers::{
    MAX_SHARED_BROKERS, PIN_NEEDS_RELAYS, apply_broker_options, broker_neighbours, broker_proxies, hash_broker_policy,
    shared_broker, shared_brokers,
};
pub use carriers::CarrierOptions;
pub(crate) use carriers::{CARRIER_IS_FOR_ONE_DOMAIN, apply_carrier_options};
pub use key_server::KeyOrder;
pub use mesh::{MeshOptions, require_fit_scope};
pub(crate) use mesh::{apply_mesh_options, require_fit_for_mesh};
