//! Setting up the log on standard error.

use tracing::{Dispatch, Level};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format;
use tracing_subscriber::prelude::*;

use crate::flags::{GlobalFlags, LogFormat};
use crate::messages::{self, MESSAGE_TARGET};
use crate::terminal::LogWriter;

/// How a command logs.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Only errors.
    Quiet,
    Command,
    /// With the time of each entry.
    Server,
}

/// Installs the logger.
pub fn start(flags: &GlobalFlags, style: Style) {
    install(logger(flags, style));
}

/// Makes `logger` that of the whole process.
pub fn install(logger: Dispatch) {
    tracing::dispatcher::set_global_default(logger).expect("a program installs one logger");
}

/// The logger that the flags ask for.
pub fn logger(GlobalFlags { verbose, log_format, .. }: &GlobalFlags, style: Style) -> Dispatch {
    let level = match style {
        _ if *verbose => Level::DEBUG,
        Style::Quiet => Level::ERROR,
        _ => Level::INFO,
    };
    let base = tracing_subscriber::fmt().with_writer(|| LogWriter).with_max_level(Level::DEBUG).with_target(false);
    // The logger's report of a failed write would panic on the same closed stream.
    let base = base.log_internal_errors(false);
    // async-nats logs every connection, and our own errors already say what matters.
    let own = Targets::new().with_default(level).with_target("async_nats", LevelFilter::OFF);
    if *log_format == LogFormat::Json {
        messages::use_json();
        return base.json().flatten_event(true).finish().with(own.with_target(MESSAGE_TARGET, Level::INFO)).into();
    }
    // Text shows only the message. The other fields repeat parts of it, for programs.
    let text = base.fmt_fields(format::debug_fn(|out, field, value| match field.name() {
        "message" => write!(out, "{value:?}"),
        _ => Ok(()),
    }));
    if style == Style::Server { text.finish().with(own).into() } else { text.without_time().finish().with(own).into() }
}
