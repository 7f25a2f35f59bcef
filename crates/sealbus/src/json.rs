//! Events from and to Rust values, with serde.
//!
//! ```
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Debug, PartialEq, Serialize, Deserialize)]
//! struct Reading {
//!     celsius: f64,
//! }
//!
//! let event = sealbus::json::to_event(&Reading { celsius: 31.5 })?.with_topic("plant/7/boiler")?;
//! assert_eq!(sealbus::json::from_event::<Reading>(&event)?, Reading { celsius: 31.5 });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use sealbus_model::{ContentType, Event, EventError};
use serde::{Deserialize, Serialize};

/// Makes a JSON event of a value, which must serialise as an object: a struct or a map.
///
/// A float that is not finite becomes `null`.
pub fn to_event<T: Serialize + ?Sized>(value: &T) -> Result<Event, JsonError> {
    let content = serde_json::to_vec(value).map_err(|_| JsonError::Unserializable)?;
    Event::json(content).map_err(JsonError::Event)
}

/// Reads the fields of a JSON event as a value, which may borrow from the event.
///
/// A field that a grant hides is absent, so make those that may be hidden an `Option`.
pub fn from_event<'a, T: Deserialize<'a>>(event: &'a Event) -> Result<T, JsonError> {
    if event.content_type() != ContentType::Json {
        return Err(JsonError::Opaque);
    }
    serde_json::from_slice(event.content()).map_err(|error| match missing_field(&error.to_string()) {
        Some(field) => JsonError::MissingField { field: field.to_owned() },
        None => JsonError::Mismatch { line: error.line(), column: error.column() },
    })
}

/// The name in serde's message about a missing field. It comes from the type, and not from the event.
fn missing_field(message: &str) -> Option<&str> {
    Some(message.strip_prefix("missing field `")?.rsplit_once('`')?.0)
}

/// The reason why a value could not become an event, or an event a value.
///
/// It never quotes a value, so it is safe to log. serde's own errors do, and are therefore not kept as its source.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JsonError {
    /// The value has no JSON form.
    #[error("the value cannot be written as JSON: a map's keys are not strings, or its `Serialize` failed")]
    Unserializable,
    /// The value's JSON is not an object, or is past an event's limits.
    #[error(transparent)]
    Event(EventError),
    /// The event is opaque, and has no fields.
    #[error("an opaque event has no fields; read its content")]
    Opaque,
    /// The event lacks a field that the type needs.
    #[error("the event has no field {field:?}, or a grant hides it")]
    #[non_exhaustive]
    MissingField {
        /// The field's name.
        field: String,
    },
    /// The type does not accept some field or value of the event.
    #[error("the event does not fit the type, at line {line} and column {column} of its JSON")]
    #[non_exhaustive]
    Mismatch {
        /// The line of the content at which reading stopped, counted from 1.
        line: usize,
        /// The place in that line, counted in bytes.
        column: usize,
    },
}
