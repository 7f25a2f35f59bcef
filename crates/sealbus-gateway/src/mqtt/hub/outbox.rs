//! One session's messages for its client: those that are queued, and those that await acknowledgement.

use std::collections::VecDeque;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use bytes::BytesMut;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Packet, PublishAck2, PublishProperties};
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::routes::Subscription;
use crate::mqtt::message::{Message, qos_as_number};
use crate::mqtt::wire::Version;

/// The greatest weight of one session's queue.
pub(super) const MAX_SESSION_BYTES: usize = 64 << 20;
/// About how much is handed to a socket at once.
const WRITE_BYTES: usize = 64 << 10;

/// A message with the QoS and flags at which one session gets it. `M` is an index in the stored form.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct QueuedMessage<M = Arc<Message>> {
    pub(super) message: M,
    #[serde(with = "qos_as_number")]
    pub(super) qos: QoS,
    pub(super) retain: bool,
    pub(super) subscription_ids: Vec<NonZeroU32>,
    /// The shared subscription through which it came, if any.
    pub(super) group: Option<Arc<str>>,
}

/// A message that has been sent and not fully acknowledged, with its packet id.
#[derive(Clone, Serialize, Deserialize)]
struct InFlight<M = Arc<Message>> {
    id: NonZeroU16,
    /// The message, or `None` once the client has it and only the end of QoS 2 is left.
    #[serde(rename = "parcel")]
    queued: Option<QueuedMessage<M>>,
}

/// The messages for one client. Methods that free some return the weight that they freed.
#[derive(Serialize, Deserialize)]
pub(super) struct Outbox<M = Arc<Message>> {
    queue: VecDeque<QueuedMessage<M>>,
    in_flight: VecDeque<InFlight<M>>,
    /// Messages that were in flight on an earlier connection, and are to be sent again on this one.
    to_resend: VecDeque<InFlight<M>>,
    last_id: u16,
    bytes: usize,
}

/// The result of one [`Outbox::write`].
#[derive(Default)]
pub(super) struct WriteSummary {
    /// The weight of the messages that left the outbox.
    pub(super) freed: usize,
    /// How many were dropped as larger than the client takes.
    pub(super) too_large: u64,
    /// How many were handled, whether they were written or dropped.
    pub(super) count: usize,
}

impl<M> Default for Outbox<M> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), in_flight: VecDeque::new(), to_resend: VecDeque::new(), last_id: 0, bytes: 0 }
    }
}

impl<M> Outbox<M> {
    /// A copy with each message converted by `change`. A message for which that gives `None` is left out.
    pub(super) fn map<N>(&self, mut change: impl FnMut(&M) -> Option<N>) -> Outbox<N> {
        let mut queued = |QueuedMessage { message, qos, retain, subscription_ids, group }: &QueuedMessage<M>| {
            let (subscription_ids, group) = (subscription_ids.clone(), group.clone());
            Some(QueuedMessage { message: change(message)?, qos: *qos, retain: *retain, subscription_ids, group })
        };
        let [in_flight, to_resend] = [&self.in_flight, &self.to_resend].map(|all| {
            all.iter().map(|one| InFlight { id: one.id, queued: one.queued.as_ref().and_then(&mut queued) }).collect()
        });
        Outbox {
            queue: self.queue.iter().filter_map(queued).collect(),
            in_flight,
            to_resend,
            last_id: self.last_id,
            bytes: self.bytes,
        }
    }
}

impl Outbox {
    /// Like `discard`, but also keeps messages in flight from being sent again. At QoS 2 their ids are still released.
    pub(super) fn withdraw(&mut self, is_forbidden: impl Fn(&Message) -> bool) -> usize {
        for all in [&mut self.in_flight, &mut self.to_resend] {
            all.retain_mut(|one| {
                one.queued
                    .take_if(|queued| is_forbidden(&queued.message))
                    .is_none_or(|gone| gone.qos == QoS::ExactlyOnce)
            });
        }
        self.discard(is_forbidden)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn push(&mut self, queued: QueuedMessage) {
        self.bytes += queued.message.weight();
        self.queue.push_back(queued);
    }

    /// Drops the unwanted messages that have not been sent. Those in flight stay, since the client may hold their
    /// packet ids.
    pub(super) fn discard(&mut self, is_unwanted: impl Fn(&Message) -> bool) -> usize {
        self.queue.retain(|queued| !is_unwanted(&queued.message));
        self.bytes - self.weigh()
    }

    /// Marks everything in flight to be sent again.
    pub(super) fn begin_connection(&mut self) {
        self.in_flight.append(&mut self.to_resend);
        self.to_resend = std::mem::take(&mut self.in_flight);
    }

    /// Jumps far ahead in packet ids. After a crash, the client may hold ids that were given out since the last save.
    pub(super) fn skip_ids(&mut self) {
        self.last_id = self.last_id.wrapping_add(u16::MAX / 2);
    }

    /// Has every id up to `highest` released that is not in flight. After a crash, a bridge may hold messages of QoS 2
    /// that were sent since the last save, and they would take up its room for good.
    pub(super) fn release_ids(&mut self, highest: u16) {
        self.begin_connection();
        for id in (1..=highest).filter_map(NonZeroU16::new) {
            if self.to_resend.iter().all(|one| one.id != id) {
                self.to_resend.push_front(InFlight { id, queued: None });
            }
        }
    }

    /// Counts its weight afresh, and returns that.
    pub(super) fn weigh(&mut self) -> usize {
        let sent = self.in_flight.iter().chain(&self.to_resend).filter_map(|one| one.queued.as_ref());
        self.bytes = self.queue.iter().chain(sent).map(|queued| queued.message.weight()).sum();
        self.bytes
    }

    /// The messages that another member of a shared subscription may be given instead [MQTT-4.8.2-5].
    pub(super) fn into_undelivered(self) -> impl Iterator<Item = QueuedMessage> {
        let sent = self.in_flight.into_iter().chain(self.to_resend).filter_map(|one| one.queued);
        sent.filter(|queued| queued.qos == QoS::AtLeastOnce).chain(self.queue)
    }

    /// Ends a message's flight on a PUBACK, a PUBCOMP or a PUBREC that refuses. `qos` is `None` for a PUBCOMP.
    pub(super) fn finish(&mut self, id: NonZeroU16, qos: Option<QoS>) -> usize {
        let freed = self.take(id, qos).and_then(|one| one.queued).map_or(0, |queued| queued.message.weight());
        self.bytes -= freed;
        freed
    }

    /// Acts on a PUBREC: frees the message, and keeps its id until the PUBCOMP. Returns `None` if no such message is in
    /// flight.
    pub(super) fn release(&mut self, id: NonZeroU16) -> Option<usize> {
        let earlier = self.take(id, Some(QoS::ExactlyOnce)).or_else(|| self.take(id, None))?;
        let freed = earlier.queued.map_or(0, |queued| queued.message.weight());
        self.bytes -= freed;
        self.in_flight.push_back(InFlight { id, queued: None });
        Some(freed)
    }

    /// Encodes the next messages into `out`, those to resend first, as far as the link's window allows.
    pub(super) fn write(&mut self, link: &Link, out: &mut BytesMut, now: Time) -> WriteSummary {
        let mut sent = WriteSummary::default();
        while out.len() < WRITE_BYTES {
            let has_room = self.in_flight.len() < link.window;
            let (id, queued, dup) = match (self.to_resend.is_empty(), self.queue.front().map(|queued| queued.qos)) {
                (false, _) if has_room && let Some(one) = self.to_resend.pop_front() => {
                    (Some(one.id), one.queued, true)
                }
                (true, Some(QoS::AtMostOnce)) => (None, self.queue.pop_front(), false),
                (true, Some(_)) if has_room => (Some(self.new_id(link.last_id)), self.queue.pop_front(), false),
                _ => break,
            };
            let is_written = match (&queued, id) {
                (Some(queued), _) if !dup && queued.message.has_expired(now) => false,
                (Some(queued), _) => {
                    let fits = link.write(queued.to_packet(id, dup, link.version, now), out);
                    sent.too_large += u64::from(!fits);
                    fits
                }
                (None, id) => id.is_some_and(|packet_id| {
                    link.write(Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() }), out)
                }),
            };
            sent.count += 1;
            match id.filter(|_| is_written) {
                Some(id) => self.in_flight.push_back(InFlight { id, queued }),
                None => sent.freed += queued.map_or(0, |queued| queued.message.weight()),
            }
        }
        self.bytes -= sent.freed;
        if self.queue.is_empty() {
            self.queue.shrink_to(64);
        }
        sent
    }

    fn take(&mut self, id: NonZeroU16, qos: Option<QoS>) -> Option<InFlight> {
        let is_meant = |one: &InFlight| one.id == id && one.queued.as_ref().map(|queued| queued.qos) == qos;
        [&mut self.in_flight, &mut self.to_resend]
            .into_iter()
            .find_map(|all| all.remove(all.iter().position(is_meant)?))
    }

    /// A packet id that is not in flight. `to_resend` must be empty.
    fn new_id(&mut self, highest: u16) -> NonZeroU16 {
        loop {
            self.last_id = self.last_id % highest + 1;
            if let Some(id) = NonZeroU16::new(self.last_id).filter(|id| self.in_flight.iter().all(|one| one.id != *id))
            {
                return id;
            }
        }
    }
}

impl QueuedMessage {
    pub(super) fn new(message: Arc<Message>, subscription: &Subscription) -> Self {
        Self {
            qos: message.qos.min(subscription.qos),
            retain: message.retain && subscription.keeps_retain,
            subscription_ids: subscription.id.into_iter().collect(),
            group: subscription.is_shared().then(|| subscription.text.clone()),
            message,
        }
    }

    fn to_packet(&self, packet_id: Option<NonZeroU16>, dup: bool, version: Version, now: Time) -> Packet {
        let Self { message, qos, retain, subscription_ids, .. } = self;
        let properties = (version == Version::Five)
            .then(|| PublishProperties { subscription_ids: subscription_ids.clone(), ..message.properties(now) });
        let (topic, payload) = (message.topic.clone(), message.payload.clone());
        Packet::from(Publish { dup, retain: *retain, qos: *qos, topic, packet_id, payload, properties })
    }
}
