//! Futures that Python drives.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sealbus_net::sys::{Descriptor, PollableWaker};

use crate::failure::{Failure, raise};
use crate::logs;
use crate::runtime::RuntimeBound;

/// A finished operation's result, which becomes a Python object once the GIL is held.
type IntoResult = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
/// The future of an operation.
type BoxedWork = Pin<Box<dyn Future<Output = Result<IntoResult, Failure>> + Send>>;

/// A call in progress, which Python polls until it is done.
#[pyclass(frozen, generic, module = "sealbus._native")]
pub(crate) struct Operation {
    work: RuntimeBound<BoxedWork>,
    waker: Arc<PollableWaker>,
}

impl Operation {
    pub(crate) fn new<T>(work: impl Future<Output = Result<T, Failure>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let work = async { work.await.map(|value| Box::new(|py: Python<'_>| value.into_py_any(py)) as IntoResult) };
        Self { work: RuntimeBound::new(Box::pin(work)), waker: Arc::default() }
    }
}

#[pymethods]
impl Operation {
    /// Polls once. Returns the result in a tuple, or `None` if the caller must wait until `fileno` is readable.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<(Py<PyAny>,)>> {
        logs::forward(py)?;
        let polled = py.detach(|| {
            self.waker.reset();
            let waker = Waker::from(self.waker.clone());
            match self.work.with(|work| work.as_mut().poll(&mut Context::from_waker(&waker)))? {
                Poll::Pending => Ok(None),
                Poll::Ready(outcome) => {
                    self.work.release();
                    outcome.map(Some)
                }
            }
        });
        polled.map_err(|failure| raise(py, failure))?.map(|finish| Ok((finish(py)?,))).transpose()
    }

    fn fileno(&self) -> PyResult<Descriptor> {
        Ok(self.waker.descriptor()?)
    }

    fn cancel(&self) {
        self.work.release();
        self.waker.close();
    }
}
