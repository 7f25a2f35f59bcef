//! Errors, as the exceptions that the Python part defines.

use std::error::Error as _;
use std::fmt::Display;
use std::io;

use pyo3::prelude::*;
use sealbus::Error;

/// The reason why an operation failed, before it becomes an exception.
pub(crate) enum Failure {
    Client(Error),
    /// The client, publisher or subscription was closed.
    Closed,
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

/// Returns the function that makes the failure for an argument which does not parse.
pub(crate) fn invalid<E: Display>(argument: &str) -> impl Fn(E) -> Failure {
    move |error| Error::Invalid(format!("{argument}: {error}").into()).into()
}

/// Makes the Python exception for a failure.
pub(crate) fn raise(py: Python<'_>, failure: Failure) -> PyErr {
    let made = match failure {
        Failure::Client(error) => client_exception(py, &error),
        Failure::Closed => exception(py, "Closed", "it is closed"),
        Failure::Other(message) => exception(py, "Error", &message),
    };
    made.map_or_else(|error| error, PyErr::from_value)
}

fn exception<'py>(py: Python<'py>, class: &str, message: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("sealbus._errors")?.call_method1(class, (message,))
}

/// Makes an exception with the error's facts as its attributes, and any I/O error behind it as its `__cause__`.
fn client_exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let made = exception(py, class_of(error), &error.to_string())?;
    made.setattr("stream", error.stream())?;
    made.setattr("address", error.address())?;
    made.setattr("path", error.path())?;
    made.setattr("module", error.module())?;
    match error {
        Error::MayNotPublish { member, .. } | Error::MayNotSubscribe { member, .. } => {
            made.setattr("member", member)?
        }
        Error::OutsideGrant { member, allowed, .. } => {
            made.setattr("member", member)?;
            made.setattr("allowed", allowed)?;
        }
        Error::LeaseEnded { at, .. } => made.setattr("at_ns", at.unix_nanos())?,
        Error::ModuleFailed { events, .. } => made.setattr("events", events)?,
        _ => {}
    }
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    if let Some(cause) = causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        made.setattr("__cause__", PyErr::from(io::Error::new(cause.kind(), cause.to_string())))?;
    }
    Ok(made)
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
        Error::SpoolFull(_) => "SpoolFull",
        Error::InUse(_) => "InUse",
        Error::Storage(_) => "StorageError",
        Error::Finished { .. } => "Closed",
        _ => "Error",
    }
}
