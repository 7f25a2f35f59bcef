//! Mosquitto, through rumqttc: MQTT 3.1.1 at QoS 0, over TLS.

use anyhow::{Context, Result};
use bytes::Bytes;
use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS, Transport};

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};

const TOPIC: &str = "load";
const MAX_PACKET_BYTES: usize = 1 << 20;
const QUEUED_REQUESTS: usize = 4096;

pub async fn round(address: &str, work: Workload) -> Result<Outcome> {
    let mut receivers = Vec::new();
    for number in 0..work.subscribers {
        let (client, mut events) = connect(address, &format!("subscriber-{number}")).await?;
        client.subscribe(TOPIC, QoS::AtMostOnce).await?;
        while !matches!(events.poll().await?, Event::Incoming(Packet::SubAck(_))) {}
        receivers.push((client, events));
    }
    let (publisher, mut events) = connect(address, "publisher").await?;
    tokio::spawn(async move { while events.poll().await.is_ok() {} });
    Ok(drive::run(work, publisher, receivers).await?.0)
}

async fn connect(address: &str, name: &str) -> Result<(AsyncClient, EventLoop)> {
    let (host, port) = address.rsplit_once(':').context("the address has no port")?;
    let mut options = MqttOptions::new(name, host, port.parse()?);
    options.set_transport(Transport::tls(std::fs::read("cert.pem")?, None, None));
    options.set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES);
    let (client, mut events) = AsyncClient::new(options, QUEUED_REQUESTS);
    events.network_options.set_tcp_nodelay(true);
    while !matches!(events.poll().await?, Event::Incoming(Packet::ConnAck(_))) {}
    Ok((client, events))
}

impl EventSender for AsyncClient {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        Ok(self.publish_bytes(TOPIC, QoS::AtMostOnce, false, event).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl EventReceiver for (AsyncClient, EventLoop) {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        loop {
            if let Event::Incoming(Packet::Publish(message)) = self.1.poll().await? {
                return check(&message.payload);
            }
        }
    }
}
