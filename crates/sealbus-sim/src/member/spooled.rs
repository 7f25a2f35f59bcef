//! A member's spool, and the delivery of its entries to the member's runs.

use std::collections::{BTreeMap, VecDeque};

use sealbus_crypto::stack::Modules;
use sealbus_model::{NodeId, RunId, StreamId, Time};
use sealbus_proto::publish::{PublishError, PublisherKeys, events_proved};
use sealbus_proto::spool::{Entry, Spool, SpoolWrite};
use sealbus_proto::wire::data::{Intent, RelayFrame, Signal};
use sealbus_proto::wire::management::RunStage;
use sealbus_proto::wire::snapshot::{Path, PublishRights};

use super::publisher::Publisher;
use crate::agent::Agent;
use crate::disk::MemoryDisk;
use crate::network::{Environment, Socket};

/// A spool in a running process.
pub(super) struct Spooled {
    pub(super) machine: Spool<MemoryDisk>,
    /// The write that is under way, and when it completes.
    writing: Option<(Time, SpoolWrite<MemoryDisk>)>,
    /// The relays that are being asked about an earlier run, each with what it has proved so far.
    asking: BTreeMap<NodeId, (Socket, u64)>,
    /// The relays that a run would be sent to, when the last began.
    relays: Vec<NodeId>,
    /// The run that is being given entries, and those that it has yet to take.
    run: Option<RunId>,
    entries: VecDeque<Entry>,
}

impl Spooled {
    /// Opens the spool. `None` if the disk is full.
    pub(super) fn open(
        (disk, limit): &(MemoryDisk, u64),
        agent: &Agent,
        stream: StreamId,
        env: &Environment,
    ) -> Option<Self> {
        let machine = Spool::open(disk.clone(), &agent.identity.spool_key(stream), *limit, agent.now(env)).ok()?;
        Some(Self {
            machine,
            writing: None,
            asking: BTreeMap::new(),
            relays: Vec::new(),
            run: None,
            entries: VecDeque::new(),
        })
    }

    /// Does the work for the disk.
    pub(super) fn write(&mut self, rights: Option<&PublishRights>, now: Time, env: &mut Environment) {
        if let Some((_, job)) = self.writing.take_if(|(done_at, _)| *done_at <= env.now) {
            // An error comes from a full disk, and the write is tried again.
            let _ = self.machine.handle_written(job.run());
        }
        if let Some(job) = rights.and_then(|rights| self.machine.poll_erase(rights)) {
            let _ = self.machine.handle_erased(job.run());
        }
        if let Some(mut job) = self.machine.poll_write(now) {
            job.append();
            self.writing = Some((env.soon(), job));
        }
    }

    /// Asks the relays about an earlier run, if there is one. Returns whether a run may begin.
    pub(super) fn settle(&mut self, agent: &Agent, stream: StreamId, env: &mut Environment) -> bool {
        let access = agent.snapshot().and_then(|snapshot| snapshot.stream(stream));
        let relays: Vec<NodeId> = access.iter().flat_map(|access| &access.paths).map(Path::relay).collect();
        self.relays.clone_from(&relays);
        let Some(run) = self.machine.unsettled_run() else { return true };
        let now = agent.now(env);
        for relay in &relays {
            let known = self.asking.remove(relay).filter(|(socket, _)| !socket.is_closed(env));
            let dialled = || Some((env.dial(agent.identity.id, *relay, Intent::ShowRun(run))?, 0));
            let Some((socket, mut proved)) = known.or_else(dialled) else { continue };
            match socket.receive_frame(env.now) {
                Some(RelayFrame::Batch { batch, .. }) => {
                    let keys = PublisherKeys::new(&agent.identity, agent.snapshot().expect("it names relays"), stream);
                    proved = proved.max(events_proved(batch, run, &keys, &Modules::default()).unwrap_or(0));
                }
                Some(RelayFrame::Signal(Signal::CaughtUp)) => {
                    self.machine.handle_proof(*relay, proved, now);
                    continue;
                }
                Some(RelayFrame::Signal(Signal::Refused(_))) => continue,
                _ => {}
            }
            self.asking.insert(*relay, (socket, proved));
        }
        let is_settled = self.machine.settle(&relays, now);
        match is_settled {
            true => self.asking.clear(),
            false => self.machine.set_connected(false),
        }
        is_settled
    }

    /// Gives the run what it can take. Returns whether the run can go on.
    pub(super) fn feed(&mut self, publisher: &mut Publisher, now: Time) -> bool {
        let (is_connected, run) = (publisher.is_connected(), &mut publisher.machine);
        if run.is_stopped() {
            (self.run, self.entries) = Default::default();
            self.machine.abandon_run();
            return false;
        }
        if run.stage() == RunStage::Starting {
            self.machine.set_connected(is_connected);
            return true;
        }
        if self.run.replace(run.report().run).is_none() {
            self.machine.begin_run(run.report().run, &self.relays);
        }
        self.machine.handle_acknowledged(run.acknowledged_events());
        self.machine.set_connected(is_connected && run.check(now).is_ok());
        if let Some(read) = self.machine.poll_read() {
            self.machine.handle_read(read.run().expect("this disk can be read"));
        }
        self.entries.extend(self.machine.next_entries(if self.entries.is_empty() { 64 } else { 0 }));
        let is_event = |entry: &Entry| matches!(entry, Entry::Event(_));
        while let Some(entry) =
            self.entries.pop_front_if(|entry| if is_event(entry) { run.is_ready(now) } else { run.may_skip(now) })
        {
            match entry {
                Entry::Event(event) => match run.publish(event, now) {
                    Err(PublishError::Erased) => run.skip_erased(1, now),
                    published => published.expect("the grant covers every event"),
                },
                Entry::Erased => run.skip_erased(1, now),
                Entry::Dropped(count) => run.skip(Some(count), now),
                Entry::Interrupted => run.skip(None, now),
            }
        }
        true
    }
}
