//! The `sealbus` command. Data goes to standard output, and all else to standard error.

#[macro_use(say)]
extern crate sealbus_program;

mod args;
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
    logging::start(&arguments.global, style);
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::run(arguments));
        // A lease that is being saved gets a moment to finish.
        runtime.shutdown_timeout(std::time::Duration::from_millis(500));
        outcome
    });
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
