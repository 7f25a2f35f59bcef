//! What a mesh routes on and grants by. docs/mesh.md describes the mode.
//!
//! A stream's [`Schema`] lists its indexed [`Attribute`]s. An event's values for them, quantised, are its [`Cell`].
//! Events are sealed under a capsule: a key encrypted to the [`Label`]s of their cell. A grant becomes [`Region`]s of
//! cells, each with a key that opens the capsules in it. Peers route on [`Credential`]s, which are coarser.

mod attribute;
mod axis;
mod cell;
mod convert;
mod credential;
mod error;
mod grants;
mod region;
mod schema;

pub use attribute::Attribute;
pub use cell::{Cell, Label, OutsideIndexError};
pub use credential::{Credential, MAX_CREDENTIALS};
pub use error::AttributeError;
pub use grants::{InexpressibleFilter, MAX_CANDIDATES};
pub use region::{MAX_REGIONS, Region};
pub use schema::{DEFAULT_DEPTH, MAX_ATTRIBUTES, MAX_DEPTH, Schema, SchemaError};
