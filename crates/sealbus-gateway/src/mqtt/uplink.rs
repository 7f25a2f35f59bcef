//! The uplink: the task that publishes clients' messages on the stream, and then has the hub acknowledge them.
//!
//! Publishing runs ahead of acknowledgement, and one flush confirms everything that was published before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rmqtt_codec::v5::PublishAckReason;
use sealbus::{Error, Event, EventError, Publisher};
use sealbus_model::event::has_fields;
use tokio::sync::mpsc;

use super::context::{GRANT_RETRY_INTERVAL, GatewayContext};
use super::hub::{AckTarget, UplinkMessage};
use super::message::looks_like_json;
use crate::error::{concerns_one_event, retry_while_unreachable};

/// The most rounds that may wait for a flush.
const MAX_ROUNDS: usize = 64;

/// The outcomes of the messages that were taken from the hub together, which their clients are told after a flush.
struct PublishRound {
    number: u64,
    verdicts: Vec<(AckTarget, PublishAckReason)>,
}

/// Runs until the hub is shut down and all that it took is acknowledged. `publisher` is `None` if the member has no
/// grant to publish yet.
pub(super) async fn run(publisher: Option<Publisher>, context: Arc<GatewayContext>) -> Result<(), Error> {
    let publisher = match publisher {
        Some(publisher) => publisher,
        None if let Some(publisher) = refuse_until_granted(&context).await => publisher,
        None => return Ok(()),
    };
    context.hub.lock().may_publish = true;
    let ((rounds, unacknowledged), current) = (mpsc::channel(MAX_ROUNDS), AtomicU64::new(0));
    tokio::select! {
        outcome = async {
            tokio::try_join!(publish(&publisher, rounds, &current, &context), acknowledge(&publisher, unacknowledged, &current, &context))
        } => outcome?,
        expiry = publisher.lapsed() => return Err(expiry),
    };
    publisher.finish().await.map(drop)
}

/// Waits for messages from the hub. Returns `None` once it is shut down and has no more.
async fn next_round(context: &GatewayContext) -> Option<Vec<UplinkMessage>> {
    let has_work = context.hub.lock().has_uplink_work.clone();
    loop {
        let taken = context.hub.lock().take_uplink()?;
        context.has_uplink_room.notify_waiters();
        if !taken.is_empty() {
            return Some(taken);
        }
        has_work.notified().await;
    }
}

/// Refuses every message until the member gets a grant to publish. Returns `None` if the hub shuts down first.
async fn refuse_until_granted(context: &GatewayContext) -> Option<Publisher> {
    let refuse = async {
        while let Some(round) = next_round(context).await {
            let (mut hub, now) = (context.hub.lock(), context.now());
            for UplinkMessage { event, ack_target } in round {
                let verdict = match event {
                    Ok(None) => PublishAckReason::Success,
                    _ => {
                        let (member, stream) = (context.client.name(), &context.stream);
                        context
                            .warnings
                            .warn(now, format_args!("refused a message: {member} may not publish on {stream}"));
                        PublishAckReason::NotAuthorized
                    }
                };
                ack_target.into_iter().for_each(|ack_target| hub.confirm(ack_target, verdict, now));
            }
        }
    };
    let ask = async {
        loop {
            tokio::time::sleep(GRANT_RETRY_INTERVAL).await;
            if let Ok(publisher) = context.client.publisher(&context.stream).await {
                tracing::info!("clients may now publish");
                return publisher;
            }
        }
    };
    tokio::select! {
        () = refuse => None,
        publisher = ask => Some(publisher),
    }
}

/// Publishes round after round, and keeps the newest round's number in `current`.
async fn publish(
    publisher: &Publisher,
    rounds: mpsc::Sender<PublishRound>,
    current: &AtomicU64,
    context: &GatewayContext,
) -> Result<(), Error> {
    while let Some(round) = next_round(context).await {
        let (number, mut verdicts) = (current.fetch_add(1, Relaxed) + 1, Vec::new());
        for UplinkMessage { event, ack_target } in round {
            let verdict = match event {
                Ok(Some(event)) => publish_event(publisher, event, context).await?,
                Ok(None) => PublishAckReason::Success,
                Err(verdict) => verdict,
            };
            let awaited =
                ack_target.filter(|ack_target| verdict != PublishAckReason::Success || ack_target.awaits_success());
            verdicts.extend(awaited.map(|ack_target| (ack_target, verdict)));
        }
        if !verdicts.is_empty() {
            let _ = rounds.send(PublishRound { number, verdicts }).await;
        }
    }
    Ok(())
}

async fn publish_event(
    publisher: &Publisher,
    event: Event,
    context: &GatewayContext,
) -> Result<PublishAckReason, Error> {
    if !has_fields(&event) && looks_like_json(event.content()) {
        let (topic, text) =
            (event.topic().unwrap_or_default(), "so readers with a filter or a field list will not get it");
        let cause = match Event::json(event.content().clone()) {
            Err(EventError::RepeatedField(_)) => "repeats a name",
            _ if str::from_utf8(event.content()).is_err() => "is not UTF-8",
            _ => "is malformed or too deep",
        };
        context.warnings.warn(context.now(), format_args!("the JSON of a message on {topic:?} {cause}, {text}"));
    }
    match retry_while_unreachable(|| publisher.publish(event.clone())).await {
        Ok(()) => Ok(PublishAckReason::Success),
        Err(error) if concerns_one_event(&error) => {
            context.warnings.warn(context.now(), format_args!("refused a message: {error}"));
            let is_denied = matches!(error, Error::OutsideGrant { .. });
            Ok(if is_denied { PublishAckReason::NotAuthorized } else { PublishAckReason::ImplementationSpecificError })
        }
        Err(error) => Err(error),
    }
}

/// Flushes the publisher, and gives the hub the outcomes of the rounds that the flush covers.
async fn acknowledge(
    publisher: &Publisher,
    mut unacknowledged: mpsc::Receiver<PublishRound>,
    current: &AtomicU64,
    context: &GatewayContext,
) -> Result<(), Error> {
    let (mut rounds, mut last_uncertain) = (Vec::new(), 0);
    while unacknowledged.recv_many(&mut rounds, MAX_ROUNDS).await > 0 {
        match retry_while_unreachable(|| publisher.flush()).await {
            // A loss is reported only once, and the lost events may be any that were published so far.
            Err(error) if matches!(error, Error::ModuleFailed { .. }) || concerns_one_event(&error) => {
                tracing::warn!("{error}");
                last_uncertain = current.load(Relaxed);
            }
            outcome => outcome?,
        }
        let (mut hub, now) = (context.hub.lock(), context.now());
        for PublishRound { number, verdicts } in rounds.drain(..) {
            for (ack_target, verdict) in verdicts {
                let is_uncertain = verdict == PublishAckReason::Success && number <= last_uncertain;
                hub.confirm(ack_target, if is_uncertain { PublishAckReason::UnspecifiedError } else { verdict }, now);
            }
        }
    }
    Ok(())
}
