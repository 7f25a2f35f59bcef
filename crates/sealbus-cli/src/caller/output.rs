//! What a command shows, and writing that to this process's terminal.

use std::io::{self, Write};

use indicatif::ProgressBar;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::terminal::{escape_controls, print_events};

/// One piece of a command's output. It is escaped where it is shown, so a server cannot act on its caller's terminal.
#[derive(Serialize, Deserialize)]
pub(crate) enum Output {
    /// A line for standard error, or for the log if that is JSON.
    Message(String),
    /// A warning that the server logged while it ran the command.
    Logged(String),
    /// Text for standard output.
    Report(String),
    /// The content of a file, for standard output. It is escaped only for a terminal.
    Document(String),
    /// The line that says how far the command has come. `None` clears it.
    Progress(Option<String>),
}

impl Output {
    pub(crate) fn show(self) -> io::Result<()> {
        static PROGRESS: Mutex<Option<ProgressBar>> = Mutex::new(None);
        match self {
            Self::Message(line) => sealbus_program::messages::say(&line),
            Self::Logged(warning) => tracing::warn!("{warning}"),
            Self::Report(text) => io::stdout().write_all(escape_controls(&text, true).as_bytes())?,
            Self::Document(text) => {
                print_events(&mut io::stdout(), text.as_bytes()).and_then(|()| io::stdout().flush())?
            }
            Self::Progress(Some(line)) => {
                PROGRESS.lock().get_or_insert_with(ProgressBar::new_spinner).set_message(escape_controls(&line, false))
            }
            Self::Progress(None) => PROGRESS.lock().take().iter().for_each(ProgressBar::finish_and_clear),
        }
        Ok(())
    }
}
