//! What Sealbus talks about: names, events, filters, grants and views.
//!
//! Nothing here touches a socket, a file or a clock. This crate is internal: only what the `sealbus` crate re-exports
//! is a stable API.

/// Implements serde through `Display` and `FromStr`, so that decoding validates just as parsing does.
#[macro_export]
macro_rules! serde_as_text {
    ($name:ty) => {
        impl ::serde::Serialize for $name {
            fn serialize<S: ::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> ::serde::Deserialize<'de> for $name {
            fn deserialize<D: ::serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as ::serde::Deserialize>::deserialize(deserializer)?.parse().map_err(::serde::de::Error::custom)
            }
        }
    };
}

mod bandwidth;
pub mod event;
mod fields;
mod filter;
mod grant;
mod id;
pub mod json;
pub mod limits;
pub mod mesh;
mod name;
mod path;
pub mod phasor;
mod pseudonym;
pub mod rate;
mod shape;
pub mod share;
mod time;
mod topic;
mod view;

pub use bandwidth::{Bandwidth, BandwidthError};
pub use event::{ContentType, Event, EventError};
pub use fields::{FieldList, Fields};
pub use filter::{Diagnosis, Filter, FilterError, Finding, Index, Slot, Unknown};
pub use grant::{Action, Exposure, Grant, Principal, Scope};
pub use id::{FixedBytes, IdError, NodeId, RunId, StreamId, ViewId};
pub use name::{Domain, NameError, NodeName, RoleName, StreamName, check_label};
pub use path::Path;
pub use pseudonym::{Pseudonymiser, Pseudonyms};
pub use rate::{Rate, RateError};
pub use shape::{Shape, ShapeError};
pub use share::{Share, ShareError};
pub use time::{Time, TimeError, describe_duration, parse_duration};
pub use topic::{TopicFilter, TopicFilterError};
pub use view::{Parsed, Rules, View};
