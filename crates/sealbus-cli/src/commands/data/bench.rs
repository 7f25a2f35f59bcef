//! `bench`: made-up events from one member, through its deployment and back to it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use sealbus::{Client, ClientOptions, Delivery, Event, Publisher, RunId, SubscribeOptions, Subscription};
use sealbus_model::describe_duration;
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_net::blocking;
use sealbus_node::Home;
use sealbus_program::StopSignal;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::args::Bench;
use crate::failure::{Exit, Failure};
use crate::report;

const NAME_PREFIX: &str = "bench";
const MIN_EVENT_BYTES: u64 = 16;
const LONGEST_TIME: Duration = Duration::from_secs(60);
/// The share of the asked rate below which latency means little.
const KEEPING_UP: f64 = 0.9;
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many steps the publisher may be ahead of the subscriber, so that a stream with no log does not overflow.
const WINDOW_STEPS: usize = 8;
const STEP_BYTES: usize = 512 << 10;
/// What an event takes in a batch beside its content.
const EVENT_OVERHEAD_BYTES: usize = 16;

pub(crate) async fn run(home: &Home, flags: Bench) -> Result<(), Failure> {
    if !flags.stream.starts_with(NAME_PREFIX) {
        let cause = format!("made-up events would reach the subscribers of {}, and could fill its log", flags.stream);
        return Err(
            Failure::new(Exit::BadInput, cause).help("add a stream like it, with a name that begins with `bench`")
        );
    }
    if !(MIN_EVENT_BYTES..=MAX_EVENT_BYTES as u64).contains(&flags.size) {
        return Err(Failure::new(Exit::BadInput, "--size is from 16 bytes to 1MiB"));
    } else if flags.time > LONGEST_TIME {
        return Err(Failure::new(Exit::BadInput, "--time is from 1s to 1m"));
    }
    let (client, mut stop) =
        (Client::internal_open(home.clone(), ClientOptions::default()).await?, StopSignal::listen()?);
    let Measurement { mut delays, elapsed, .. } = measure(&client, &flags, Some(flags.rate), &mut stop).await?;
    let reached = (delays.len() as f64 / elapsed.as_secs_f64()).round();
    if reached < f64::from(flags.rate) * KEEPING_UP {
        say!("warning: only {reached} events a second passed, so the latency is mostly time in a queue; lower --rate");
    }
    let Measurement { events, elapsed, .. } = measure(&client, &flags, None, &mut stop).await?;
    delays.sort_unstable();
    let [median, p99, worst] =
        [50, 99, 100].map(|percent| delays[(delays.len() - 1) * percent / 100].as_micros() as u64);
    let per_second = (events as f64 / elapsed.as_secs_f64()).round();
    let text = format!(
        "latency of {} events, at {} a second: median {median} µs, 99th percentile {p99} µs, worst {worst} µs\n\
         throughput: {per_second} events a second, {:.1} MB a second\n",
        delays.len(),
        flags.rate,
        per_second * flags.size as f64 / 1e6,
    );
    let json = json!({
        "stream": flags.stream, "event_bytes": flags.size,
        "latency": { "rate": flags.rate, "events": delays.len(), "median_us": median, "p99_us": p99, "worst_us": worst },
        "throughput": { "events": events, "seconds": elapsed.as_secs_f64(), "events_per_second": per_second as u64 },
    });
    say!("if the stream has a log, these events stay in it until they expire");
    report::print(flags.json.json, &json, &text)
}

/// The result of one trial.
struct Measurement {
    events: u64,
    elapsed: Duration,
    /// Each event's latency, from when it was due, so that a stall counts against all that it holds up.
    delays: Vec<Duration>,
}

/// The state that the publisher and the subscriber of one measurement share.
struct Trial {
    start: Instant,
    time: Duration,
    /// Events a second, or `None` to publish as fast as possible.
    rate: Option<u32>,
    /// The bytes that follow each event's number.
    filler: Vec<u8>,
    /// The events that one permit of `credit` allows.
    step: u64,
    credit: Semaphore,
    /// The number of events in the trial. It is `u64::MAX` until the last is about to be published.
    total: AtomicU64,
}

async fn measure(
    client: &Client,
    flags: &Bench,
    rate: Option<u32>,
    stop: &mut StopSignal,
) -> Result<Measurement, Failure> {
    let subscription = client.subscribe(&flags.stream, SubscribeOptions::default()).await?;
    let (publisher, size) = (client.publisher(&flags.stream).await?, flags.size as usize);
    let what = if rate.is_some() { "latency" } else { "throughput" };
    say!("measuring {what} on {} for {}, with events of {size} bytes", flags.stream, describe_duration(flags.time));
    let trial = Arc::new(Trial {
        start: Instant::now(),
        time: flags.time,
        rate,
        filler: (size_of::<u64>()..size).map(|place| place as u8).collect(),
        step: STEP_BYTES.div_ceil(size + EVENT_OVERHEAD_BYTES) as u64,
        credit: Semaphore::new(WINDOW_STEPS),
        total: AtomicU64::new(u64::MAX),
    });
    let mut receiving = tokio::spawn(trial.clone().receive(subscription, publisher.run()));
    // Tokio's timers are too coarse to pace by, so the publisher has a thread to sleep on.
    let (sending, runtime) = (trial.clone().send(publisher), Handle::current());
    let mut sending = std::pin::pin!(blocking(move || runtime.block_on(sending)).fuse());
    let outcome = tokio::select! {
        received = &mut receiving => received.expect("receiving does not panic"),
        Err(failure) = &mut sending => Err(failure),
        () = stop.requested() => Err(Failure::new(Exit::Other, "stopped before the end of the measurement")),
    };
    // However it went, the run gets its signed end.
    receiving.abort();
    trial.credit.close();
    let finished = if sending.is_terminated() { Ok(()) } else { sending.await };
    outcome.and_then(|measured| finished.map(|()| measured))
}

impl Trial {
    fn due(&self, number: u64) -> Option<Duration> {
        self.rate.map(|rate| Duration::from_nanos(number * 1_000_000_000 / u64::from(rate)))
    }

    async fn send(self: Arc<Self>, publisher: Publisher) -> Result<(), Failure> {
        for number in (0_u64..).take_while(|_| !self.credit.is_closed()) {
            let (due, begins_step) = (self.due(number), number.is_multiple_of(self.step));
            if begins_step {
                let Ok(credit) = self.credit.acquire().await else { break };
                credit.forget();
            }
            due.inspect(|due| std::thread::sleep(due.saturating_sub(self.start.elapsed())));
            let is_last = (begins_step || due.is_some()) && self.start.elapsed() >= self.time;
            if is_last {
                self.total.store(number + 1, Relaxed);
            }
            let event = Event::opaque([&number.to_be_bytes(), &self.filler[..]].concat());
            publisher.publish(event.map_err(|error| Failure::new(Exit::BadInput, error))?).await?;
            if is_last {
                break;
            }
        }
        Ok(publisher.finish().await.map(drop)?)
    }

    async fn receive(self: Arc<Self>, mut subscription: Subscription, run: RunId) -> Result<Measurement, Failure> {
        let (mut events, mut delays, mut waiting) = (0, Vec::new(), None);
        while events < self.total.load(Relaxed) {
            let next = match subscription.recv().now_or_never() {
                Some(next) => next,
                None => {
                    let deadline = *waiting.get_or_insert_with(|| Instant::now() + RECEIVE_TIMEOUT);
                    tokio::time::timeout_at(deadline.into(), subscription.recv())
                        .await
                        .map_err(|_| silence(&subscription))?
                }
            };
            match next? {
                Some(Delivery::Event(received)) if received.run == run => {
                    if received.event.content().split_first_chunk() != Some((&events.to_be_bytes(), &self.filler)) {
                        return Err(Failure::new(
                            Exit::Incomplete,
                            format!("event {events} did not come back as it was sent"),
                        )
                        .help("measure a stream with no filter in its stack, and a grant with no limit"));
                    }
                    delays.extend(self.due(events).map(|due| self.start.elapsed().saturating_sub(due)));
                    (events, waiting) = (events + 1, None);
                    if events.is_multiple_of(self.step) {
                        self.credit.add_permits(1);
                    }
                }
                Some(Delivery::Notice(notice)) if notice.is_loss() => {
                    return Err(Failure::new(Exit::Incomplete, notice));
                }
                Some(_) => {}
                None => return Err(silence(&subscription)),
            }
        }
        Ok(Measurement { events, elapsed: self.start.elapsed(), delays })
    }
}

fn silence(subscription: &Subscription) -> Failure {
    subscription.check_connection().map_or_else(Failure::from, |()| {
        Failure::new(Exit::Incomplete, "no event has come back for 10s")
            .help("the member's grant to subscribe must have no --where, --fields or --rate")
    })
}
