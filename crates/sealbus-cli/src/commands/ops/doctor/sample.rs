//! Reading a little of a stream, to see what comes.

use std::mem::discriminant;
use std::time::Duration;

use sealbus::{Client, Delivery, Error, Notice, StartAt, SubscribeOptions};
use sealbus_model::{Diagnosis, Filter, ParsedEvent, Scope, Time};
use sealbus_proto::subscribe::SILENCE;
use sealbus_proto::wire::snapshot::StreamInfo;
use tokio::time::{Instant, timeout_at};

const RECENT: Duration = Duration::from_secs(900);
/// How long to read, which is enough for a subscription to say that it is waiting for a key.
const TIME_LIMIT: Duration = Duration::from_secs(7);

/// What came of reading a stream for a short time.
pub(super) struct Sample {
    pub(super) events: u64,
    /// How many of the events match the member's own filter.
    pub(super) matches: u64,
    /// The diagnosis of the member's own filter.
    pub(super) filter: Diagnosis,
    /// The diagnosis of other members' grants.
    pub(super) grants: Diagnosis,
    /// The first notice of each kind.
    pub(super) notices: Vec<Notice>,
}

impl Sample {
    /// Reads the recent events, or if none of those match, all that are retained.
    pub(super) async fn take(
        client: &Client,
        name: &str,
        stream: &StreamInfo,
        filter: Option<&Filter>,
        grants: &[Scope],
    ) -> Result<Self, Error> {
        if stream.retention.time.is_zero() {
            return Self::read(client, name, SubscribeOptions::default(), filter, grants).await;
        }
        let from = |start| SubscribeOptions::default().start_at(start).stop_at_end();
        let recent = Self::read(
            client,
            name,
            from(StartAt::Time(client.internal_agent().clock().now() - RECENT)),
            filter,
            grants,
        )
        .await?;
        if recent.matches > 0 || recent.is_stalled() {
            return Ok(recent);
        }
        Self::read(client, name, from(StartAt::Beginning), filter, grants).await
    }

    async fn read(
        client: &Client,
        name: &str,
        options: SubscribeOptions,
        filter: Option<&Filter>,
        grants: &[Scope],
    ) -> Result<Self, Error> {
        let mut subscription = client.subscribe(name, options).await?;
        let (own, grants) = (Diagnosis::new([]), Diagnosis::new(grants));
        let mut sample = Self { events: 0, matches: 0, filter: own, grants, notices: Vec::new() };
        filter.into_iter().for_each(|filter| sample.filter.watch(filter));
        let deadline = Instant::now() + TIME_LIMIT;
        while !sample.is_stalled() && Instant::now() < deadline {
            match timeout_at(deadline, subscription.recv()).await {
                Ok(Ok(Some(delivery))) => sample.add(delivery, filter, client.internal_agent().clock().now()),
                Ok(Ok(None)) => return Ok(sample),
                Ok(Err(error)) => return Err(error),
                Err(_) => subscription.check_connection()?,
            }
        }
        Ok(sample)
    }

    fn add(&mut self, delivery: Delivery, filter: Option<&Filter>, now: Time) {
        match delivery {
            Delivery::Event(received) => {
                self.events += 1;
                self.matches += u64::from(filter.is_none_or(|filter| filter.matches(&received.event)));
                let parsed = ParsedEvent::new(&received.event);
                [&mut self.filter, &mut self.grants].into_iter().for_each(|diagnosis| diagnosis.observe(&parsed));
            }
            // At the log's end, every run that is still going lacks its signed end.
            Delivery::Notice(Notice::PublisherSilent { last_heard: Some(heard), .. }) if now < heard + SILENCE => {}
            Delivery::Notice(notice)
                if self.notices.iter().any(|known| discriminant(known) == discriminant(&notice)) => {}
            Delivery::Notice(notice) => self.notices.push(notice),
        }
    }

    fn is_stalled(&self) -> bool {
        matches!(self.notices.last(), Some(Notice::AwaitingAuthority { .. }))
    }
}
