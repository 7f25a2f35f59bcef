//! MQTT over TLS, through two gateways and a relay, and through Mosquitto alone. Both get the same two clients.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{FutureExt, SinkExt, StreamExt};
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v3::{Codec, Connect, Packet};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::codec::Framed;

use crate::load;
use crate::outside::mosquitto;
use crate::process::{Server, tls_connector, write_certificate};
use crate::report::summarise;
use crate::round::{EVENT_BYTES, bounded};
use crate::sealed::{Deployment, STREAM};

const MESSAGES: u64 = 500 * STEP;
/// How many messages the publisher may be ahead of the subscriber. The limit spares any server from dropping some.
const WINDOW: u64 = 16 * STEP;
const STEP: u64 = 1024;
const TOPIC: &str = "plant/7/load";

/// An MQTT connection over TLS.
type Client = Framed<TlsStream<TcpStream>, Codec>;

pub async fn measure(binary: &Path, rounds: u8) -> Result<bool> {
    let deployment = Deployment::start(binary, "")?;
    let folder = deployment.homes.folder();
    write_certificate(folder)?;
    let gateway = |home| {
        let arguments = format!("gateway mqtt {STREAM} --listen 127.0.0.1:0 --cert cert.pem --key key.pem");
        Server::start(&mut deployment.homes.command(home, &arguments), "listening on ")
    };
    let ((_near, near), (_far, far), (_mosquitto, alone)) =
        (gateway("publisher")?, gateway("subscriber")?, mosquitto(folder)?);
    let tls = tls_connector(folder)?;

    let mut is_met = true;
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            ours.push(bounded(round(&tls, &near, &far, qos)).await?);
            theirs.push(bounded(round(&tls, &alone, &alone, qos)).await?);
        }
        println!("MQTT messages delivered per second at QoS {}, {rounds} rounds of {MESSAGES}:", qos.value());
        let ratio = summarise("two gateways and a relay", ours) / summarise("Mosquitto", theirs);
        println!("  ratio of medians: {ratio:.2} (target: at least 1)");
        is_met &= ratio >= 1.0;
    }
    Ok(is_met)
}

async fn connect(tls: &TlsConnector, address: &str, name: &str) -> Result<Client> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let mut client =
        Framed::with_capacity(tls.connect(Ipv4Addr::LOCALHOST.into(), socket).await?, Codec::default(), 64 << 10);
    client
        .send(Connect { client_id: name.into(), clean_session: true, keep_alive: 600, ..Default::default() }.into())
        .await?;
    ensure!(matches!(client.next().await, Some(Ok((Packet::ConnectAck(_), _)))), "{address} sent no CONNACK");
    Ok(client)
}

/// Returns messages a second, timed from the first publish until every message has been delivered, and acknowledged if
/// its QoS asks for that.
async fn round(tls: &TlsConnector, near: &str, far: &str, qos: QoS) -> Result<f64> {
    let (publisher, mut subscriber) = (connect(tls, near, "sender").await?, connect(tls, far, "receiver").await?);
    subscriber.send(Packet::Subscribe { packet_id: NonZeroU16::MIN, topic_filters: vec![(TOPIC.into(), qos)] }).await?;
    subscriber.next().await.context("no SUBACK")??;
    let (credit, started) = (Arc::new(Semaphore::new((WINDOW / STEP) as usize)), Instant::now());
    let sending = tokio::spawn(send(publisher, qos, credit.clone()));
    let receiving = tokio::spawn(receive(subscriber, credit));
    tokio::try_join!(async { sending.await? }, async { receiving.await? })?;
    Ok(MESSAGES as f64 / started.elapsed().as_secs_f64())
}

/// Returns the client, since closing it could lose what the server has yet to read.
async fn send(client: Client, qos: QoS, credit: Arc<Semaphore>) -> Result<impl Sized> {
    let ((mut sink, mut answers), is_acknowledged) = (client.split(), qos != QoS::AtMostOnce);
    let free_ids = Semaphore::new((WINDOW / STEP) as usize);
    let publishing = async {
        for step in 0..MESSAGES / STEP {
            credit.acquire().await?.forget();
            if is_acknowledged {
                free_ids.acquire().await?.forget();
            }
            for number in step * STEP..(step + 1) * STEP {
                let packet_id = NonZeroU16::new((number % WINDOW) as u16 + 1).filter(|_| is_acknowledged);
                let (topic, payload) = (TOPIC.into(), load::event(number, EVENT_BYTES));
                let publish = Publish { dup: false, retain: false, qos, topic, packet_id, payload, properties: None };
                sink.feed(Packet::Publish(publish.into())).await?;
            }
            sink.flush().await?;
        }
        Ok(())
    };
    let counting = async {
        for count in (1..=MESSAGES).take_while(|_| is_acknowledged) {
            ensure!(matches!(answers.next().await, Some(Ok((Packet::PublishAck { .. }, _)))), "a PUBACK is missing");
            if count % STEP == 0 {
                free_ids.add_permits(1);
            }
        }
        Ok(())
    };
    tokio::try_join!(publishing, counting)?;
    Ok((sink, answers))
}

async fn receive(mut client: Client, credit: Arc<Semaphore>) -> Result<()> {
    for number in 0..MESSAGES {
        let packet = match tokio::task::unconstrained(client.next()).now_or_never() {
            Some(packet) => packet,
            None => {
                client.flush().await?;
                client.next().await
            }
        };
        let Some(Ok((Packet::Publish(publish), _))) = packet else {
            bail!("expected message {number}, got {packet:?}")
        };
        load::check(number, EVENT_BYTES, &publish.payload)?;
        if let Some(packet_id) = publish.packet_id {
            client.feed(Packet::PublishAck { packet_id }).await?;
        }
        if number % STEP == STEP - 1 {
            credit.add_permits(1);
        }
    }
    Ok(())
}
