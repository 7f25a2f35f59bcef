//! Events, and the ways to make and inspect them.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::limits::{MAX_EVENT_BYTES, MAX_METADATA_BYTES, MAX_METADATA_ENTRIES, MAX_TOPIC_BYTES};
use crate::phasor::Frame;
use crate::{EventError, Share, Time, json};

/// One published message: content, with an optional time, topic and metadata. All of it travels sealed.
///
/// The constructors enforce the limits, so every `Event` is within them. Its `Debug` output leaves the content out.
#[derive(Clone, PartialEq, Eq)]
pub struct Event {
    pub(crate) content_type: ContentType,
    /// The content's bytes. Empty if there is a frame.
    pub(crate) content: Bytes,
    /// The C37.118 data frame that is the content, for such an event. Otherwise `None`.
    pub(crate) frame: Option<Arc<Frame>>,
    pub(crate) time: Option<Time>,
    /// The topic, metadata and the like. `None` whenever they would all be empty, so that equal events compare equal.
    pub(crate) extras: Option<Box<EventExtras>>,
}

/// The parts of an event that most events lack. They are boxed to keep `Event` small: an event is moved many times, and
/// a small one moves without a call to `memcpy`.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct EventExtras {
    topic: Option<Box<str>>,
    metadata: Vec<(String, String)>,
    pub(crate) shares: Vec<Share>,
    /// The JSON from which fields are read, if the content is opaque but nearly JSON.
    repaired: Option<Bytes>,
}

impl EventExtras {
    pub(crate) fn of_topic(topic: &str) -> Box<Self> {
        Box::new(Self { topic: Some(topic.into()), ..Self::default() })
    }
}

/// The kind of an event's content, which decides whether it has fields.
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
        Ok(Self { content_type: ContentType::Opaque, content, frame: None, time: None, extras: None })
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
        self.extras.get_or_insert_default().topic = Some(topic.into());
        Ok(self)
    }

    /// Adds one entry of metadata. Filters cannot see it, and a grant with a field list hides it.
    pub fn with_metadata(mut self, name: &str, value: &str) -> Result<Self, EventError> {
        let used: usize = self.metadata().iter().map(|(name, value)| name.len() + value.len()).sum();
        if self.metadata().len() == MAX_METADATA_ENTRIES || used + name.len() + value.len() > MAX_METADATA_BYTES {
            return Err(EventError::TooMuchMetadata);
        }
        self.extras.get_or_insert_default().metadata.push((name.to_owned(), value.to_owned()));
        Ok(self)
    }

    /// Whether the content is JSON.
    pub fn content_type(&self) -> ContentType {
        self.content_type
    }

    /// The content: the publisher's own bytes, unless a grant's field list removed some. For a C37.118 frame, this is
    /// the frame's values as JSON.
    #[inline]
    pub fn content(&self) -> &Bytes {
        self.frame.as_ref().map_or(&self.content, |frame| frame.json())
    }

    /// When the event happened. A received event lacks a time only where a grant hides it.
    pub fn time(&self) -> Option<Time> {
        self.time
    }

    /// The topic, if it has one and no grant hides it.
    #[inline]
    pub fn topic(&self) -> Option<&str> {
        self.extras.as_ref()?.topic.as_deref()
    }

    /// The metadata, in the order in which it was added.
    #[inline]
    pub fn metadata(&self) -> &[(String, String)] {
        self.extras.as_ref().map_or(&[], |extras| &extras.metadata)
    }

    /// One level of the topic, counted from 1.
    pub(crate) fn topic_level(&self, level: u16) -> Option<&str> {
        self.topic()?.split('/').nth(usize::from(level).checked_sub(1)?)
    }

    /// The JSON object whose members are the event's fields. `None` if it has no fields.
    pub(crate) fn fields_json(&self) -> Option<&Bytes> {
        if self.content_type == ContentType::Json { Some(self.content()) } else { repaired(self) }
    }

    pub(crate) fn has_fields(&self) -> bool {
        self.content_type == ContentType::Json || repaired(self).is_some()
    }
}

/// Makes an event of content that is JSON but for `NaN` or a trailing NUL, as devices send it. Filters and field lists
/// see its fields, and a reader of the whole event gets the bytes unchanged, as opaque content. Returns `None` for any
/// other content.
pub fn from_nearly_json(content: Bytes) -> Option<Event> {
    let mut event = Event::opaque(content).ok()?;
    let repaired = Event::json(json::repair(&event.content)?).ok()?;
    event.extras.get_or_insert_default().repaired = Some(repaired.content);
    Some(event)
}

/// Whether filters and field lists can see fields in the event: its content is JSON, or was repaired to JSON.
#[inline]
pub fn has_fields(event: &Event) -> bool {
    event.has_fields()
}

/// The repaired JSON of an event made by [`from_nearly_json`]. `None` for any other event.
#[inline]
pub fn repaired(event: &Event) -> Option<&Bytes> {
    event.extras.as_ref()?.repaired.as_ref()
}

/// Makes a JSON event without validating it, for content that the caller has just written as one flat object with
/// distinct names. Subscribers validate it all the same.
#[inline]
pub fn from_written_json(content: Bytes) -> Result<Event, EventError> {
    let event = Event::opaque(content)?;
    debug_assert_eq!(json::validate(&event.content), Ok(()));
    Ok(Event { content_type: ContentType::Json, ..event })
}

/// The bytes of the content as they are sealed, in two parts to be joined. Only a C37.118 frame has a second part: its
/// configuration.
#[inline]
pub fn sealed_content(event: &Event) -> [&[u8]; 2] {
    event.frame.as_ref().map_or([&event.content, &[]], |frame| frame.encoded())
}

/// The length of [`sealed_content`], in bytes.
#[inline]
pub fn sealed_size(event: &Event) -> usize {
    sealed_content(event).iter().map(|part| part.len()).sum()
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:?}, {} bytes)", self.content_type, sealed_size(self))
    }
}

impl Frame {
    /// The frame that an event carries. `None` if the event is not a C37.118 frame.
    pub fn of(event: &Event) -> Option<&Self> {
        event.frame.as_deref()
    }

    /// Makes an event of the frame, with the frame's own time.
    pub fn into_event(self) -> Event {
        let time = Some(self.time());
        let (content_type, content, frame) = (ContentType::Json, Bytes::new(), Some(Arc::new(self)));
        Event { content_type, content, frame, time, extras: None }
    }
}
