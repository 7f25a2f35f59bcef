//! How a command fails: an exit code, the cause, and the remedy.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use sealbus_program::messages::say;
use serde::{Deserialize, Serialize};

/// The exit code of a command that has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exit {
    /// The reader of the output has closed it, which is no error.
    Quietly = 0,
    Other = 1,
    BadInput = 2,
    Denied = 3,
    Unreachable = 4,
    /// The command finished, but with a gap or an event that could not be opened.
    Incomplete = 5,
}

/// The error of any command: its exit code, its message, and the `note:` and `help:` lines that follow.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) exit: Exit,
    /// Whether the store may have taken the change all the same.
    pub(crate) may_have_committed: bool,
    message: String,
    notes: Vec<String>,
    remedies: Vec<String>,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, may_have_committed: false, message: message.to_string(), notes: Vec::new(), remedies: Vec::new() }
    }

    /// The cause, and the remedies in one line.
    pub(crate) fn into_parts(self) -> (String, String) {
        (self.message, self.remedies.join("; "))
    }

    /// Puts the place where it happened before the message.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn note(mut self, note: impl Display) -> Self {
        self.notes.push(note.to_string());
        self
    }

    /// Adds a remedy.
    pub(crate) fn help(mut self, remedy: impl Display) -> Self {
        self.remedies.push(remedy.to_string());
        self
    }

    /// Prints the failure, and returns its exit code.
    pub(crate) fn report(self) -> ExitCode {
        if self.exit != Exit::Quietly {
            say(&format!("error: {}", self.message));
            self.notes.iter().for_each(|note| say(&format!("note: {note}")));
            self.remedies.iter().for_each(|remedy| say(&format!("help: {remedy}")));
        }
        ExitCode::from(self.exit as u8)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(if error.kind() == io::ErrorKind::BrokenPipe { Exit::Quietly } else { Exit::Other }, error)
    }
}
