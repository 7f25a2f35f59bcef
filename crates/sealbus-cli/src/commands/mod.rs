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

use std::path::{Path, PathBuf};

use futures_util::future::LocalBoxFuture;
pub(crate) use request::copy_warnings;
use sealbus::{Client, Error};
use sealbus_node::{Agent, Home, INVITE_VARIABLE};
use sealbus_proto::wire::enrol::Invite;
use sealbus_server::authority::Authority;

use crate::args::{Arguments, AttestCommand, Command, Json, ModuleCommand, StoreCommand};
use crate::caller::exchange::Operator;
use crate::caller::invites::InviteFiles;
use crate::commands::request::Inputs;
use crate::commands::shared::describe::logs::waiting_spools;
use crate::failure::{Exit, Failure};

/// Runs the command that the arguments name.
pub(crate) async fn run(Arguments { global, command }: Arguments) -> Result<(), Failure> {
    let home = || find_home(global.home());
    // A member's command may join in memory. So may a policy command, except in the authority's own home.
    let member = async || member_home(home()).await;
    let operator = async || match home() {
        Ok(home) if Authority::is_in(&home) => Ok(home),
        _ => member().await,
    };
    match command {
        Command::Demo { console } => boxed(demo::run(console)).await,
        Command::Init { domain, addresses, approver } => {
            boxed(identity::enrol::init(&home()?, domain, addresses, approver)).await
        }
        Command::Join { file } => boxed(join(&home()?, &file)).await,
        Command::Locate { address, of: None } => boxed(identity::locate::run(&home()?, &address)).await,
        Command::Serve(serve) => boxed(network::servers::serve(&home()?, serve, request::handle)).await,
        Command::Store(StoreCommand::Move { url, danger_plaintext }) => {
            boxed(network::store::run_move(&home()?, &url, danger_plaintext)).await
        }
        Command::Relay { addresses, no_listen, monitoring } => {
            boxed(network::servers::relay(home()?, addresses, no_listen, &monitoring)).await
        }
        Command::Broker(broker) => boxed(network::servers::broker(home()?, broker)).await,
        Command::Preview(preview) => boxed(policy::preview::run(&operator().await?, preview)).await,
        Command::Pub(publish) => boxed(data::publish::run(&member().await?, publish)).await,
        Command::Sub(subscribe) => boxed(data::subscribe::run(&member().await?, subscribe)).await,
        Command::Gateway(command) => boxed(data::gateway::run(member, command)).await,
        Command::Doctor(flags) => boxed(ops::doctor::run(&member().await?, flags)).await,
        Command::Audit(command) => boxed(ops::audit::run(operator, command)).await,
        Command::Backup(flags) => boxed(ops::backup::back_up(&operator().await?, flags)).await,
        Command::Restore(flags) => boxed(ops::backup::restore(&home()?, flags)).await,
        Command::Completions { shell } => ops::manual::completions(shell),
        Command::Man { folder } => ops::manual::pages(&folder),
        Command::Bench(flags) => boxed(data::bench::run(&member().await?, flags)).await,
        Command::Inspect { stream, count, json } => {
            boxed(data::inspect::run(&member().await?, &stream, count, json.json)).await
        }
        Command::Attest(AttestCommand::Verify(flags)) => identity::attest::verify(&flags),
        Command::Attest(AttestCommand::Measure { platform, program, json }) => {
            boxed(identity::attest::measure(&home()?, platform.into(), program, json.json)).await
        }
        Command::Module(ModuleCommand::Approve { files, key }) => boxed(policy::module::approve(files, &key)).await,
        Command::Module(ModuleCommand::Keygen { file }) => policy::module::keygen(&file),
        Command::Module(ModuleCommand::Rekey { new, key }) => boxed(policy::module::rekey(&home()?, &new, key)).await,
        Command::Status { clear_alarms: false, node, json: Json { json } } => match operator().await? {
            home if Authority::is_in(&home) && !node => boxed(request::run(&home, command)).await,
            home => boxed(status(&home, node, json)).await,
        },
        command => boxed(request::run(&operator().await?, command)).await,
    }
}

/// A new home in memory if `SEALBUS_INVITE` is set, and otherwise `named`.
async fn member_home(named: Result<Home, Failure>) -> Result<Home, Failure> {
    let joined = Client::internal_invited_home().await.map_err(|error| match error {
        Error::Unreachable(_) => Failure::new(Exit::Unreachable, error)
            .help("a node in memory starts only while `sealbus serve` runs, at an address that its invite names"),
        error => error.into(),
    });
    let Some(home) = joined? else { return named };
    if let Some(named) = named.ok().filter(|named| named.identity().is_ok()) {
        let (own, unused) = (home.identity()?.name, named.path().display());
        say!("warning: {INVITE_VARIABLE} is set, so this acts as {own}, and not as the node in {unused}");
    }
    Ok(home)
}

/// `join`. An operator hands its authority an invite that is for the whole domain.
async fn join(home: &Home, file: &Path) -> Result<(), Failure> {
    let text = identity::enrol::read_invite(file)?;
    match Invite::from_text(&text).ok().filter(|invite| invite.kind.is_partner()) {
        None => identity::enrol::join(home, &text).await,
        Some(invite) if Authority::is_in(home) => {
            identity::enrol::join_as_authority(home, Some(&Authority::open(home).await?), &invite).await
        }
        Some(invite) if home.lease()?.is_some_and(|lease| lease.snapshot.config.is_operator) => {
            let inputs = Inputs::Invite(invite.into());
            request::run_as(&Operator::connect(home).await?, inputs, &mut InviteFiles::new(None)).await
        }
        Some(invite) => identity::enrol::join_as_authority(home, None, &invite).await,
    }
}

/// `status` of the node in `home`, or of the domain if that is an operator's and `of_node` is not set.
async fn status(home: &Home, of_node: bool, as_json: bool) -> Result<(), Failure> {
    let agent = Agent::start(home.clone()).await?;
    match Operator::of(agent.clone()) {
        Ok(operator) if !of_node => {
            let inputs = Inputs::Spools(waiting_spools(home));
            let shown = request::run_as(&operator, inputs, &mut InviteFiles::new(None)).await;
            shown.map_err(|failure| failure.help("`sealbus status --node` shows this node alone"))
        }
        _ => ops::status::of_node(&agent, as_json).await,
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
