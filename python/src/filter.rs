//! A parsed filter.

use pyo3::prelude::*;

use crate::event::EventParts;
use crate::failure::{invalid, raise};

/// The native half of `sealbus.Filter`.
#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Filter(sealbus::Filter);

#[pymethods]
impl Filter {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        Self::checked(py, "filter", text.parse())
    }

    #[staticmethod]
    fn topic(py: Python<'_>, pattern: &str) -> PyResult<Self> {
        Self::checked(py, "topic", sealbus::Filter::topic(pattern))
    }

    fn both(&self, py: Python<'_>, other: &Self) -> PyResult<Self> {
        Self::checked(py, "filter", self.0.and(&other.0))
    }

    fn matches(&self, py: Python<'_>, event: EventParts) -> PyResult<bool> {
        Ok(self.0.matches(&event.into_event().map_err(|failure| raise(py, failure))?))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

impl Filter {
    fn checked(
        py: Python<'_>,
        argument: &str,
        parsed: Result<sealbus::Filter, sealbus::FilterError>,
    ) -> PyResult<Self> {
        parsed.map(Self).map_err(|error| raise(py, invalid(argument)(error)))
    }
}
