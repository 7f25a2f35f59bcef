//! Driving a relay's repair over simulated connections.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::DerefMut;

use sealbus_model::{NodeId, Time};
use sealbus_proto::relay::{LogHandle, Repair, RepairStep, StreamRelay};
use sealbus_proto::wire;
use sealbus_proto::wire::data::Intent;

use crate::disk::MemoryDisk;
use crate::network::{Environment, Socket};

/// A repair, with its connections to its sources.
#[derive(Default)]
pub(super) struct Repairer {
    machine: Repair<MemoryDisk>,
    sockets: BTreeMap<NodeId, Socket>,
    wake_at: Option<Time>,
    /// Whether it waits for a new assignment.
    is_dormant: bool,
}

/// A borrowed state machine, as a repair wants it.
struct Borrowed<'a>(RefCell<&'a mut StreamRelay<MemoryDisk>>);

impl LogHandle for Borrowed<'_> {
    type Disk = MemoryDisk;

    fn lock(&self) -> impl DerefMut<Target = StreamRelay<MemoryDisk>> {
        std::cell::RefMut::map(self.0.borrow_mut(), |relay| &mut **relay)
    }
}

impl Repairer {
    pub(super) fn wake(&mut self) {
        self.is_dormant = false;
    }

    /// Does what the repair of the relay `own` can do now.
    pub(super) fn step(&mut self, own: NodeId, relay: &mut StreamRelay<MemoryDisk>, now: Time, env: &mut Environment) {
        let log = Borrowed(RefCell::new(relay));
        self.is_dormant = self.is_dormant || self.machine.is_dormant(&log);
        if !self.is_dormant
            && self.wake_at.is_none_or(|at| at <= env.now)
            && self.try_step(own, &log, now, env).is_err()
        {
            self.machine.source().and_then(|source| self.sockets.remove(&source.id));
            self.machine.handle_failure(&log);
        }
    }

    fn try_step(&mut self, own: NodeId, log: &Borrowed<'_>, now: Time, env: &mut Environment) -> io::Result<()> {
        let unreachable = || io::Error::from(io::ErrorKind::NotConnected);
        loop {
            match self.machine.poll(log, now)? {
                RepairStep::Send(source, request) => {
                    let known = self.sockets.remove(&source.id);
                    let socket = known.or_else(|| env.dial(own, source.id, Intent::Copy)).ok_or_else(unreachable)?;
                    self.sockets.entry(source.id).or_insert(socket).send(wire::encode(&request), env);
                }
                RepairStep::Receive(source) => {
                    let socket =
                        self.sockets.get(&source).filter(|socket| !socket.is_closed(env)).ok_or_else(unreachable)?;
                    let Some(frame) = socket.receive(env.now) else { return Ok(()) };
                    self.machine.handle_frames(vec![frame], log, now)?;
                }
                RepairStep::Wait(wait) => {
                    self.wake_at = Some(env.now + wait);
                    return Ok(());
                }
            }
        }
    }
}
