//! The process from which a command was given: its terminal, and the files that it writes.
//!
//! A policy command may run in the authority's server. So it reaches its caller only through this module, and has one
//! implementation for both places. Any other command is its own caller.

pub(crate) mod exchange;
pub(crate) mod invites;
pub(crate) mod messages;
pub(crate) mod output;

use std::cell::RefCell;
use std::rc::Rc;

use invites::InviteFiles;
use messages::{Question, Reply};
use output::Output;
use sealbus_proto::wire::{decode, encode};
use sealbus_server::authority::Requester;
use serde::Serialize;

use crate::failure::{Exit, Failure};

tokio::task_local! {
    static CALLER: Rc<Caller>;
}

/// Where the caller of a policy command is.
pub(crate) enum Caller {
    /// In this process.
    Local(RefCell<InviteFiles>),
    /// At the other end of a request to this server.
    Remote(Requester),
}

impl Caller {
    /// Runs a command for this caller.
    pub(crate) async fn scope<T>(self, command: impl Future<Output = T>) -> T {
        CALLER.scope(Rc::new(self), command).await
    }
}

/// Shows output to the caller. One in another process meets any error itself, and then goes.
pub(crate) fn show(output: Output) -> Result<(), Failure> {
    match CALLER.try_get().as_deref() {
        Ok(Caller::Remote(requester)) => requester.reply(encode(&Reply::Output(output))),
        _ => output.show()?,
    }
    Ok(())
}

/// Shows one message on standard error. This is what `say!` calls.
pub(crate) fn say(line: String) {
    let _ = show(Output::Message(line));
}

/// Has the caller of a policy command do something, and waits until it has.
pub(crate) async fn ask(question: Question) -> Result<(), Failure> {
    match &*CALLER.get() {
        Caller::Local(invites) => question.answer(&mut invites.borrow_mut()),
        Caller::Remote(requester) => {
            let answer = requester.ask(encode(&Reply::Question(question))).await;
            answer.and_then(|answer| decode(&answer).ok()).ok_or_else(gone)?
        }
    }
}

/// Sends an operator something that it has come to fetch, and waits until it has dealt with that.
pub(crate) async fn send(data: &impl Serialize) -> Result<(), Failure> {
    reply(&Reply::Data(encode(data).into()));
    ask(Question::Shown).await
}

/// Fails if the caller has gone, as after Ctrl-C. That ends a command in its own process, and should end one in a
/// server before it begins a change, and while it waits.
pub(crate) fn require_present() -> Result<(), Failure> {
    match CALLER.try_get().as_deref() {
        Ok(Caller::Remote(requester)) if requester.is_gone() => Err(gone()),
        _ => Ok(()),
    }
}

/// Sends a reply to a caller in another process.
pub(crate) fn reply(reply: &Reply) {
    if let Caller::Remote(requester) = &*CALLER.get() {
        requester.reply(encode(reply));
    }
}

fn gone() -> Failure {
    Failure::new(Exit::Other, "the command's own process has gone")
}
