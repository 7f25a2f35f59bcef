//! Security modules: their five kinds, the three traits that serve them, and how added ones are packed and approved.

mod approval;
mod error;
mod kind;
mod package;
mod parameters;
mod traits;

pub use approval::{Approval, ApprovalKey, Approver, Succession};
pub use error::{Failure, LoadError, Misbehaviour};
pub use kind::{Kind, Stage};
pub use package::{ModuleSummary, Package, SignedPackage};
pub use parameters::Parameters;
pub use traits::{Authenticator, Filter, KeyedTransform, Library, Module, ModuleId, RunningFilter, Signer, Transform};
