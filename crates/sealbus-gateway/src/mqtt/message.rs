//! An MQTT message, and the event that carries it. docs/mqtt.md lists the metadata.

use std::num::NonZeroU32;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use bytestring::ByteString;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{LastWill, PublishProperties};
use sealbus::{Event, EventError, Time};
use sealbus_model::event::from_nearly_json;
use serde::{Deserialize, Serialize};

const QOS: &str = "$mqtt.qos";
const RETAIN: &str = "$mqtt.retain";
const EXPIRY: &str = "$mqtt.expiry";
const IS_UTF8: &str = "$mqtt.utf8";
const CONTENT_TYPE: &str = "$mqtt.content-type";
const RESPONSE_TOPIC: &str = "$mqtt.response-topic";
const CORRELATION: &str = "$mqtt.correlation";
const ORIGIN: &str = "$mqtt.origin";
/// What a message costs beyond its text and payload, and each of its user properties beyond theirs.
const OVERHEAD_BYTES: [usize; 2] = [320, 96];

/// An MQTT application message, with its properties.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) topic: ByteString,
    pub(super) payload: Bytes,
    #[serde(with = "qos_as_number")]
    pub(super) qos: QoS,
    pub(super) retain: bool,
    pub(super) time: Time,
    /// The expiry interval, in seconds from `time`. `None` if the message never expires.
    expiry: Option<NonZeroU32>,
    /// The session that published it, if that asked not to get its own messages.
    pub(super) origin: Option<u64>,
    is_utf8: bool,
    content_type: Option<ByteString>,
    pub(super) response_topic: Option<ByteString>,
    correlation: Option<Bytes>,
    user_properties: Vec<(ByteString, ByteString)>,
}

impl Message {
    pub(super) fn new(topic: ByteString, payload: Bytes, qos: QoS, time: Time) -> Self {
        Self {
            topic,
            payload,
            qos,
            retain: false,
            time,
            expiry: None,
            origin: None,
            is_utf8: false,
            content_type: None,
            response_topic: None,
            correlation: None,
            user_properties: Vec::new(),
        }
    }

    pub(super) fn from_publish(publish: Publish, now: Time) -> Self {
        let properties = publish.properties.unwrap_or_default();
        Self {
            retain: publish.retain,
            expiry: properties.message_expiry_interval,
            is_utf8: properties.is_utf8_payload,
            content_type: properties.content_type,
            response_topic: properties.response_topic,
            correlation: properties.correlation_data,
            user_properties: properties.user_properties,
            ..Self::new(publish.topic, publish.payload, publish.qos, now)
        }
    }

    pub(super) fn from_will(will: LastWill, now: Time) -> Self {
        Self {
            retain: will.retain,
            expiry: will.message_expiry_interval,
            is_utf8: will.is_utf8_payload == Some(true),
            content_type: will.content_type,
            response_topic: will.response_topic,
            correlation: will.correlation_data,
            user_properties: will.user_properties,
            ..Self::new(will.topic, will.message, will.qos, now)
        }
    }

    /// The message that an event carries. Any publisher can write any metadata, so what MQTT could not carry is left
    /// out. Everything is copied, since the event shares its memory with a whole batch.
    pub(super) fn from_event(event: &Event, topic: &str, now: Time) -> Self {
        // Sealbus delivers exactly once, so an event that names no QoS gets QoS 2.
        let (payload, time) = (Bytes::copy_from_slice(event.content()), event.time().unwrap_or(now));
        let mut message = Self::new(topic.into(), payload, QoS::ExactlyOnce, time);
        for (name, value) in event.metadata().iter().filter(|(name, value)| is_clean(name) && is_clean(value)) {
            let text = || ByteString::from(value.as_str());
            match name.as_str() {
                QOS => {
                    message.qos = value.parse::<u8>().ok().and_then(|qos| qos.try_into().ok()).unwrap_or(message.qos)
                }
                RETAIN => message.retain = value == "1",
                EXPIRY => message.expiry = value.parse().ok(),
                IS_UTF8 => message.is_utf8 = value == "1" && str::from_utf8(&message.payload).is_ok(),
                CONTENT_TYPE => message.content_type = Some(text()),
                RESPONSE_TOPIC => message.response_topic = is_topic_name(value).then(text),
                CORRELATION => message.correlation = BASE64.decode(value).ok().map(Bytes::from),
                ORIGIN => message.origin = value.parse().ok(),
                _ if name.starts_with("$mqtt.") => {}
                _ => message.user_properties.push((name[usize::from(name.starts_with("$$"))..].into(), text())),
            }
        }
        message
    }

    pub(super) fn is_retained(event: &Event) -> bool {
        event.metadata().iter().any(|(name, _)| name == RETAIN)
    }

    /// Like [`Self::to_event`], without the QoS and the origin, which say only how the message is delivered.
    pub(super) fn to_plain_event(&self) -> Result<Event, EventError> {
        Self { qos: QoS::ExactlyOnce, origin: None, ..self.clone() }.to_event()
    }

    /// The event that carries this message. A payload that is one JSON object, or nearly one, gives an event with
    /// fields. Either way its bytes are kept.
    pub(super) fn to_event(&self) -> Result<Event, EventError> {
        let payload = Bytes::copy_from_slice(&self.payload);
        let as_json = looks_like_json(&payload)
            .then(|| Event::json(payload.clone()).ok().or_else(|| from_nearly_json(payload.clone())))
            .flatten();
        let event = as_json.map_or_else(|| Event::opaque(payload), Ok)?.with_time(self.time).with_topic(&self.topic)?;
        let (expiry, origin) = (self.expiry.map(|one| one.to_string()), self.origin.map(|one| one.to_string()));
        let correlation = self.correlation.as_ref().map(|bytes| BASE64.encode(bytes));
        let own = [
            (QOS, ["0", "1"].get(usize::from(self.qos.value())).copied()),
            (RETAIN, self.retain.then_some("1")),
            (EXPIRY, expiry.as_deref()),
            (IS_UTF8, self.is_utf8.then_some("1")),
            (CONTENT_TYPE, self.content_type.as_deref()),
            (RESPONSE_TOPIC, self.response_topic.as_deref()),
            (CORRELATION, correlation.as_deref()),
            (ORIGIN, origin.as_deref()),
        ];
        let mut own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let event = own.try_fold(event, |event, (name, value)| event.with_metadata(name, value))?;
        self.user_properties.iter().try_fold(event, |event, (name, value)| match name.starts_with('$') {
            true => event.with_metadata(&format!("${name}"), value),
            false => event.with_metadata(name, value),
        })
    }

    /// The properties to send, with what is left of the expiry interval [MQTT-3.3.2-6].
    pub(super) fn properties(&self, now: Time) -> PublishProperties {
        let waited = u32::try_from(now.since(self.time).as_secs()).unwrap_or(u32::MAX);
        let left = |expiry: NonZeroU32| NonZeroU32::new(expiry.get().saturating_sub(waited)).unwrap_or(NonZeroU32::MIN);
        PublishProperties {
            message_expiry_interval: self.expiry.map(left),
            is_utf8_payload: self.is_utf8,
            content_type: self.content_type.clone(),
            response_topic: self.response_topic.clone(),
            correlation_data: self.correlation.clone(),
            user_properties: self.user_properties.clone(),
            ..Default::default()
        }
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        self.expiry.is_some_and(|expiry| now.since(self.time) >= Duration::from_secs(expiry.get().into()))
    }

    /// About how many bytes of memory the message takes. The limits on queues count these.
    pub(super) fn weight(&self) -> usize {
        let texts = self.content_type.iter().chain(&self.response_topic).chain([&self.topic]).map(|text| text.len());
        let bytes = self.correlation.iter().chain([&self.payload]).map(Bytes::len);
        let pairs = self.user_properties.iter().map(|(name, value)| name.len() + value.len() + OVERHEAD_BYTES[1]);
        OVERHEAD_BYTES[0] + texts.chain(bytes).chain(pairs).sum::<usize>()
    }
}

pub(super) fn looks_like_json(payload: &[u8]) -> bool {
    payload.trim_ascii_start().starts_with(b"{")
}

/// Whether only the gateway itself may publish on the topic.
pub(super) fn is_reserved(topic: &str) -> bool {
    matches!(topic.split('/').next(), Some("$SYS" | "$share"))
}

pub(super) fn is_topic_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(['+', '#'])
}

/// Whether the text has no control character or noncharacter. MQTT lets a client close its connection over one (5.0,
/// 1.5.4), and common clients do. One such message, retained or in flight, would then keep a client out for good.
pub(super) fn is_clean(text: &str) -> bool {
    !text
        .chars()
        .any(|one| one.is_control() || matches!(one, '\u{FDD0}'..='\u{FDEF}') || u32::from(one) & 0xFFFE == 0xFFFE)
}

/// Stores a QoS as its number, so that the stored form does not depend on the codec's names.
pub(super) mod qos_as_number {
    use rmqtt_codec::types::QoS;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(crate) fn serialize<S: Serializer>(qos: &QoS, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(qos.value())
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QoS, D::Error> {
        u8::deserialize(deserializer)?.try_into().map_err(de::Error::custom)
    }
}
