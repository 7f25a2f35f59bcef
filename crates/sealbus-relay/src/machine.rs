//! The lock around a stream's state machine, which ties it to the relay's schedule.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use sealbus_model::{StreamId, Time};
use sealbus_net::FileDisk;
use sealbus_proto::relay::{RelayStatus, Schedule, StreamRelay};
use tokio::sync::{Notify, watch};

/// A relay's schedule, with the signals to and from the task that follows it.
#[derive(Default)]
pub(super) struct Timer {
    /// Never lock a stream while this is locked.
    pub(super) schedule: Mutex<Schedule>,
    /// Wakes that task when a deadline has come forward.
    pub(super) hastened: Notify,
    status: watch::Sender<RelayStatus>,
}

/// A stream's state machine. Locking it hands it the relay's status, and unlocking it schedules its next tick.
pub(super) struct Machine {
    id: StreamId,
    timer: Arc<Timer>,
    state: Mutex<(StreamRelay<FileDisk>, watch::Receiver<RelayStatus>)>,
}

pub(super) struct MachineGuard<'a> {
    machine: &'a Machine,
    state: MutexGuard<'a, (StreamRelay<FileDisk>, watch::Receiver<RelayStatus>)>,
    /// The deadline when the lock was taken.
    deadline: Time,
}

impl Timer {
    /// Changes the schedule, and makes its status known to the streams.
    pub(super) fn publish<T>(&self, change: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut schedule = self.schedule.lock();
        let outcome = change(&mut schedule);
        self.status.send_replace(schedule.status().clone());
        outcome
    }
}

impl Machine {
    pub(super) fn new(id: StreamId, relay: StreamRelay<FileDisk>, timer: Arc<Timer>) -> Self {
        let mut status = timer.status.subscribe();
        status.mark_changed();
        Self { id, timer, state: Mutex::new((relay, status)) }
    }

    pub(super) fn lock(&self) -> MachineGuard<'_> {
        let mut state = self.state.lock();
        let (relay, status) = &mut *state;
        if status.has_changed().unwrap_or(false) {
            let status = status.borrow_and_update().clone();
            relay.handle_status(&status);
        }
        MachineGuard { machine: self, deadline: relay.deadline(), state }
    }
}

impl Deref for MachineGuard<'_> {
    type Target = StreamRelay<FileDisk>;

    fn deref(&self) -> &Self::Target {
        &self.state.0
    }
}

impl DerefMut for MachineGuard<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.state.0
    }
}

impl Drop for MachineGuard<'_> {
    fn drop(&mut self) {
        if self.deadline() < self.deadline {
            let Machine { id, timer, .. } = self.machine;
            timer.schedule.lock().set_deadline(*id, self.deadline());
            timer.hastened.notify_one();
        }
    }
}
