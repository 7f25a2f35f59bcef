//! The task that keeps the management link up, and the handling of its messages.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::module::SignedPackage;
use sealbus_model::Time;
use sealbus_net::noise::{self, DialError, Reader, Writer};
use sealbus_net::{Backoff, blocking, steady_time};
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::wire::enrol::KeyStatus;
use sealbus_proto::wire::management::{
    FromAuthority, HandshakeError, MAX_SNAPSHOT_BYTES, Purpose, Report, ToAuthority,
};
#[cfg(feature = "full")]
use sealbus_proto::wire::snapshot::Delta;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::keys::KEYS_LOST;
use super::pad;
use super::state::{AgentState, LinkStatus};

/// The cause that errors give while the authority is in recovery.
pub const IN_RECOVERY: &str = "it is in recovery, until its operator runs `sealbus recover --confirm`";
/// How long a snapshot is kept back while its modules are fetched. After that, a publisher that needs one pauses.
const MODULE_WAIT: Duration = Duration::from_millis(300);
/// How many pad exchanges in a row, without a working link, make the link count as down.
const MAX_PAD_EXCHANGES: u32 = 4;

/// Connects to the authority, and reconnects for ever.
pub(super) async fn run(state: Arc<AgentState>) {
    let (mut backoff, mut pad_exchanges) = (Backoff::default(), 0);
    loop {
        let (mut error, has_worked) = run_connection(&state).await;
        if has_worked {
            backoff.reset();
            pad_exchanges = 0;
        } else if let DialError::Io(cause) = &error
            && backoff.retries_handshake(cause).await
        {
            continue;
        }
        let may_be_the_pad = matches!(
            error,
            DialError::Rejected(HandshakeError::Unsettled | HandshakeError::Unknown) | DialError::Module(_)
        );
        if may_be_the_pad && state.identity.instance.is_none() {
            pad_exchanges += 1;
            match pad::synchronise(&state).await {
                Ok(()) if pad_exchanges <= MAX_PAD_EXCHANGES => continue,
                Err(cause) if matches!(error, DialError::Rejected(HandshakeError::Unsettled)) => error = cause,
                _ => {}
            }
        }
        let is_unknown_to_authority = matches!(error, DialError::Rejected(HandshakeError::Unknown));
        let kind = if let DialError::Io(cause) = &error { cause.kind() } else { io::ErrorKind::Other };
        let down =
            LinkStatus { failure: Some((kind, error.to_string())), is_unknown_to_authority, ..LinkStatus::default() };
        if std::mem::replace(&mut *state.status.lock(), down).failure.is_none() {
            tracing::debug!("cannot reach the authority: {error}");
        }
        let adopting = state.clone();
        blocking(move || adopting.adopt_saved_keys()).await;
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

/// Makes one connection and serves it. Returns why it ended, and whether a snapshot came on it.
async fn run_connection(state: &Arc<AgentState>) -> (DialError, bool) {
    let (reader, writer) = match dial(state).await {
        Ok(link) => link,
        Err(error) => return (error, false),
    };
    // What was queued meanwhile may rest on an old snapshot, and the next one brings it up again.
    state.status.lock().messages.clear();
    let reading = state.clone();
    let (uplink, opening) = blocking(move || reading.open_uplink()).await;
    let mut connection = Connection::new(state.clone(), uplink, reader, writer);
    let Err(error) = connection.run(opening).await;
    connection.apply_newest().await;
    // After a switch of pad, the next connection can answer these refreshes.
    state.status.lock().refreshes.extend(connection.waiters.into_values().flatten());
    (error, connection.newest.is_some())
}

pub(super) async fn dial(state: &Arc<AgentState>) -> Result<(Reader, Writer), DialError> {
    let (pad, loading) = (state.home.pad().map_err(io::Error::other)?, state.clone());
    let layer = pad.module.clone();
    let module = blocking(move || loading.modules.link_module(&layer)).await?;
    noise::dial(&state.addresses(), Purpose::Link, state.identity.signer_id().id(), &pad, &*module).await
}

/// One connection to the authority.
struct Connection {
    state: Arc<AgentState>,
    reader: Reader,
    writer: Writer,
    uplink: Uplink,
    /// The last report that was sent.
    reported: Option<Report>,
    /// The callers that wait for a refresh, by the number of the request that will bring it.
    waiters: BTreeMap<u64, Vec<oneshot::Sender<()>>>,
    /// The number of the last request that the authority answered.
    answered: u64,
    /// The last lease that came. `None` until the first.
    newest: Option<Lease>,
    /// When `newest` must be put into effect. `None` if it has been.
    apply_by: Option<Instant>,
    /// The hashes and names of the modules that are still to be fetched.
    missing: Vec<(Digest, String)>,
    download: Option<ModuleDownload>,
    /// The last status of the node's keys that called for a message, and the request whose answer shows the outcome.
    key_step: Option<(KeyStatus, u64)>,
    recovery_copy: SavedCopy,
    /// Whether another domain, in `newest`, still knows the node by keys that it has replaced.
    needs_earlier_keys: bool,
}

/// An added module that is being fetched, piece by piece.
struct ModuleDownload {
    hash: Digest,
    name: String,
    signed_package: Vec<u8>,
}

impl Connection {
    fn new(state: Arc<AgentState>, uplink: Uplink, reader: Reader, writer: Writer) -> Self {
        state.meters.skip_events();
        let (reported, waiters, answered, newest, apply_by, missing, download, key_step, needs_earlier_keys) =
            Default::default();
        Self {
            state,
            reader,
            writer,
            uplink,
            reported,
            waiters,
            answered,
            newest,
            apply_by,
            missing,
            download,
            key_step,
            recovery_copy: SavedCopy::Broken,
            needs_earlier_keys,
        }
    }

    async fn run(&mut self, opening: Vec<ToAuthority>) -> Result<Infallible, DialError> {
        self.send(opening).await?;
        loop {
            self.send_what_is_due().await?;
            let wait = self.uplink.poll_wait(steady_time()).ok_or(io::Error::from(io::ErrorKind::TimedOut))?;
            let wake_at = self.apply_by.into_iter().fold(Instant::now() + wait, Instant::min);
            tokio::select! {
                message = self.reader.read(MAX_SNAPSHOT_BYTES) => match message? {
                    FromAuthority::Snapshot { snapshot, answers } => self.handle_whole(snapshot, answers).await?,
                    #[cfg(feature = "full")]
                    FromAuthority::Delta { delta, answers } => self.handle_delta(*delta, answers).await?,
                    FromAuthority::Recovering { is_behind } => self.handle_recovering(is_behind).await,
                    FromAuthority::ModulePiece { hash, offset, piece, is_last } => {
                        self.handle_module_piece(hash, offset, piece, is_last).await?;
                    }
                    #[cfg(feature = "full")]
                    FromAuthority::Mesh(answer) => self.state.handle_answer(&answer),
                    FromAuthority::Keep { epoch, recovery_copy, is_appended } => {
                        self.save_recovery_copy(epoch, recovery_copy, is_appended).await?;
                    }
                    FromAuthority::Recall => {
                        self.send(self.state.home.recovery_copies().into_iter().map(ToAuthority::RecoveryCopy)).await?;
                    }
                    FromAuthority::ReportTraffic => self.send(self.state.meters.report()).await?,
                    FromAuthority::Switch => return Err(HandshakeError::Unsettled.into()),
                },
                () = self.state.wake.notified() => {}
                () = tokio::time::sleep_until(wake_at) => {}
            }
            if self.download.is_none() && !self.missing.is_empty() {
                let (hash, name) = self.missing.remove(0);
                self.download = Some(ModuleDownload { hash, name, signed_package: Vec::new() });
                self.writer.send(&ToAuthority::Fetch { hash, offset: 0 }).await?;
            }
            if self.download.is_none() || self.apply_by.is_some_and(|until| until <= Instant::now()) {
                self.apply_newest().await;
            }
        }
    }

    async fn send_what_is_due(&mut self) -> io::Result<()> {
        // The refreshes are taken first, so that the report covers all that happened before they were requested.
        let (messages, refreshes) = {
            let mut status = self.state.status.lock();
            (std::mem::take(&mut status.messages), std::mem::take(&mut status.refreshes))
        };
        // They are kept before anything is sent, so that the next connection can answer them if this one fails.
        let wants_refresh = !refreshes.is_empty();
        if wants_refresh {
            self.waiters.entry(self.uplink.want_refresh()).or_default().extend(refreshes);
        }
        let report = self.state.report(&mut self.reported);
        self.send(report).await?;
        // A process that is about to exit asks for a refresh. Otherwise traffic waits for `ReportTraffic`, so that
        // every node reports at the same intervals.
        let traffic = wants_refresh.then(|| self.state.meters.report()).flatten();
        let alarms = self.state.modules.take_alarms();
        let refresh = self.uplink.poll_send(steady_time());
        self.send(Vec::from_iter(messages.into_iter().chain(alarms).chain(traffic).chain(refresh))).await
    }

    async fn send(&mut self, messages: impl IntoIterator<Item = ToAuthority>) -> io::Result<()> {
        for message in messages {
            self.writer.send(&message).await?;
        }
        Ok(())
    }

    /// Fails if the home can be written again after a part was lost, since a new connection brings a whole copy.
    async fn save_recovery_copy(&mut self, epoch: Time, recovery_copy: Bytes, is_appended: bool) -> io::Result<()> {
        let (bytes, is_appended) = match &self.recovery_copy {
            SavedCopy::Unsaved(start) if is_appended => ([start.clone(), recovery_copy].concat().into(), false),
            _ => (recovery_copy, is_appended),
        };
        let (home, saving) = (self.state.home.clone(), bytes.clone());
        match blocking(move || home.save_recovery_copy(epoch, &saving, is_appended)).await {
            Ok(()) if is_appended && self.recovery_copy == SavedCopy::Broken => {
                return Err(io::Error::other("the recovery copy lacks a part"));
            }
            Ok(()) => self.recovery_copy = SavedCopy::Whole,
            Err(error) => {
                tracing::warn!("{error}; so this node could not help its authority after a restore");
                self.recovery_copy = if is_appended { SavedCopy::Broken } else { SavedCopy::Unsaved(bytes) };
            }
        }
        Ok(())
    }

    /// Counts the link as down, though it stays open, so that callers go on with the lease in hand.
    async fn handle_recovering(&mut self, is_behind: bool) {
        self.apply_newest().await;
        self.uplink.handle_recovering();
        if is_behind && !self.state.is_behind.swap(true, Relaxed) {
            let home = self.state.home.clone();
            if let Err(error) = blocking(move || home.mark_lease_behind()).await {
                tracing::warn!("{error}; after a restart this node may not know that it has missed a revocation");
            }
        }
        self.key_step = None;
        self.count_as_down(IN_RECOVERY);
    }

    fn count_as_down(&mut self, cause: &str) {
        let mut status = self.state.status.lock();
        (status.failure, status.is_switching) = (Some((io::ErrorKind::Other, cause.into())), false);
        self.waiters.clear();
    }

    /// Takes the next step in replacing the node's keys, if one is due. Returns whether it has the keys of this status.
    async fn handle_key_status(&mut self, status: KeyStatus, answers: Option<u64>) -> io::Result<bool> {
        let mut has_sent = false;
        if !self.state.keys().is_settled(status) {
            let state = self.state.clone();
            let message = blocking(move || state.follow_key_status(status)).await;
            has_sent = message.is_some();
            self.send(message).await?;
        }
        let is_usable = self.state.keys().holds(status.id);
        match self.key_step.filter(|(earlier, _)| *earlier == status) {
            // Callers wait for the outcome, so that a short command sees the replacement through.
            None if has_sent || status.awaits_use => {
                let (request, waiting) = (self.uplink.want_refresh(), std::mem::take(&mut self.waiters));
                self.waiters.insert(request, waiting.into_values().flatten().collect());
                self.key_step = Some((status, request));
            }
            Some((_, request)) if !is_usable && answers >= Some(request) => self.count_as_down(KEYS_LOST),
            _ => {}
        }
        Ok(is_usable)
    }

    async fn handle_whole(&mut self, snapshot: Arc<Snapshot>, answers: Option<u64>) -> io::Result<()> {
        self.uplink.set_base(&snapshot);
        self.state.whole_snapshots.fetch_add(1, Relaxed);
        #[cfg(feature = "full")]
        drop(std::mem::take(&mut *self.state.journal.lock()));
        self.handle_snapshot(snapshot, answers).await
    }

    #[cfg(feature = "full")]
    async fn handle_delta(&mut self, delta: Delta, answers: Option<u64>) -> io::Result<()> {
        let snapshot = self.uplink.expand(delta.clone()).map_err(io::Error::other)?;
        let at = (snapshot.revision, snapshot.issued_at);
        let outcome = self.handle_snapshot(snapshot, answers).await;
        let is_taken = self.newest.as_ref().is_some_and(|new| (new.snapshot.revision, new.snapshot.issued_at) == at);
        match &mut *self.state.journal.lock() {
            (deltas, Some(_)) if is_taken && outcome.is_ok() => deltas.push(delta),
            // The next lease is then saved whole.
            broken => *broken = Default::default(),
        }
        outcome
    }

    async fn handle_snapshot(&mut self, mut snapshot: Arc<Snapshot>, answers: Option<u64>) -> io::Result<()> {
        if let Some(status) = snapshot.config.keys.filter(|_| self.state.enclave.is_none() && !snapshot.config.revoked)
            && !self.handle_key_status(status, answers).await?
        {
            // The lease in hand is of more use than one for keys that the node lacks.
            return self.uplink.handle(snapshot, answers, steady_time()).map(drop).map_err(io::Error::other);
        }
        self.needs_earlier_keys = !snapshot.config.imported.is_empty()
            && Arc::make_mut(&mut snapshot).config.unwrap_imports(&self.state.keys());
        if let Some(mut enclave) = self.state.enclave.as_ref().map(|enclave| enclave.lock()) {
            snapshot = enclave.admit(&snapshot, self.state.clock.now()).into();
            self.state.clock.raise_floor(enclave.signed_time());
        }
        let modules = &self.state.modules;
        let is_new = self.newest.as_ref().is_none_or(|newest| newest.snapshot.revision != snapshot.revision);
        self.newest = Some(self.uplink.handle(snapshot.clone(), answers, steady_time()).map_err(io::Error::other)?);
        self.answered = answers.unwrap_or(self.answered);
        self.apply_by.get_or_insert_with(|| Instant::now() + MODULE_WAIT);
        if is_new && snapshot.added_modules().any(|(hash, _)| !modules.is_cached(&hash)) {
            let state = self.state.clone();
            self.missing = blocking(move || state.modules.missing(&snapshot)).await;
            self.missing.retain(|(hash, _)| self.download.as_ref().is_none_or(|download| download.hash != *hash));
        }
        Ok(())
    }

    async fn handle_module_piece(&mut self, hash: Digest, offset: u64, piece: Bytes, is_last: bool) -> io::Result<()> {
        let is_next = |download: &ModuleDownload| {
            (download.hash, download.signed_package.len() as u64) == (hash, offset)
                && download.signed_package.len() + piece.len() <= SignedPackage::MAX_BYTES
        };
        let (Some(mut download), Some(newest)) = (self.download.take().filter(is_next), &mut self.newest) else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the authority sent a module that was not asked for",
            ));
        };
        if piece.is_empty() {
            return Ok(());
        }
        download.signed_package.extend_from_slice(&piece);
        if !is_last {
            let offset = self.download.insert(download).signed_package.len() as u64;
            return self.writer.send(&ToAuthority::Fetch { hash, offset }).await;
        }
        let (state, snapshot) = (self.state.clone(), newest.snapshot.clone());
        let receive =
            move || state.modules.receive(hash, &download.name, &download.signed_package, &snapshot.config.successions);
        blocking(receive).await.map_err(io::Error::other)?;
        // A copy counts as a new snapshot, which wakes whatever was waiting for this module.
        newest.snapshot = Arc::new(Snapshot::clone(&newest.snapshot));
        self.apply_by.get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Puts the newest lease into effect if it is not yet, and wakes the callers whose refreshes it answers.
    async fn apply_newest(&mut self) {
        let Some(lease) = self.apply_by.take().and_then(|_| self.newest.clone()) else { return };
        let (state, needs_earlier_keys) = (self.state.clone(), self.needs_earlier_keys);
        blocking(move || {
            let is_saved = state.apply_lease(&lease) && state.enclave.is_none();
            lease
                .snapshot
                .config
                .keys
                .filter(|_| is_saved)
                .inspect(|keys| state.settle_keys(*keys, needs_earlier_keys));
        })
        .await;
        let unanswered = self.waiters.split_off(&self.answered.saturating_add(1));
        std::mem::replace(&mut self.waiters, unanswered).into_values().flatten().for_each(|waiter| _ = waiter.send(()));
    }
}

/// How much of the recovery copy that was sent on a connection has been saved.
#[derive(PartialEq)]
enum SavedCopy {
    Whole,
    /// A later part was lost.
    Broken,
    /// None of it. These are its parts so far, which are tried again with the next.
    Unsaved(Bytes),
}
