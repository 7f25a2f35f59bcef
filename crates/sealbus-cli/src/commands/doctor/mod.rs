//! `doctor`. It only reads, and shows no event content.

mod node;
mod sample;
mod stream;

use sealbus::Client;
use sealbus_model::{StreamName, View};
use sealbus_node::{Agent, AgentError, Home};
use sealbus_proto::wire::enrol::NodeKind;
use serde_json::{Value, json};

use crate::args::Doctor;
use crate::failure::{Exit, Failure};
use crate::{report, values};

/// Where several fail, the first of these is named as the cause, since it explains the others or needs mending anyway.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Check {
    Lease,
    Grant,
    Route,
    Key,
    Filter,
    Reachability,
    Events,
    Clock,
    Upkeep,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Ok,
    Warning,
    Fault,
}

struct Finding {
    check: Check,
    outcome: Outcome,
    detail: String,
    remedy: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub(super) async fn run(home: &Home, flags: Doctor) -> Result<(), Failure> {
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
                    let client = Client::open(home.path()).await?;
                    stream::examine(&client, &name, filter.as_ref(), grants.scopes(), &mut findings).await;
                }
                Some(name) => node::examine_assignment(&agent, &name, &mut findings),
                None => {}
            }
        }
        Err(error @ AgentError::Unreachable { .. }) => {
            findings.fault(Check::Reachability, error, node::START_THE_AUTHORITY)
        }
        Err(error) => return Err(error.into()),
    }
    state.iter().for_each(|state| node::examine_authority(state, name.as_ref(), &mut findings));
    findings.report(flags.json.json)
}

impl Findings {
    fn ok(&mut self, check: Check, detail: impl ToString) {
        self.add(check, Outcome::Ok, detail, "");
    }

    fn warning(&mut self, check: Check, detail: impl ToString, remedy: impl ToString) {
        self.add(check, Outcome::Warning, detail, remedy);
    }

    fn fault(&mut self, check: Check, detail: impl ToString, remedy: impl ToString) {
        self.add(check, Outcome::Fault, detail, remedy);
    }

    fn add(&mut self, check: Check, outcome: Outcome, detail: impl ToString, remedy: impl ToString) {
        self.0.push(Finding { check, outcome, detail: detail.to_string(), remedy: remedy.to_string() });
    }

    fn has_fault(&self, check: Check) -> bool {
        self.0.iter().any(|finding| (finding.check, finding.outcome) == (check, Outcome::Fault))
    }

    fn report(&self, as_json: bool) -> Result<(), Failure> {
        let cause = self.0.iter().filter(|one| one.outcome == Outcome::Fault).min_by_key(|one| one.check);
        let (mut checks, mut text) = (Vec::<Value>::new(), String::new());
        for Finding { check, outcome, detail, remedy } in &self.0 {
            let (check, outcome, remedy) =
                (check.name(), outcome.name(), Some(remedy).filter(|remedy| !remedy.is_empty()));
            checks.push(json!({ "check": check, "outcome": outcome, "detail": detail, "remedy": remedy }));
            text += &format!("{outcome:<8} {check:<13} {detail}\n");
            text.extend(remedy.map(|remedy| format!("{:<22} remedy: {remedy}\n", "")));
        }
        report::print(as_json, &json!({ "cause": cause.map(|cause| cause.check.name()), "checks": checks }), &text)?;
        let Some(Finding { check, detail, remedy, .. }) = cause else {
            say!("no fault was found");
            return Ok(());
        };
        let exit = match check {
            Check::Grant => Exit::Denied,
            Check::Lease | Check::Reachability | Check::Route => Exit::Unreachable,
            _ => Exit::Other,
        };
        Err(Failure::new(exit, format!("{}: {detail}", check.name())).help(remedy))
    }
}

impl Check {
    fn name(self) -> &'static str {
        match self {
            Self::Lease => "lease",
            Self::Grant => "grant",
            Self::Route => "route",
            Self::Key => "key",
            Self::Filter => "filter",
            Self::Reachability => "reachability",
            Self::Events => "events",
            Self::Clock => "clock",
            Self::Upkeep => "upkeep",
        }
    }
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}
