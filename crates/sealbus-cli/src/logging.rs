//! What the libraries log, on standard error.

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::args::{Arguments, Command};
use crate::terminal::LogWriter;

pub(crate) fn start(Arguments { verbose, command, .. }: &Arguments) {
    let level = match command {
        _ if *verbose => Level::DEBUG,
        Command::Demo => Level::ERROR,
        _ => Level::INFO,
    };
    let format = tracing_subscriber::fmt().with_writer(|| LogWriter).with_max_level(level).with_target(false);
    // Its report of a failed write would panic on the same closed stream.
    let format = format.log_internal_errors(false);
    // Our own errors say what matters of this library, which logs every connection.
    let own = Targets::new().with_default(level).with_target("async_nats", LevelFilter::OFF);
    if matches!(command, Command::Serve(_) | Command::Relay { .. } | Command::Broker(_) | Command::Gateway(_)) {
        format.finish().with(own).init()
    } else {
        format.without_time().finish().with(own).init()
    }
}
