//! What is kept for one client id, across its connections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Packet, PublishAck2, PublishProperties};
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::LinkId;
use super::link::Link;
use super::routes::Subscription;
use crate::mqtt::message::{Message, qos_as_number};
use crate::mqtt::users::User;
use crate::mqtt::wire::Version;

/// About how much is handed to a socket at once.
const WRITE_BYTES: usize = 64 << 10;

pub(super) struct Session {
    pub(super) user: Arc<User>,
    pub(super) client_id: String,
    pub(super) link: Option<LinkId>,
    /// How long it outlives its connection.
    pub(super) expiry: Duration,
    pub(super) left_at: Time,
    pub(super) will: Option<Will>,
    pub(super) subscriptions: BTreeMap<Arc<str>, Arc<Subscription>>,
    pub(super) has_no_local: bool,
    /// Packet ids of QoS 2 messages from the client that it has not released.
    pub(super) unreleased: BTreeSet<NonZeroU16>,
    pub(super) outbox: Outbox,
    /// It has lost a message, and its queue has not been half empty since.
    pub(super) is_overflowing: bool,
    /// It has been closed for that.
    pub(super) knows_of_loss: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Will {
    pub(super) message: Message,
    pub(super) delay: Duration,
}

impl Session {
    pub(super) fn new(user: Arc<User>, client_id: String, now: Time) -> Self {
        Self {
            user,
            client_id,
            link: None,
            expiry: Duration::ZERO,
            left_at: now,
            will: None,
            subscriptions: BTreeMap::new(),
            has_no_local: false,
            unreleased: BTreeSet::new(),
            outbox: Outbox::default(),
            is_overflowing: false,
            knows_of_loss: false,
        }
    }

    pub(super) fn is_persistent(&self) -> bool {
        !self.expiry.is_zero()
    }

    /// A will must outlast a crash too, which is when it is needed.
    pub(super) fn is_worth_saving(&self) -> bool {
        self.is_persistent() || self.will.is_some()
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        self.link.is_none() && now.since(self.left_at) >= self.expiry
    }

    pub(super) fn is_will_due(&self, now: Time) -> bool {
        self.link.is_none() && self.will.as_ref().is_some_and(|will| now.since(self.left_at) >= will.delay)
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client {:?}", self.client_id)?;
        if self.user.name.is_empty() { Ok(()) } else { write!(f, " of {}", self.user.name) }
    }
}

/// A message as one session is to get it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Parcel<M = Arc<Message>> {
    pub(super) message: M,
    #[serde(with = "qos_as_number")]
    pub(super) qos: QoS,
    pub(super) retain: bool,
    pub(super) subscription_ids: Vec<NonZeroU32>,
    /// The shared subscription through which it came.
    pub(super) group: Option<Arc<str>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct InFlight<M = Arc<Message>> {
    id: NonZeroU16,
    /// `None` once the client has it, and only the end of QoS 2 is left.
    parcel: Option<Parcel<M>>,
}

/// Messages for a client. Methods that free some return their weight.
#[derive(Serialize, Deserialize)]
pub(super) struct Outbox<M = Arc<Message>> {
    queue: VecDeque<Parcel<M>>,
    in_flight: VecDeque<InFlight<M>>,
    /// In flight on an earlier connection, and to be sent again on this one.
    to_resend: VecDeque<InFlight<M>>,
    last_id: u16,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Sent {
    pub(super) freed: usize,
    pub(super) too_large: u64,
    pub(super) count: usize,
}

impl<M> Default for Outbox<M> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), in_flight: VecDeque::new(), to_resend: VecDeque::new(), last_id: 0, bytes: 0 }
    }
}

impl<M> Outbox<M> {
    /// The same, with each message in another form. One that has no such form is left out.
    pub(super) fn map<N>(&self, mut change: impl FnMut(&M) -> Option<N>) -> Outbox<N> {
        let mut parcel = |Parcel { message, qos, retain, subscription_ids, group }: &Parcel<M>| {
            let (subscription_ids, group) = (subscription_ids.clone(), group.clone());
            Some(Parcel { message: change(message)?, qos: *qos, retain: *retain, subscription_ids, group })
        };
        let [in_flight, to_resend] = [&self.in_flight, &self.to_resend].map(|all| {
            all.iter().map(|one| InFlight { id: one.id, parcel: one.parcel.as_ref().and_then(&mut parcel) }).collect()
        });
        Outbox {
            queue: self.queue.iter().filter_map(parcel).collect(),
            in_flight,
            to_resend,
            last_id: self.last_id,
            bytes: self.bytes,
        }
    }
}

impl Outbox {
    /// Like `discard`, but those that were sent are not sent again either. At QoS 2 their ids are still released.
    pub(super) fn withdraw(&mut self, is_forbidden: impl Fn(&Message) -> bool) -> usize {
        for all in [&mut self.in_flight, &mut self.to_resend] {
            all.retain_mut(|one| {
                one.parcel
                    .take_if(|parcel| is_forbidden(&parcel.message))
                    .is_none_or(|gone| gone.qos == QoS::ExactlyOnce)
            });
        }
        self.discard(is_forbidden)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn push(&mut self, parcel: Parcel) {
        self.bytes += parcel.message.weight();
        self.queue.push_back(parcel);
    }

    /// Those that have not been sent. Of the others, a client may hold the packet id.
    pub(super) fn discard(&mut self, is_unwanted: impl Fn(&Message) -> bool) -> usize {
        self.queue.retain(|parcel| !is_unwanted(&parcel.message));
        self.bytes - self.weigh()
    }

    pub(super) fn begin_connection(&mut self) {
        self.in_flight.append(&mut self.to_resend);
        self.to_resend = std::mem::take(&mut self.in_flight);
    }

    /// After a crash, the client may hold ids that were given out since the last save.
    pub(super) fn skip_ids(&mut self) {
        self.last_id = self.last_id.wrapping_add(u16::MAX / 2);
    }

    /// Counts its weight afresh, and returns that.
    pub(super) fn weigh(&mut self) -> usize {
        let sent = self.in_flight.iter().chain(&self.to_resend).filter_map(|one| one.parcel.as_ref());
        self.bytes = self.queue.iter().chain(sent).map(|parcel| parcel.message.weight()).sum();
        self.bytes
    }

    /// What another member of a shared subscription may be given instead [MQTT-4.8.2-5].
    pub(super) fn into_undelivered(self) -> impl Iterator<Item = Parcel> {
        let sent = self.in_flight.into_iter().chain(self.to_resend).filter_map(|one| one.parcel);
        sent.filter(|parcel| parcel.qos == QoS::AtLeastOnce).chain(self.queue)
    }

    /// A PUBACK, a PUBCOMP or a PUBREC that refuses. `qos` is `None` for the second.
    pub(super) fn finish(&mut self, id: NonZeroU16, qos: Option<QoS>) -> usize {
        let freed = self.take(id, qos).and_then(|one| one.parcel).map_or(0, |parcel| parcel.message.weight());
        self.bytes -= freed;
        freed
    }

    /// A PUBREC. `None` if no such message is in flight.
    pub(super) fn release(&mut self, id: NonZeroU16) -> Option<usize> {
        let earlier = self.take(id, Some(QoS::ExactlyOnce)).or_else(|| self.take(id, None))?;
        let freed = earlier.parcel.map_or(0, |parcel| parcel.message.weight());
        self.bytes -= freed;
        self.in_flight.push_back(InFlight { id, parcel: None });
        Some(freed)
    }

    pub(super) fn write(&mut self, link: &Link, out: &mut BytesMut, now: Time) -> Sent {
        let mut sent = Sent::default();
        while out.len() < WRITE_BYTES {
            let has_room = self.in_flight.len() < link.window;
            let (id, parcel, dup) = match (self.to_resend.is_empty(), self.queue.front().map(|parcel| parcel.qos)) {
                (false, _) if has_room && let Some(one) = self.to_resend.pop_front() => {
                    (Some(one.id), one.parcel, true)
                }
                (true, Some(QoS::AtMostOnce)) => (None, self.queue.pop_front(), false),
                (true, Some(_)) if has_room => (Some(self.new_id()), self.queue.pop_front(), false),
                _ => break,
            };
            let is_written = match (&parcel, id) {
                (Some(parcel), _) if !dup && parcel.message.has_expired(now) => false,
                (Some(parcel), _) => {
                    let fits = link.write(parcel.to_packet(id, dup, link.version, now), out);
                    sent.too_large += u64::from(!fits);
                    fits
                }
                (None, id) => id.is_some_and(|packet_id| {
                    link.write(Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() }), out)
                }),
            };
            sent.count += 1;
            match id.filter(|_| is_written) {
                Some(id) => self.in_flight.push_back(InFlight { id, parcel }),
                None => sent.freed += parcel.map_or(0, |parcel| parcel.message.weight()),
            }
        }
        self.bytes -= sent.freed;
        if self.queue.is_empty() {
            self.queue.shrink_to(64);
        }
        sent
    }

    fn take(&mut self, id: NonZeroU16, qos: Option<QoS>) -> Option<InFlight> {
        let is_meant = |one: &InFlight| one.id == id && one.parcel.as_ref().map(|parcel| parcel.qos) == qos;
        [&mut self.in_flight, &mut self.to_resend]
            .into_iter()
            .find_map(|all| all.remove(all.iter().position(is_meant)?))
    }

    /// There is nothing to resend when this is called.
    fn new_id(&mut self) -> NonZeroU16 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if let Some(id) = NonZeroU16::new(self.last_id).filter(|id| self.in_flight.iter().all(|one| one.id != *id))
            {
                return id;
            }
        }
    }
}

impl Parcel {
    fn to_packet(&self, packet_id: Option<NonZeroU16>, dup: bool, version: Version, now: Time) -> Packet {
        let Self { message, qos, retain, subscription_ids, .. } = self;
        let properties = (version == Version::Five)
            .then(|| PublishProperties { subscription_ids: subscription_ids.clone(), ..message.properties(now) });
        let (topic, payload) = (message.topic.clone(), message.payload.clone());
        Packet::from(Publish { dup, retain: *retain, qos: *qos, topic, packet_id, payload, properties })
    }
}
