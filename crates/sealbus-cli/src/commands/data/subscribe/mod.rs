//! `sub`: prints a stream's events.

mod committer;

use std::io::{self, Write};
use std::time::Duration;

use committer::Committer;
use futures_util::FutureExt;
use sealbus::{Client, ClientOptions, Delivery, Notice, StartAt, SubscribeOptions, Subscription};
use sealbus_formats::{EventOrigin, EventWriter, OutputFormat, WriteError};
use sealbus_net::sys::reader_gone;
use sealbus_node::Home;
use sealbus_program::StopSignal;
use tokio::time::Instant;

use crate::args::{self, Subscribe};
use crate::failure::{Exit, Failure};
use crate::report::counted;
use crate::terminal::print_events;
use crate::values;

const OUTPUT_BYTES: u64 = 64 << 10;
/// A timer that fires this late shows that the process was not running.
const OVERSLEEP: Duration = Duration::from_millis(250);

pub(crate) async fn run(home: &Home, flags: Subscribe) -> Result<(), Failure> {
    if flags.meta && matches!(flags.format, args::OutputFormat::C37118) {
        return Err(Failure::new(Exit::BadInput, "a C37.118 frame has no place for --meta").help("use --format jsonl"));
    }
    let mut options = SubscribeOptions::default().start_at(flags.from);
    if let Some(filter) = values::filter(flags.filter.as_deref(), flags.topic.as_ref())? {
        options = options.filter(filter);
    }
    if let Some(name) = &flags.durable {
        options = options.durable(name);
    }
    if let Some(rate) = flags.rate {
        options = options.rate(rate);
    }
    if let Some(paths) = flags.paths {
        options = options.paths(paths);
    }
    if let Some(latency) = flags.max_latency {
        options = options.max_latency(latency);
    }
    if flags.no_follow {
        options = options.stop_at_end();
    }
    let subscription = flags
        .port
        .apply_to(Client::internal_open(home.clone(), ClientOptions::default()).await?)
        .subscribe(&flags.stream, options)
        .await?;
    let mut stop = StopSignal::listen()?;
    if subscription.has_earlier_events() && flags.from == StartAt::Now {
        say!("note: {} has earlier events that you may read; --from start shows them", flags.stream);
    }
    say!("ready: subscribed to {}", flags.stream);

    let writer = EventWriter::new(match flags.format {
        args::OutputFormat::Jsonl => OutputFormat::JsonLines,
        args::OutputFormat::Csv => OutputFormat::Csv,
        args::OutputFormat::Lines => OutputFormat::Lines,
        args::OutputFormat::C37118 => OutputFormat::C37118(flags.rate),
    });
    let (output, now) = (Vec::new(), Instant::now());
    let committer = flags.durable.is_some().then(Committer::start).transpose()?;
    let mut printer = Printer {
        flags,
        subscription,
        writer,
        output,
        events: 0,
        losses: 0,
        is_stalled: false,
        committer,
        last_event_at: now,
    };
    let outcome = printer.run(&mut stop).await;
    // After a failure to print, the last events must come again.
    let has_printed_all =
        !outcome.as_ref().is_err_and(|failure| matches!(failure.exit, Exit::BadInput | Exit::Quietly | Exit::Other));
    let flushed = printer.flush();
    if let Some(mut committer) = printer.committer.take() {
        if has_printed_all && flushed.is_ok() {
            committer.checkpoint(&printer.subscription);
        }
        committer.finish(&mut stop).await?;
    }
    flushed?;
    outcome?;
    match printer.losses + u64::from(printer.is_stalled) {
        0 => Ok(()),
        losses => Err(Failure::new(
            Exit::Incomplete,
            format!("finished, but events are missing: see the {} above", counted(losses, "notice")),
        )),
    }
}

/// The loop that writes a subscription's deliveries to standard output.
struct Printer {
    flags: Subscribe,
    subscription: Subscription,
    writer: EventWriter,
    output: Vec<u8>,
    events: u64,
    losses: u64,
    /// Whether the last delivery was a notice that a key has not come.
    is_stalled: bool,
    /// `None` unless the subscription is durable.
    committer: Option<Committer>,
    last_event_at: Instant,
}

impl Printer {
    async fn run(&mut self, stop: &mut StopSignal) -> Result<(), Failure> {
        let mut reader_gone = std::pin::pin!(reader_gone());
        while self.flags.count != Some(self.events) {
            // Output is held back only while more is ready at once.
            let limit = self.committer.as_ref().map_or(OUTPUT_BYTES, Committer::stride).min(OUTPUT_BYTES);
            let ready = if (self.output.len() as u64) < limit { self.subscription.recv().now_or_never() } else { None };
            let next = match ready {
                Some(next) => next,
                None => {
                    self.flush()?;
                    if let Some(committer) = self.committer.as_mut().filter(|one| one.wants_checkpoint()) {
                        committer.checkpoint(&self.subscription);
                    }
                    if self.committer.as_ref().is_some_and(Committer::has_failed) {
                        break;
                    }
                    let checkpoint_at = self.committer.as_ref().and_then(Committer::due_at);
                    let idle_at = self.flags.idle.and_then(|idle| self.last_event_at.checked_add(idle));
                    tokio::select! {
                        biased;
                        () = stop.requested() => break,
                        next = self.subscription.recv() => next,
                        () = sleep_until(checkpoint_at) => continue,
                        () = &mut reader_gone => return Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
                        () = sleep_until(idle_at) => if self.is_idle(idle_at)? { break } else { continue },
                    }
                }
            };
            let Some(delivery) = next? else { break };
            self.print(delivery)?;
        }
        Ok(())
    }

    /// Whether `--idle` has been met. Time spent on a backlog that the filter rejects, or with this process stopped, is
    /// not idle time.
    fn is_idle(&mut self, due_at: Option<Instant>) -> Result<bool, Failure> {
        let has_overslept = due_at.is_some_and(|due_at| due_at.elapsed() > OVERSLEEP);
        self.last_event_at = Instant::now();
        self.subscription.check_connection()?;
        Ok(!has_overslept && (self.subscription.is_caught_up() || self.is_stalled))
    }

    fn print(&mut self, delivery: Delivery) -> Result<(), Failure> {
        self.committer.iter_mut().for_each(Committer::note_delivery);
        self.is_stalled = matches!(delivery, Delivery::Notice(Notice::AwaitingAuthority { .. }));
        match delivery {
            Delivery::Event(received) => {
                let id = self.flags.meta.then(|| received.id());
                let meta = id.as_deref().map(|id| EventOrigin {
                    publisher: &received.publisher,
                    seq: received.seq,
                    id,
                    run: received.run,
                });
                self.events += 1;
                self.writer.write(&mut self.output, &received.event, meta).map_err(|error| {
                    Failure::new(Exit::BadInput, &error).help(match error {
                        WriteError::NoColumn(_) => "events of differing shapes need --format jsonl",
                        WriteError::NoFrame => {
                            "use --format jsonl, or leave such events out with --where; a frame also stops being one \
                             under a grant with a pseudonym or without any station"
                        }
                    })
                })
            }
            Delivery::Notice(notice) => {
                self.flush()?;
                self.losses += u64::from(notice.is_loss());
                match &notice {
                    // The reader needs the values in order to delete its own copies.
                    Notice::Erased { values, .. } => {
                        let tests =
                            values.iter().map(|(field, value)| format!("{field} = {}", serde_json::json!(value)));
                        say!("notice: {notice}: {}", Vec::from_iter(tests).join(" and "));
                    }
                    _ => say!("notice: {notice}"),
                }
                Ok(())
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.output.is_empty() {
            let written = print_events(&mut io::stdout(), &self.output).and_then(|()| io::stdout().flush());
            let bytes = self.output.len() as u64;
            self.output.clear();
            // Time spent waiting for a slow reader is not time without events.
            self.last_event_at = Instant::now();
            written?;
            self.committer.iter_mut().for_each(|committer| committer.note_written(bytes));
        }
        Ok(())
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
