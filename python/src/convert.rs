//! Events, notices and summaries, as the classes that the Python part defines.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyRange, PyTuple, PyType};
use sealbus::{ContentType, Delivery, Fault, Notice, PublishSummary, Received, Time};

/// A delivery that converts to an `Event` or a `Notice`.
pub(crate) struct IntoDelivery(pub(crate) Delivery);

impl<'py> IntoPyObject<'py> for IntoDelivery {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Delivery::Event(received) => event(py, &received),
            Delivery::Notice(one) => notice(py, &one),
        }
    }
}

fn event<'py>(py: Python<'py>, received: &Received) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let Received { publisher, run, seq, event, .. } = received;
    CLASS.import(py, "sealbus._values", "Event")?.call1((
        PyBytes::new(py, event.content()),
        event.content_type() == ContentType::Json,
        event.time().map(Time::unix_nanos),
        event.topic(),
        PyTuple::new(py, event.metadata())?,
        &**publisher,
        run.to_string(),
        seq,
        received.id(),
    ))
}

fn notice<'py>(py: Python<'py>, notice: &Notice) -> PyResult<Bound<'py, PyAny>> {
    let (module, message, is_loss) = (py.import("sealbus._notices")?, notice.to_string(), notice.is_loss());
    let range = |range: &Range<u64>| py.get_type::<PyRange>().call1((range.start, range.end));
    let of_run = |class, publisher: &str, run: &sealbus::RunId| {
        module.call_method1(class, (&message, is_loss, publisher, run.to_string()))
    };
    let fault_of = |fault: &Fault| module.getattr("Fault")?.getattr(fault_name(*fault));
    let plain = |class| module.call_method1(class, (&message, is_loss));
    match notice {
        Notice::Gap { publisher, run, missing, .. } => {
            let (run, missing) = (run.map(|run| run.to_string()), missing.as_ref().map(range).transpose()?);
            module.call_method1("Gap", (&message, is_loss, publisher.as_deref(), run, missing))
        }
        Notice::CannotOpen { publisher, run, events, fault, .. } => {
            let (run, events, fault) = (run.to_string(), range(events)?, fault_of(fault)?);
            module.call_method1("CannotOpen", (&message, is_loss, &**publisher, run, events, fault))
        }
        Notice::PathFaulty { relays, fault, .. } => {
            module.call_method1("PathFaulty", (&message, is_loss, PyTuple::new(py, relays)?, fault_of(fault)?))
        }
        Notice::Erased { values, .. } => {
            module.call_method1("Erased", (&message, is_loss, values.clone().into_py_dict(py)?))
        }
        Notice::Rewritten { publisher, run, .. } => of_run("Rewritten", publisher, run),
        Notice::PublisherSilent { publisher, run, last_heard, .. } => {
            let last_heard_ns = last_heard.map(Time::unix_nanos);
            module.call_method1("PublisherSilent", (&message, is_loss, &**publisher, run.to_string(), last_heard_ns))
        }
        Notice::PublisherRevoked { publisher, run, .. } => of_run("PublisherRevoked", publisher, run),
        Notice::Backdated { publisher, run, .. } => of_run("Backdated", publisher, run),
        Notice::Rejected { fault, .. } => module.call_method1("Rejected", (&message, is_loss, fault_of(fault)?)),
        Notice::AccessInterrupted { .. } => plain("AccessInterrupted"),
        Notice::AwaitingAuthority { .. } => plain("AwaitingAuthority"),
        _ => plain("Notice"),
    }
}

fn fault_name(fault: Fault) -> &'static str {
    match fault {
        Fault::Malformed => "MALFORMED",
        Fault::NotAuthentic => "NOT_AUTHENTIC",
        Fault::AfterRevocation => "AFTER_REVOCATION",
        Fault::NoKey => "NO_KEY",
        Fault::Undecryptable => "UNDECRYPTABLE",
        Fault::OutsideGrant => "OUTSIDE_GRANT",
        Fault::ModuleFailed => "MODULE_FAILED",
        Fault::ModuleBanned => "MODULE_BANNED",
        Fault::ModuleUnusable => "MODULE_UNUSABLE",
        _ => "OTHER",
    }
}

/// A summary that converts to a `PublishSummary`.
pub(crate) struct IntoSummary(pub(crate) PublishSummary);

impl<'py> IntoPyObject<'py> for IntoSummary {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let module = py.import("sealbus._values")?;
        let views =
            self.0.views.iter().map(|view| {
                module.call_method1("ViewSummary", (&view.description, view.events, view.withheld, view.id))
            });
        let views = PyTuple::new(py, views.collect::<PyResult<Vec<_>>>()?)?;
        module.call_method1(
            "PublishSummary",
            (self.0.events, views, self.0.retained_for, self.0.capsules, self.0.spooled),
        )
    }
}
