//! Writing events so that they cannot act on a terminal.

use std::io::{self, IsTerminal, Write};

pub(crate) use sealbus_program::escape_controls;

/// Writes events, escaped if standard output is a terminal. A pipe or a file gets them byte for byte.
pub(crate) fn print_events(out: &mut impl Write, events: &[u8]) -> io::Result<()> {
    static IS_TERMINAL: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| io::stdout().is_terminal());
    match *IS_TERMINAL {
        true => out.write_all(escape_controls(&String::from_utf8_lossy(events), true).as_bytes()),
        false => out.write_all(events),
    }
}
