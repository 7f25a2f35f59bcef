//! Reading what a policy command needs from its caller's machine, before it runs.

use std::path::Path;

use sealbus_node::Home;
use sealbus_proto::wire::enrol;
use serde::{Deserialize, Serialize};

use crate::args::{Command, Invite, ModuleCommand, StreamCommand};
use crate::commands::identity::bulk;
use crate::commands::policy::carrier::CredentialFiles;
use crate::commands::policy::file::{self, PolicyFile};
use crate::commands::policy::module::ApprovedModule;
use crate::commands::shared::describe::logs::{WaitingSpool, waiting_spools};
use crate::failure::{Exit, Failure};

/// The content of the files that a command line names, and of standard input.
#[derive(Serialize, Deserialize)]
pub(crate) enum Inputs {
    None,
    /// The list of `invite --from`.
    List(String),
    Credentials(CredentialFiles),
    Policy(PolicyFile),
    /// The invite of `join`, which is for a peer or a child.
    Invite(Box<enrol::Invite>),
    Module(Box<ApprovedModule>),
    /// The spools in the caller's home, for `status`.
    Spools(Vec<WaitingSpool>),
}

impl Inputs {
    pub(super) async fn read(home: &Home, command: &Command) -> Result<Self, Failure> {
        Ok(match command {
            Command::Invite(Invite { out, .. }) if out == Path::new("-") => {
                let refusal = Failure::new(Exit::BadInput, "an invite is a secret, so it is not printed");
                return Err(refusal.help("name a file with --out"));
            }
            Command::Invite(Invite { from: Some(list), .. }) => Self::List(bulk::text_of(list)?),
            Command::Stream(StreamCommand::Add(stream) | StreamCommand::Set { stream, .. }) => {
                let flags = &stream.carrier_flags;
                Self::Credentials(CredentialFiles::read(
                    flags.via_credentials.iter().chain(&flags.via_setup_credentials),
                ))
            }
            Command::Apply(flags) => Self::Policy(file::read_file(&flags.file)?),
            Command::Module(ModuleCommand::Add { files, key, .. }) => {
                Self::Module(ApprovedModule::read(home, files, key.as_deref()).await?.into())
            }
            Command::Status { .. } => Self::Spools(waiting_spools(home)),
            _ => Self::None,
        })
    }
}
