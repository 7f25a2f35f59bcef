//! The `sealbus` command. Data goes to standard output, and all else to standard error.

/// Like `eprintln!`, but a closed standard error is no reason to stop.
macro_rules! say {
    ($($message:tt)*) => {
        crate::messages::say(&format!($($message)*))
    };
}

mod args;
mod commands;
mod diagnosis;
mod failure;
mod logging;
mod messages;
mod remedies;
mod report;
mod stop;
mod terminal;
mod values;

use std::process::ExitCode;

use failure::Failure;

fn main() -> ExitCode {
    let arguments = args::parse();
    logging::start(&arguments);
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::run(arguments));
        // A lease that is being saved gets a moment to finish.
        runtime.shutdown_timeout(std::time::Duration::from_millis(500));
        outcome
    });
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
