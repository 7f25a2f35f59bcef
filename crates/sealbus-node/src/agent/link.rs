//! Keeping the management link up, and one connection's conversation.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::backup::Sealed;
use sealbus_crypto::module::Parcel;
use sealbus_model::Time;
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::wire::management::{FromAuthority, HandshakeError, MAX_MESSAGE_BYTES, Purpose, Report, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Pending, Shared};
use sealbus_net::{Backoff, blocking, system_time};
use sealbus_net::{noise, noise::DialError, noise::Reader, noise::Writer};

/// How long a snapshot is kept back while its modules are fetched. After that, a publisher that needs one pauses.
const HOLD_FOR_MODULES: Duration = Duration::from_millis(300);
/// Pad conversations in a row, without a working link, before the link counts as down.
const MAX_SETTLINGS: u32 = 4;

impl Shared {
    pub(super) async fn run(self: Arc<Self>) {
        let (mut backoff, mut settlings) = (Backoff::default(), 0);
        loop {
            let (mut error, has_worked) = self.converse().await;
            if has_worked {
                backoff.reset();
                settlings = 0;
            }
            let may_be_the_pad = matches!(
                error,
                DialError::Rejected(HandshakeError::Unsettled | HandshakeError::Unknown) | DialError::Module(_)
            );
            if may_be_the_pad {
                settlings += 1;
                match self.settle_pad().await {
                    Ok(()) if settlings <= MAX_SETTLINGS => continue,
                    Err(cause) if matches!(error, DialError::Rejected(HandshakeError::Unsettled)) => error = cause,
                    _ => {}
                }
            }
            let is_disowned = matches!(error, DialError::Rejected(HandshakeError::Unknown));
            let down = Pending { failure: Some(error.to_string()), is_disowned, ..Pending::default() };
            if std::mem::replace(&mut *self.pending.lock(), down).failure.is_none() {
                tracing::debug!("cannot reach the authority: {error}");
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    /// Why the connection ended, and whether the authority had spoken on it.
    async fn converse(self: &Arc<Self>) -> (DialError, bool) {
        let mut connection = match self.dial().await {
            Ok((reader, writer)) => Connection::new(self.clone(), reader, writer),
            Err(error) => return (error, false),
        };
        let Err(error) = connection.run().await;
        connection.adopt_held().await;
        // After a switch, the next connection can answer them.
        self.pending.lock().refreshes.extend(connection.askers.into_values().flatten());
        (error, connection.newest.is_some())
    }

    async fn dial(self: &Arc<Self>) -> Result<(Reader, Writer), DialError> {
        let (pad, shared) = (self.home.pad().map_err(io::Error::other)?, self.clone());
        let layer = pad.module.clone();
        let module = blocking(move || shared.stock.link_module(&layer)).await?;
        noise::dial(&self.addresses(), Purpose::Link, self.identity.id, &pad, &*module).await
    }
}

struct Connection {
    shared: Arc<Shared>,
    reader: Reader,
    writer: Writer,
    uplink: Uplink,
    reported: Option<Report>,
    /// Those who wait for an answer, by the request that will bring it.
    askers: BTreeMap<u64, Vec<oneshot::Sender<()>>>,
    answered: u64,
    newest: Option<Lease>,
    /// When `newest` must be put into effect, if it has not been.
    held_until: Option<Instant>,
    missing: Vec<(Digest, String)>,
    fetching: Option<Fetching>,
}

struct Fetching {
    hash: Digest,
    name: String,
    parcel: Vec<u8>,
}

impl Connection {
    fn new(shared: Arc<Shared>, reader: Reader, writer: Writer) -> Self {
        shared.meters.skip_events();
        let (uplink, (reported, askers, answered, newest, held_until, missing, fetching)) =
            (Uplink::new(shared.clock.offset()), Default::default());
        Self { shared, reader, writer, uplink, reported, askers, answered, newest, held_until, missing, fetching }
    }

    async fn run(&mut self) -> Result<Infallible, DialError> {
        loop {
            self.send_what_is_due().await?;
            let wait = self.uplink.poll_wait(system_time()).ok_or(io::Error::from(io::ErrorKind::TimedOut))?;
            let wake_at = self.held_until.into_iter().fold(Instant::now() + wait, Instant::min);
            tokio::select! {
                message = self.reader.read(MAX_MESSAGE_BYTES) => match message? {
                    FromAuthority::Snapshot { snapshot, answers } => self.take_snapshot(snapshot, answers).await,
                    FromAuthority::ModulePiece { hash, offset, piece, is_last } => {
                        self.take_piece(hash, offset, piece, is_last).await?;
                    }
                    FromAuthority::Mesh(answer) => self.shared.hear(&answer),
                    FromAuthority::Keep { incarnation, recovery_copy } => self.keep(incarnation, recovery_copy).await,
                    FromAuthority::Recall => {
                        self.send(self.shared.home.recovery_copies().into_iter().map(ToAuthority::RecoveryCopy)).await?;
                    }
                    FromAuthority::Tally => self.send(self.shared.meters.report()).await?,
                    FromAuthority::Switch => return Err(HandshakeError::Unsettled.into()),
                },
                () = self.shared.wake.notified() => {}
                () = tokio::time::sleep_until(wake_at) => {}
            }
            if self.fetching.is_none() && !self.missing.is_empty() {
                let (hash, name) = self.missing.remove(0);
                self.fetching = Some(Fetching { hash, name, parcel: Vec::new() });
                self.writer.send(&ToAuthority::Fetch { hash, offset: 0 }).await?;
            }
            if self.fetching.is_none() || self.held_until.is_some_and(|until| until <= Instant::now()) {
                self.adopt_held().await;
            }
        }
    }

    async fn send_what_is_due(&mut self) -> io::Result<()> {
        // Taken before the report is made, so that the report covers all that happened before they were asked for.
        let (messages, refreshes) = {
            let mut pending = self.shared.pending.lock();
            (std::mem::take(&mut pending.messages), std::mem::take(&mut pending.refreshes))
        };
        let report = self.shared.report();
        if self.reported.as_ref() != Some(&report) {
            self.writer.send(&ToAuthority::Report(self.reported.insert(report).clone())).await?;
        }
        // A process that is about to exit asks for a refresh. Otherwise traffic waits for `Tally`, which keeps it even.
        let traffic = (!refreshes.is_empty()).then(|| self.shared.meters.report()).flatten();
        if !refreshes.is_empty() {
            self.askers.entry(self.uplink.want_refresh()).or_default().extend(refreshes);
        }
        let alarms = self.shared.stock.take_alarms();
        let refresh = self.uplink.poll_send(system_time());
        self.send(Vec::from_iter(messages.into_iter().chain(alarms).chain(traffic).chain(refresh))).await
    }

    async fn send(&mut self, messages: impl IntoIterator<Item = ToAuthority>) -> io::Result<()> {
        for message in messages {
            self.writer.send(&message).await?;
        }
        Ok(())
    }

    async fn keep(&mut self, incarnation: Time, recovery_copy: Sealed) {
        let home = self.shared.home.clone();
        if let Err(error) = blocking(move || home.save_recovery_copy(incarnation, &recovery_copy)).await {
            tracing::warn!("{error}; so this node could not help its authority after a restore");
        }
    }

    async fn take_snapshot(&mut self, mut snapshot: Arc<Snapshot>, answers: Option<u64>) {
        Arc::make_mut(&mut snapshot).config.unwrap_imports(&self.shared.identity.mailbox);
        if let Some(mut enclave) = self.shared.enclave.as_ref().map(|enclave| enclave.lock()) {
            snapshot = enclave.admit(&snapshot, self.shared.clock.now()).into();
            self.shared.clock.raise_floor(enclave.signed_time());
        }
        let stock = &self.shared.stock;
        let is_news = self.newest.as_ref().is_none_or(|newest| newest.snapshot.revision != snapshot.revision);
        self.newest = Some(self.uplink.handle(snapshot.clone(), answers, system_time()));
        self.answered = answers.unwrap_or(self.answered);
        self.held_until.get_or_insert_with(|| Instant::now() + HOLD_FOR_MODULES);
        if is_news && snapshot.added_modules().any(|(hash, _)| !stock.module_cache.has(&hash)) {
            let shared = self.shared.clone();
            self.missing = blocking(move || shared.stock.missing(&snapshot)).await;
            self.missing.retain(|(hash, _)| self.fetching.as_ref().is_none_or(|fetching| fetching.hash != *hash));
        }
    }

    async fn take_piece(&mut self, hash: Digest, offset: u64, piece: Bytes, is_last: bool) -> io::Result<()> {
        let is_next = |fetching: &Fetching| {
            (fetching.hash, fetching.parcel.len() as u64) == (hash, offset)
                && fetching.parcel.len() + piece.len() <= Parcel::MAX_BYTES
        };
        let (Some(mut fetching), Some(newest)) = (self.fetching.take().filter(is_next), &mut self.newest) else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the authority sent a module that was not asked for",
            ));
        };
        if piece.is_empty() {
            return Ok(());
        }
        fetching.parcel.extend_from_slice(&piece);
        if !is_last {
            let offset = self.fetching.insert(fetching).parcel.len() as u64;
            return self.writer.send(&ToAuthority::Fetch { hash, offset }).await;
        }
        let (shared, snapshot) = (self.shared.clone(), newest.snapshot.clone());
        let receive =
            move || shared.stock.receive(hash, &fetching.name, &fetching.parcel, &snapshot.config.successions);
        blocking(receive).await.map_err(io::Error::other)?;
        // A copy is news to whatever was waiting for this module.
        newest.snapshot = Arc::new(Snapshot::clone(&newest.snapshot));
        self.held_until.get_or_insert_with(Instant::now);
        Ok(())
    }

    async fn adopt_held(&mut self) {
        let Some(lease) = self.held_until.take().and_then(|_| self.newest.clone()) else { return };
        let shared = self.shared.clone();
        blocking(move || shared.adopt(&lease)).await;
        let unanswered = self.askers.split_off(&self.answered.saturating_add(1));
        std::mem::replace(&mut self.askers, unanswered).into_values().flatten().for_each(|asker| _ = asker.send(()));
    }
}
