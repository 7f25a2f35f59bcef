//! Batches on a carrier: which subject or topic each goes to, and what a message there holds. See docs/carriers.md.
//!
//! A carrier cannot prune, so the publisher sends each view its own copy. A subscriber reads each view that it holds
//! as a route of its own, and the subscription puts those in order as it does the routes of a network.

mod resend;
#[cfg(test)]
mod tests;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
pub use resend::ResendBuffer;
use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_crypto::digest;
use sealbus_crypto::exchange::Envelope;
use sealbus_model::{Domain, NodeId, NodeName, RunId, StreamId, ViewId};
pub use witness::CutoffScan;

use crate::wire;
use crate::wire::carrier::{Carrier, Protocol, Via};
use crate::wire::data::CallbackToken;
use crate::wire::routing::{Duty, Need, Plan, Route};
use crate::wire::snapshot::{AccessInterval, Path};

const VERSION: u8 = 1;
/// What a message needs beside its batches: its topic, the carrier's framing, the version and the tag.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
const LENGTH_BYTES: usize = 4;
/// The source that all of a subscription's routes share, so that each waits for the others at a gap.
const EVERY_VIEW: u16 = u16::MAX;

/// Where messages go. `None` stands for any.
#[derive(Debug, Clone, Copy)]
pub enum Topic {
    Batches {
        view: Option<ViewId>,
        signer: Option<NodeId>,
        run: Option<RunId>,
    },
    Asks,
    Answers(CallbackToken),
    /// A client sends itself a message here, to learn that the carrier has taken all that came before.
    Echo(CallbackToken),
}

/// Names one stream's topics, and wraps and unwraps its messages.
pub struct Wrapping {
    stream: StreamId,
    protocol: Protocol,
    has_log: bool,
    room: usize,
    envelope: Envelope,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub topic: String,
    pub payload: Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a batch of {0} bytes does not fit the carrier's limit on one message")]
pub struct Oversized(usize);

impl Wrapping {
    pub fn new(stream: StreamId, via: &Via) -> Self {
        let (protocol, room) = (via.carrier.url.protocol, via.carrier.max_batch_bytes() + LENGTH_BYTES);
        Self { stream, protocol, has_log: via.has_log, room, envelope: Envelope::new(&via.key) }
    }

    pub fn name(&self, topic: Topic) -> String {
        let (separator, any) = if self.protocol == Protocol::Nats { (".", "*") } else { ("/", "+") };
        let rest = match topic {
            Topic::Batches { view, signer, run } => {
                let parts =
                    [view.map(|id| id.to_string()), signer.map(|id| id.to_string()), run.map(|id| id.to_string())];
                let kind = if self.has_log { "log" } else { "live" };
                [kind.to_owned()].into_iter().chain(parts.map(|part| part.unwrap_or(any.into()))).collect()
            }
            Topic::Asks => vec!["ask".to_owned()],
            Topic::Answers(token) => vec!["again".into(), token.to_string()],
            Topic::Echo(token) => vec!["echo".into(), token.to_string()],
        };
        ["sealbus", &self.stream.to_string(), &rest.join(separator)].join(separator)
    }

    /// The view whose readers are sent what is stored under this subject.
    pub fn view_of(&self, subject: &str) -> Option<ViewId> {
        let text = subject.split('.').nth(3)?;
        text.parse().ok().map(ViewId).filter(|view| view.to_string() == text)
    }

    /// One run's batches, as the messages of each view in order.
    pub fn split(&self, batches: &[Batch]) -> Result<BTreeMap<ViewId, Vec<Message>>, Oversized> {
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

    /// As few messages as the limit allows.
    pub fn pack(&self, topic: Topic, mut parts: &[Bytes]) -> Result<Vec<Message>, Oversized> {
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
            messages.push(Message { topic: topic.clone(), payload: payload.into() });
        }
        Ok(messages)
    }

    /// `None` unless a member of the stream wrapped it for this topic.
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

/// A switch goes whole, since a reader that changes view there needs the marks of both. It holds no event.
fn copy_for(view: ViewId, batch: &Batch) -> Bytes {
    match batch.header().kind {
        BatchKind::Switch { .. } => batch.encoded().clone(),
        _ => batch.pruned(|chunk| chunk.view == view),
    }
}

impl Carrier {
    pub fn max_batch_bytes(&self) -> usize {
        (self.max_message_bytes as usize).saturating_sub(MESSAGE_OVERHEAD_BYTES + LENGTH_BYTES)
    }
}

impl Via {
    /// A change of servers or of credentials makes another path, so members connect afresh.
    pub fn path(&self, domain: &Domain, view: ViewId, asks: bool) -> Path {
        let place = wire::encode(&(&self.carrier.url, self.has_log, view, asks));
        let id = *digest(&[b"sealbus/v1/carrier-path", &place]).0.first_chunk().expect("a digest has 32 bytes");
        let kind = if self.carrier.url.protocol == Protocol::Nats { "nats" } else { "mqtt" };
        let name = NodeName::parse_in(&format!("{kind}-view-{view}"), domain).expect("these are a name's characters");
        let edition = digest(&[self.key.expose(), &wire::encode(&(&self.carrier, &self.credentials))]);
        Path::Carrier { id: NodeId::from_bytes(id), name, view, asks, edition }
    }

    pub fn plan(&self, domain: &Domain, intervals: &[AccessInterval]) -> Plan {
        // In the order in which they were held, which is the order in which their backlogs are read.
        let (mut intervals, mut seen) = (intervals.to_vec(), BTreeSet::new());
        intervals.sort_by_key(|interval| interval.from);
        let views = intervals.iter().map(|interval| interval.view).filter(|view| seen.insert(*view));
        let duties = [Duty::Active].into_iter().chain((!self.has_log).then_some(Duty::Spare));
        let routes = (0..EVERY_VIEW).zip(views).flat_map(|(source, view)| {
            duties.clone().map(move |duty| Route {
                path: self.path(domain, view, duty == Duty::Spare),
                upstream: Vec::new(),
                duty,
                sources: vec![source, EVERY_VIEW],
                latency: Duration::ZERO,
            })
        });
        Plan { need: Need::default(), routes: routes.collect(), shortfall: None, is_current: true }
    }
}
