//! Core NATS, which keeps nothing and acknowledges nothing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures_util::StreamExt;
use parking_lot::Mutex;
use sealbus_net::{OwnedTask, socket};
use sealbus_proto::carrier::CarrierMessage;

use super::connection::{Connection, LOST, connect};
use crate::context::StreamContext;
use crate::health::failure;
use crate::inbox::{CarrierInfo, Inbox, PubSubClient};

/// A connection to core NATS, with a task for each subscription.
struct CoreClient {
    client: Connection,
    inbox: Arc<Inbox>,
    readers: Mutex<Vec<OwnedTask>>,
}

/// Connects to core NATS. Messages on the topics that are then subscribed to go to `inbox`.
pub(crate) async fn open_client(context: &StreamContext, inbox: Arc<Inbox>) -> io::Result<Box<dyn PubSubClient>> {
    Ok(Box::new(CoreClient { client: connect(context, &inbox.health).await?, inbox, readers: Mutex::default() }))
}

#[async_trait]
impl PubSubClient for CoreClient {
    fn info(&self) -> CarrierInfo {
        let mut info = self.client.server_info();
        info.connect_urls.retain(|server| socket::split_address(server).is_some());
        info.connect_urls.sort();
        CarrierInfo {
            max_message_bytes: info.max_payload.try_into().ok(),
            cluster: info.connect_urls,
            refuses_retained: false,
        }
    }

    async fn subscribe(&self, filter: String) -> io::Result<()> {
        let (mut messages, inbox) = (self.client.subscribe(filter).await.map_err(failure)?, self.inbox.clone());
        let (statistics, taken) = (self.client.statistics(), self.client.taken.clone());
        self.readers.lock().push(OwnedTask::spawn(async move {
            while let Some(message) = messages.next().await {
                // An echo on a later connection says nothing of what was sent on this one.
                if statistics.connects.load(Relaxed) > 1 {
                    break;
                }
                taken.store(statistics.in_bytes.load(Relaxed), Relaxed);
                inbox.offer(&message.subject, &message.payload);
            }
            inbox.health.fail(LOST);
        }));
        Ok(())
    }

    async fn publish(&self, messages: Vec<CarrierMessage>) -> io::Result<bool> {
        for CarrierMessage { topic, payload, .. } in messages {
            self.client.publish(topic, payload).await.map_err(failure)?;
        }
        Ok(false)
    }
}
