//! One connection to an MQTT broker, at QoS 1 with a clean session: version 5, or 3.1.1 where the broker has no other.

use std::collections::BTreeMap;
use std::io;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::{MqttCodec, MqttPacket, v3, v5};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::{OwnedTask, socket};
use sealbus_proto::carrier::Message;
use sealbus_proto::wire::carrier::{Credentials, MAX_MESSAGE_BYTES, Via};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_rustls::TlsConnector;
use tokio_util::codec::Framed;

use crate::bus::{Inbox, Wire};
use crate::{ANSWER_TIMEOUT, failure, tls};

const KEEP_ALIVE_SECONDS: u16 = 30;
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// A broker that has completed no packet for this long is given up on.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// Unacknowledged publishes, unless the broker allows fewer.
const MAX_IN_FLIGHT: u16 = 20;
/// Acknowledgements that are owed to a broker which does not read them.
const OUTGOING_QUEUE: usize = 1 << 16;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

type Packets = Framed<Box<dyn Socket>, MqttCodec>;
type Answer = oneshot::Sender<io::Result<()>>;

pub(crate) struct Client {
    session: Arc<Session>,
    in_flight: Semaphore,
    _task: OwnedTask,
}

struct Session {
    is_v5: bool,
    outgoing: mpsc::Sender<MqttPacket>,
    /// By packet id, and the last id that was given out.
    awaited: Mutex<(BTreeMap<NonZeroU16, Answer>, u16)>,
}

pub(crate) struct Greeted {
    packets: Packets,
    /// `None` in version 3.1.1.
    pub(crate) terms: Option<Box<v5::ConnectAck>>,
}

pub(crate) async fn connect(via: &Via) -> io::Result<Greeted> {
    let tls = tls::for_carrier(via).await?;
    let attempt = |server| {
        let greet = |is_v5| socket::within(2 * ANSWER_TIMEOUT, greet(server, tls.clone(), &via.credentials, is_v5));
        let (newer, older) = (greet(true), greet(false));
        async {
            match newer.await {
                Err(error) if error.kind() == io::ErrorKind::Unsupported => older.await,
                outcome => outcome,
            }
        }
    };
    socket::first_of(&via.carrier.url.servers, attempt).await
}

/// The error's kind is `Unsupported` if the other version may do better.
async fn greet(
    server: &str,
    tls: Option<Arc<ClientConfig>>,
    credentials: &Credentials,
    is_v5: bool,
) -> io::Result<Greeted> {
    let stream = socket::connect_to(server).await?;
    let stream: Box<dyn Socket> = match (tls, socket::split_address(server)) {
        (Some(config), Some((host, _))) => {
            let name = ServerName::try_from(host.to_owned()).map_err(failure)?;
            Box::new(TlsConnector::from(config).connect(name, stream).await?)
        }
        _ => Box::new(stream),
    };
    // Every broker must take 23 letters and digits (MQTT 3.1.1, 3.1.3-5).
    let client_id = format!("sealbus{:.16}", FixedBytes(SystemEntropy.id())).into();
    let (username, password) = (credentials.user.clone().map(Into::into), credentials.password.clone().map(Into::into));
    let keep_alive = KEEP_ALIVE_SECONDS;
    let (codec, connect) = if is_v5 {
        let max_packet_size = NonZeroU32::new(MAX_MESSAGE_BYTES);
        let connect = v5::Connect {
            clean_start: true,
            keep_alive,
            client_id,
            username,
            password,
            max_packet_size,
            ..Default::default()
        };
        (MqttCodec::V5(v5::Codec::new(MAX_MESSAGE_BYTES, 0)), MqttPacket::V5(v5::Packet::Connect(connect.into())))
    } else {
        let connect =
            v3::Connect { clean_session: true, keep_alive, client_id, username, password, ..Default::default() };
        (MqttCodec::V3(v3::Codec::new(MAX_MESSAGE_BYTES)), MqttPacket::V3(connect.into()))
    };
    let mut packets = Framed::with_capacity(stream, codec, 64 << 10);
    packets.send(connect).await.map_err(failure)?;
    let unsupported = || {
        io::Error::new(
            io::ErrorKind::Unsupported,
            "it does not answer as an MQTT broker, or it needs TLS or a client certificate",
        )
    };
    let terms = match packets.next().await.and_then(Result::ok).ok_or_else(unsupported)?.0 {
        MqttPacket::V5(v5::Packet::ConnectAck(terms)) => match terms.reason_code {
            v5::ConnectAckReason::Success if terms.max_qos == QoS::AtMostOnce => {
                Err(failure("it does not offer QoS 1"))
            }
            v5::ConnectAckReason::Success => Ok(Some(terms)),
            v5::ConnectAckReason::UnsupportedProtocolVersion => Err(unsupported()),
            v5::ConnectAckReason::BadUserNameOrPassword | v5::ConnectAckReason::NotAuthorized => Err(failure(REFUSED)),
            reason => Err(failure(format!("it refused the connection: {reason:?}"))),
        },
        MqttPacket::V3(v3::Packet::ConnectAck(answer)) => match answer.return_code {
            v3::ConnectAckReason::ConnectionAccepted => Ok(None),
            v3::ConnectAckReason::BadUserNameOrPassword | v3::ConnectAckReason::NotAuthorized => Err(failure(REFUSED)),
            reason => Err(failure(format!("it refused the connection: {reason:?}"))),
        },
        _ => Err(unsupported()),
    }?;
    Ok(Greeted { packets, terms })
}

const REFUSED: &str = "it refused the credentials";

impl Client {
    pub(crate) async fn open(via: &Via, inbox: Arc<Inbox>) -> io::Result<Self> {
        let (Greeted { packets, terms }, (outgoing, queue)) = (connect(via).await?, mpsc::channel(OUTGOING_QUEUE));
        let session = Arc::new(Session { is_v5: terms.is_some(), outgoing, awaited: Mutex::default() });
        let in_flight = terms.map_or(MAX_IN_FLIGHT, |terms| terms.receive_max.get().min(MAX_IN_FLIGHT));
        let running = session.clone();
        let _task = OwnedTask::spawn(async move { inbox.health.fail(running.run(packets, queue, &inbox).await) });
        Ok(Self { session, in_flight: Semaphore::new(in_flight.into()), _task })
    }

    async fn publish_one(&self, Message { topic, payload }: Message) -> io::Result<()> {
        let _place = self.in_flight.acquire().await;
        let (qos, topic, is_v5) = (QoS::AtLeastOnce, topic.into(), self.session.is_v5);
        let publish =
            |id| Publish { dup: false, retain: false, qos, topic, packet_id: Some(id), payload, properties: None };
        self.session
            .request(|id| match is_v5 {
                true => MqttPacket::V5(v5::Packet::Publish(publish(id).into())),
                false => MqttPacket::V3(v3::Packet::Publish(publish(id).into())),
            })
            .await
    }
}

#[async_trait]
impl Wire for Client {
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

    /// In version 3.1.1 a broker may acknowledge what it has denied (3.3.5-2), so its word is not enough.
    async fn publish(&self, messages: Vec<Message>) -> io::Result<bool> {
        // The semaphore is fair, and these are first polled in order, so they go out in order.
        let mut sending =
            futures_util::stream::iter(messages).map(|one| self.publish_one(one)).buffered(MAX_IN_FLIGHT.into());
        while sending.next().await.transpose()?.is_some() {}
        Ok(self.session.is_v5)
    }
}

impl Session {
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
            MqttPacket::V5(v5::Packet::Disconnect(farewell)) => {
                return Err(failure(format!("it ended the connection: {:?}", farewell.reason_code)));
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
