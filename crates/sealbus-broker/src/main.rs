//! The program `sealbus-broker`. Its flags, messages and exit codes are those of `sealbus broker`.

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use sealbus_broker::{BrokerError, BrokerFlags, EvidenceError};
use sealbus_node::{AgentError, Home, HomeError};
use sealbus_program::flags::GlobalFlags;
use sealbus_program::logging::{self, Style};
use sealbus_program::{StopSignal, say};
use sealbus_relay::ServiceError;

const AFTER_HELP: &str = "\
Its home must have joined with `sealbus join`, and an invite of --kind broker.

Exit codes: 0 stopped; 2 wrong usage; 3 refused or revoked; 4 the authority is unreachable; 1 anything else.";

/// Run an attested broker of Sealbus
#[derive(Parser)]
#[command(name = "sealbus-broker", version, after_help = AFTER_HELP, max_term_width = 110)]
struct Arguments {
    #[command(flatten)]
    global: GlobalFlags,
    #[command(flatten)]
    broker: BrokerFlags,
}

fn main() -> ExitCode {
    let Arguments { global, broker } = Arguments::parse();
    logging::start(&global, Style::Server);
    let Some(home) = global.home().map(Home::new) else {
        return fail("this user has no home folder", (2, Some("name one with --home")));
    };
    let outcome = tokio::runtime::Runtime::new().and_then(|runtime| {
        let outcome = runtime
            .block_on(async { Ok(sealbus_broker::run(home, broker, StopSignal::listen()?, Box::new(|_| None)).await) });
        // A file that is being saved gets a moment to finish.
        runtime.shutdown_timeout(Duration::from_millis(500));
        outcome
    });
    match outcome {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => fail(&error, code_and_remedy(&error)),
        Err(error) => fail(error, (1, None)),
    }
}

fn fail(error: impl Display, (code, remedy): (u8, Option<&str>)) -> ExitCode {
    say!("error: {error}");
    remedy.into_iter().for_each(|remedy| say!("help: {remedy}"));
    ExitCode::from(code)
}

fn code_and_remedy(error: &BrokerError) -> (u8, Option<&'static str>) {
    use ServiceError as Service;
    match error {
        BrokerError::NotAttested(_) => (3, Some("`sealbus attest list` in the authority's home shows what it allows")),
        BrokerError::NoEvidence(EvidenceError::Unavailable(_)) => {
            (2, Some("name what this machine is with --platform; simulated and trusted need no hardware"))
        }
        BrokerError::NoEvidence(_) => (1, None),
        BrokerError::Service(error) => match error {
            Service::OtherKind { .. }
            | Service::Home(HomeError::NotJoined(_))
            | Service::Agent(AgentError::Home(HomeError::NotJoined(_))) => {
                (2, Some("run `sealbus join FILE` in a home of its own, with an invite made with --kind broker"))
            }
            Service::Revoked(_) => (3, None),
            Service::Agent(AgentError::Unreachable { .. }) => {
                (4, Some("a broker starts only while its authority runs"))
            }
            Service::Listen(_) => (1, Some("choose another address with --listen")),
            Service::AlreadyRunning(_) => (1, Some("stop that one first")),
            Service::Sync { .. } => (1, Some("check the disk, then start the broker again")),
            Service::Home(_) | Service::Agent(_) => (1, None),
        },
    }
}
