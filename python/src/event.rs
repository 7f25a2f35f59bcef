//! An event that the Python part gives in parts.

use pyo3::prelude::*;
use sealbus::{Event, Time};

use crate::failure::{Failure, invalid};

/// The parts of an event, not yet checked: its content, whether that is JSON, its topic, its time in nanoseconds, its
/// metadata and its shares.
#[derive(FromPyObject)]
pub(crate) struct EventParts(Vec<u8>, bool, Option<String>, Option<i64>, Vec<(String, String)>, Vec<String>);

impl EventParts {
    /// Checks the parts and makes the event. An error names the argument that is at fault.
    pub(crate) fn into_event(self) -> Result<Event, Failure> {
        let Self(content, is_json, topic, time_ns, metadata, shares) = self;
        let event = match is_json {
            true => Event::json(content).map_err(invalid("data, which is JSON unless it is bytes"))?,
            false => Event::opaque(content).map_err(invalid("data"))?,
        };
        let event = time_ns.map(Time::from_unix_nanos).into_iter().fold(event, Event::with_time);
        let event = topic.iter().try_fold(event, |event, topic| event.with_topic(topic)).map_err(invalid("topic"))?;
        let event = metadata.iter().try_fold(event, |event, (name, value)| event.with_metadata(name, value));
        let event = event.map_err(invalid("metadata"))?;
        let event = shares.iter().try_fold(event, |event, text| event.with_share(text.parse()?));
        event.map_err(invalid("shares"))
    }
}
