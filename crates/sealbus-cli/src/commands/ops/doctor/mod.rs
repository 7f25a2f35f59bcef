//! `doctor`: explains why nothing arrives. It only reads, and shows no event content.

mod findings;
mod node;
mod sample;
mod stream;

use findings::{Check, Findings};
use sealbus::{Client, ClientOptions};
use sealbus_model::{StreamName, View};
use sealbus_node::{Agent, AgentError, Home};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_server::authority::Authority;

use crate::args::Doctor;
use crate::caller;
use crate::caller::exchange::Operator;
use crate::failure::Failure;
use crate::values;

pub(crate) async fn run(home: &Home, flags: Doctor) -> Result<(), Failure> {
    let (identity, filter) = (home.identity()?, values::filter(flags.filter.as_deref(), flags.topic.as_ref())?);
    let name = flags.stream.map(|stream| StreamName::parse_in(&stream, identity.name.domain())).transpose()?;
    let mut findings = Findings::default();
    let state = node::open_authority(home, &mut findings).await;
    match Agent::start(home.clone()).await {
        Ok(agent) => {
            node::examine(&agent, name.as_ref(), &mut findings).await;
            let is_able = !findings.has_fault(Check::Lease) && !findings.has_fault(Check::Grant);
            match name.clone().filter(|_| is_able) {
                Some(name) if identity.kind == NodeKind::Member => {
                    let record = state.as_ref().and_then(|state| state.stream_named(&name));
                    let views = record.into_iter().flat_map(|record| record.readings().map(|(.., granted)| granted));
                    let grants = View::new(views.filter(|view| !view.is_full()).flat_map(View::scopes).cloned());
                    let client = Client::internal_open(home.clone(), ClientOptions::default()).await?;
                    stream::examine(&client, &name, filter.as_ref(), grants.scopes(), &mut findings).await;
                }
                Some(name) => node::examine_assignment(&agent, &name, &mut findings),
                None => {}
            }
            if let Some(operator) = agent.check_link().ok().and_then(|()| Operator::of(agent).ok()) {
                let mut exchange = operator.fetch().await?;
                findings.extend(exchange.expect().await?);
                exchange.finish().await?;
            }
        }
        Err(error @ AgentError::Unreachable { .. }) => findings.unreachable_authority(&error),
        Err(error) => return Err(error.into()),
    }
    for error in home.spools().into_iter().filter_map(|stream| home.spooled_events(stream).err()) {
        findings.fault(Check::Upkeep, error, "no publisher with a spool starts on that stream until this is put right");
    }
    state.iter().for_each(|state| node::examine_authority(state, name.as_ref(), &mut findings));
    findings.report(flags.json.json)
}

/// Sends an operator the findings that only the authority has.
pub(crate) async fn send_findings(authority: &Authority, stream: Option<String>) -> Result<(), Failure> {
    let (state, mut findings) = (authority.state().await?, Findings::default());
    let name = stream.map(|stream| StreamName::parse_in(&stream, state.domain())).transpose()?;
    node::examine_authority(&state, name.as_ref(), &mut findings);
    caller::send(&findings).await
}
