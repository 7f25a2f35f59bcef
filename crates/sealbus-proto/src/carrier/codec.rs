//! Naming a stream's topics on a carrier, and packing batches into encrypted messages.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_crypto::exchange::Envelope;
use sealbus_model::{NodeId, RunId, StreamId, ViewId};

use crate::wire::carrier::{Carrier, CarrierAccess, MAX_PAUSE, Protocol};
use crate::wire::data::CallbackToken;

const VERSION: u8 = 1;
/// The room that a message needs beside its batches: its topic, the carrier's framing, the version and the tag.
pub(super) const MESSAGE_OVERHEAD_BYTES: usize = 256;
pub(super) const LENGTH_BYTES: usize = 4;

/// A subject or topic of one stream on a carrier.
#[derive(Debug, Clone, Copy)]
pub enum Topic {
    /// Where one view of one run is published. `None` is a wildcard.
    Batches { view: Option<ViewId>, signer: Option<NodeId>, run: Option<RunId> },
    /// Where the authority leaves one publisher's policy. `None` is a wildcard.
    Policy(Option<NodeId>),
    /// Where subscribers ask publishers to resend.
    ResendRequests,
    /// Where publishers answer the resend request that has this token.
    Answers(CallbackToken),
    /// Where a client sends itself a message, to learn that the carrier has taken all that came before.
    /// `None` is a wildcard.
    Echo(Option<CallbackToken>),
}

/// The codec for one stream's messages on a carrier. It names their topics, and packs and unpacks them.
pub struct CarrierCodec {
    stream: StreamId,
    protocol: Protocol,
    has_log: bool,
    /// The most bytes of parts, with their lengths, in one message.
    room: usize,
    envelope: Envelope,
}

/// A message to publish on a carrier.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CarrierMessage {
    pub topic: String,
    pub payload: Bytes,
    /// Whether an MQTT broker is to keep it for later subscribers.
    pub is_retained: bool,
}

/// The error for a batch, of this many bytes, that does not fit in one message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a batch of {0} bytes does not fit the carrier's limit on one message")]
pub struct Oversized(pub(super) usize);

impl CarrierCodec {
    pub fn new(stream: StreamId, via: &CarrierAccess) -> Self {
        let (protocol, room) = (via.carrier.url.protocol, via.carrier.max_batch_bytes() + LENGTH_BYTES);
        Self { stream, protocol, has_log: via.has_log, room, envelope: Envelope::new(&via.key) }
    }

    /// The topic as the carrier spells it.
    pub fn name(&self, topic: Topic) -> String {
        let (separator, any) = if self.protocol == Protocol::Nats { (".", "*") } else { ("/", "+") };
        let rest = match topic {
            Topic::Batches { view, signer, run } => {
                let parts =
                    [view.map(|id| id.to_string()), signer.map(|id| id.to_string()), run.map(|id| id.to_string())];
                let kind = if self.has_log { "log" } else { "live" };
                [kind.to_owned()].into_iter().chain(parts.map(|part| part.unwrap_or(any.into()))).collect()
            }
            Topic::Policy(publisher) => vec!["policy".into(), publisher.map_or(any.into(), |id| id.to_string())],
            Topic::ResendRequests => vec!["ask".to_owned()],
            Topic::Answers(token) => vec!["again".into(), token.to_string()],
            Topic::Echo(token) => vec!["echo".into(), token.map_or(any.into(), |token| token.to_string())],
        };
        ["sealbus", &self.stream.to_string(), &rest.join(separator)].join(separator)
    }

    /// The filter that matches all of the stream's topics.
    pub fn all_topics(&self) -> String {
        match self.protocol {
            Protocol::Nats => format!("sealbus.{}.>", self.stream),
            Protocol::Mqtt => format!("sealbus/{}/#", self.stream),
        }
    }

    /// The view whose readers are sent what is stored under this subject.
    pub fn view_of(&self, subject: &str) -> Option<ViewId> {
        let text = subject.split('.').nth(3)?;
        text.parse().ok().map(ViewId).filter(|view| view.to_string() == text)
    }

    /// Turns one run's batches into the messages of each view, in order.
    pub fn split(&self, batches: &[Batch]) -> Result<BTreeMap<ViewId, Vec<CarrierMessage>>, Oversized> {
        let mut copies = BTreeMap::<ViewId, Vec<Bytes>>::new();
        for batch in batches {
            for view in batch.chunks().map(|chunk| chunk.header().view) {
                copies.entry(view).or_default().push(copy_for(view, batch));
            }
        }
        let (signer, run) = batches.first().map(|batch| (batch.header().signer, batch.header().run)).unzip();
        let pack = |(view, copies): (ViewId, Vec<Bytes>)| {
            Ok((view, self.pack(Topic::Batches { view: Some(view), signer, run }, &copies)?))
        };
        copies.into_iter().map(pack).collect()
    }

    /// Packs the parts into as few messages as the limit allows.
    pub fn pack(&self, topic: Topic, mut parts: &[Bytes]) -> Result<Vec<CarrierMessage>, Oversized> {
        let is_retained = matches!(topic, Topic::Policy(_));
        let (topic, mut messages) = (self.name(topic), Vec::new());
        while let Some(first) = parts.first() {
            let sizes = parts.iter().scan(0, |size, part| {
                *size += LENGTH_BYTES + part.len();
                Some(*size).filter(|size| *size <= self.room)
            });
            let (count, size) = (1..).zip(sizes).last().ok_or(Oversized(first.len()))?;
            let mut body = Vec::with_capacity(size + MESSAGE_OVERHEAD_BYTES);
            for part in parts.split_off(..count).unwrap_or_default() {
                body.put_u32(part.len() as u32);
                body.put_slice(part);
            }
            let mut payload = Vec::from(self.envelope.seal(body, &context(&topic)));
            payload.push(VERSION);
            messages.push(CarrierMessage { topic: topic.clone(), payload: payload.into(), is_retained });
        }
        Ok(messages)
    }

    /// Returns the parts of a message. `None` unless a member of the stream packed it for this topic.
    pub fn unpack(&self, topic: &str, payload: &[u8]) -> Option<Vec<Bytes>> {
        let mut opened = self.envelope.open(payload.strip_suffix(&[VERSION])?, &context(topic)).ok()?;
        let (mut body, mut parts) = (Bytes::from(std::mem::take(&mut *opened)), Vec::new());
        while body.has_remaining() {
            let length = Some(body.try_get_u32().ok()? as usize).filter(|length| (1..=body.len()).contains(length))?;
            parts.push(body.split_to(length));
        }
        Some(parts)
    }
}

fn context(topic: &str) -> Vec<u8> {
    [b"sealbus/v1/carried", topic.as_bytes()].concat()
}

/// The copy of a batch for one view's readers. A switch goes whole, since a reader that changes view there needs the
/// marks of both views. It holds no event.
pub(super) fn copy_for(view: ViewId, batch: &Batch) -> Bytes {
    match batch.header().kind {
        BatchKind::Switch { .. } => batch.encoded().clone(),
        _ => batch.pruned(|chunk| chunk.view == view),
    }
}

impl Carrier {
    /// The largest batch that fits in one message. A low bandwidth makes it smaller.
    pub fn max_batch_bytes(&self) -> usize {
        let paced = self.max_bandwidth.map_or(f64::MAX, |bandwidth| bandwidth.0 as f64 / 8.0 * MAX_PAUSE.as_secs_f64());
        (self.max_message_bytes as usize).min(paced as usize).saturating_sub(MESSAGE_OVERHEAD_BYTES + LENGTH_BYTES)
    }
}
