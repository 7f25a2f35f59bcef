//! The `sealbus` command. Data goes to standard output, and all else to standard error.

/// Like `eprintln!`, but for the command's caller, which may be another process.
macro_rules! say {
    ($($message:tt)*) => {
        $crate::caller::say(format!($($message)*))
    };
}

mod args;
mod caller;
mod commands;
mod diagnosis;
mod failure;
mod remedies;
mod report;
mod terminal;
mod values;

use std::process::ExitCode;

use args::Command;
use failure::Failure;
use sealbus_program::logging::{self, Style};

fn main() -> ExitCode {
    let arguments = args::parse();
    let style = match arguments.command {
        Command::Demo { .. } => Style::Quiet,
        Command::Serve(_) | Command::Relay { .. } | Command::Broker(_) | Command::Gateway(_) => Style::Server,
        _ => Style::Command,
    };
    let logger = logging::logger(&arguments.global, style);
    logging::install(if matches!(arguments.command, Command::Serve(_)) {
        commands::copy_warnings(logger)
    } else {
        logger
    });
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // Only a command that moves events has work for every core, and each thread takes time to start.
    if style == Style::Command && !matches!(arguments.command, Command::Pub(_) | Command::Sub(_) | Command::Bench(_)) {
        runtime.worker_threads(1);
    }
    let outcome = runtime.enable_all().build().map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::run(arguments));
        // A lease that is being saved gets a moment to finish.
        runtime.shutdown_timeout(std::time::Duration::from_millis(500));
        outcome
    });
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
