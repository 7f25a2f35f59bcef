//! Errors, events and notices, as the classes that the Python part defines.

use std::fmt::Display;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyRange, PyTuple, PyType};
use sealbus::{ContentType, Delivery, Error, Notice, PublishSummary, Received, Time};

pub(crate) enum Failure {
    Client(Error),
    Closed,
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

/// For an argument that does not parse.
pub(crate) fn invalid<E: Display>(argument: &str) -> impl Fn(E) -> Failure {
    move |error| Error::Invalid(format!("{argument}: {error}")).into()
}

pub(crate) fn raise(py: Python<'_>, failure: Failure) -> PyErr {
    let (class, message) = match failure {
        Failure::Client(error) => (class_of(&error), error.to_string()),
        Failure::Closed => ("Closed", "it is closed".into()),
        Failure::Other(message) => ("Error", message),
    };
    let made = py.import("sealbus._errors").and_then(|module| module.call_method1(class, (message,)));
    made.map_or_else(|error| error, PyErr::from_value)
}

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::NotJoined(_) => "NotJoined",
        Error::Invalid(_) => "Invalid",
        Error::InviteRefused(_) => "InviteRefused",
        Error::MayNotPublish { .. } => "MayNotPublish",
        Error::MayNotSubscribe { .. } => "MayNotSubscribe",
        Error::OutsideGrant { .. } => "OutsideGrant",
        Error::Revoked(_) => "Revoked",
        Error::LeaseEnded { .. } => "LeaseEnded",
        Error::Unreachable(_) => "Unreachable",
        Error::NotAdmitted(_) => "NotAdmitted",
        Error::ModuleUnusable(_) => "ModuleUnusable",
        Error::ModuleFailed { .. } => "ModuleFailed",
        Error::InUse(_) => "InUse",
        Error::Storage(_) => "StorageError",
        _ => "Error",
    }
}

pub(crate) struct Delivered(pub(crate) Delivery);

impl<'py> IntoPyObject<'py> for Delivered {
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
    let plain = |class| module.call_method1(class, (&message, is_loss));
    match notice {
        Notice::Gap { publisher, run, missing, .. } => {
            let (run, missing) = (run.map(|run| run.to_string()), missing.as_ref().map(range).transpose()?);
            module.call_method1("Gap", (&message, is_loss, publisher.as_deref(), run, missing))
        }
        Notice::CannotOpen { publisher, run, events, .. } => {
            module.call_method1("CannotOpen", (&message, is_loss, &**publisher, run.to_string(), range(events)?))
        }
        Notice::PathFaulty { relays, .. } => {
            module.call_method1("PathFaulty", (&message, is_loss, PyTuple::new(py, relays)?))
        }
        Notice::Rewritten { publisher, run, .. } => of_run("Rewritten", publisher, run),
        Notice::PublisherSilent { publisher, run, .. } => of_run("PublisherSilent", publisher, run),
        Notice::PublisherRevoked { publisher, run, .. } => of_run("PublisherRevoked", publisher, run),
        Notice::Rejected { .. } => plain("Rejected"),
        Notice::AccessInterrupted { .. } => plain("AccessInterrupted"),
        Notice::AwaitingAuthority { .. } => plain("AwaitingAuthority"),
        _ => plain("Notice"),
    }
}

pub(crate) struct Summarised(pub(crate) PublishSummary);

impl<'py> IntoPyObject<'py> for Summarised {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let module = py.import("sealbus._values")?;
        let views = self
            .0
            .views
            .iter()
            .map(|view| module.call_method1("ViewSummary", (&view.description, view.events, view.withheld)));
        let views = PyTuple::new(py, views.collect::<PyResult<Vec<_>>>()?)?;
        module.call_method1("PublishSummary", (self.0.events, views))
    }
}
