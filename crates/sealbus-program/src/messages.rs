//! The notes, warnings and errors that commands write to standard error, through `say!`.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::terminal::escape_controls;

/// The logging target of commands' own messages, when logs are JSON.
pub(crate) const MESSAGE_TARGET: &str = "said";

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Sends later messages through the logger, which writes JSON.
pub(crate) fn use_json() {
    IS_JSON.store(true, Relaxed);
}

/// Writes one message. A line that starts with `ready` is always plain text, since scripts wait for it.
pub fn say(line: &str) {
    let is_json = IS_JSON.load(Relaxed) && !line.starts_with("ready");
    match line.split_once(": ") {
        _ if !is_json => _ = io::stderr().write_all(escape_controls(&format!("{line}\n"), true).as_bytes()),
        Some(("error", message)) => tracing::error!(target: MESSAGE_TARGET, "{message}"),
        Some(("warning" | "notice", message)) => tracing::warn!(target: MESSAGE_TARGET, "{message}"),
        _ => tracing::info!(target: MESSAGE_TARGET, "{line}"),
    }
}
