//! A thread's share of the processor.

use thread_priority::{NormalThreadSchedulePolicy, ThreadPriority, ThreadSchedulePolicy, thread_native_id};

/// Lets every other thread run before this one, and before those that it starts. A nice value would not do: a thread that
/// wakes would still wait for the end of this one's time slice.
pub(crate) fn yield_to_other_threads() {
    let idle = ThreadSchedulePolicy::Normal(NormalThreadSchedulePolicy::Idle);
    if let Err(error) = thread_priority::set_thread_priority_and_policy(thread_native_id(), ThreadPriority::Min, idle) {
        tracing::debug!("cannot lower the priority of a thread: {error}");
    }
}
