//! From the hub to the stream. Publishing runs ahead, and one wait for the relay answers all that came before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rmqtt_codec::v5::PublishAckReason as Verdict;
use sealbus::{Error, Event, EventError, Publisher};
use sealbus_model::event::has_fields;
use sealbus_net::system_time;
use tokio::sync::mpsc;

use super::hub::{Outgoing, Receipt};
use super::message::looks_like_json;
use super::{GRANT_RETRY_INTERVAL, Shared};
use crate::{concerns_one_event, patiently};

/// Rounds of publishing whose clients have not been answered.
const MAX_ROUNDS: usize = 64;

struct Round {
    number: u64,
    verdicts: Vec<(Receipt, Verdict)>,
}

/// Until the hub is shut down and all that it took is acknowledged.
pub(super) async fn run(publisher: Option<Publisher>, shared: Arc<Shared>) -> Result<(), Error> {
    let publisher = match publisher {
        Some(publisher) => publisher,
        None if let Some(publisher) = refuse_until_granted(&shared).await => publisher,
        None => return Ok(()),
    };
    shared.hub.lock().may_publish = true;
    let ((rounds, unanswered), current) = (mpsc::channel(MAX_ROUNDS), AtomicU64::new(0));
    tokio::select! {
        outcome = async {
            tokio::try_join!(publish(&publisher, rounds, &current, &shared), answer(&publisher, unanswered, &current, &shared))
        } => outcome?,
        expiry = publisher.lapsed() => return Err(expiry),
    };
    publisher.finish().await.map(drop)
}

async fn next_round(shared: &Shared) -> Option<Vec<Outgoing>> {
    let has_work = shared.hub.lock().has_uplink_work.clone();
    loop {
        let taken = shared.hub.lock().take_uplink()?;
        shared.has_uplink_room.notify_waiters();
        if !taken.is_empty() {
            return Some(taken);
        }
        has_work.notified().await;
    }
}

async fn refuse_until_granted(shared: &Shared) -> Option<Publisher> {
    let refuse = async {
        while let Some(round) = next_round(shared).await {
            let (mut hub, now) = (shared.hub.lock(), system_time());
            shared.warnings.warn(
                now,
                format_args!("refused a message: {} may not publish on {}", shared.client.name(), shared.stream),
            );
            round
                .iter()
                .filter_map(|one| one.receipt)
                .for_each(|receipt| hub.confirm(receipt, Verdict::NotAuthorized, now));
        }
    };
    let ask = async {
        loop {
            tokio::time::sleep(GRANT_RETRY_INTERVAL).await;
            if let Ok(publisher) = shared.client.publisher(&shared.stream).await {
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

async fn publish(
    publisher: &Publisher,
    rounds: mpsc::Sender<Round>,
    current: &AtomicU64,
    shared: &Shared,
) -> Result<(), Error> {
    while let Some(round) = next_round(shared).await {
        let (number, mut verdicts) = (current.fetch_add(1, Relaxed) + 1, Vec::new());
        for Outgoing { event, receipt } in round {
            let verdict = match event {
                Ok(Some(event)) => offer(publisher, event, shared).await?,
                Ok(None) => Verdict::Success,
                Err(verdict) => verdict,
            };
            let awaited = receipt.filter(|receipt| verdict != Verdict::Success || receipt.awaits_success());
            verdicts.extend(awaited.map(|receipt| (receipt, verdict)));
        }
        if !verdicts.is_empty() {
            let _ = rounds.send(Round { number, verdicts }).await;
        }
    }
    Ok(())
}

async fn offer(publisher: &Publisher, event: Event, shared: &Shared) -> Result<Verdict, Error> {
    if !has_fields(&event) && looks_like_json(event.content()) {
        let (topic, text) =
            (event.topic().unwrap_or_default(), "so readers with a filter or a field list will not get it");
        let cause = match Event::json(event.content().clone()) {
            Err(EventError::RepeatedField(_)) => "repeats a name",
            _ if str::from_utf8(event.content()).is_err() => "is not UTF-8",
            _ => "is malformed or too deep",
        };
        shared.warnings.warn(system_time(), format_args!("the JSON of a message on {topic:?} {cause}, {text}"));
    }
    match patiently(|| publisher.publish(event.clone())).await {
        Ok(()) => Ok(Verdict::Success),
        Err(error) if concerns_one_event(&error) => {
            shared.warnings.warn(system_time(), format_args!("refused a message: {error}"));
            let is_denied = matches!(error, Error::OutsideGrant { .. });
            Ok(if is_denied { Verdict::NotAuthorized } else { Verdict::ImplementationSpecificError })
        }
        Err(error) => Err(error),
    }
}

async fn answer(
    publisher: &Publisher,
    mut unanswered: mpsc::Receiver<Round>,
    current: &AtomicU64,
    shared: &Shared,
) -> Result<(), Error> {
    let (mut rounds, mut last_doubtful) = (Vec::new(), 0);
    while unanswered.recv_many(&mut rounds, MAX_ROUNDS).await > 0 {
        match patiently(|| publisher.flush()).await {
            // It is said once, and the lost events may be any that were published so far.
            Err(error @ Error::ModuleFailed { .. }) => {
                tracing::warn!("{error}");
                last_doubtful = current.load(Relaxed);
            }
            outcome => outcome?,
        }
        let (mut hub, now) = (shared.hub.lock(), system_time());
        for Round { number, verdicts } in rounds.drain(..) {
            for (receipt, verdict) in verdicts {
                let is_doubtful = verdict == Verdict::Success && number <= last_doubtful;
                hub.confirm(receipt, if is_doubtful { Verdict::UnspecifiedError } else { verdict }, now);
            }
        }
    }
    Ok(())
}
