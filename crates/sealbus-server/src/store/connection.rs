//! A connection to whichever of a URL's servers is the primary, on which every wait is bounded.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, stream};
use sealbus_net::{OwnedTask, blocking};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{AsyncMessage, Client, Config, NoTls, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::libpq::Server;
use super::location::StoreUrl;

/// The limit on connecting to one server, unless the URL has a `connect_timeout`.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the other servers have to answer once one has said that it is the primary.
const RIVAL_WAIT: Duration = Duration::from_secs(1);
/// How often to look for a newer primary, and how often while a statement waits.
const WATCH_INTERVAL: Duration = Duration::from_secs(5);
const STALL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a statement has to end once it is cancelled.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);
const STANDBY: &str = "it is a standby, or is read-only";

/// A connection to the primary.
pub(super) struct Connection {
    session: Session,
    tls: Option<MakeRustlsConnect>,
    /// Whether another server has since been promoted.
    is_superseded: watch::Receiver<bool>,
    /// Makes the watcher look at once.
    stalled: Arc<Notify>,
    _watcher: OwnedTask,
}

/// A login at one server.
struct Session {
    client: Client,
    /// The server's place in the URL.
    place: usize,
    /// The server's timeline, which each promotion raises. Zero if it is not known.
    timeline: u32,
    inbox: Arc<Inbox>,
    _io: OwnedTask,
}

/// Where a connection's notifications arrive.
#[derive(Default)]
pub(super) struct Inbox {
    /// The payload of this process's own notifications, which are ignored. It is set when listening begins.
    pub(super) own_payload: OnceLock<String>,
    pub(super) arrived: Notify,
}

/// Why a statement failed.
pub(super) struct Fault {
    pub(super) kind: FaultKind,
    pub(super) cause: String,
}

/// What is known of a statement that failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FaultKind {
    /// It had no effect.
    Refused,
    /// It had no effect, since it met another transaction. It may succeed if it is run again.
    Conflict,
    /// It may have had its effect, or may yet.
    Unanswered,
    /// The same, and another server is now the primary.
    Superseded,
}

impl Connection {
    pub(super) async fn open(url: &StoreUrl) -> Result<Self, Fault> {
        let url = url.clone();
        let (servers, tls) = blocking(move || url.prepare()).await.map_err(Fault::refused)?;
        let session = find_primary(&servers, None, &tls).await?;
        let ((superseded, is_superseded), stalled) = (watch::channel(false), Arc::new(Notify::new()));
        let (place, timeline, stall, own_tls) = (session.place, session.timeline, stalled.clone(), tls.clone());
        let _watcher = OwnedTask::spawn(async move {
            while servers.len() > 1 && !*superseded.borrow() {
                let _ = timeout(WATCH_INTERVAL, stall.notified()).await;
                let rival = find_primary(&servers, Some(place), &own_tls).await;
                superseded.send_if_modified(|is_superseded| {
                    *is_superseded = rival.is_ok_and(|rival| rival.timeline > timeline);
                    *is_superseded
                });
            }
        });
        Ok(Self { session, tls, is_superseded, stalled, _watcher })
    }

    pub(super) fn client(&self) -> &Client {
        &self.session.client
    }

    pub(super) fn inbox(&self) -> &Arc<Inbox> {
        &self.session.inbox
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.session.client.is_closed() && !*self.is_superseded.borrow()
    }

    /// Waits for part of a statement. One that is late is cancelled, so that it neither takes effect later nor keeps
    /// its locks.
    pub(super) async fn bounded<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, Fault> {
        let mut is_superseded = self.is_superseded.clone();
        let waiting = async {
            let late_at = Instant::now() + limit;
            while Instant::now() < late_at + CANCEL_TIMEOUT {
                sleep(STALL_INTERVAL).await;
                self.stalled.notify_one();
                // Another task's statement may be ahead of this one, so one request may not be enough.
                if Instant::now() >= late_at {
                    let _ = timeout(CANCEL_TIMEOUT, self.cancel()).await;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(Fault::from),
            true = async { is_superseded.wait_for(|is_superseded| *is_superseded).await.is_ok() } => {
                Err(Fault { kind: FaultKind::Superseded, cause: "another server has become the primary".into() })
            }
            () = waiting => Err(Fault { kind: FaultKind::Unanswered, cause: format!("no answer within {limit:?}") }),
        }
    }

    async fn cancel(&self) -> Result<(), tokio_postgres::Error> {
        let token = self.session.client.cancel_token();
        match self.tls.clone() {
            Some(tls) => token.cancel_query(tls).await,
            None => token.cancel_query(NoTls).await,
        }
    }
}

/// Tries all the servers at once, apart from `except`. Of several primaries it takes the one that was promoted last,
/// since a former one that wakes up still takes writes.
async fn find_primary(
    servers: &[Server],
    except: Option<usize>,
    tls: &Option<MakeRustlsConnect>,
) -> Result<Session, Fault> {
    let attempt = async |place: usize, delay: Duration| {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let config = &servers[place].config;
        let limit = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        let outcome = timeout(limit, Session::open(config, place, tls, servers.len() > 1)).await;
        (place, outcome.unwrap_or_else(|_| Err(Fault::refused(format!("no answer within {limit:?}")))))
    };
    let mut unanswered: BTreeSet<usize> = (0..servers.len()).filter(|place| Some(*place) != except).collect();
    let mut attempts: FuturesUnordered<_> = unanswered.iter().map(|place| attempt(*place, Duration::ZERO)).collect();
    let (mut causes, mut best, mut deadline) = (BTreeMap::new(), None::<Session>, None);
    while !unanswered.is_empty() {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, attempts.next()).await.ok().flatten(),
            None => attempts.next().await,
        };
        let Some((place, outcome)) = next else { break };
        unanswered.remove(&place);
        match outcome {
            Ok(session) => {
                deadline.get_or_insert(Instant::now() + RIVAL_WAIT);
                best = best.into_iter().chain([session]).max_by_key(|one| (one.timeline, Reverse(one.place)));
            }
            Err(Fault { cause, .. }) => {
                // A standby may be promoted while a frozen server keeps the search going.
                if cause == STANDBY {
                    attempts.push(attempt(place, STALL_INTERVAL));
                }
                let name = &servers[place].name;
                causes.insert(place, if servers.len() > 1 { format!("{name}: {cause}") } else { cause });
            }
        }
    }
    best.ok_or_else(|| Fault::refused(causes.into_values().collect::<Vec<_>>().join("; ")))
}

impl Session {
    /// Logs in. With `has_rivals` it refuses a standby. A sole server is used even so, since reading renews leases.
    async fn open(
        config: &Config,
        place: usize,
        tls: &Option<MakeRustlsConnect>,
        has_rivals: bool,
    ) -> Result<Self, Fault> {
        let inbox = Arc::<Inbox>::default();
        let (client, _io) = match tls {
            Some(tls) => log_in(config, tls.clone(), inbox.clone()).await?,
            None => log_in(config, NoTls, inbox.clone()).await?,
        };
        let mut timeline = None;
        if has_rivals {
            let ask = async |content| Ok::<String, Fault>(client.query_typed_one(content, &[]).await?.try_get(0)?);
            if ask("SHOW transaction_read_only").await? != "off" {
                return Err(Fault::refused(STANDBY));
            }
            // A file of the write-ahead log is named after its timeline. Some hosted services do not tell.
            let file = ask("SELECT pg_walfile_name(pg_current_wal_lsn())").await.ok();
            timeline = file.and_then(|file| u32::from_str_radix(file.get(..8)?, 16).ok());
        }
        Ok(Self { client, place, timeline: timeline.unwrap_or(0), inbox, _io })
    }
}

async fn log_in<T>(config: &Config, tls: T, inbox: Arc<Inbox>) -> Result<(Client, OwnedTask), Fault>
where
    T: MakeTlsConnect<Socket, Stream: Send + 'static>,
{
    let (client, mut io) = config.connect(tls).await?;
    let reading = async move {
        let mut messages = stream::poll_fn(|context| io.poll_message(context));
        while let Some(Ok(message)) = messages.next().await {
            match message {
                // Cancelling a commit that waits for a standby ends the wait, and leaves the commit.
                AsyncMessage::Notice(notice) if notice.file() == Some("syncrep.c") => tracing::warn!(
                    "the database has made a change that its standby has not confirmed; a failover may undo it"
                ),
                AsyncMessage::Notification(note)
                    if inbox.own_payload.get().is_some_and(|own| own != note.payload()) =>
                {
                    inbox.arrived.notify_one();
                }
                _ => {}
            }
        }
    };
    Ok((client, OwnedTask::spawn(reading)))
}

impl Fault {
    pub(super) fn refused(cause: impl ToString) -> Self {
        Self { kind: FaultKind::Refused, cause: cause.to_string() }
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"));
            return Self { kind: FaultKind::Unanswered, cause };
        };
        let kind = match (refusal.code(), refusal.parsed_severity()) {
            (&SqlState::T_R_SERIALIZATION_FAILURE | &SqlState::T_R_DEADLOCK_DETECTED, _) => FaultKind::Conflict,
            (_, Some(Severity::Error)) => FaultKind::Refused,
            // A server that is shutting down may have committed first.
            _ => FaultKind::Unanswered,
        };
        if *refusal.code() == SqlState::QUERY_CANCELED {
            return Self::refused(
                "a statement took too long, so it was cancelled and changed nothing; another session may hold a lock",
            );
        }
        // Only the message is passed on, since the details may quote a row.
        Self { kind, cause: refusal.message().into() }
    }
}
