//! A node's home, its clocks and its management link.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::SessionId;
use sealbus_model::Time;
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::publish::RunLedger;
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::Invite;
use sealbus_proto::wire::enrol::{Identity, LinkPad};
use sealbus_proto::wire::management::{FromAuthority, Report, ToAuthority};
use sealbus_proto::wire::policy::PublishPolicy;
use sealbus_proto::wire::snapshot::{HeadRank, PolicyHead, Snapshot};

use crate::authority::Authority;
use crate::network::Environment;

/// How long a starting process waits for an authority that it has reached.
const START_TIMEOUT: Duration = Duration::from_secs(2);

/// A node's side of management.
pub(crate) struct Agent {
    pub(crate) identity: Identity,
    pub(crate) home: Home,
    /// Whether the node is unable to reach its authority.
    pub(crate) is_cut_off: bool,
    /// Nanoseconds by which the machine's clock is ahead. A process notices a change only when it starts again.
    pub(crate) clock_error: i64,
    /// Whether the next delta is to be followed by `outdated`, as from a standby that lags.
    pub(crate) gets_outdated_snapshot: bool,
    /// Whether the next delta is to be lost, and whether one has been.
    pub(crate) misses_delta: bool,
    has_missed_delta: bool,
    /// The last snapshot with an earlier head than the present one.
    outdated: Option<Arc<Snapshot>>,
    /// What `clock_error` was when the process started.
    steady_error: i64,
    /// Nanoseconds by which the authority's clock is ahead of the process's.
    clock_offset: i64,
    /// When the machine started, according to the lease with which the process began.
    restored_boot: Option<Time>,
    /// The snapshot that is in effect.
    snapshot: Option<Arc<Snapshot>>,
    /// Until when a process that has just started waits for its authority.
    starting_until: Time,
    /// Messages about runs and keys that are waiting to be sent.
    reports: Vec<ToAuthority>,
    link: Option<ManagementLink>,
}

/// What a node keeps across restarts.
#[derive(Clone)]
pub(crate) struct Home {
    pub(crate) lease: Option<Lease>,
    pub(crate) pad: LinkPad,
    pub(crate) ledger: RunLedger,
    /// The last policy that a relay handed over.
    pub(crate) heard: Option<PublishPolicy>,
    pub(crate) recovery_copies: BTreeMap<Time, Bytes>,
}

/// One connection from a node to its authority.
struct ManagementLink {
    session: SessionId,
    uplink: Uplink,
    /// The last report that was sent on this connection.
    reported: Option<Report>,
    /// The number of the refresh request that a subscriber is waiting on, if any.
    awaited: Option<u64>,
}

/// A snapshot that has just arrived, and whether it answers `Agent::refresh`.
pub(crate) type SnapshotUpdate = (Arc<Snapshot>, bool);

impl Home {
    /// The home of a node that has just joined.
    pub(crate) fn new(identity: &Identity, authority: &Authority) -> Self {
        Self::with_pad(authority.pads(identity.id).expect("it has joined").link.current)
    }

    pub(crate) fn with_pad(pad: LinkPad) -> Self {
        Self { lease: None, pad, ledger: RunLedger::default(), heard: None, recovery_copies: BTreeMap::new() }
    }

    /// The latest head in the home.
    pub(crate) fn head(&self) -> Option<PolicyHead> {
        let mut head = self.lease.as_ref().and_then(|lease| lease.snapshot.head.clone());
        self.heard.iter().for_each(|heard| PolicyHead::raise(&mut head, &heard.head));
        head
    }
}

impl Agent {
    pub(crate) fn new(identity: Identity, authority: &Authority) -> Self {
        Self::in_home(Home::new(&identity, authority), identity)
    }

    pub(crate) fn in_home(home: Home, identity: Identity) -> Self {
        Self {
            identity,
            snapshot: home.lease.as_ref().map(|lease| lease.snapshot.clone()),
            home,
            is_cut_off: false,
            clock_error: 0,
            gets_outdated_snapshot: false,
            misses_delta: false,
            has_missed_delta: false,
            outdated: None,
            steady_error: 0,
            clock_offset: 0,
            restored_boot: None,
            starting_until: Time::MIN,
            reports: Vec::new(),
            link: None,
        }
    }

    /// Begins a new process, which knows only the home and the machine's clock.
    pub(crate) fn restart(&mut self, authority: &mut Authority, env: &Environment) {
        self.disconnect(authority);
        (self.steady_error, self.starting_until, self.outdated) = (self.clock_error, env.now + START_TIMEOUT, None);
        self.clock_offset =
            self.home.lease.as_ref().map_or(0, |lease| lease.offset_at_start(self.steady_time(env), uptime(env)));
        self.restored_boot = self.home.lease.as_ref().and_then(|lease| lease.booted_at);
        self.snapshot = self.home.lease.as_ref().map(|lease| lease.snapshot.clone());
    }

    /// Becomes a new node of a reusable invite, on the same machine. `None` if that has to be tried again.
    pub(crate) fn join_again(
        &mut self,
        invite: &Invite,
        authority: &mut Authority,
        env: &mut Environment,
    ) -> Option<()> {
        let (identity, pad) = (!self.is_cut_off).then(|| authority.join_in_memory(invite, env))??;
        *self = Self { clock_error: self.clock_error, ..Self::in_home(Home::with_pad(pad), identity) };
        self.restart(authority, env);
        Some(())
    }

    pub(crate) fn snapshot(&self) -> Option<&Arc<Snapshot>> {
        self.snapshot.as_ref()
    }

    /// The snapshot to work with. `None` while the process is waiting for its first answer.
    pub(crate) fn usable_snapshot(&self, env: &Environment) -> Option<&Arc<Snapshot>> {
        self.snapshot.as_ref().filter(|_| env.now >= self.starting_until)
    }

    /// How far the authority's clock has gone back since that lease.
    pub(crate) fn clock_set_back(&self, env: &Environment) -> Duration {
        self.restored_boot.map_or(Duration::ZERO, |at| at.since(self.now(env) - uptime(env)))
    }

    pub(crate) fn is_behind_recovery(&self) -> bool {
        self.home.lease.as_ref().is_some_and(|lease| lease.is_behind)
    }

    pub(crate) fn head_rank(&self) -> HeadRank {
        PolicyHead::rank_of(&self.home.head())
    }

    /// The process's idea of its authority's time.
    pub(crate) fn now(&self, env: &Environment) -> Time {
        Time::from_unix_nanos(self.steady_time(env).unix_nanos() + self.clock_offset)
    }

    fn steady_time(&self, env: &Environment) -> Time {
        Time::from_unix_nanos(env.now.unix_nanos() + self.steady_error)
    }

    pub(crate) fn disconnect(&mut self, authority: &mut Authority) {
        if let Some(link) = self.link.take() {
            authority.close(link.session);
        }
    }

    /// Asks for a fresh snapshot, unless such a request is already outstanding.
    pub(crate) fn refresh(&mut self) {
        if let Some(link) = self.link.as_mut().filter(|link| link.awaited.is_none()) {
            link.awaited = Some(link.uplink.want_refresh());
        }
    }

    pub(crate) fn forget_refresh(&mut self) {
        self.link.iter_mut().for_each(|link| link.awaited = None);
    }

    /// Sends what is due, and returns the next snapshot if one has come.
    pub(crate) fn step(
        &mut self,
        mut report: Report,
        messages: Vec<ToAuthority>,
        authority: &mut Authority,
        env: &mut Environment,
    ) -> Option<SnapshotUpdate> {
        if self.is_cut_off || self.link.as_ref().is_some_and(|link| !authority.links.contains_key(&link.session)) {
            self.disconnect(authority);
        }
        if self.link.is_none() && (self.is_cut_off || self.connect(authority, env).is_none()) {
            self.starting_until = Time::MIN;
            return None;
        }
        report.revision = self.snapshot().map_or(0, |snapshot| snapshot.revision);
        let (now, link) = (self.steady_time(env), self.link.as_mut()?);
        let (up, down) = authority.links.get_mut(&link.session)?;
        let report = match link.reported.replace(report.clone()) {
            Some(earlier) if earlier == report => None,
            Some(earlier) if Report { revision: report.revision, ..earlier.clone() } == report => {
                Some(ToAuthority::Confirm { revision: report.revision })
            }
            _ => Some(ToAuthority::Report(report)),
        };
        for message in
            report.into_iter().chain(messages).chain(self.reports.drain(..)).chain(link.uplink.poll_send(now))
        {
            up.send(wire::encode(&message), env);
        }
        loop {
            match wire::decode(&down.receive(env.now)?).expect("the authority is honest") {
                FromAuthority::Delta { .. } if std::mem::take(&mut self.misses_delta) => self.has_missed_delta = true,
                FromAuthority::Delta { delta, answers } => {
                    let Ok(snapshot) = link.uplink.expand(*delta) else {
                        assert!(std::mem::take(&mut self.has_missed_delta), "a link loses nothing");
                        self.disconnect(authority);
                        return None;
                    };
                    if let Some(snapshot) = self.outdated.take_if(|_| std::mem::take(&mut self.gets_outdated_snapshot))
                    {
                        down.send(wire::encode(&FromAuthority::Snapshot { snapshot, answers: None }), env);
                    }
                    return self.handle_snapshot(snapshot, answers, authority, env);
                }
                FromAuthority::Snapshot { snapshot, answers } => {
                    link.uplink.set_base(&snapshot);
                    return self.handle_snapshot(snapshot, answers, authority, env);
                }
                FromAuthority::Keep { epoch, recovery_copy, is_appended } => {
                    let earlier = self.home.recovery_copies.remove(&epoch).filter(|_| is_appended).unwrap_or_default();
                    self.home.recovery_copies.insert(epoch, [earlier, recovery_copy].concat().into());
                }
                FromAuthority::Recall => {
                    let copies = self.home.recovery_copies.values().rev().cloned().map(ToAuthority::RecoveryCopy);
                    copies.for_each(|message| up.send(wire::encode(&message), env));
                }
                FromAuthority::Recovering { is_behind } => {
                    self.home.lease.iter_mut().for_each(|lease| lease.is_behind |= is_behind);
                    link.uplink.handle_recovering();
                    (link.awaited, self.starting_until) = (None, Time::MIN);
                }
                FromAuthority::Switch => {
                    self.disconnect(authority);
                    return None;
                }
                _ => unreachable!("no module is fetched, and no traffic is counted"),
            }
        }
    }

    fn connect(&mut self, authority: &mut Authority, env: &mut Environment) -> Option<()> {
        let session = authority.accept(self.identity.signer_id().id(), &mut self.home.pad, env)?;
        let (uplink, opening) = Uplink::open(self.clock_offset, self.home.head());
        let runs =
            self.snapshot.iter().flat_map(|snapshot| RunLedger::reports(snapshot, None, |_| self.home.ledger.clone()));
        let (up, _) = authority.links.get_mut(&session)?;
        [opening].into_iter().chain(runs).for_each(|message| up.send(wire::encode(&message), env));
        self.link = Some(ManagementLink { session, uplink, reported: None, awaited: None });
        Some(())
    }

    fn handle_snapshot(
        &mut self,
        mut snapshot: Arc<Snapshot>,
        answers: Option<u64>,
        authority: &mut Authority,
        env: &mut Environment,
    ) -> Option<SnapshotUpdate> {
        let (now, status) = (self.steady_time(env), snapshot.config.keys);
        assert_eq!(status.is_none(), self.identity.instance.is_some(), "the authority names a home's keys");
        if let Some(status) = status.filter(|status| !snapshot.config.revoked && !self.identity.is_settled(*status)) {
            self.identity.follow_order(status, env);
            self.reports.extend(self.identity.key_change(status).map(|change| ToAuthority::KeyChange(change.into())));
        }
        let needs_earlier_keys = Arc::make_mut(&mut snapshot).config.unwrap_imports(&self.identity);
        let link = self.link.as_mut()?;
        let is_answer = link.awaited.is_some() && link.awaited == answers;
        let Ok(lease) = link.uplink.handle(snapshot.clone(), answers, now) else {
            self.disconnect(authority);
            return None;
        };
        if !snapshot.config.revoked && status.is_some_and(|status| !self.identity.holds(status.id)) {
            link.awaited = link.awaited.map(|_| link.uplink.want_refresh());
            return None;
        }
        if let Some(earlier) = self.snapshot.replace(snapshot.clone()) {
            let [old, new] = [&earlier, &snapshot].map(|one| PolicyHead::rank_of(&one.head));
            assert!(old <= new, "{} went back to an older head", self.identity.name);
            self.reports.extend(RunLedger::reports(&snapshot, Some(&earlier), |_| self.home.ledger.clone()));
            self.outdated = Some(earlier).filter(|_| old < new).or(self.outdated.take());
        }
        (self.clock_offset, self.starting_until) = (lease.clock_offset, Time::MIN);
        if self.home.lease.as_ref().is_none_or(|stored| lease.supersedes(stored)) {
            let clock_offset = lease.clock_offset - (self.clock_error - self.steady_error);
            self.home.lease = Some(Lease { clock_offset, booted_at: Some(self.now(env) - uptime(env)), ..lease });
        }
        if let Some(status) = status {
            (!needs_earlier_keys).then(|| self.identity.erase_earlier_keys(status));
            self.reports.extend(status.awaits_use.then_some(ToAuthority::KeysInUse(status.id)));
        }
        Some((snapshot, is_answer))
    }
}

/// The time since every simulated machine started.
fn uptime(env: &Environment) -> Duration {
    env.now.since(Time::from_unix_nanos(0))
}
