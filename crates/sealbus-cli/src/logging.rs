//! Standard error: what the libraries log, and what commands say.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format;
use tracing_subscriber::prelude::*;

use crate::args::{Arguments, Command, LogFormat};
use crate::terminal::{LogWriter, inert};

const SAID: &str = "said";

static IS_JSON: AtomicBool = AtomicBool::new(false);

pub(crate) fn start(Arguments { verbose, log_format, command, .. }: &Arguments) {
    let level = match command {
        _ if *verbose => Level::DEBUG,
        Command::Demo { .. } => Level::ERROR,
        _ => Level::INFO,
    };
    let base = tracing_subscriber::fmt().with_writer(|| LogWriter).with_max_level(Level::DEBUG).with_target(false);
    // Its report of a failed write would panic on the same closed stream.
    let base = base.log_internal_errors(false);
    // Our own errors say what matters of this library, which logs every connection.
    let own = Targets::new().with_default(level).with_target("async_nats", LevelFilter::OFF);
    if *log_format == LogFormat::Json {
        IS_JSON.store(true, Relaxed);
        return base.json().flatten_event(true).finish().with(own.with_target(SAID, Level::INFO)).init();
    }
    // The other fields repeat parts of the message, for programs.
    let text = base.fmt_fields(format::debug_fn(|out, field, value| match field.name() {
        "message" => write!(out, "{value:?}"),
        _ => Ok(()),
    }));
    if matches!(command, Command::Serve(_) | Command::Relay { .. } | Command::Broker(_) | Command::Gateway(_)) {
        text.finish().with(own).init()
    } else {
        text.without_time().finish().with(own).init()
    }
}

/// The line that starts with `ready` is always plain, since scripts wait for it.
pub(crate) fn say(line: &str) {
    let is_json = IS_JSON.load(Relaxed) && !line.starts_with("ready");
    match line.split_once(": ") {
        _ if !is_json => _ = io::stderr().write_all(inert(&format!("{line}\n"), true).as_bytes()),
        Some(("error", message)) => tracing::error!(target: SAID, "{message}"),
        Some(("warning" | "notice", message)) => tracing::warn!(target: SAID, "{message}"),
        _ => tracing::info!(target: SAID, "{line}"),
    }
}
