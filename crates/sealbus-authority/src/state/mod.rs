//! A domain's records in memory, read-only lookups in them, and the draft of a change.

mod change;
mod differences;
mod domain;
mod draft;
mod error;
mod grant_lookup;
mod lookup;
mod member;
mod partner_lookup;
mod records;
mod rows;
mod servers;
mod settings;
mod stream_rows;
mod table;
mod touched;

pub(crate) use change::Change;
pub use domain::State;
pub use draft::Draft;
pub use error::PolicyError;
pub(crate) use error::require;
pub use member::Member;
pub(crate) use records::{Record, Records};
pub use rows::StateLoader;
pub use settings::Settings;
pub use table::Row;
pub(crate) use table::{Singleton, Table};
pub(crate) use touched::{Extent, Touched};
