//! Futures that Python drives, and the runtime behind them.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::convert::{Failure, raise};
use crate::logs;

/// With the id of the process that made it.
static RUNTIME: OnceLock<(u32, std::io::Result<Runtime>)> = OnceLock::new();

/// A forked child has none of its threads. Worse, a publisher there would repeat its parent's nonces.
fn runtime() -> Result<&'static Runtime, Failure> {
    let (owner, runtime) = RUNTIME.get_or_init(|| {
        logs::collect();
        (std::process::id(), Builder::new_multi_thread().worker_threads(2).thread_name("sealbus").enable_all().build())
    });
    if *owner != std::process::id() {
        return Err(Failure::Other(
            "this process was forked from one that had used Sealbus; fork first, or use multiprocessing's spawn".into(),
        ));
    }
    runtime.as_ref().map_err(|error| Failure::Other(format!("cannot start threads: {error}")))
}

/// A value that needs the runtime, even to be dropped.
pub(crate) struct Held<T>(Mutex<Option<T>>);

impl<T> Held<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Some(value)))
    }

    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, Failure> {
        let _entered = runtime()?.enter();
        self.0.lock().as_mut().map(work).ok_or(Failure::Closed)
    }

    pub(crate) fn release(&self) {
        if let Ok(runtime) = runtime() {
            let _entered = runtime.enter();
            self.0.lock().take();
        }
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.release();
        // Only a forked child still has it, and there it is the parent's.
        std::mem::forget(self.0.get_mut().take());
    }
}

type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Result<Finish, Failure>> + Send>>;

#[pyclass(frozen, generic, module = "sealbus._native")]
pub(crate) struct Operation {
    work: Held<Work>,
    bell: Arc<Bell>,
}

impl Operation {
    pub(crate) fn new<T>(work: impl Future<Output = Result<T, Failure>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let work = async { work.await.map(|value| Box::new(|py: Python<'_>| value.into_py_any(py)) as Finish) };
        Self { work: Held::new(Box::pin(work)), bell: Arc::default() }
    }
}

#[pymethods]
impl Operation {
    /// The result in a tuple, or `None` if it must wait until `fileno` is readable.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<(Py<PyAny>,)>> {
        logs::hand_over(py)?;
        let polled = py.detach(|| {
            self.bell.silence();
            let waker = Waker::from(self.bell.clone());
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

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.bell.fileno()?)
    }

    fn cancel(&self) {
        self.work.release();
        // Wakers may outlive it by far.
        self.bell.0.lock().sockets = None;
    }
}

/// A waker that can be waited on with `poll`. Most operations end at once, and never need its sockets.
#[derive(Default)]
struct Bell(Mutex<Ringing>);

#[derive(Default)]
struct Ringing {
    has_rung: bool,
    sockets: Option<(UnixStream, UnixStream)>,
}

impl Bell {
    fn fileno(&self) -> std::io::Result<RawFd> {
        let mut ringing = self.0.lock();
        if let Some((reader, _)) = &ringing.sockets {
            return Ok(reader.as_raw_fd());
        }
        let (reader, mut writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        if ringing.has_rung {
            writer.write_all(&[0])?;
        }
        Ok(ringing.sockets.insert((reader, writer)).0.as_raw_fd())
    }

    fn silence(&self) {
        let mut ringing = self.0.lock();
        if let (true, Some((reader, _))) = (std::mem::take(&mut ringing.has_rung), &mut ringing.sockets) {
            let _ = reader.read(&mut [0]);
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let mut ringing = self.0.lock();
        if let (false, Some((_, writer))) = (std::mem::replace(&mut ringing.has_rung, true), &mut ringing.sockets) {
            let _ = writer.write(&[0]);
        }
    }
}
