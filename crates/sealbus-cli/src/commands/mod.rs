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

pub(crate) async fn run(Arguments { home, command, .. }: Arguments) -> Result<(), Failure> {
    let home = || find_home(home);
    match command {
        Command::Demo { console } => separately(demo::run(console)).await,
        Command::Init { domain, addresses, approver } => {
            separately(identity::enrol::init(&home()?, domain, addresses, approver)).await
        }
        Command::Invite(invite) => separately(identity::invite::run(&home()?, invite)).await,
        Command::Join { file } => separately(identity::enrol::join(&home()?, &file)).await,
        Command::Serve(serve) => separately(network::servers::serve(&home()?, serve)).await,
        Command::Store(command) => separately(network::store::run(&home()?, command)).await,
        Command::Relay { addresses, no_listen, monitoring } => {
            separately(network::servers::relay(home()?, addresses, no_listen, &monitoring)).await
        }
        Command::Broker(broker) => separately(network::servers::broker(home()?, broker)).await,
        Command::Attest(command) => separately(identity::attest::run(home, command)).await,
        Command::Link(command) => separately(network::links::link(&home()?, command)).await,
        Command::Attach(attach) => separately(network::links::attach(&home()?, attach)).await,
        Command::Limit(limit) => separately(identity::partners::limit(&home()?, limit)).await,
        Command::Peers(json) => separately(identity::partners::list(&home()?, json.json)).await,
        Command::Stream(command) => separately(policy::stream::run(&home()?, command)).await,
        Command::Grant(grant) => separately(policy::grants::grant(&home()?, grant)).await,
        Command::Revoke(revoke) => separately(policy::grants::revoke(&home()?, revoke)).await,
        Command::Readmit { member, json } => separately(policy::grants::readmit(&home()?, &member, json.json)).await,
        Command::Rotate { stream, json } => separately(policy::stream::rotate(&home()?, &stream, json.json)).await,
        Command::Module(command) => separately(policy::module::run(home, command)).await,
        Command::Pad(command) => separately(identity::pad::run(&home()?, command)).await,
        Command::Root(command) => separately(identity::root::run(&home()?, command)).await,
        Command::Preview(preview) => separately(policy::preview::run(&home()?, preview)).await,
        Command::Grants { stream, json } => {
            separately(policy::grants::list(&home()?, stream.as_deref(), json.json)).await
        }
        Command::Members(json) => separately(identity::members::list(&home()?, json.json)).await,
        Command::Streams(json) => separately(policy::stream::list(&home()?, json.json)).await,
        Command::Pub(publish) => separately(data::publish::run(&home()?, publish)).await,
        Command::Sub(subscribe) => separately(data::subscribe::run(&home()?, subscribe)).await,
        Command::Gateway(command) => separately(data::gateway::run(home, command)).await,
        Command::Status { clear_alarms, json } => separately(ops::status::run(&home()?, clear_alarms, json.json)).await,
        Command::Export => separately(policy::file::export(&home()?)).await,
        Command::Apply(flags) => separately(policy::file::apply(&home()?, flags)).await,
        Command::Doctor(flags) => separately(ops::doctor::run(&home()?, flags)).await,
        Command::Audit(command) => separately(ops::audit::run(home, command)).await,
        Command::Backup(flags) => separately(ops::backup::back_up(&home()?, flags)).await,
        Command::Restore(flags) => separately(ops::backup::restore(&home()?, flags)).await,
        Command::Completions { shell } => ops::manual::completions(shell),
        Command::Man { folder } => ops::manual::pages(&folder),
        Command::Bench(flags) => separately(data::bench::run(&home()?, flags)).await,
        Command::Inspect { stream, count, json } => {
            separately(data::inspect::run(&home()?, &stream, count, json.json)).await
        }
    }
}

/// Hides a command's future behind a pointer. Otherwise all of them are inlined into one function, which is slow to
/// compile.
fn separately<'a>(command: impl Future<Output = Result<(), Failure>> + 'a) -> LocalBoxFuture<'a, Result<(), Failure>> {
    Box::pin(command)
}

fn find_home(given: Option<PathBuf>) -> Result<Home, Failure> {
    let path = given.or_else(|| Some(std::env::home_dir()?.join(".sealbus")));
    path.map(Home::new)
        .ok_or_else(|| Failure::new(Exit::BadInput, "this user has no home folder").help("name one with --home"))
}
