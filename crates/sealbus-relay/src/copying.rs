//! Copying between relays: answering one that copies from here, and repairing this one's logs. Both run in the
//! background, so that they yield to live traffic.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sealbus_model::NodeId;
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::{FileDisk, blocking};
use sealbus_proto::relay::{LogHandle, Repair, RepairStep};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, MAX_REQUEST_BYTES, RelayError, Request, Signal};
use sealbus_proto::wire::snapshot::CopySource;

use super::carried::CarriedStream;
use super::connection::{Connection, ConnectionError};
use super::service::Service;
use super::shaper::Priority;

/// How long a copying relay may be silent. It has other sources to attend to between two requests.
const COPIER_TIMEOUT: Duration = Duration::from_secs(600);

impl Connection {
    /// Answers a copying relay's requests until the connection ends.
    pub(super) async fn serve_copies(&mut self, stream: &CarriedStream) -> Result<(), ConnectionError> {
        stream.machine.lock().check_copier(self.peer, self.now())?;
        self.signal(Signal::Copying).await?;
        loop {
            let request = within(COPIER_TIMEOUT, self.reader.read(MAX_REQUEST_BYTES)).await?;
            let request = wire::decode(&request).map_err(|_| RelayError::Malformed)?;
            // The other end no longer reads signals, so a refusal only closes the connection.
            let mut job =
                stream.machine.lock().serve_copy(self.peer, &request, self.now()).map_err(io::Error::other)?;
            loop {
                let frames;
                (frames, job) = blocking(move || (job.next_frames(), job)).await;
                let Some(frames) = frames? else { break };
                frames
                    .iter()
                    .map(|frame| frame.encode())
                    .for_each(|(head, body)| self.writer.queue_shared(&head, &body));
                match &self.link {
                    Some(link) => link.shaper.flush(&mut self.writer, Priority::Replay, None, None).await?,
                    None => within(COPIER_TIMEOUT, self.writer.flush()).await?,
                }
            }
            stream.machine.lock().finish_copy(&job, self.now());
        }
    }
}

/// The driver of one stream's repair.
pub(super) struct Repairer {
    service: Weak<Service>,
    stream: Arc<CarriedStream>,
    /// The state machine. `None` only while a thread that may block has it.
    machine: Option<Repair<FileDisk>>,
    connections: BTreeMap<NodeId, (Reader, Writer)>,
}

impl Repairer {
    pub(super) fn new(service: Weak<Service>, stream: Arc<CarriedStream>) -> Self {
        Self { service, stream, machine: Some(Repair::default()), connections: BTreeMap::new() }
    }

    /// Keeps the log whole, for as long as the relay runs.
    pub(super) async fn run(mut self) {
        let mut assignments = self.stream.rights.subscribe();
        loop {
            while self.machine.as_ref().is_some_and(|machine| machine.is_dormant(&*self.stream)) {
                self.connections.clear();
                _ = assignments.changed().await;
            }
            let Some(service) = self.service.upgrade() else { return };
            match self.step(&service).await {
                Ok(None) => {}
                Ok(Some(wait)) => {
                    drop(service);
                    tokio::time::sleep(wait).await;
                }
                Err(error) => {
                    let source = self.machine.as_ref().and_then(Repair::source);
                    if let Some(CopySource { id, name, .. }) = source {
                        tracing::debug!("cannot copy {} from {}: {error}", self.stream.name(), name.local());
                        self.connections.remove(id);
                    }
                    self.with_machine(|machine, stream| machine.handle_failure(stream)).await;
                }
            }
        }
    }

    /// Does the machine's next step. Returns how long to wait, if that is the step.
    async fn step(&mut self, service: &Service) -> io::Result<Option<Duration>> {
        let (clock, broken) = (service.agent.clock().clone(), || io::Error::from(io::ErrorKind::NotConnected));
        if let Some(wait) = self.machine.as_mut().and_then(|machine| machine.poll_idle(&*self.stream, clock.now())) {
            return Ok(Some(wait));
        }
        let polling = clock.clone();
        match self.with_machine(move |machine, stream| machine.poll(stream, polling.now())).await? {
            RepairStep::Send(source, request) => {
                if !self.connections.contains_key(&source.id) {
                    self.connections.insert(source.id, self.connect(service, &source).await?);
                }
                let (_, writer) = self.connections.get_mut(&source.id).ok_or_else(broken)?;
                within(HANDSHAKE_TIMEOUT, writer.send(&wire::encode(&request))).await?;
            }
            RepairStep::Receive(source) => {
                let (reader, _) = self.connections.get_mut(&source).ok_or_else(broken)?;
                let frames = data::receive_ready(reader).await?;
                self.with_machine(move |machine, stream| machine.handle_frames(frames, stream, clock.now())).await?;
            }
            RepairStep::Wait(wait) => return Ok(Some(wait)),
        }
        Ok(None)
    }

    /// Connects over the link to the source if there is one, and otherwise as a member would.
    async fn connect(&self, service: &Service, source: &CopySource) -> io::Result<(Reader, Writer)> {
        let request = Request::Stream { stream: self.stream.id, intent: Intent::Copy };
        let (answer, reader, writer) = match source.path.as_ref().filter(|_| service.link(source.id).is_none()) {
            Some(path) => service.agent.dial(path, &request).await?,
            None => service.ask(source.id, &request).await?,
        };
        match answer {
            Signal::Copying => Ok((reader, writer)),
            Signal::Refused(refusal) => Err(io::Error::other(refusal)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    async fn with_machine<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Repair<FileDisk>, &CarriedStream) -> T + Send + 'static,
    ) -> T {
        let (mut machine, stream) = (self.machine.take().unwrap_or_default(), self.stream.clone());
        let erased_before = stream.lock().latest_erasure_heard();
        let (outcome, machine) = blocking(move || (work(&mut machine, &stream), machine)).await;
        self.machine = Some(machine);
        let has_erasure = self.stream.lock().latest_erasure_heard() != erased_before;
        has_erasure.then(|| self.stream.clear_mirrors());
        self.stream.announce();
        outcome
    }
}
