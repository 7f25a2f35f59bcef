//! Policy commands as requests to the authority's server, which already has the domain loaded.
//!
//! The server parses the same command line, and runs the same code, as this process would. In the authority's home, a
//! command opens the database itself if no server takes it.

mod dispatch;
mod inputs;
mod warnings;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use sealbus_node::Home;
use sealbus_proto::wire::decode;
use sealbus_server::authority::{Authority, Requester};

pub(super) use self::inputs::Inputs;
pub(crate) use self::warnings::copy_warnings;
use crate::args::{self, Command};
use crate::caller::exchange::{Exchange, Operator, Request, Step, VERSION, other_version};
use crate::caller::invites::InviteFiles;
use crate::caller::messages::Reply;
use crate::caller::{self, Caller};
use crate::failure::Failure;

/// Runs this process's command in the authority's home, or from an operator's.
pub(super) async fn run(home: &Home, command: Command) -> Result<(), Failure> {
    let operator = if Authority::is_in(home) { None } else { Some(Operator::connect(home).await?) };
    let inputs = Inputs::read(home, &command).await?;
    let mut invites =
        InviteFiles::new(if let Command::Invite(flags) = &command { Some(flags.out.clone()) } else { None });
    if let Some(operator) = operator {
        return run_as(&operator, inputs, &mut invites).await;
    }
    match Exchange::in_home(home, &inputs).await {
        Ok(mut exchange) => match exchange.follow(&mut invites).await? {
            Step::Declined => tracing::debug!("the server is of another version, so this command opens the database"),
            Step::Data(_) | Step::Finished => return Ok(()),
        },
        Err(error) => tracing::debug!("no server takes this command ({error}), so it opens the database"),
    }
    let authority = Authority::open(home).await?;
    Caller::Local(invites.into()).scope(dispatch::run(&authority, command, inputs)).await
}

/// Runs this process's command over an operator's management link.
pub(super) async fn run_as(operator: &Operator, inputs: Inputs, invites: &mut InviteFiles) -> Result<(), Failure> {
    match operator.send(Some(inputs)).await?.follow(invites).await? {
        Step::Declined => Err(other_version()),
        Step::Data(_) | Step::Finished => Ok(()),
    }
}

/// Runs a request in the server.
pub(super) fn handle(authority: Arc<Authority>, request: Bytes, requester: Requester) -> LocalBoxFuture<'static, ()> {
    let work = async move {
        let request = decode::<Request<Inputs>>(&request).ok().filter(|request| request.version == VERSION);
        let command = request.and_then(|request| Some((args::parse_request(request.arguments)?, request.inputs)));
        let Some((command, inputs)) = command else { return caller::reply(&Reply::Declined) };
        let running = match inputs {
            Some(inputs) => dispatch::run(&authority, command, inputs),
            None => dispatch::supply(&authority, command),
        };
        caller::reply(&Reply::Finished(warnings::pass_on(running).await));
    };
    Box::pin(Caller::Remote(requester).scope(work))
}
