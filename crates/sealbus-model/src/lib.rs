//! The data model of Sealbus: names, events, filters, grants and views.
//!
//! An [`Event`] is what a publisher sends. A [`Grant`] gives access to a stream within a [`Scope`]: a [`Filter`] on
//! events and a list of [`Fields`]. All the scopes of one member make up its [`View`], and [`View::project`] cuts an
//! event down to what that member may see. [`MatchIndex`] matches one event against many filters, and [`mesh`] turns
//! filters into what a mesh's keys can enforce.
//!
//! Nothing here touches a socket, a file or a clock. This crate is internal: only what the `sealbus` crate re-exports
//! is a stable API.

// Without `full`, some helpers have no caller.
#![cfg_attr(not(feature = "full"), allow(dead_code))]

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

mod attributes;
mod bandwidth;
#[cfg(feature = "full")]
mod diagnosis;
mod error;
pub mod event;
mod fields;
mod filter;
mod grant;
mod id;
mod index;
pub mod json;
pub mod limits;
#[cfg(feature = "full")]
pub mod mesh;
mod name;
mod parsed;
mod partition;
mod path;
pub mod phasor;
mod prefix;
mod principal;
mod pseudonym;
pub mod rate;
mod shape;
pub mod share;
mod tag;
mod time;
mod topic;
mod view;

pub use attributes::{Attributes, is_attribute_key};
pub use bandwidth::{Bandwidth, BandwidthError};
#[cfg(feature = "full")]
pub use diagnosis::{Diagnosis, Finding};
pub use error::{EventError, FilterError};
pub use event::{ContentType, Event};
pub use fields::{FieldList, Fields};
pub use filter::Filter;
pub use filter::truth::UnknownCause;
pub use grant::{Action, Exposure, Grant, Scope};
pub use id::{FixedBytes, IdError, NodeId, RunId, SignerId, StreamId, ViewId};
pub use index::{FilterSlot, MatchIndex};
pub use name::{Domain, NameError, NodeName, RoleName, StreamName, check_label};
pub use parsed::ParsedEvent;
pub use partition::{MAX_PREFIXES, PartitionValues, Partitioning, SplitView, UnusableValue};
pub use path::Path;
pub use prefix::Prefix;
pub use principal::Principal;
pub use pseudonym::{Pseudonymiser, Pseudonyms};
pub use rate::{Rate, RateError};
pub use shape::{TrafficShape, TrafficShapeError};
pub use share::{Share, ShareError};
pub use tag::{MAX_LEVELS, Tag, TagPath};
pub use time::{Time, TimeError, describe_duration, parse_duration};
pub use topic::{TopicFilter, TopicFilterError};
pub use view::{FilterRules, View};
