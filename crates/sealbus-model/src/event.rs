//! Events.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::limits::{MAX_EVENT_BYTES, MAX_JSON_DEPTH, MAX_METADATA_BYTES, MAX_METADATA_ENTRIES, MAX_TOPIC_BYTES};
use crate::phasor::Frame;
use crate::{Share, Time, json};

/// Content, with an optional time, topic and metadata. All of it travels sealed.
///
/// An event that exists is within the limits. Its `Debug` output leaves the content out.
#[derive(Clone, PartialEq, Eq)]
pub struct Event {
    pub(crate) content_type: ContentType,
    /// Empty if there is a frame.
    pub(crate) content: Bytes,
    pub(crate) frame: Option<Arc<Frame>>,
    pub(crate) time: Option<Time>,
    /// `None` whenever it would be empty.
    pub(crate) labels: Option<Box<Labels>>,
}

/// What most events lack. It is kept apart because an event is moved many times, and a small one moves without a call.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Labels {
    topic: Option<Box<str>>,
    metadata: Vec<(String, String)>,
    pub(crate) shares: Vec<Share>,
    /// For opaque content that is nearly JSON: the JSON from which its fields are read.
    repaired: Option<Bytes>,
}

impl Labels {
    pub(crate) fn of_topic(topic: &str) -> Box<Self> {
        Box::new(Self { topic: Some(topic.into()), ..Self::default() })
    }
}

/// Whether an event has fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContentType {
    /// Any bytes. It has no fields.
    Opaque,
    /// One JSON object, whose members are its fields.
    Json,
}

impl Event {
    /// An event of up to 1 MiB of any bytes.
    #[inline]
    pub fn opaque(content: impl Into<Bytes>) -> Result<Self, EventError> {
        let content = content.into();
        if content.len() > MAX_EVENT_BYTES {
            return Err(EventError::TooLarge);
        }
        Ok(Self { content_type: ContentType::Opaque, content, frame: None, time: None, labels: None })
    }

    /// An event of one JSON object, up to 1 MiB and 64 levels deep, in which no object repeats a name.
    pub fn json(content: impl Into<Bytes>) -> Result<Self, EventError> {
        let event = Self::opaque(content)?;
        json::validate(&event.content)?;
        Ok(Self { content_type: ContentType::Json, ..event })
    }

    /// Sets when the event happened. Without this it gets the time at which it is published.
    #[must_use]
    #[inline]
    pub fn with_time(mut self, time: Time) -> Self {
        self.time = Some(time);
        self
    }

    /// Sets an MQTT-style topic, such as `plant/7/boiler`.
    pub fn with_topic(mut self, topic: &str) -> Result<Self, EventError> {
        if topic.is_empty() || topic.len() > MAX_TOPIC_BYTES || topic.contains(['+', '#', '\0']) {
            return Err(EventError::BadTopic);
        }
        self.labels.get_or_insert_default().topic = Some(topic.into());
        Ok(self)
    }

    /// Adds one entry of metadata. Filters cannot see it, and a grant with a field list hides it.
    pub fn with_metadata(mut self, name: &str, value: &str) -> Result<Self, EventError> {
        let used: usize = self.metadata().iter().map(|(name, value)| name.len() + value.len()).sum();
        if self.metadata().len() == MAX_METADATA_ENTRIES || used + name.len() + value.len() > MAX_METADATA_BYTES {
            return Err(EventError::TooMuchMetadata);
        }
        self.labels.get_or_insert_default().metadata.push((name.to_owned(), value.to_owned()));
        Ok(self)
    }

    /// Whether the content is JSON.
    pub fn content_type(&self) -> ContentType {
        self.content_type
    }

    /// The content: the publisher's own bytes, unless a grant's field list removed some. Of a C37.118 frame, its
    /// values as JSON.
    #[inline]
    pub fn content(&self) -> &Bytes {
        self.frame.as_ref().map_or(&self.content, |frame| frame.json())
    }

    /// When it happened. A received event lacks it only where a grant hides it.
    pub fn time(&self) -> Option<Time> {
        self.time
    }

    /// The topic, if it has one and no grant hides it.
    #[inline]
    pub fn topic(&self) -> Option<&str> {
        self.labels.as_ref()?.topic.as_deref()
    }

    /// The metadata, in the order in which it was added.
    #[inline]
    pub fn metadata(&self) -> &[(String, String)] {
        self.labels.as_ref().map_or(&[], |labels| &labels.metadata)
    }

    /// The JSON object whose members are its fields.
    pub(crate) fn fields_json(&self) -> Option<&Bytes> {
        if self.content_type == ContentType::Json { Some(self.content()) } else { repaired(self) }
    }

    pub(crate) fn has_fields(&self) -> bool {
        self.content_type == ContentType::Json || repaired(self).is_some()
    }
}

/// An event of content that is JSON but for `NaN` or a trailing NUL, as devices send it. Filters and field lists see
/// its fields, and a reader of the whole event gets the bytes unchanged, as opaque content. `None` for anything else.
pub fn from_nearly_json(content: Bytes) -> Option<Event> {
    let mut event = Event::opaque(content).ok()?;
    let repaired = Event::json(json::repair(&event.content)?).ok()?;
    event.labels.get_or_insert_default().repaired = Some(repaired.content);
    Some(event)
}

#[inline]
pub fn has_fields(event: &Event) -> bool {
    event.has_fields()
}

/// The JSON that an event made by [`from_nearly_json`] is read as.
#[inline]
pub fn repaired(event: &Event) -> Option<&Bytes> {
    event.labels.as_ref()?.repaired.as_ref()
}

/// For content that was just written as one flat object with distinct names. Subscribers check it all the same.
#[inline]
pub fn from_written_json(content: Bytes) -> Result<Event, EventError> {
    let event = Event::opaque(content)?;
    debug_assert_eq!(json::validate(&event.content), Ok(()));
    Ok(Event { content_type: ContentType::Json, ..event })
}

/// The content as it is sealed, in two parts.
#[inline]
pub fn sealed_content(event: &Event) -> [&[u8]; 2] {
    event.frame.as_ref().map_or([&event.content, &[]], |frame| frame.encoded())
}

#[inline]
pub fn sealed_size(event: &Event) -> usize {
    sealed_content(event).iter().map(|part| part.len()).sum()
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:?}, {} bytes)", self.content_type, sealed_size(self))
    }
}

/// Why something cannot be an event. It never quotes a value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// More than 1 MiB of content.
    #[error("the event is larger than the limit of 1 MiB")]
    TooLarge,
    /// More than 64 levels of objects and arrays.
    #[error("the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")]
    TooDeep,
    /// JSON, but not an object.
    #[error("a JSON event must be an object, in braces")]
    NotAnObject,
    /// Not JSON.
    #[error("invalid JSON at column {column}: {cause}")]
    Malformed {
        /// What the parser expected.
        cause: String,
        /// Where, counted in bytes from 1.
        column: usize,
    },
    /// One object has this name twice.
    #[error("the field {0:?} appears twice in one object")]
    RepeatedField(String),
    /// Empty, too long, or holding a wildcard.
    #[error("a topic is 1 to {MAX_TOPIC_BYTES} bytes, without '+', '#' or NUL")]
    BadTopic,
    /// More than 16 KiB or 256 entries.
    #[error("metadata is limited to 16 KiB and {MAX_METADATA_ENTRIES} entries")]
    TooMuchMetadata,
}
