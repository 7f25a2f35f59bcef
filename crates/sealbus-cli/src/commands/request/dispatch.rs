//! The commands that work on an authority's state, wherever that is loaded. None of them opens a path that it is given,
//! or uses standard input or output: see [`crate::caller`].

use futures_util::future::LocalBoxFuture;
use sealbus_server::authority::Authority;

use super::inputs::Inputs;
use crate::args::{AttestCommand, Command, ModuleCommand, StoreCommand, StreamCommand};
use crate::commands::{identity, network, ops, policy};
use crate::failure::{Exit, Failure};

/// Runs a policy command, and refuses any other.
pub(super) fn run(authority: &Authority, command: Command, inputs: Inputs) -> LocalBoxFuture<'_, Result<(), Failure>> {
    match (command, inputs) {
        (Command::Invite(flags), Inputs::None) if flags.from.is_none() => {
            Box::pin(identity::invite::run(authority, flags, None))
        }
        (Command::Invite(flags), Inputs::List(list)) => Box::pin(identity::invite::run(authority, flags, Some(list))),
        (Command::Members(json), _) => Box::pin(identity::members::list(authority, json.json)),
        (Command::Member(command), _) => Box::pin(policy::member::run(authority, command)),
        (Command::Join { .. }, Inputs::Invite(invite)) if invite.kind.is_partner() => {
            Box::pin(
                async move { identity::enrol::join_as_authority(authority.home(), Some(authority), &invite).await },
            )
        }
        (Command::Locate { address, of: Some(partner) }, _) => {
            Box::pin(async move { identity::locate::partner(authority, &address, &partner).await })
        }
        (Command::Store(StoreCommand::Forget { address }), _) => Box::pin(network::store::forget(authority, address)),
        (Command::Limit(limit), _) => Box::pin(identity::partners::limit(authority, limit)),
        (Command::Peers(json), _) => Box::pin(identity::partners::list(authority, json.json)),
        (Command::Rekey { name, node, admit_copy, json }, _) => {
            Box::pin(
                async move { identity::rekey::run(authority, &name, node.as_deref(), admit_copy, json.json).await },
            )
        }
        (Command::Pad(command), _) => Box::pin(identity::pad::run(authority, command)),
        (Command::Root(command), _) => Box::pin(identity::root::run(authority, command)),
        (Command::Attest(AttestCommand::List(json)), _) => Box::pin(identity::attest::list(authority, json.json)),
        (Command::Attest(AttestCommand::Allow { measurement, min_patch, accept, until }), _) => {
            Box::pin(identity::attest::allow(authority, measurement, min_patch, accept, until))
        }
        (Command::Attest(AttestCommand::Deny { measurement }), _) => {
            Box::pin(identity::attest::deny(authority, measurement))
        }
        (Command::Attest(AttestCommand::Period { period }), _) => {
            Box::pin(identity::attest::set_period(authority, period))
        }

        (Command::Link(command), _) => Box::pin(network::links::link(authority, command)),
        (Command::Attach(attach), _) => Box::pin(network::links::attach(authority, attach)),
        (Command::Drain(drain), _) => Box::pin(network::drain::run(authority, drain)),

        (Command::Stream(command), Inputs::Credentials(files)) => {
            Box::pin(policy::stream::run(authority, command, files))
        }
        (Command::Stream(command @ (StreamCommand::Permissions { .. } | StreamCommand::Remove { .. })), _) => {
            Box::pin(policy::stream::run(authority, command, Default::default()))
        }
        (Command::Streams(json), _) => Box::pin(policy::stream::list(authority, json.json)),
        (Command::Rotate { stream, json }, _) => {
            Box::pin(async move { policy::stream::rotate(authority, &stream, json.json).await })
        }
        (Command::Erase(erase), _) => Box::pin(policy::erase::run(authority, erase)),
        (Command::Grant(grant), _) => Box::pin(policy::grants::grant(authority, grant)),
        (Command::Revoke(revoke), _) => Box::pin(policy::grants::revoke(authority, revoke)),
        (Command::Readmit { member, json }, _) => {
            Box::pin(async move { policy::grants::readmit(authority, &member, json.json).await })
        }
        (Command::Grants { stream, json }, _) => {
            Box::pin(async move { policy::grants::list(authority, stream.as_deref(), json.json).await })
        }
        (Command::Export, _) => Box::pin(policy::file::export(authority)),
        (Command::Apply(flags), Inputs::Policy(file)) => Box::pin(policy::file::apply(authority, flags, file)),
        (Command::Module(ModuleCommand::Add { json, .. }), Inputs::Module(module)) => {
            Box::pin(policy::module::add(authority, *module, json.json))
        }
        (Command::Module(ModuleCommand::List(json)), _) => Box::pin(policy::module::list(authority, json.json)),
        (Command::Module(ModuleCommand::Ban { module }), _) => {
            Box::pin(policy::module::set_banned(authority, module, true))
        }
        (Command::Module(ModuleCommand::Unban { module }), _) => {
            Box::pin(policy::module::set_banned(authority, module, false))
        }

        (Command::Status { clear_alarms, json, .. }, Inputs::Spools(spools)) => {
            Box::pin(ops::status::of_domain(authority, spools, clear_alarms, json.json))
        }
        (Command::Recover { confirm, discard, json }, _) => {
            Box::pin(ops::recover::run(authority, confirm, discard.discard, json.json))
        }
        _ => Box::pin(refuse()),
    }
}

/// Sends an operator what it needs for a command that reads its own files, or verifies what it is sent.
pub(super) fn supply(authority: &Authority, command: Command) -> LocalBoxFuture<'_, Result<(), Failure>> {
    match command {
        Command::Audit(_) => Box::pin(ops::audit::send_log(authority)),
        Command::Backup(flags) if flags.new_key.is_none() => Box::pin(ops::backup::send(authority)),
        Command::Doctor(flags) => Box::pin(ops::doctor::send_findings(authority, flags.stream)),
        Command::Preview(flags) => Box::pin(policy::preview::send_plan(authority, flags)),
        _ => Box::pin(refuse()),
    }
}

async fn refuse() -> Result<(), Failure> {
    Err(Failure::new(Exit::BadInput, "an authority's server does not run that command"))
}
