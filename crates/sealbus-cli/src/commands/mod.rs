//! One module for each family of commands.

mod access;
mod attest;
mod audit;
mod backup;
mod bench;
mod bulk;
mod carrier;
mod committer;
mod console;
mod demo;
mod discards;
mod doctor;
mod enrol;
mod gateway;
mod input;
mod inspect;
mod listing;
mod manual;
mod mesh;
mod module;
mod monitoring;
mod network;
mod pad;
mod partners;
mod policy;
mod policy_file;
mod preview;
mod publish;
mod root;
mod servers;
mod status;
mod store;
mod stream;
mod subscribe;

use std::path::PathBuf;

use sealbus_node::Home;

use crate::args::{Arguments, Command};
use crate::failure::{Exit, Failure};

pub(crate) async fn run(Arguments { home, command, .. }: Arguments) -> Result<(), Failure> {
    let home = || find_home(home);
    match command {
        Command::Demo { console } => demo::run(console.as_deref()).await,
        Command::Init { domain, addresses, approver } => enrol::init(&home()?, domain, addresses, approver).await,
        Command::Invite(invite) => enrol::invite(&home()?, invite).await,
        Command::Join { file } => enrol::join(&home()?, &file).await,
        Command::Serve(serve) => servers::serve(&home()?, serve).await,
        Command::Store(command) => store::run(&home()?, command).await,
        Command::Relay { addresses, no_listen, monitoring } => {
            servers::relay(home()?, addresses, no_listen, &monitoring).await
        }
        Command::Broker(broker) => servers::broker(home()?, broker).await,
        Command::Attest(command) => attest::run(home, command).await,
        Command::Link(command) => network::link(&home()?, command).await,
        Command::Attach(attach) => network::attach(&home()?, attach).await,
        Command::Limit(limit) => partners::limit(&home()?, limit).await,
        Command::Peers(json) => partners::list(&home()?, json.json).await,
        Command::Stream(command) => stream::run(&home()?, command).await,
        Command::Grant(grant) => policy::grant(&home()?, grant).await,
        Command::Revoke(revoke) => policy::revoke(&home()?, revoke).await,
        Command::Readmit { member, json } => policy::readmit(&home()?, &member, json.json).await,
        Command::Rotate { stream, json } => stream::rotate(&home()?, &stream, json.json).await,
        Command::Module(command) => module::run(home, command).await,
        Command::Pad(command) => pad::run(&home()?, command).await,
        Command::Root(command) => root::run(&home()?, command).await,
        Command::Preview(preview) => preview::run(&home()?, preview).await,
        Command::Grants { stream, json } => listing::grants(&home()?, stream.as_deref(), json.json).await,
        Command::Members(json) => listing::members(&home()?, json.json).await,
        Command::Streams(json) => listing::streams(&home()?, json.json).await,
        Command::Pub(publish) => publish::run(&home()?, publish).await,
        Command::Sub(subscribe) => subscribe::run(&home()?, subscribe).await,
        Command::Gateway(command) => gateway::run(home, command).await,
        Command::Status { clear_alarms, json } => status::run(&home()?, clear_alarms, json.json).await,
        Command::Export => policy_file::export(&home()?).await,
        Command::Apply(flags) => policy_file::apply(&home()?, flags).await,
        Command::Doctor(flags) => doctor::run(&home()?, flags).await,
        Command::Audit(command) => audit::run(home, command).await,
        Command::Backup(flags) => backup::back_up(&home()?, flags).await,
        Command::Restore(flags) => backup::restore(&home()?, flags).await,
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::pages(&folder),
        Command::Bench(flags) => bench::run(&home()?, flags).await,
        Command::Inspect { stream, count, json } => inspect::run(&home()?, &stream, count, json.json).await,
    }
}

fn find_home(given: Option<PathBuf>) -> Result<Home, Failure> {
    let path = given.or_else(|| Some(std::env::home_dir()?.join(".sealbus")));
    path.map(Home::new)
        .ok_or_else(|| Failure::new(Exit::BadInput, "this user has no home folder").help("name one with --home"))
}
