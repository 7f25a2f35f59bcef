//! The file in which `--skip-bad` sets bad lines aside, so that they can be corrected and published later.

use std::fs::File;
use std::io::Write;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_formats::BadRecord;
use sealbus_net::files;
use sealbus_node::Home;

use crate::commands::shared::input::{MAX_WARNINGS, describe_bad};
use crate::failure::Failure;
use crate::report::counted;

/// The file of one run's bad lines. It is made when the first one comes.
pub(super) struct Rejects {
    home: Home,
    name: String,
    file: Option<File>,
    count: u64,
}

impl Rejects {
    /// Names a file in the home, since the input's folder may be read-only or open to others.
    pub(super) fn new(home: &Home) -> Self {
        let name = format!("rejected/{}.txt", hex::encode(&SystemEntropy.id()[..4]));
        Self { home: home.clone(), name, file: None, count: 0 }
    }

    pub(super) fn add(&mut self, source: &str, bad: &BadRecord, heading: &[u8]) -> Result<(), Failure> {
        self.count += 1;
        // A node in memory has nowhere to set them aside, so it names every one.
        if self.count <= MAX_WARNINGS || self.home.is_in_memory() {
            say!("warning: skipped {}", describe_bad(source, bad));
        }
        if self.home.is_in_memory() {
            return Ok(());
        }
        let heading = if self.count == 1 && !heading.is_empty() { [heading, b"\n"].concat() } else { Vec::new() };
        Ok(self.home.with_file(&self.name, |path| {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(files::private().create_new(true).open(path)?),
            };
            file.write_all(&[&heading, &bad.text, b"\n".as_slice()].concat())
        })?)
    }

    /// Says where the bad lines are, and returns how many there were.
    pub(super) fn finish(self) -> u64 {
        if self.file.is_some() {
            say!("set {} aside in {}", counted(self.count, "bad line"), self.home.path().join(self.name).display());
        }
        self.count
    }
}
