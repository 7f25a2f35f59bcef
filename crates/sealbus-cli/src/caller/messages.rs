//! The replies of a server that runs a command. They are CBOR, so the names of fields and variants are the format.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::invites::{InviteFiles, InviteStep};
use super::output::Output;
use crate::failure::Failure;

/// One reply. The last is `Declined` or `Finished`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// The server does not understand the request, and has run none of it. Every version must keep this spelling.
    Declined,
    Output(Output),
    /// Something for the caller's own part of the command, such as entries of the audit log to verify.
    Data(Bytes),
    /// The command waits for the answer, which is a `Result<(), Failure>`.
    Question(Question),
    Finished(Result<(), Failure>),
}

/// Something that the caller must have done before the command goes on.
#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// To show all the output so far, and to deal with all the data.
    Shown,
    Invite(InviteStep),
}

impl Question {
    /// Does what is asked. Output is shown in order, so any that came earlier has been.
    pub(crate) fn answer(self, invites: &mut InviteFiles) -> Result<(), Failure> {
        match self {
            Self::Shown => Ok(()),
            Self::Invite(step) => invites.take(step),
        }
    }
}
