//! The commands, in five groups. No group imports another: what several need is in `shared`.

mod data;
mod demo;
mod identity;
mod network;
mod ops;
mod policy;
mod shared;

use std::path::PathBuf;

use futures_util::future::LocalBoxFuture;
use sealbus_node::Home;

use crate::args::{Arguments, Command};
use crate::failure::{Exit, Failure};

/// Runs the command that the arguments name.
pub(crate) async fn run(Arguments { global, command }: Arguments) -> Result<(), Failure> {
    let home = || find_home(global.home());
    match command {
        Command::Demo { console } => boxed(demo::run(console)).await,
        Command::Init { domain, addresses, approver } => {
            boxed(identity::enrol::init(&home()?, domain, addresses, approver)).await
        }
        Command::Invite(invite) => boxed(identity::invite::run(&home()?, invite)).await,
        Command::Join { file } => boxed(identity::enrol::join(&home()?, &file)).await,
        Command::Locate { address, of } => boxed(identity::locate::run(&home()?, &address, of.as_deref())).await,
        Command::Serve(serve) => boxed(network::servers::serve(&home()?, serve)).await,
        Command::Store(command) => boxed(network::store::run(&home()?, command)).await,
        Command::Relay { addresses, no_listen, monitoring } => {
            boxed(network::servers::relay(home()?, addresses, no_listen, &monitoring)).await
        }
        Command::Broker(broker) => boxed(network::servers::broker(home()?, broker)).await,
        Command::Attest(command) => boxed(identity::attest::run(home, command)).await,
        Command::Link(command) => boxed(network::links::link(&home()?, command)).await,
        Command::Attach(attach) => boxed(network::links::attach(&home()?, attach)).await,
        Command::Drain(drain) => boxed(network::drain::run(&home()?, drain)).await,
        Command::Limit(limit) => boxed(identity::partners::limit(&home()?, limit)).await,
        Command::Peers(json) => boxed(identity::partners::list(&home()?, json.json)).await,
        Command::Stream(command) => boxed(policy::stream::run(&home()?, command)).await,
        Command::Grant(grant) => boxed(policy::grants::grant(&home()?, grant)).await,
        Command::Revoke(revoke) => boxed(policy::grants::revoke(&home()?, revoke)).await,
        Command::Readmit { member, json } => boxed(policy::grants::readmit(&home()?, &member, json.json)).await,
        Command::Rotate { stream, json } => boxed(policy::stream::rotate(&home()?, &stream, json.json)).await,
        Command::Module(command) => boxed(policy::module::run(home, command)).await,
        Command::Rekey { name, admit_copy, json } => {
            boxed(identity::rekey::run(&home()?, &name, admit_copy, json.json)).await
        }
        Command::Pad(command) => boxed(identity::pad::run(&home()?, command)).await,
        Command::Root(command) => boxed(identity::root::run(&home()?, command)).await,
        Command::Preview(preview) => boxed(policy::preview::run(&home()?, preview)).await,
        Command::Grants { stream, json } => boxed(policy::grants::list(&home()?, stream.as_deref(), json.json)).await,
        Command::Members(json) => boxed(identity::members::list(&home()?, json.json)).await,
        Command::Streams(json) => boxed(policy::stream::list(&home()?, json.json)).await,
        Command::Pub(publish) => boxed(data::publish::run(&home()?, publish)).await,
        Command::Sub(subscribe) => boxed(data::subscribe::run(&home()?, subscribe)).await,
        Command::Gateway(command) => boxed(data::gateway::run(home, command)).await,
        Command::Status { clear_alarms, json } => boxed(ops::status::run(&home()?, clear_alarms, json.json)).await,
        Command::Export => boxed(policy::file::export(&home()?)).await,
        Command::Apply(flags) => boxed(policy::file::apply(&home()?, flags)).await,
        Command::Doctor(flags) => boxed(ops::doctor::run(&home()?, flags)).await,
        Command::Audit(command) => boxed(ops::audit::run(home, command)).await,
        Command::Backup(flags) => boxed(ops::backup::back_up(&home()?, flags)).await,
        Command::Recover { confirm, discard, json } => {
            boxed(ops::recover::run(&home()?, confirm, discard.discard, json.json)).await
        }
        Command::Restore(flags) => boxed(ops::backup::restore(&home()?, flags)).await,
        Command::Completions { shell } => ops::manual::completions(shell),
        Command::Man { folder } => ops::manual::pages(&folder),
        Command::Bench(flags) => boxed(data::bench::run(&home()?, flags)).await,
        Command::Inspect { stream, count, json } => {
            boxed(data::inspect::run(&home()?, &stream, count, json.json)).await
        }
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
