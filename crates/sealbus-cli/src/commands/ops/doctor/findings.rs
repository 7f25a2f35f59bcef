//! The results of `doctor`'s checks, and their report.

use sealbus_node::{AgentError, IN_RECOVERY, KEYS_LOST};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::failure::{Exit, Failure};
use crate::remedies::{ADMIT_THE_COPY, END_THE_RECOVERY};
use crate::report;

pub(super) const START_THE_AUTHORITY: &str = "start `sealbus serve` in the authority's home, open the way to its port, \
    or give a new address to `sealbus locate`";

pub(super) const FIX_THE_EVENTS: &str =
    "have its publishers send JSON objects in UTF-8, with no name twice, and with each field that gets a pseudonym";

/// What a finding is about. Where several checks fail, the first in this order is named as the cause, since it explains
/// the others or needs fixing anyway.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Check {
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

/// How a check turned out.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Outcome {
    Ok,
    Warning,
    Fault,
}

/// The result of one check. Its remedy is empty if it needs none.
#[derive(Serialize, Deserialize)]
struct Finding {
    check: Check,
    outcome: Outcome,
    detail: String,
    remedy: String,
}

/// The results of all the checks so far, in order.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings(Vec<Finding>);

impl Findings {
    pub(super) fn unreachable_authority(&mut self, error: &AgentError) {
        let remedy = match error.to_string() {
            cause if cause.contains(IN_RECOVERY) => END_THE_RECOVERY,
            cause if cause.contains(KEYS_LOST) => ADMIT_THE_COPY,
            _ => START_THE_AUTHORITY,
        };
        self.fault(Check::Reachability, error, remedy);
    }

    pub(super) fn ok(&mut self, check: Check, detail: impl ToString) {
        self.add(check, Outcome::Ok, detail, "");
    }

    pub(super) fn warning(&mut self, check: Check, detail: impl ToString, remedy: impl ToString) {
        self.add(check, Outcome::Warning, detail, remedy);
    }

    pub(super) fn fault(&mut self, check: Check, detail: impl ToString, remedy: impl ToString) {
        self.add(check, Outcome::Fault, detail, remedy);
    }

    fn add(&mut self, check: Check, outcome: Outcome, detail: impl ToString, remedy: impl ToString) {
        self.0.push(Finding { check, outcome, detail: detail.to_string(), remedy: remedy.to_string() });
    }

    pub(super) fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(super) fn has_fault(&self, check: Check) -> bool {
        self.0.iter().any(|finding| (finding.check, finding.outcome) == (check, Outcome::Fault))
    }

    /// Prints the findings, and fails if any is a fault.
    pub(super) fn report(&self, as_json: bool) -> Result<(), Failure> {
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
