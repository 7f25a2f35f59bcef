//! The message of an error, with the facts and the cause behind it.

use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;

/// A lower error, or a text that stands for one.
pub(crate) type Cause = Box<dyn Error + Send + Sync>;

/// The message of an [`Error`](crate::Error), which also carries the facts and the cause that its methods return.
///
/// It dereferences to a `String`, and prints and compares as that text alone.
#[derive(Clone)]
pub struct Detail {
    message: String,
    facts: Box<Facts>,
}

/// The parts of an error that a program can read without parsing its message. Each is `None` where it does not apply.
#[derive(Clone, Default)]
pub(super) struct Facts {
    pub(super) stream: Option<String>,
    pub(super) address: Option<String>,
    pub(super) path: Option<PathBuf>,
    pub(super) module: Option<String>,
    cause: Option<Arc<dyn Error + Send + Sync>>,
}

impl Detail {
    pub(super) fn facts(&self) -> &Facts {
        &self.facts
    }

    pub(super) fn with_stream(mut self, stream: &str) -> Self {
        self.facts.stream = Some(stream.to_owned());
        self
    }

    pub(crate) fn with_address(mut self, address: impl Into<String>) -> Self {
        self.facts.address = Some(address.into());
        self
    }

    pub(super) fn with_path(mut self, path: PathBuf) -> Self {
        self.facts.path = Some(path);
        self
    }

    pub(super) fn with_module(mut self, module: &str) -> Self {
        self.facts.module = Some(module.to_owned());
        self
    }

    pub(crate) fn with_cause(mut self, cause: impl Into<Cause>) -> Self {
        self.facts.cause = Some(cause.into().into());
        self
    }
}

impl Error for Detail {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.facts.cause.as_deref()?)
    }
}

impl From<String> for Detail {
    fn from(message: String) -> Self {
        Self { message, facts: Box::default() }
    }
}

impl From<&str> for Detail {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl From<Detail> for String {
    fn from(detail: Detail) -> Self {
        detail.message
    }
}

impl Deref for Detail {
    type Target = String;

    fn deref(&self) -> &String {
        &self.message
    }
}

impl AsRef<str> for Detail {
    fn as_ref(&self) -> &str {
        &self.message
    }
}

impl<T: AsRef<str> + ?Sized> PartialEq<T> for Detail {
    fn eq(&self, other: &T) -> bool {
        self.message == other.as_ref()
    }
}

impl Eq for Detail {}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.message, f)
    }
}

impl fmt::Debug for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, f)
    }
}

// The cause is never changed, so a panic cannot leave it half updated.
impl UnwindSafe for Detail {}
impl RefUnwindSafe for Detail {}
