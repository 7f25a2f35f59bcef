//! A thread's share of the processor.

use rustix::process::nice;

/// Lets every other thread run before this one. On Linux, a nice value belongs to one thread, and to those it starts.
pub(crate) fn yield_to_other_threads() {
    if let Err(error) = nice(19) {
        tracing::debug!("cannot lower the priority of a thread: {error}");
    }
}
