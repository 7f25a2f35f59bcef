//! Publishers' policies in JetStream. They have a stream of their own, which keeps the last for each publisher and
//! expires nothing.

use std::io;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::LastRawMessageErrorKind;
use bytes::Bytes;
use futures_util::StreamExt;
use sealbus_model::NodeId;
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::{CarrierMessage, Topic};
use tokio::sync::watch;

use super::log::Log;
use super::setup::make_policy_log;
use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, failure};

impl Log {
    /// Stores policies, after making their stream if it is missing.
    pub(crate) async fn post_policies(&self, context: &StreamContext, messages: Vec<CarrierMessage>) -> io::Result<()> {
        make_policy_log(&self.api, context).await?;
        for message in messages {
            self.append(message).await?;
        }
        Ok(())
    }

    /// Returns the publisher's stored policy, if there is one, and a task that passes each later one to `later`.
    pub(crate) async fn follow_policy(
        &self,
        context: &StreamContext,
        publisher: NodeId,
        later: watch::Sender<Option<Bytes>>,
    ) -> io::Result<(Option<Bytes>, OwnedTask)> {
        let subject = context.wrapping.name(Topic::Policy(Some(publisher)));
        let mut messages = self.api.client.subscribe(subject.clone()).await.map_err(failure)?;
        let fetching = async {
            let stream = self.api.jetstream.get_stream_no_info(context.policy_log_name()).await.map_err(failure)?;
            stream.get_last_raw_message_by_subject(&subject).await.map(Some).or_else(|error| match error.kind() {
                LastRawMessageErrorKind::NoMessageFound => Ok(None),
                LastRawMessageErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                    Ok(None)
                }
                _ => Err(failure(error)),
            })
        };
        let stored = self.api.bounded(ANSWER_TIMEOUT, fetching).await?;
        let (stored, context) =
            (stored.and_then(|message| context.unpack(&subject, &message.payload).pop()), context.clone());
        let following = async move {
            while let Some(message) = messages.next().await {
                context
                    .unpack(&subject, &message.payload)
                    .into_iter()
                    .for_each(|part| _ = later.send_replace(Some(part)));
            }
        };
        Ok((stored, OwnedTask::spawn(following)))
    }
}
