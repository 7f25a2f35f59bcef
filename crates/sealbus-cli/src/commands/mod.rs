//! The commands, in five groups. No group imports another: what several need is in `shared`. Those that
//! work on an authority's state go through `request`.

mod data;
mod demo;
mod identity;
mod network;
mod ops;
mod policy;
mod request;
mod shared;

use std::path::PathBuf;

use futures_util::future::LocalBoxFuture;
pub(crate) use request::copy_warnings;
use sealbus_node::Home;
use sealbus_server::authority::Authority;

use crate::args::{Arguments, AttestCommand, Command, ModuleCommand};
use crate::failure::{Exit, Failure};

/// Runs the command that the arguments name.
pub(crate) async fn run(Arguments { global, command }: Arguments) -> Result<(), Failure> {
    let home = || find_home(global.home());
    match command {
        Command::Demo { console } => boxed(demo::run(console)).await,
        Command::Init { domain, addresses, approver } => {
            boxed(identity::enrol::init(&home()?, domain, addresses, approver)).await
        }
        Command::Join { file } => boxed(identity::enrol::join(&home()?, &file)).await,
        Command::Locate { address, of } => boxed(identity::locate::run(&home()?, &address, of.as_deref())).await,
        Command::Serve(serve) => boxed(network::servers::serve(&home()?, serve, request::handle)).await,
        Command::Store(command) => boxed(network::store::run(&home()?, command)).await,
        Command::Relay { addresses, no_listen, monitoring } => {
            boxed(network::servers::relay(home()?, addresses, no_listen, &monitoring)).await
        }
        Command::Broker(broker) => boxed(network::servers::broker(home()?, broker)).await,
        Command::Preview(preview) => boxed(policy::preview::run(&home()?, preview)).await,
        Command::Pub(publish) => boxed(data::publish::run(&home()?, publish)).await,
        Command::Sub(subscribe) => boxed(data::subscribe::run(&home()?, subscribe)).await,
        Command::Gateway(command) => boxed(data::gateway::run(home, command)).await,
        Command::Doctor(flags) => boxed(ops::doctor::run(&home()?, flags)).await,
        Command::Audit(command) => boxed(ops::audit::run(home, command)).await,
        Command::Backup(flags) => boxed(ops::backup::back_up(&home()?, flags)).await,
        Command::Restore(flags) => boxed(ops::backup::restore(&home()?, flags)).await,
        Command::Completions { shell } => ops::manual::completions(shell),
        Command::Man { folder } => ops::manual::pages(&folder),
        Command::Bench(flags) => boxed(data::bench::run(&home()?, flags)).await,
        Command::Inspect { stream, count, json } => {
            boxed(data::inspect::run(&home()?, &stream, count, json.json)).await
        }
        Command::Attest(AttestCommand::Verify(flags)) => identity::attest::verify(&flags),
        Command::Attest(AttestCommand::Measure { platform, program, json }) => {
            boxed(identity::attest::measure(&home()?, platform.into(), program, json.json)).await
        }
        Command::Module(ModuleCommand::Approve { files, key }) => boxed(policy::module::approve(files, &key)).await,
        Command::Module(ModuleCommand::Keygen { file }) => policy::module::keygen(&file),
        Command::Module(ModuleCommand::Rekey { new, key }) => boxed(policy::module::rekey(&home()?, &new, key)).await,
        Command::Status { clear_alarms: false, json } if !Authority::is_in(&home()?) => {
            boxed(ops::status::of_node(&home()?, json.json)).await
        }
        command => boxed(request::run(&home()?, command)).await,
    }
}

/// Hides a command's future behind a pointer. Otherwise all of them are inlined into one function, which is slow to
/// compile.
fn boxed<'a>(command: impl Future<Output = Result<(), Failure>> + 'a) -> LocalBoxFuture<'a, Result<(), Failure>> {
    Box::pin(command)
}

fn find_home(path: Option<PathBuf>) -> Result<Home, Failure> {
    path.map(Home::new)
        .ok_or_else(|| Failure::new(Exit::BadInput, "this user has no home folder").help("name one with --home"))
}
