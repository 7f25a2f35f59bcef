//! A stream's ordered security modules: as a person asks for them, as they are recorded, and ready to run.

mod layers;
mod load;
mod request;
#[cfg(test)]
mod tests;
mod transforms;

pub use layers::{Layer, MAX_LAYERS, Stack, StackError};
pub use load::{Authenticators, Filters, Modules, Signers, Unusable};
pub use request::{Catalogue, ModuleRequest, StackRequest};
pub use transforms::Transforms;
