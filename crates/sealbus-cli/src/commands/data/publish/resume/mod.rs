//! How far a file has been published, so that `--resume` can go on from there.
//!
//! Progress is counted in events and not in bytes, so a bad line can be corrected before resuming.

mod legacy;

use std::collections::VecDeque;
use std::path::Path;

use legacy::RecordOwner;
use sealbus::{Client, Event, Publisher, RunId};
use sealbus_crypto::digest;
use sealbus_model::StreamName;
use sealbus_model::event::sealed_content;
use sealbus_net::files::Lock;
use sealbus_node::Home;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Failure};
use crate::report::counted;

const FINGERPRINT_INTERVAL: u64 = 256;

/// The stored record of how far a file has been published on a stream.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Progress {
    run: RunId,
    /// Events that earlier runs had published when `run` began.
    before_run: u64,
    acknowledged: u64,
    fingerprint: Fingerprint,
    /// Whether what the relay has beyond that does not count: a module lost the next event, or a spool took them.
    #[serde(rename = "has_loss")]
    is_final: bool,
}

impl Stored for Progress {
    const KIND: [u8; 4] = *b"prog";
}

/// A checksum of the file's first events, to notice that it is no longer the same file.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    events: u64,
    checksum: u32,
}

/// A record of one file's progress as it is published, which also skips what earlier runs have published.
pub(super) struct ResumeTracker {
    home: Home,
    /// The file in the home that holds the progress. `None` for a pipe, in memory, or if another process is keeping it.
    record: Option<String>,
    /// The file in which release 0.1.0 kept it, for every stream of this name in any domain.
    legacy: Option<String>,
    stream: StreamName,
    _lock: Option<Lock>,
    saved: Option<Progress>,
    /// How many events to pass over.
    skip: u64,
    /// The fingerprint that the skipped events must match.
    expected: Fingerprint,
    read: u64,
    checksum: crc32fast::Hasher,
    /// Fingerprints taken along the way. Each is saved once all that it covers is acknowledged.
    fingerprints: VecDeque<Fingerprint>,
}

impl ResumeTracker {
    /// Takes the lock on the file's progress. Another process may then publish the same file, but not resume it.
    pub(super) fn new(home: &Home, stream: &str, file: Option<&Path>) -> Result<Self, Failure> {
        let name = StreamName::parse_in(stream, home.identity()?.name.domain())?;
        let file = file.filter(|_| !home.is_in_memory());
        let record_of = |stream: &str| {
            file.map(|path| {
                format!("resume/{:.32}", digest(&[stream.as_bytes(), b"\0", path.as_os_str().as_encoded_bytes()]))
            })
        };
        let (record, legacy) = (record_of(&name.to_string()), record_of(name.local()));
        let _lock = record.as_ref().map(|record| home.try_lock(record)).transpose()?.flatten();
        let record = record.filter(|_| _lock.is_some());
        let (expected, checksum, fingerprints) = Default::default();
        Ok(Self {
            home: home.clone(),
            record,
            legacy,
            stream: name,
            _lock,
            saved: None,
            skip: 0,
            expected,
            read: 0,
            checksum,
            fingerprints,
        })
    }

    /// Finds how many events to skip. It also asks the relay, which may have more than was saved if the last run was
    /// killed.
    pub(super) async fn resume(&mut self, client: &Client, stream: &str) -> Result<(), Failure> {
        let record = self.record.as_ref().ok_or_else(|| {
            Failure::new(Exit::Other, "another `pub` in this home is publishing that file")
                .help("resume when it has ended")
        })?;
        let last = match self.home.read::<Progress>(record)? {
            Some(last) => Some(last),
            None => self.migrate_legacy_record(client, record, stream).await?,
        };
        let Some(last) = last else {
            say!("note: this home has not published that file on {stream} before, so it begins at the start");
            return Ok(());
        };
        let stored = match last.is_final {
            true => 0,
            false => last.before_run.saturating_add(client.stored_events(stream, last.run).await?.unwrap_or(0)),
        };
        (self.skip, self.expected) = (last.acknowledged.max(stored), last.fingerprint);
        say!("resuming after {}", counted(self.skip, "event"));
        Ok(())
    }

    pub(super) fn begin(&mut self, publisher: &Publisher) -> Result<(), Failure> {
        self.write(Progress {
            run: publisher.run(),
            before_run: self.skip,
            acknowledged: self.skip,
            fingerprint: self.expected,
            is_final: publisher.internal_spooled().is_some(),
        })
    }

    /// Records the publisher's run, if that has just taken the place of another.
    pub(super) fn follow_run(&mut self, publisher: &Publisher) -> Result<(), Failure> {
        let before_run = self.skip + publisher.internal_earlier_events();
        match self.saved.as_ref().filter(|last| last.before_run != before_run) {
            Some(last) => {
                let is_final = publisher.first_loss().is_some();
                self.write(Progress { run: publisher.run(), before_run, is_final, ..last.clone() })
            }
            None => Ok(()),
        }
    }

    pub(super) fn is_skipping(&self) -> bool {
        self.read < self.skip
    }

    /// Takes note of the file's next event, and says whether it is still to be published.
    pub(super) fn is_new(&mut self, event: &Event, source: &str) -> Result<bool, Failure> {
        if self.record.is_none() {
            return Ok(true);
        }
        if self.read.is_multiple_of(FINGERPRINT_INTERVAL) {
            self.fingerprints.push_back(self.fingerprint());
        }
        self.read += 1;
        sealed_content(event).iter().for_each(|part| self.checksum.update(part));
        if self.read == self.expected.events && self.fingerprint() != self.expected {
            self.read = 0;
            return Err(changed(source));
        }
        Ok(self.read > self.skip)
    }

    pub(super) fn check_complete(&self, source: &str) -> Result<(), Failure> {
        if self.is_skipping() { Err(changed(source)) } else { Ok(()) }
    }

    pub(super) fn save(&mut self, publisher: &Publisher) -> Result<(), Failure> {
        let Some(last) = self.saved.clone().filter(|_| !self.is_skipping()) else { return Ok(()) };
        let spooled = publisher.internal_spooled();
        let acknowledged = self.skip + spooled.unwrap_or_else(|| publisher.acknowledged());
        let is_final = spooled.is_some() || publisher.first_loss().is_some();
        let covered = self.fingerprints.partition_point(|fingerprint| fingerprint.events <= acknowledged);
        let latest =
            self.fingerprints.drain(..covered).next_back().filter(|latest| latest.events > last.fingerprint.events);
        let fingerprint =
            if self.read == acknowledged { self.fingerprint() } else { latest.unwrap_or(last.fingerprint) };
        self.write(Progress { acknowledged, fingerprint, is_final, ..last })
    }

    pub(super) fn is_kept(&self) -> bool {
        self.record.is_some()
    }

    pub(super) fn can_resume(&self, acknowledged: u64) -> bool {
        self.record.is_some() && !self.is_skipping() && self.skip + acknowledged > 0
    }

    /// Moves the progress that release 0.1.0 left to `record`, if it is this stream's.
    async fn migrate_legacy_record(
        &self,
        client: &Client,
        record: &str,
        stream: &str,
    ) -> Result<Option<Progress>, Failure> {
        let Some(earlier) = &self.legacy else { return Ok(None) };
        let Some(last) = self.home.read::<Progress>(earlier)? else { return Ok(None) };
        let age = self.home.with_file(earlier, |path| path.metadata()?.modified())?.elapsed().unwrap_or_default();
        match legacy::owner(client, &self.stream, last.run, last.before_run > 0, age).await? {
            RecordOwner::ThisStream => {
                self.home.write(record, &last)?;
                self.home.with_file(earlier, |path| std::fs::remove_file(path))?;
                Ok(Some(last))
            }
            RecordOwner::Unknown if last.acknowledged > 0 => {
                let (events, name) = (counted(last.acknowledged, "event"), self.stream.local());
                let cause = format!(
                    "an earlier release published {events} of that file on a stream named {name}, and did not record \
                     whether that was {stream} or another domain's"
                );
                Err(Failure::new(Exit::BadInput, cause).help(format!(
                    "leave out --resume to publish it all; or, if {stream} has those events, publish only the rest"
                )))
            }
            RecordOwner::Unknown | RecordOwner::OtherDomain => Ok(None),
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { events: self.read, checksum: self.checksum.clone().finalize() }
    }

    fn write(&mut self, progress: Progress) -> Result<(), Failure> {
        if let Some(record) = self.record.as_ref().filter(|_| self.saved.as_ref() != Some(&progress)) {
            self.home.write(record, &progress)?;
            self.saved = Some(progress);
        }
        Ok(())
    }
}

fn changed(source: &str) -> Failure {
    Failure::new(Exit::BadInput, format!("{source} no longer begins with the events that were published from it"))
        .help("restore it, and give the same options for reading it; or leave out --resume to publish it all again")
}
