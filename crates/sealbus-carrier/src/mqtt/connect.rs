//! Connecting to an MQTT broker, up to its CONNACK.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use rmqtt_codec::types::QoS;
use rmqtt_codec::{MqttCodec, MqttPacket, v3, v5};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::socket;
use sealbus_proto::wire::carrier::{CarrierAccess, Credentials, MAX_MESSAGE_BYTES};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_util::codec::Framed;

use crate::health::{ANSWER_TIMEOUT, REFUSED, failure};
use crate::tls;

const KEEP_ALIVE_SECONDS: u16 = 30;

/// A TCP connection, with or without TLS.
pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// A connection as a stream and a sink of MQTT packets.
pub(super) type Packets = Framed<Box<dyn Socket>, MqttCodec>;

/// A connection that the broker has accepted.
pub(super) struct Connected {
    pub(super) packets: Packets,
    /// The broker's CONNACK, with its limits. `None` in version 3.1.1, which states none.
    pub(super) connect_ack: Option<Box<v5::ConnectAck>>,
}

/// Connects to the first server that answers, in version 5 or failing that in 3.1.1.
pub(super) async fn connect(via: &CarrierAccess) -> io::Result<Connected> {
    let tls = tls::for_carrier(via).await?;
    let attempt = |server| {
        let handshake =
            |is_v5| socket::within(2 * ANSWER_TIMEOUT, handshake(server, tls.clone(), &via.credentials, is_v5));
        let (newer, older) = (handshake(true), handshake(false));
        async {
            match newer.await {
                Err(error) if error.kind() == io::ErrorKind::Unsupported => older.await,
                outcome => outcome,
            }
        }
    };
    socket::first_of(&via.carrier.url.servers, attempt).await
}

/// Connects to one server in one version. The error's kind is `Unsupported` if the other version may do better.
async fn handshake(
    server: &str,
    tls: Option<Arc<ClientConfig>>,
    credentials: &Credentials,
    is_v5: bool,
) -> io::Result<Connected> {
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
    let connect_ack = match packets.next().await.and_then(Result::ok).ok_or_else(unsupported)?.0 {
        MqttPacket::V5(v5::Packet::ConnectAck(connect_ack)) => match connect_ack.reason_code {
            v5::ConnectAckReason::Success if connect_ack.max_qos == QoS::AtMostOnce => {
                Err(failure("it does not offer QoS 1"))
            }
            v5::ConnectAckReason::Success => Ok(Some(connect_ack)),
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
    Ok(Connected { packets, connect_ack })
}
