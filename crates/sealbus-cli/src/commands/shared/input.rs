//! The events that `pub` and `preview` read.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sealbus::{Event, Share};
use sealbus_formats::c37118::Damage;
use sealbus_formats::{BadRecord, EventReader, InputFormat, ReadError, ReadOptions};
use sealbus_model::mesh::Schema;
use sealbus_model::phasor::HEADER_BYTES;
use sealbus_model::{ParsedEvent, Partitioning, share};
use sealbus_proto::wire::snapshot::StreamInfo;

use crate::args;
use crate::failure::{Exit, Failure};
use crate::remedies::input::{describe_fault, describe_warning};
use crate::report::counted;

/// Bad records that get a warning each. The rest are only counted.
pub(crate) const MAX_WARNINGS: u64 = 100;

/// A file or standard input, opened but not yet read.
pub(crate) struct InputSource {
    /// What to call it in messages.
    pub(crate) name: String,
    /// The absolute path and the length, if it is a regular file.
    pub(crate) file: Option<(PathBuf, u64)>,
    pub(crate) bytes: Box<dyn Read + Send>,
    options: ReadOptions,
    labels: EventLabels,
    schema: Option<Schema>,
    partition_by: Option<Partitioning>,
}

impl InputSource {
    pub(crate) fn open(path: Option<&Path>, flags: &args::Input) -> Result<Self, Failure> {
        let path = path.filter(|path| *path != Path::new("-"));
        let name = path.map_or("standard input".into(), |path| path.display().to_string());
        let open = |path: &Path| {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            let regular = path.canonicalize().ok().filter(|_| metadata.is_file()).map(|path| (path, metadata.len()));
            if metadata.is_dir() {
                Err(io::ErrorKind::IsADirectory.into())
            } else {
                Ok((Box::new(file) as Box<dyn Read + Send>, regular))
            }
        };
        let opened: io::Result<_> = path.map_or_else(|| Ok((Box::new(io::stdin()) as _, None)), open);
        let (bytes, file) =
            opened.map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {name}: {error}")))?;
        let labels = EventLabels { topic: flags.topic.clone(), shares: flags.shares.clone() };
        labels.attach(Event::opaque("").expect("it is empty"))?;
        let options = flags.read_options();
        let named = options.format;
        let prefers_tabs =
            path.and_then(Path::extension).is_some_and(|extension| extension.eq_ignore_ascii_case("tsv"));
        let is_capture = named.is_none() && file.as_ref().is_some_and(|(path, _)| begins_with_frame(path));
        if is_capture {
            say!("note: reading {name} as C37.118 frames; --format overrides that");
        }
        let format = named.or(is_capture.then_some(InputFormat::C37118)).or_else(|| InputFormat::from_extension(path?));
        Ok(Self {
            name,
            file,
            bytes,
            options: ReadOptions { format, prefers_tabs, ..options },
            labels,
            schema: None,
            partition_by: None,
        })
    }

    /// Whether the input is C37.118 frames, which have times of their own.
    pub(crate) fn is_c37118(&self) -> bool {
        self.options.format == Some(InputFormat::C37118)
    }

    /// Makes an event that lies outside a mesh's index, or has no partition, count as a bad line.
    pub(crate) fn require_place(&mut self, stream: &StreamInfo, partition_by: Option<&Partitioning>) {
        self.partition_by = partition_by.cloned();
        self.schema = stream.mesh.as_ref().map(|mesh| mesh.settings.schema.clone());
    }

    /// Begins reading. It blocks until the first line has come.
    pub(crate) fn into_events(self) -> Result<InputEvents, Failure> {
        let is_guessed = self.options.format.is_none() && self.options.each.is_none();
        let mut reader = EventReader::new(self.bytes, self.options).map_err(|error| match is_guessed {
            true => describe(&self.name, error).help("name the format with --format jsonl, csv, lines, raw or c37118"),
            false => describe(&self.name, error),
        })?;
        match reader.format() {
            InputFormat::Csv if is_guessed => {
                say!("note: reading {} as CSV, with a header; --format overrides that", self.name)
            }
            InputFormat::Lines if is_guessed => {
                say!("note: reading {} as plain lines, which have no fields; --format overrides that", self.name)
            }
            _ => {}
        }
        if let Some(fields) = self.partition_by {
            reader.validate_with(move |event| {
                fields.values(&ParsedEvent::new(event)).map(drop).map_err(|unusable| unusable.to_string())
            });
        } else if let Some(schema) = self.schema {
            reader.validate_with(move |event| {
                schema.cell_of(&ParsedEvent::new(event)).map(drop).map_err(|outside| outside.to_string())
            });
        }
        Ok(InputEvents { name: self.name, reader, labels: self.labels })
    }
}

fn begins_with_frame(path: &Path) -> bool {
    let mut start = [0; HEADER_BYTES];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && sealbus_formats::c37118::begins_with_frame(&start)
}

/// A count of the damaged stretches of a capture, which are skipped.
#[derive(Default)]
pub(crate) struct DamageCount {
    count: u64,
    bytes: u64,
}

impl DamageCount {
    pub(crate) fn add(&mut self, source: &str, damage: Damage) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + damage.length);
        if self.count <= MAX_WARNINGS {
            say!("warning: {source}: skipped {damage}");
        }
    }

    /// Says how many there were, and returns that.
    pub(crate) fn finish(self) -> u64 {
        if self.count > 0 {
            say!("skipped {}, {} in all", counted(self.count, "damaged part"), counted(self.bytes, "byte"));
        }
        self.count
    }
}

/// The topic and the shares that every event is given.
struct EventLabels {
    topic: Option<String>,
    shares: Vec<Share>,
}

impl EventLabels {
    fn attach(&self, event: Event) -> Result<Event, Failure> {
        if self.topic.is_none() && self.shares.is_empty() {
            return Ok(event);
        }
        let event = self.topic.iter().try_fold(event, |event, topic| event.with_topic(topic));
        let event = event.map_err(|error| Failure::new(Exit::BadInput, error).at("--topic"))?;
        let event = self.shares.iter().cloned().try_fold(event, Event::with_share);
        event.map_err(|error| Failure::new(Exit::BadInput, error).at("--share"))
    }
}

/// Refuses shares that would do nothing and look as if they did: any outside broker mode, and those that name the
/// stream's own domain.
pub(crate) fn check_shares(shares: &[Share], stream: &StreamInfo) -> Result<(), Failure> {
    let refuse = |cause: String, remedy| Err(Failure::new(Exit::BadInput, cause).at("--share").help(remedy));
    match shares.iter().find(|one| share::domain_of(one) == stream.name.domain()) {
        _ if !shares.is_empty() && stream.broker.is_none() => refuse(
            format!("only a broker can apply it, and {} is not in broker mode", stream.name.local()),
            "limit what others get with `sealbus grant --fields`, or add a stream with --mode broker",
        ),
        Some(own) => refuse(format!("{own} names the stream's own domain"), "there, only grants say who gets what"),
        None => Ok(()),
    }
}

/// An iterator over the records of an input.
pub(crate) struct InputEvents {
    name: String,
    reader: EventReader,
    labels: EventLabels,
}

/// One record of an input.
pub(crate) enum InputItem {
    Event {
        line: u64,
        event: Event,
    },
    /// A record that cannot be read, with the lines that head its file if that is CSV.
    Bad(BadRecord, Arc<[u8]>),
    /// A stretch of a capture that holds no whole frame.
    Damaged(Damage),
}

impl Iterator for InputEvents {
    type Item = Result<InputItem, Failure>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.reader.next();
        for warning in self.reader.take_warnings() {
            say!("warning: {}: {}", self.name, describe_warning(&warning));
        }
        Some(match next? {
            Ok(event) => self.labels.attach(event).map(|event| InputItem::Event { line: self.reader.line(), event }),
            Err(ReadError::Bad(bad)) => Ok(InputItem::Bad(bad, self.reader.heading())),
            Err(ReadError::Damaged(damage)) => Ok(InputItem::Damaged(damage)),
            Err(error) => Err(describe(&self.name, error)),
        })
    }
}

pub(crate) fn describe_bad(source: &str, bad: &BadRecord) -> String {
    format!("{source}, line {}: {}", bad.line, describe_fault(&bad.cause))
}

pub(crate) fn refuse_bad(source: &str, bad: &BadRecord) -> Failure {
    Failure::new(Exit::BadInput, describe_bad(source, bad))
        .help("correct the line, or add --skip-bad to set bad lines aside and go on")
}

fn describe(source: &str, error: ReadError) -> Failure {
    let failure = match &error {
        ReadError::Io(cause) if cause.kind() != io::ErrorKind::InvalidData => Failure::new(Exit::Other, error),
        ReadError::Io(_) | ReadError::Damaged(_) => Failure::new(Exit::BadInput, error),
        ReadError::Bad(bad) => {
            Failure::new(Exit::BadInput, describe_fault(&bad.cause)).at(format!("line {}", bad.line))
        }
        ReadError::Unusable(fault) => Failure::new(Exit::BadInput, describe_fault(fault)),
    };
    failure.at(source)
}
