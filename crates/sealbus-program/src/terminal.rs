//! Escaping text from events and from other machines, so that it cannot act on a terminal or forge a line of a log.

use std::io::{self, Write};

/// Escapes control characters, and those that reorder what is shown, as JSON does. Tabs stay, and so do line feeds if
/// `keeps_lines`.
pub fn escape_controls(text: &str, keeps_lines: bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for next in text.chars() {
        let is_active = next.is_control() || matches!(next, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match is_active && next != '\t' && !(keeps_lines && next == '\n') {
            true => shown.push_str(&format!("\\u{:04x}", u32::from(next))),
            false => shown.push(next),
        }
    }
    shown
}

/// A writer to standard error that keeps each entry on one line. The logger must write each entry in one call.
pub(crate) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = escape_controls(String::from_utf8_lossy(entry).trim_end_matches('\n'), false) + "\n";
        io::stderr().write_all(line.as_bytes()).map(|()| entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::escape_controls;

    #[test]
    fn an_entry_of_a_log_stays_on_one_line() {
        assert_eq!(
            escape_controls("a\r\nINFO b\t\u{1b}[2J\u{9b}\u{202e}ü", false),
            "a\\u000d\\u000aINFO b\t\\u001b[2J\\u009b\\u202eü"
        );
    }
}
