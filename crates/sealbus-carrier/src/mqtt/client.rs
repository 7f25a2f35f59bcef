//! Publishing, subscribing and keeping alive on one connection to an MQTT broker.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::{MqttPacket, v3, v5};
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::CarrierMessage;
use sealbus_proto::wire::carrier::{Carrier, CarrierAccess};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use super::connect::{Connected, Packets, connect};
use crate::health::failure;
use crate::inbox::{CarrierInfo, Inbox, PubSubClient};

const PING_INTERVAL: Duration = Duration::from_secs(3);
/// How long a broker may complete no packet before the connection counts as dead.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// The most unacknowledged publishes, unless the broker allows fewer.
const MAX_IN_FLIGHT: u16 = 20;
/// The most packets that wait to be written. Only acknowledgements to a broker that does not read can fill it.
const OUTGOING_QUEUE: usize = 1 << 16;

/// A channel for the broker's acknowledgement or refusal of one packet.
type AckSender = oneshot::Sender<io::Result<()>>;

/// A connection to an MQTT broker, with the task that reads and writes it.
struct Client {
    session: Arc<Session>,
    in_flight: Semaphore,
    carrier: Carrier,
    /// The earliest time for the next message, if the carrier is paced.
    next_send_at: tokio::sync::Mutex<Instant>,
    max_packet_bytes: Option<u32>,
    /// Whether the broker keeps retained messages. One that does not would end the connection.
    can_retain: bool,
    _task: OwnedTask,
}

/// The state that a client shares with its task.
struct Session {
    is_v5: bool,
    outgoing: mpsc::Sender<MqttPacket>,
    /// The requests that wait for an acknowledgement, by packet id, and the last id that was given out.
    awaited: Mutex<(BTreeMap<NonZeroU16, AckSender>, u16)>,
}

/// Connects to an MQTT broker. Messages on the topics that are then subscribed to go to `inbox`.
pub(crate) async fn open_client(via: &CarrierAccess, inbox: Arc<Inbox>) -> io::Result<Box<dyn PubSubClient>> {
    let (Connected { packets, connect_ack }, (outgoing, queue)) = (connect(via).await?, mpsc::channel(OUTGOING_QUEUE));
    let session = Arc::new(Session { is_v5: connect_ack.is_some(), outgoing, awaited: Mutex::default() });
    let max_packet_bytes = connect_ack.as_ref().and_then(|connect_ack| connect_ack.max_packet_size);
    let can_retain = connect_ack.as_ref().is_none_or(|connect_ack| connect_ack.retain_available);
    let in_flight = connect_ack.map_or(MAX_IN_FLIGHT, |connect_ack| connect_ack.receive_max.get().min(MAX_IN_FLIGHT));
    let running = session.clone();
    let _task = OwnedTask::spawn(async move { inbox.health.fail(running.run(packets, queue, &inbox).await) });
    let (in_flight, carrier, next_send_at) =
        (Semaphore::new(in_flight.into()), via.carrier.clone(), Instant::now().into());
    Ok(Box::new(Client { session, in_flight, carrier, next_send_at, max_packet_bytes, can_retain, _task }))
}

impl Client {
    /// Waits until the carrier's pace allows a message of this size. Callers go in the order in which they came.
    async fn await_turn(&self, bytes: usize) {
        let pause = self.carrier.pause_after(bytes);
        if !pause.is_zero() {
            let mut next_send_at = self.next_send_at.lock().await;
            tokio::time::sleep_until(*next_send_at).await;
            *next_send_at = Instant::now() + pause;
        }
    }

    async fn publish_one(&self, CarrierMessage { topic, payload, is_retained }: CarrierMessage) -> io::Result<()> {
        let _permit = self.in_flight.acquire().await;
        self.await_turn(topic.len() + payload.len()).await;
        let (qos, topic, is_v5) = (QoS::AtLeastOnce, topic.into(), self.session.is_v5);
        let publish = |id| Publish {
            dup: false,
            retain: is_retained && self.can_retain,
            qos,
            topic,
            packet_id: Some(id),
            payload,
            properties: None,
        };
        self.session
            .request(|id| match is_v5 {
                true => MqttPacket::V5(v5::Packet::Publish(publish(id).into())),
                false => MqttPacket::V3(v3::Packet::Publish(publish(id).into())),
            })
            .await
    }
}

#[async_trait]
impl PubSubClient for Client {
    fn info(&self) -> CarrierInfo {
        CarrierInfo {
            max_message_bytes: self.max_packet_bytes,
            cluster: Vec::new(),
            refuses_retained: !self.can_retain,
        }
    }

    async fn subscribe(&self, filter: String) -> io::Result<()> {
        let qos = QoS::AtLeastOnce;
        let options = v5::SubscriptionOptions { qos, ..Default::default() };
        self.session
            .request(|packet_id| match self.session.is_v5 {
                true => MqttPacket::V5(v5::Packet::Subscribe(v5::Subscribe {
                    packet_id,
                    id: None,
                    user_properties: Vec::new(),
                    topic_filters: vec![(filter.into(), options)],
                })),
                false => MqttPacket::V3(v3::Packet::Subscribe { packet_id, topic_filters: vec![(filter.into(), qos)] }),
            })
            .await
    }

    /// Only version 5 confirms. In 3.1.1 a broker may acknowledge what it has denied (3.3.5-2).
    async fn publish(&self, messages: Vec<CarrierMessage>) -> io::Result<bool> {
        // The semaphore is fair, and these are first polled in order, so they go out in order.
        let mut sending =
            futures_util::stream::iter(messages).map(|one| self.publish_one(one)).buffered(MAX_IN_FLIGHT.into());
        while sending.next().await.transpose()?.is_some() {}
        Ok(self.session.is_v5)
    }
}

impl Session {
    /// Sends a packet under a free id, and waits for its acknowledgement.
    async fn request(&self, packet: impl FnOnce(NonZeroU16) -> MqttPacket) -> io::Result<()> {
        let (answer, answered) = oneshot::channel();
        let id = {
            let (awaited, last) = &mut *self.awaited.lock();
            let free = (1..=u16::MAX).filter_map(|step| NonZeroU16::new(last.wrapping_add(step)));
            let id =
                free.into_iter().find(|id| !awaited.contains_key(id)).ok_or_else(|| failure("it answers nothing"))?;
            *last = id.get();
            awaited.insert(id, answer);
            id
        };
        self.queue(packet(id))?;
        answered.await.map_err(failure)?
    }

    fn queue(&self, packet: MqttPacket) -> io::Result<()> {
        self.outgoing.try_send(packet).map_err(|_| failure("it does not read what it is sent"))
    }

    /// Reads and writes at the same time, until either fails.
    async fn run(&self, packets: Packets, mut queue: mpsc::Receiver<MqttPacket>, inbox: &Inbox) -> io::Error {
        let (mut sink, mut stream) = packets.split();
        let reading = async {
            loop {
                match tokio::time::timeout(SILENCE_LIMIT, stream.next()).await {
                    Ok(Some(packet)) => self.handle(packet.map_err(failure)?.0, inbox)?,
                    Ok(None) => return Err(failure("it closed the connection")),
                    Err(_) => return Err(failure(format!("it has sent nothing for {SILENCE_LIMIT:?}"))),
                }
            }
        };
        let writing = async {
            let (mut pings, mut waiting) = (tokio::time::interval(PING_INTERVAL), Vec::new());
            pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = queue.recv_many(&mut waiting, 256) => {}
                    _ = pings.tick() => waiting.push(match self.is_v5 {
                        true => MqttPacket::V5(v5::Packet::PingRequest),
                        false => MqttPacket::V3(v3::Packet::PingRequest),
                    }),
                }
                for packet in std::mem::take(&mut waiting) {
                    sink.feed(packet).await.map_err(failure)?;
                }
                sink.flush().await.map_err(failure)?;
            }
        };
        let ended: io::Result<std::convert::Infallible> = tokio::select! {
            ended = reading => ended,
            ended = writing => ended,
        };
        let Err(error) = ended;
        error
    }

    fn handle(&self, packet: MqttPacket, inbox: &Inbox) -> io::Result<()> {
        let denied =
            |is_denied: bool| is_denied.then(|| "it denied a subscription to topics under `sealbus`".to_owned());
        let (id, refusal) = match packet {
            MqttPacket::V5(v5::Packet::Publish(publish)) | MqttPacket::V3(v3::Packet::Publish(publish)) => {
                inbox.offer(&publish.topic, &publish.payload);
                return publish.packet_id.map_or(Ok(()), |packet_id| self.queue(self.acknowledgement(packet_id)));
            }
            MqttPacket::V5(v5::Packet::PublishAck(answer)) => {
                let is_refused = u8::from(answer.reason_code) >= 0x80;
                (answer.packet_id, is_refused.then(|| format!("it refused a message: {:?}", answer.reason_code)))
            }
            MqttPacket::V3(v3::Packet::PublishAck { packet_id }) => (packet_id, None),
            MqttPacket::V5(v5::Packet::SubscribeAck(answer)) => {
                (answer.packet_id, denied(answer.status.iter().any(|status| u8::from(*status) >= 0x80)))
            }
            MqttPacket::V3(v3::Packet::SubscribeAck { packet_id, status }) => {
                (packet_id, denied(status.contains(&v3::SubscribeReturnCode::Failure)))
            }
            MqttPacket::V5(v5::Packet::Disconnect(disconnect)) => {
                return Err(failure(format!("it ended the connection: {:?}", disconnect.reason_code)));
            }
            _ => return Ok(()),
        };
        if let Some(answer) = self.awaited.lock().0.remove(&id) {
            let _ = answer.send(refusal.map_or(Ok(()), |refusal| Err(failure(refusal))));
        }
        Ok(())
    }

    fn acknowledgement(&self, packet_id: NonZeroU16) -> MqttPacket {
        match self.is_v5 {
            true => MqttPacket::V5(v5::Packet::PublishAck(v5::PublishAck { packet_id, ..Default::default() })),
            false => MqttPacket::V3(v3::Packet::PublishAck { packet_id }),
        }
    }
}
