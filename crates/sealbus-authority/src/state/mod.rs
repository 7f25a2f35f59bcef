//! A domain's records in memory, read-only lookups in them, and the draft of a change.

mod change;
mod domain;
mod draft;
mod error;
mod lookup;
mod member;
mod partner_lookup;
mod servers;
mod settings;
mod table;

pub(crate) use change::Change;
pub use domain::State;
pub use draft::Draft;
pub use error::PolicyError;
pub(crate) use error::require;
pub use member::Member;
pub use settings::Settings;
pub use table::Row;
pub(crate) use table::{Singleton, Table};
