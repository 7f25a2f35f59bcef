//! `pub`: publishes a file, or standard input.

mod pace;
mod read_ahead;
mod rejects;
mod resume;
mod summary;

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use pace::Pacer;
use rejects::Rejects;
use resume::ResumeTracker;
use sealbus::{Client, ClientOptions, Error, PublishSummary, Publisher, Time};
use sealbus_model::event::sealed_size;
use sealbus_model::{Diagnosis, ParsedEvent, StreamName};
use sealbus_node::Home;
use sealbus_program::StopSignal;
use sealbus_proto::publish::ErasedPartition;
use summary::LeftOut;
use tokio::sync::mpsc;

use crate::args::Publish;
use crate::commands::shared::input::{self, DamageCount, InputItem, InputSource};
use crate::diagnosis;
use crate::failure::{Exit, Failure};
use crate::report::counted;
use crate::values::describe_size;

const PROGRESS_BAR_BYTES: u64 = 4 << 20;
const HOW_TO_RESUME: &str = "add --resume to go on from there, without publishing those again";
const STILL_SPOOLED: &str = "those that have not been delivered are still in the spool";
/// How long a spool goes on delivering after a signal. It is less than the process has to stop.
const STOPPING_TIME: Duration = Duration::from_millis(3500);
const SAVE_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn run(home: &Home, publish: Publish) -> Result<(), Failure> {
    let mut source = InputSource::open(publish.file.as_deref(), &publish.input)?;
    if publish.resume && source.file.is_none() {
        return Err(Failure::new(
            Exit::BadInput,
            format!("--resume needs a regular file, and {} is not one", source.name),
        ));
    }
    if publish.resume && home.is_in_memory() {
        return Err(Failure::new(Exit::BadInput, "--resume needs a home on a disk, and a node in memory has no past"));
    }
    let options = publish.spool.into_iter().fold(ClientOptions::default(), ClientOptions::spool);
    let client = publish.port.apply_to(Client::internal_open(home.clone(), options).await?);
    let mut tracker = ResumeTracker::new(home, &publish.stream, source.file.as_ref().map(|(path, _)| path.as_path()))?;
    if publish.resume {
        tracker.resume(&client, &publish.stream).await?;
    }
    let name = StreamName::parse_in(&publish.stream, home.identity()?.name.domain())?;
    let mut log_room = None;
    if let Some(access) = client.internal_agent().snapshot().stream_named(&name) {
        log_room = Some(access.stream.retention).filter(|kept| !kept.time.is_zero()).and_then(|kept| kept.cap());
        input::check_shares(&publish.input.shares, &access.stream)?;
        let partitions = access.publish.as_ref().and_then(|rights| rights.partitions.as_ref());
        source.require_place(&access.stream, partitions.map(|partitions| &partitions.fields));
        if publish.spool.is_none()
            && !home.is_in_memory()
            && let Ok(events @ 1..) =
                home.spooled_events(access.stream.id).inspect_err(|error| say!("warning: {error}"))
        {
            say!(
                "warning: this overtakes {} in the spool, which only a publisher with --spool delivers",
                counted(events, "event")
            );
        }
    }
    let publisher = client.publisher(&publish.stream).await?;
    let diagnosis = diagnosis_of(&client, &name);
    let has_times = publish.input.time_field.is_some() || source.is_c37118();
    let pace = match publish.realtime.then(|| Pacer::new(has_times, publisher.rate(), &publish.stream)).transpose() {
        Ok(pace) => pace,
        // Subscribers would otherwise be told that the run fell silent.
        Err(failure) => return publisher.finish().await.map_err(Failure::from).and(Err(failure)),
    };
    if publisher.rate().is_some() && !has_times && !publish.realtime && source.file.is_some() {
        say!(
            "note: {} has a rate, and without --time-field each event's tick is the one in which it is published",
            publish.stream
        );
    }
    let stop = StopSignal::listen()?;
    tracker.begin(&publisher)?;
    let bar = progress_bar(&mut source);
    let (name, is_file) = (source.name.clone(), source.file.is_some());
    if !is_file || publish.realtime {
        say!("ready: publishing {name} on {}", publish.stream);
    }

    let rejects = publish.input.skip_bad.then(|| Rejects::new(home));
    let (damages, unit) = (DamageCount::default(), if source.is_c37118() { "frame" } else { "line" });
    let mut feed = Feed {
        name,
        unit,
        is_file,
        publisher: &publisher,
        tracker: &mut tracker,
        rejects,
        damages,
        pace,
        bar: &bar,
        bytes: 0,
        erased: 0,
        overflow: None,
        diagnosis,
    };
    let fed = feed.run(read_ahead::read(source, publish.realtime), stop.clone()).await;
    let skipped = feed.rejects.map_or(0, Rejects::finish) + feed.damages.finish();
    let left_out = LeftOut { skipped, erased: feed.erased };
    bar.finish_and_clear();
    diagnosis::warn(&feed.diagnosis, &feed.name);
    if let Some(room) = log_room.filter(|room| feed.bytes > *room) {
        let room = describe_size(room);
        say!("warning: that is more than the {room} that {} retains, so later readers will find a gap", publish.stream);
        say!("help: an administrator can raise that with: sealbus stream set {} --retain-size SIZE", publish.stream);
    }

    if publish.spool.is_some() {
        let (dropped, overflow) = feed.overflow.map_or((0, Ok(())), |(count, error)| (count, Err(error.into())));
        let finished = finish_spool(&publisher, &mut tracker, stop).await;
        let (saved, taken) = (tracker.save(&publisher), publisher.internal_spooled().unwrap_or(0));
        let printed = finished
            .and_then(|summary| summary::print(&publish, summary, left_out, client.internal_agent().clock().now()));
        let fed = fed.map_err(|failure| {
            let failure = failure.note(format!("it took {} before this", counted(taken, "event")));
            if saved.is_ok() && tracker.can_resume(taken) { failure.help(HOW_TO_RESUME) } else { failure }
        });
        return fed.and(printed).and(saved).and(overflow).map_err(|failure| match dropped {
            0 => failure,
            _ => failure.note(format!("{} dropped, and subscribers get a gap", counted(dropped, "event"))),
        });
    }
    let rest = if fed.is_ok() { "the rest was published" } else { "later ones may have been published" };
    // What came before a bad line is still published, and the run still gets its signed end.
    let (fed, flushed) = match fed {
        Err(failure) if failure.exit == Exit::Unreachable => (Ok(()), Err(failure)),
        fed => match publisher.flush().await {
            Err(loss @ (Error::ModuleFailed { .. } | Error::OutsideGrant { .. } | Error::Invalid(_))) => {
                (fed.and(Err(loss.into())), Ok(()))
            }
            flushed => (fed, flushed.map_err(Failure::from)),
        },
    };
    let acknowledged = publisher.acknowledged();
    let has_loss = flushed.is_ok() && publisher.first_loss().is_some();
    let saved = tracker.save(&publisher);
    let finished = match flushed {
        Ok(()) => publisher.finish().await.map_err(Failure::from),
        Err(failure) => Err(failure),
    };
    let summary = fed.and(saved).and(finished).map_err(|failure| {
        if failure.exit == Exit::Incomplete || has_loss {
            let failure =
                failure.note(format!("the losses come after the first {}; {rest}", counted(acknowledged, "event")));
            return match tracker.is_kept() {
                true => failure
                    .help("then add --resume, which publishes again from the first loss, repeating what came after it"),
                false => failure,
            };
        }
        let failure = failure.note(format!("{} published before this", counted(acknowledged, "event")));
        match tracker.can_resume(acknowledged) {
            true => failure.help(HOW_TO_RESUME),
            false => failure,
        }
    })?;
    summary::print(&publish, summary, left_out, client.internal_agent().clock().now())
}

/// Delivers what a spool holds, for as long as a relay takes it and no signal has come.
async fn finish_spool(
    publisher: &Publisher,
    tracker: &mut ResumeTracker,
    mut stop: StopSignal,
) -> Result<PublishSummary, Failure> {
    let stopped = async {
        stop.requested().await;
        tokio::time::sleep(STOPPING_TIME).await;
        publisher.flush().await
    };
    let saving = async {
        loop {
            // The caller saves once more, and reports a failure.
            let _ = tracker.save(publisher);
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    };
    let finished = tokio::select! {
        never = saving => never,
        summary = publisher.clone().finish() => summary,
        flushed = stopped => match flushed {
            Ok(()) => return Err(Failure::new(Exit::Other, "stopped before all was delivered").note(STILL_SPOOLED)),
            Err(error) => Err(error),
        },
    };
    finished.map_err(|error| match error {
        Error::Revoked(_) => Failure::from(error).note(STILL_SPOOLED),
        Error::OutsideGrant { .. } | Error::Invalid(_) => {
            Failure::new(Exit::Incomplete, format!("some spooled events were refused: {error}"))
                .note("the others were delivered, or wait")
        }
        _ => error.into(),
    })
}

/// The loop that hands an input's records to the publisher, and what it keeps count of.
struct Feed<'a> {
    name: String,
    /// What a position in the input is called: a line or a frame.
    unit: &'static str,
    is_file: bool,
    publisher: &'a Publisher,
    tracker: &'a mut ResumeTracker,
    /// `None` without `--skip-bad`.
    rejects: Option<Rejects>,
    damages: DamageCount,
    /// `None` without `--realtime`.
    pace: Option<Pacer>,
    bar: &'a ProgressBar,
    /// The size of the events that have been published.
    bytes: u64,
    /// How many events of erased partitions it has dropped.
    erased: u64,
    /// How many events of a pipe the spool has dropped, and why.
    overflow: Option<(u64, Error)>,
    diagnosis: Diagnosis,
}

impl Feed<'_> {
    async fn run(
        &mut self,
        mut items: mpsc::Receiver<read_ahead::ItemGroup>,
        mut stop: StopSignal,
    ) -> Result<(), Failure> {
        let mut saves = tokio::time::interval(SAVE_INTERVAL);
        let mut lapsed = std::pin::pin!(self.publisher.lapsed());
        loop {
            tokio::select! {
                biased;
                // Whatever has been read from a pipe cannot be read again, so it is still published.
                () = stop.requested(), if !items.is_closed() || self.is_file => match self.is_file {
                    true => return Err(Failure::new(Exit::Other, format!("stopped before the end of {}", self.name))),
                    false => items.close(),
                },
                _ = saves.tick() => self.tracker.save(self.publisher)?,
                group = items.recv() => {
                    let Some(group) = group else { return self.tracker.check_complete(&self.name) };
                    for item in group? {
                        let mut due = None;
                        let pace = self.pace.as_mut().filter(|_| !self.tracker.is_skipping());
                        if let (Some(pace), InputItem::Event { event, .. }) = (pace, &item) {
                            tokio::select! {
                                biased;
                                () = stop.requested() => if self.is_file { break },
                                time = pace.await_turn(event.time()) => due = time,
                                error = &mut lapsed => return Err(error.into()),
                            }
                        }
                        self.take(item, due).await?;
                    }
                }
                error = &mut lapsed => return Err(error.into()),
            }
        }
    }

    async fn take(&mut self, item: InputItem, due: Option<Time>) -> Result<(), Failure> {
        match (item, &mut self.rejects) {
            (InputItem::Event { line, event }, _) => {
                if self.tracker.is_new(&event, &self.name)? {
                    let event = if let Some(time) = due { event.with_time(time) } else { event };
                    self.bytes += sealed_size(&event) as u64;
                    if self.diagnosis.is_open() {
                        // The publisher gives each event a time.
                        let timed = event.clone().with_time(event.time().unwrap_or(Time::MIN));
                        self.diagnosis.observe(&ParsedEvent::new(&timed));
                    }
                    let published = self.publisher.internal_publish(event, !self.is_file).await;
                    match published {
                        Ok(()) => self.tracker.follow_run(self.publisher)?,
                        // A pipe cannot be read again, and what comes later may find room.
                        Err(error @ Error::SpoolFull(_)) if !self.is_file => {
                            self.overflow
                                .is_none()
                                .then(|| say!("warning: {error}; events are being dropped and counted"));
                            self.overflow.get_or_insert((0, error)).0 += 1;
                        }
                        // It is not set aside, since that would keep what was to be erased.
                        Err(error) if is_erased(&error) && self.rejects.is_some() => {
                            self.publisher.internal_skip_erased().await?;
                            self.tracker.follow_run(self.publisher)?;
                            self.erased += 1;
                            if self.erased == 1 {
                                let place = format!("{}, {} {line}", self.name, self.unit);
                                self.bar.suspend(|| say!("warning: {place}: {error}; such events are being dropped"));
                            }
                        }
                        Err(error) => {
                            let help =
                                is_erased(&error).then_some("--skip-bad drops such events and publishes the rest");
                            let failure = Failure::from(error).at(format!("{}, {} {line}", self.name, self.unit));
                            return Err(help.into_iter().fold(failure, Failure::help));
                        }
                    }
                }
                Ok(())
            }
            (InputItem::Bad(..) | InputItem::Damaged(_), _) if self.tracker.is_skipping() => Ok(()),
            (InputItem::Damaged(damage), _) => {
                self.bar.suspend(|| self.damages.add(&self.name, damage));
                Ok(())
            }
            (InputItem::Bad(bad, header), Some(rejects)) => self.bar.suspend(|| rejects.add(&self.name, &bad, &header)),
            (InputItem::Bad(bad, _), None) => Err(input::refuse_bad(&self.name, &bad)),
        }
    }
}

fn is_erased(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|cause| cause.is::<ErasedPartition>())
}

/// A progress bar for a large file, which follows the reading of `source`. It draws only on a terminal.
fn progress_bar(source: &mut InputSource) -> ProgressBar {
    let Some((_, length)) = source.file.as_ref().filter(|(_, length)| *length >= PROGRESS_BAR_BYTES) else {
        return ProgressBar::hidden();
    };
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")
        .expect("the template is a valid constant");
    let bar = ProgressBar::new(*length).with_style(style);
    source.bytes = Box::new(bar.wrap_read(std::mem::replace(&mut source.bytes, Box::new(std::io::empty()))));
    bar
}

/// A diagnosis that watches the publisher's own grants, and the views that it applies.
fn diagnosis_of(client: &Client, stream: &StreamName) -> Diagnosis {
    let snapshot = client.internal_agent().snapshot();
    let Some(rights) = snapshot.stream_named(stream).and_then(|access| access.publish.as_ref()) else {
        return Diagnosis::new([]);
    };
    let mut diagnosis = Diagnosis::new(rights.views.iter().flat_map(|one| one.view.scopes()));
    rights.allowed.scopes().iter().flat_map(|scope| &scope.filter).for_each(|filter| diagnosis.watch(filter));
    diagnosis
}
