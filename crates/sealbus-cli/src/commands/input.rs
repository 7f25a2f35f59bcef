//! The events that `pub` and `preview` read.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sealbus::Event;
use sealbus_formats::{BadRecord, EventReader, InputFormat, ReadError, ReadOptions};

use crate::args;
use crate::failure::{Exit, Failure};

/// A file or standard input, opened but not yet read.
pub(super) struct Source {
    /// What to call it in messages.
    pub(super) name: String,
    /// The absolute path and the length, if it is a regular file.
    pub(super) file: Option<(PathBuf, u64)>,
    pub(super) bytes: Box<dyn Read + Send>,
    options: ReadOptions,
    topic: Option<String>,
}

impl Source {
    pub(super) fn open(path: Option<&Path>, flags: &args::Input) -> Result<Self, Failure> {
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
        if let Some(topic) = &flags.topic {
            Event::opaque("")
                .and_then(|event| event.with_topic(topic))
                .map_err(|error| Failure::new(Exit::BadInput, error).at("--topic"))?;
        }
        let named = flags.format.map(|format| match format {
            args::InputFormat::Jsonl => InputFormat::JsonLines,
            args::InputFormat::Csv => InputFormat::Csv,
            args::InputFormat::Lines => InputFormat::Lines,
            args::InputFormat::Raw => InputFormat::Raw,
        });
        let delimiter =
            path.and_then(Path::extension).filter(|extension| extension.eq_ignore_ascii_case("tsv")).map(|_| b'\t');
        let format = named.or_else(|| InputFormat::from_extension(path?));
        Ok(Self {
            name,
            file,
            bytes,
            options: ReadOptions { format, time_field: flags.time_field.clone(), delimiter },
            topic: flags.topic.clone(),
        })
    }

    /// This waits for the first line.
    pub(super) fn into_events(self) -> Result<Events, Failure> {
        let is_guessed = self.options.format.is_none();
        let reader = EventReader::new(self.bytes, self.options).map_err(|error| match is_guessed {
            true => describe(&self.name, error).help("name the format with --format jsonl, csv, lines or raw"),
            false => describe(&self.name, error),
        })?;
        match reader.format() {
            InputFormat::Csv if is_guessed => {
                say!("note: reading {} as CSV, with its first line as the header; --format overrides that", self.name)
            }
            InputFormat::Lines if is_guessed => {
                say!("note: reading {} as plain lines, which have no fields; --format overrides that", self.name)
            }
            _ => {}
        }
        Ok(Events { name: self.name, reader, topic: self.topic })
    }
}

pub(super) struct Events {
    name: String,
    reader: EventReader,
    topic: Option<String>,
}

pub(super) enum Item {
    Event {
        line: u64,
        event: Event,
    },
    /// With the header of its file, if that has one.
    Bad(BadRecord, Vec<u8>),
}

impl Iterator for Events {
    type Item = Result<Item, Failure>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.reader.next();
        self.reader.take_warnings().iter().for_each(|warning| say!("warning: {}: {warning}", self.name));
        Some(match (next?, &self.topic) {
            (Ok(event), None) => Ok(Item::Event { line: self.reader.line(), event }),
            (Ok(event), Some(topic)) => (event.with_topic(topic))
                .map(|event| Item::Event { line: self.reader.line(), event })
                .map_err(|error| Failure::new(Exit::BadInput, error)),
            (Err(ReadError::Bad(bad)), _) => Ok(Item::Bad(bad, self.reader.header().to_vec())),
            (Err(error), _) => Err(describe(&self.name, error)),
        })
    }
}

pub(super) fn describe_bad(source: &str, bad: &BadRecord) -> String {
    format!("{source}, line {}: {}", bad.line, bad.cause)
}

pub(super) fn refuse_bad(source: &str, bad: &BadRecord) -> Failure {
    Failure::new(Exit::BadInput, describe_bad(source, bad))
        .help("correct the line, or add --skip-bad to set bad lines aside and go on")
}

fn describe(source: &str, error: ReadError) -> Failure {
    Failure::new(if matches!(error, ReadError::Io(_)) { Exit::Other } else { Exit::BadInput }, error).at(source)
}
