//! The sandbox in which added modules run: WebAssembly with no imports, and with limits on fuel and memory.
//!
//! Nothing here touches a socket, a file or a clock. This crate is internal, but the ABI that it implements is stable:
//! see docs/writing-modules.md.

mod adapters;
mod defect;
mod instance;
mod module_cache;
mod policy;
mod program;
mod reply;
mod vetting;

pub use defect::Defect;
pub use module_cache::ModuleCache;
pub use policy::Policy;
pub use vetting::{check_code, vet, vet_with_parameters};
