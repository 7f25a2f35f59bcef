//! The caller's end of a request: through the socket in the authority's home, or over an operator's management link.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;

use bytes::Bytes;
use sealbus_net::OwnedTask;
use sealbus_node::{Agent, Home, HomeError};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::RequestRefusal;
use sealbus_proto::wire::{decode, encode};
use sealbus_server::ServerError;
use sealbus_server::authority::{Answers, Replies, send_request, send_request_on};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::invites::InviteFiles;
use super::messages::Reply;
use super::output::Output;
use crate::failure::{Exit, Failure};

/// The version of requests and replies, and the release. A server runs only requests of its own, since the same words
/// may mean something else to another.
pub(crate) const VERSION: &str = concat!("2/", env!("CARGO_PKG_VERSION"));

/// A command, with all that it needs from its caller. The server opens no path that is named in it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request<I> {
    pub(crate) version: String,
    /// The command line, with the program's name.
    pub(crate) arguments: Vec<OsString>,
    pub(crate) inputs: Option<I>,
}

/// A member's node that gives policy commands.
pub(crate) struct Operator(Agent);

/// This process's command, as a server runs it.
pub(crate) struct Exchange {
    replies: mpsc::UnboundedReceiver<io::Result<Bytes>>,
    answers: Answers,
    has_begun: bool,
    _reader: OwnedTask,
}

/// A reply that the caller of [`Exchange::follow`] has to deal with.
pub(crate) enum Step {
    /// The server is of another version, and has run nothing.
    Declined,
    Data(Bytes),
    Finished,
}

impl Operator {
    /// Connects as the node in `home`, which is no authority's. It fails at once for a member that is no operator.
    pub(crate) async fn connect(home: &Home) -> Result<Self, Failure> {
        match home.identity().map(|identity| identity.kind) {
            Ok(NodeKind::Member) => Self::of(Agent::start(home.clone()).await?),
            Ok(_) | Err(HomeError::NotJoined(_)) => Err(ServerError::NotAnAuthority(home.path().to_owned()).into()),
            Err(error) => Err(error.into()),
        }
    }

    /// The same, for a node that is running. The authority makes its own check of each command.
    pub(crate) fn of(agent: Agent) -> Result<Self, Failure> {
        if agent.snapshot().config.is_operator { Ok(Self(agent)) } else { Err(RequestRefusal::NotOperator.into()) }
    }

    /// Gives the authority this process's command.
    pub(crate) async fn send(&self, inputs: Option<impl Serialize>) -> Result<Exchange, Failure> {
        let unreachable = |cause: &dyn Display| {
            let address = self.0.authority_addresses().join(", ");
            Failure::new(Exit::Unreachable, format!("cannot give the authority at {address} this command: {cause}"))
                .note("nothing was done")
                .help("an operator's commands need `sealbus serve` to run; `sealbus doctor` checks the way to it")
        };
        let link = self.0.open_request().await.map_err(|error| unreachable(&error))??;
        Ok(Exchange::new(send_request_on(link, &request(inputs)).await.map_err(|error| unreachable(&error))?))
    }

    /// Asks for what this process's command needs from the authority, and does the rest of it here.
    pub(crate) async fn fetch(&self) -> Result<Exchange, Failure> {
        self.send(None::<()>).await
    }
}

impl Exchange {
    /// Gives this process's command to the server that runs in `home`. After an error, it will never run there.
    pub(crate) async fn in_home(home: &Home, inputs: impl Serialize) -> io::Result<Self> {
        send_request(home, &request(Some(inputs))).await.map(Self::new)
    }

    /// Replies are read ahead, so that a pager on standard output does not look to the server like a stuck client. The
    /// queue holds at most the command's output.
    fn new((mut replies, answers): (Replies, Answers)) -> Self {
        let (read, queue) = mpsc::unbounded_channel();
        let _reader = OwnedTask::spawn(async move {
            loop {
                let reply = replies.next().await;
                let is_last = reply.is_err();
                if read.send(reply).is_err() || is_last {
                    break;
                }
            }
        });
        Self { replies: queue, answers, has_begun: false, _reader }
    }

    /// Shows the server's output and answers its questions, up to the next other reply. A failure of the command is an
    /// error.
    pub(crate) async fn follow(&mut self, invites: &mut InviteFiles) -> Result<Step, Failure> {
        let step = async {
            loop {
                let reply = self.replies.recv().await.ok_or_else(|| lost("it has gone"))?.map_err(lost)?;
                let has_begun = std::mem::replace(&mut self.has_begun, true);
                match decode(&reply).map_err(lost)? {
                    Reply::Declined if has_begun => return Err(lost("it declined a command that it had begun")),
                    Reply::Declined => return Ok(Step::Declined),
                    Reply::Finished(outcome) => return outcome.map(|()| Step::Finished),
                    Reply::Data(data) => return Ok(Step::Data(data)),
                    Reply::Output(output) => output.show()?,
                    Reply::Question(question) => {
                        self.answers.send(&encode(&question.answer(invites))).await.map_err(lost)?
                    }
                }
            }
        };
        step.await.inspect_err(|_| _ = Output::Progress(None).show())
    }

    /// The next of the things that an operator fetches. `None` once the server has finished.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        match self.follow(&mut InviteFiles::new(None)).await? {
            Step::Declined => Err(other_version()),
            Step::Data(data) => decode(&data).map(Some).map_err(lost),
            Step::Finished => Ok(None),
        }
    }

    /// Like `next`, for something that must come.
    pub(crate) async fn expect<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        self.next().await?.ok_or_else(|| lost("it left something out"))
    }

    /// Waits for the server to finish.
    pub(crate) async fn finish(mut self) -> Result<(), Failure> {
        self.next::<()>().await.map(drop)
    }
}

fn request(inputs: Option<impl Serialize>) -> Vec<u8> {
    encode(&Request { version: VERSION.into(), arguments: std::env::args_os().collect(), inputs })
}

/// The failure of an operator's command that the server has declined.
pub(crate) fn other_version() -> Failure {
    Failure::new(Exit::Other, "the authority runs another release of Sealbus, and takes commands only from its own")
        .help("install the same release here")
}

/// The failure of a command whose outcome did not arrive. It is never run again, since it may have had its effect.
fn lost(cause: impl Display) -> Failure {
    Failure::new(Exit::Unreachable, format!("lost the server before it had finished this command: {cause}"))
        .note("it is not known whether the command made a change that it has not reported")
        .help("look at the log of `sealbus serve`, and start it again if it has stopped")
        .help("`sealbus audit log` shows whether it did; if not, run this again")
}
