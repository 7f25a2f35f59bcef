//! Policy commands as requests to the authority's server, which already has the domain loaded.
//!
//! The server parses the same command line, and runs the same code, as this process would. Only if no server takes the
//! request does the command open the database itself.

mod dispatch;
mod inputs;
mod warnings;

use std::ffi::OsString;
use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use inputs::Inputs;
use sealbus_net::OwnedTask;
use sealbus_node::Home;
use sealbus_proto::wire::{decode, encode};
use sealbus_server::ServerError;
use sealbus_server::authority::{Answers, Authority, Replies, Requester, send_request};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
pub(crate) use warnings::copy_warnings;

use crate::args::{self, Command};
use crate::caller::invites::InviteFiles;
use crate::caller::messages::Reply;
use crate::caller::output::Output;
use crate::caller::{self, Caller};
use crate::failure::{Exit, Failure};

/// The version of requests and replies, and the release. A server runs only requests of its own, since the same words
/// may mean something else to another.
const VERSION: &str = concat!("1/", env!("CARGO_PKG_VERSION"));

/// A command, with all that it needs from its caller. The server opens no path that is named in it.
#[derive(Serialize, Deserialize)]
struct Request {
    version: String,
    /// The command line, with the program's name.
    arguments: Vec<OsString>,
    inputs: Inputs,
}

/// Runs this process's command, in the home's server if one takes it.
pub(super) async fn run(home: &Home, command: Command) -> Result<(), Failure> {
    if !Authority::is_in(home) {
        return Err(ServerError::NotAnAuthority(home.path().to_owned()).into());
    }
    let inputs = Inputs::read(home, &command).await?;
    let request = Request { version: VERSION.into(), arguments: std::env::args_os().collect(), inputs };
    let mut invites =
        InviteFiles::new(if let Command::Invite(flags) = &command { Some(flags.out.clone()) } else { None });
    match send_request(home, &encode(&request)).await {
        Ok((replies, answers)) => match follow(replies, answers, &mut invites).await {
            Some(outcome) => return outcome,
            None => tracing::debug!("the server is of another version, so this command opens the database"),
        },
        Err(error) => tracing::debug!("no server takes this command ({error}), so it opens the database"),
    }
    let authority = Authority::open(home).await?;
    Caller::Local(invites.into()).scope(dispatch::run(&authority, command, request.inputs)).await
}

/// Runs a request in the server.
pub(super) fn handle(authority: Arc<Authority>, request: Bytes, requester: Requester) -> LocalBoxFuture<'static, ()> {
    let work = async move {
        let request = decode::<Request>(&request).ok().filter(|request| request.version == VERSION);
        caller::finish(&match request
            .and_then(|request| Some((args::parse_request(request.arguments)?, request.inputs)))
        {
            Some((command, inputs)) => {
                Reply::Finished(warnings::pass_on(dispatch::run(&authority, command, inputs)).await)
            }
            None => Reply::Declined,
        });
    };
    Box::pin(Caller::Remote(requester).scope(work))
}

/// Acts on the server's replies, and returns the command's outcome. `None` if the server declined to begin it.
async fn follow(mut replies: Replies, mut answers: Answers, invites: &mut InviteFiles) -> Option<Result<(), Failure>> {
    // Replies are read ahead, so that a pager on standard output does not look to the server like a stuck client. The
    // queue holds at most the command's output.
    let (read, mut queue) = mpsc::unbounded_channel();
    let _reader = OwnedTask::spawn(async move {
        loop {
            let reply = replies.next().await;
            let is_last = reply.is_err();
            if read.send(reply).is_err() || is_last {
                break;
            }
        }
    });
    let mut has_begun = false;
    loop {
        let reply = queue.recv().await.expect("the reader ends with an error").map_err(lost);
        let step = match reply.and_then(|reply| decode(&reply).map_err(lost)) {
            Ok(Reply::Declined) if !has_begun => return None,
            Ok(Reply::Declined) => Err(lost("it declined a command that it had begun")),
            Ok(Reply::Finished(outcome)) => return Some(outcome),
            Ok(Reply::Output(output)) => output.show().map_err(Failure::from),
            Ok(Reply::Question(question)) => answers.send(&encode(&question.answer(invites))).await.map_err(lost),
            Err(failure) => Err(failure),
        };
        if step.is_err() {
            let _ = Output::Progress(None).show();
            return Some(step);
        }
        has_begun = true;
    }
}

/// The failure of a command whose outcome did not arrive. It is never run again, since it may have had its effect.
fn lost(cause: impl Display) -> Failure {
    Failure::new(Exit::Unreachable, format!("lost the server before it had finished this command: {cause}"))
        .note("it is not known whether the command made a change that it has not reported")
        .help("look at the log of `sealbus serve`, and start it again if it has stopped")
        .help("`sealbus audit log` shows whether it did; if not, run this again")
}
