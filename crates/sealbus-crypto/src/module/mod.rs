//! Security modules: their five kinds, the three traits that serve them, and how added ones are packed and approved.

mod approval;
mod error;
mod kind;
mod package;
mod parameters;
mod traits;

pub use approval::{Approval, ApprovalKey, Approver, Succession};
pub use error::{Failure, Misbehaviour, Obstacle};
pub use kind::{Kind, Stage};
pub use package::{Package, Parcel, Summary};
pub use parameters::Parameters;
pub use traits::{Authenticator, Filter, KeyedTransform, Library, Module, ModuleId, RunningFilter, Signer, Transform};
