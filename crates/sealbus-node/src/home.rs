//! A node's home folder, and the files in it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::module::{Approver, Package, Succession};
use sealbus_model::{StreamId, Time};
use sealbus_net::FileDisk;
use sealbus_net::files::{self, Lock};
use sealbus_proto::link::Lease;
use sealbus_proto::log::Disk;
#[cfg(feature = "full")]
use sealbus_proto::publish::RunLedger;
#[cfg(feature = "full")]
use sealbus_proto::spool::Spool;
use sealbus_proto::wire::enrol::{Identity, LinkPad, Location};
use sealbus_proto::wire::management::{DiskSpace, MAX_RECOVERY_COPIES};
use sealbus_proto::wire::policy::PublishPolicy;
use sealbus_proto::wire::snapshot::PolicyHead;
#[cfg(feature = "full")]
use sealbus_proto::wire::snapshot::{CarriedPublisher, Delta, RelayAssignment, Snapshot};
use sealbus_proto::wire::stored::{Stored, StoredError};
use zeroize::Zeroizing;

#[cfg(feature = "full")]
use crate::journal::{self, Journal};
use crate::memory::Memory;

const IDENTITY: &str = "identity";
const PAD: &str = "pad";
const LEASE: &str = "lease";
const JOURNAL: &str = "lease-journal";
const MARK: &str = "lease-mark";
const APPROVER: &str = "approver";
const LOCATION: &str = "location";
const LEDGERS: &str = "runs";
const POLICIES: &str = "policies";
const RECOVERY_COPIES: &str = "keepsakes";

/// The folder that holds a node's keys, lease, modules and logs. Several processes may use one at once.
///
/// The home of a node that has joined with a reusable invite is in memory, and has no logs or spools.
#[derive(Debug, Clone)]
pub struct Home(PathBuf, Option<Arc<Memory>>);

/// The reason why a file in a home cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("{} has not joined a domain", .0.display())]
    NotJoined(PathBuf),
    #[error("a node that joins with a reusable invite has no files")]
    InMemory,
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: StoredError },
}

impl Home {
    /// The files that hold the node's identity. Its authority can send the rest again.
    pub const IDENTITY_FILES: [&str; 3] = [APPROVER, PAD, IDENTITY];

    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into(), None)
    }

    pub(crate) fn in_memory() -> Self {
        Self("(in memory)".into(), Some(Arc::default()))
    }

    pub fn is_in_memory(&self) -> bool {
        self.1.is_some()
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Reads the node's name and private keys.
    pub fn identity(&self) -> Result<Identity, HomeError> {
        self.read(IDENTITY)?.ok_or_else(|| HomeError::NotJoined(self.0.clone()))
    }

    /// Reads the pad and the module of the node's management link.
    pub fn pad(&self) -> Result<LinkPad, HomeError> {
        self.read(PAD)?.ok_or_else(|| HomeError::NotJoined(self.0.clone()))
    }

    /// Reads the last saved lease. `None` until the node has once heard from its authority, and in memory.
    #[cfg(feature = "full")]
    pub fn lease(&self) -> Result<Option<Lease>, HomeError> {
        if self.is_in_memory() {
            return Ok(None);
        }
        // The lease is read last. If it is rewritten meanwhile, it has all that the other two had.
        let (mark, path) = (self.read(MARK)?, self.0.join(JOURNAL));
        let records = match fs::read(&path) {
            Err(source) if source.kind() != io::ErrorKind::NotFound => return Err(HomeError::Io { path, source }),
            records => records.unwrap_or_default(),
        };
        let lease = self.read(LEASE)?.map(|lease| journal::replay(lease, &records, mark));
        lease.transpose().map_err(|source| HomeError::Unreadable { path, source })
    }

    /// Reads the lease that a broker got when it joined. It saves no other.
    #[cfg(not(feature = "full"))]
    pub fn lease(&self) -> Result<Option<Lease>, HomeError> {
        self.read(LEASE)
    }

    /// Writes a new node's keys. The caller holds `lock("identity")`, and has checked that this replaces no other
    /// node's.
    pub fn save_identity(&self, identity: &Identity, pad: &LinkPad) -> Result<(), HomeError> {
        self.write(PAD, pad)?;
        self.write(IDENTITY, identity)
    }

    /// Takes the lock that must be held from reading the pad until saving it.
    pub(crate) fn lock_pad(&self) -> Result<Lock, HomeError> {
        self.lock("identity")
    }

    /// Reads the identity, and saves it if `change` returns true.
    pub(crate) fn change_identity(&self, change: impl FnOnce(&mut Identity) -> bool) -> Result<Identity, HomeError> {
        let _lock = self.lock(IDENTITY)?;
        let mut identity = self.identity()?;
        if change(&mut identity) {
            self.write(IDENTITY, &identity)?;
        }
        Ok(identity)
    }

    pub(crate) fn save_pad(&self, pad: &LinkPad) -> Result<(), HomeError> {
        self.write(PAD, pad)
    }

    /// Reads an added module. `None` if it is absent or damaged, since another copy can be fetched.
    pub fn module(&self, hash: &Digest) -> Option<Package> {
        self.read(&format!("modules/{hash}")).ok().flatten().filter(|package: &Package| package.hash() == *hash)
    }

    /// Writes an added module, whose approval the caller has checked.
    pub(crate) fn save_module(&self, package: &Package) -> Result<(), HomeError> {
        self.write(&format!("modules/{}", package.hash()), package)
    }

    /// Follows `successions` from the approval key that was last trusted, and remembers where they lead.
    pub(crate) fn advance_approver(&self, first: Approver, successions: &[Succession]) -> Result<Approver, HomeError> {
        let saved = || Ok(self.read(APPROVER)?.unwrap_or(first));
        let trusted = saved()?;
        if successions.last().is_none_or(|last| last.successor == trusted) {
            return Ok(trusted);
        }
        let _lock = self.lock(APPROVER)?;
        let newest = saved()?.follow(successions);
        self.write(APPROVER, &newest).map(|()| newest)
    }

    /// Saves a lease unless the stored one is newer, since another process may have heard from the authority later.
    pub fn save_lease(&self, lease: &Lease) -> Result<(), HomeError> {
        let _lock = self.lock(LEASE)?;
        self.write_newer_lease(lease).map(drop)
    }

    /// Like `save_lease`, for a lease that `deltas` made from the last that was saved with this `journal`.
    #[cfg(feature = "full")]
    pub(crate) fn save_changed_lease(
        &self,
        lease: &Lease,
        deltas: Vec<Delta>,
        journal: &mut Option<Journal>,
    ) -> Result<(), HomeError> {
        let (earlier, [base, path, mark]) = (journal.take(), [LEASE, JOURNAL, MARK].map(|name| self.0.join(name)));
        let _lock = self.lock(LEASE)?;
        *journal = earlier.and_then(|journal| journal.append(lease, deltas, [&base, &path, &mark]));
        if journal.is_none() && self.write_newer_lease(lease)? {
            *journal = Journal::begin(lease, &base).ok();
        }
        Ok(())
    }

    /// Removes a relay's stored lease if one that takes a right back could not be saved. After a restart, the relay
    /// would otherwise offer publishers a key that has been revoked.
    ///
    /// It opens no file if it is given the snapshot `before`, since the save may have failed for want of descriptors.
    #[cfg(feature = "full")]
    pub(crate) fn remove_outdated_lease(&self, before: Option<Arc<Snapshot>>, unsaved: &Lease) {
        let is_narrowed = |old: &RelayAssignment| {
            unsaved.snapshot.config.carried.get(old.stream.id).is_some_and(|new| {
                // In a partitioned stream, a narrowing may show only in the policies of the publishers that it concerns.
                let is_outdated =
                    |own: &CarriedPublisher| new.publishers.get(own.id).is_none_or(|later| later.due != own.due);
                old.narrowing != new.narrowing
                    || old.erasures != new.erasures
                    || old.publishers.iter().any(is_outdated)
                    || old.readers.iter().any(|reader| new.readers.get(reader.id).is_none())
            })
        };
        let before = before.or_else(|| Some(self.lease().ok()??.snapshot));
        if before.is_some_and(|before| before.config.carried.iter().any(is_narrowed)) {
            let _ = fs::remove_file(self.0.join(LEASE));
        }
    }

    /// Returns whether the lease was written. The caller holds its lock.
    fn write_newer_lease(&self, lease: &Lease) -> Result<bool, HomeError> {
        match self.lease() {
            Ok(Some(stored)) if !lease.supersedes(&stored) => Ok(false),
            Err(newer @ HomeError::Unreadable { source: StoredError::Newer(_), .. }) => Err(newer),
            _ => self.write_lease(lease).map(|()| true),
        }
    }

    fn write_lease(&self, lease: &Lease) -> Result<(), HomeError> {
        self.write(LEASE, lease)?;
        let remove = |name| self.with_file(name, |path| if path.exists() { fs::remove_file(path) } else { Ok(()) });
        [MARK, JOURNAL].into_iter().try_for_each(remove)
    }

    /// Marks the stored lease as lacking a revocation, until a newer one replaces it.
    pub(crate) fn mark_lease_behind(&self) -> Result<(), HomeError> {
        let _lock = self.lock(LEASE)?;
        let unmarked = self.lease()?.filter(|lease| !lease.is_behind);
        unmarked.map_or(Ok(()), |lease| self.write_lease(&Lease { is_behind: true, ..lease }))
    }

    /// Reads the recovery copies, newest first. One that cannot be read is left out, since other nodes hold copies too.
    pub(crate) fn recovery_copies(&self) -> Vec<Bytes> {
        self.recovery_copy_files().iter().filter_map(|name| fs::read(self.0.join(name)).ok()).map(Bytes::from).collect()
    }

    /// Saves the recovery copy of one epoch, or more of it. Those of the latest earlier ones stay, since a restore that
    /// went wrong can be made again.
    pub(crate) fn save_recovery_copy(
        &self,
        epoch: Time,
        recovery_copy: &[u8],
        is_appended: bool,
    ) -> Result<(), HomeError> {
        let name = format!("{RECOVERY_COPIES}/{}", epoch.unix_nanos());
        if is_appended {
            return self.with_file(&name, |path| {
                let mut file = files::private().create(true).append(true).open(path)?;
                std::io::Write::write_all(&mut file, recovery_copy).and_then(|()| file.sync_data())
            });
        }
        self.with_file(&name, |path| files::replace(path, recovery_copy))?;
        let mut surplus =
            self.recovery_copy_files().into_iter().filter(|other| *other != name).skip(MAX_RECOVERY_COPIES - 1);
        surplus.try_for_each(|name| self.with_file(&name, |path| fs::remove_file(path)))
    }

    /// The names of the recovery copies' files, newest first.
    fn recovery_copy_files(&self) -> Vec<String> {
        let epochs: BTreeSet<i64> = self.names_in(RECOVERY_COPIES).collect();
        epochs.iter().rev().map(|epoch| format!("{RECOVERY_COPIES}/{epoch}")).collect()
    }

    /// Reads the ledger of this home's runs on a stream. One that is damaged counts as empty, since relays and the
    /// authority know its highest number too.
    #[cfg(feature = "full")]
    pub fn ledger(&self, stream: StreamId) -> Result<RunLedger, HomeError> {
        match self.read(&format!("{LEDGERS}/{stream}")) {
            Err(HomeError::Unreadable { source: StoredError::Damaged | StoredError::OtherKind, .. }) => {
                Ok(RunLedger::default())
            }
            ledger => ledger.map(Option::unwrap_or_default),
        }
    }

    /// Takes the lock that must be held from reading a ledger until saving it, or returns `None` if another holds it.
    pub fn try_lock_ledger(&self, stream: StreamId) -> Result<Option<Lock>, HomeError> {
        self.try_lock(&format!("{LEDGERS}/{stream}"))
    }

    #[cfg(feature = "full")]
    pub fn save_ledger(&self, stream: StreamId, ledger: &RunLedger) -> Result<(), HomeError> {
        self.write(&format!("{LEDGERS}/{stream}"), ledger)
    }

    /// Reads the last policy of a stream that a relay handed over. `None` if there is none, or it cannot be read.
    pub fn heard_policy(&self, stream: StreamId) -> Option<PublishPolicy> {
        self.read(&format!("{POLICIES}/{stream}")).ok().flatten()
    }

    /// Saves a policy that a relay has handed over, unless the stored one is later.
    pub fn save_heard_policy(&self, policy: &PublishPolicy) -> Result<(), HomeError> {
        let name = format!("{POLICIES}/{}", policy.stream.id);
        let _lock = self.lock(&name)?;
        let order = |policy: &PublishPolicy| (PolicyHead::rank_of(&policy.head).epoch, policy.stream.policy);
        let is_later = self.heard_policy(policy.stream.id).is_none_or(|stored| order(&stored) < order(policy));
        if is_later { self.write(&name, policy) } else { Ok(()) }
    }

    /// The folder of one stream's log.
    pub fn log_disk(&self, stream: StreamId) -> FileDisk {
        FileDisk::new(self.0.join("logs").join(stream.to_string()))
    }

    /// The room on the disk that holds the logs. `None` until there has been one.
    pub fn log_space(&self) -> Option<DiskSpace> {
        FileDisk::new(self.0.join("logs")).space().ok()
    }

    /// Locks every spool of the stream that no process is using, or else a new one. Returns their names and folders.
    pub fn take_spools(&self, stream: StreamId) -> Result<Vec<(String, FileDisk, Lock)>, HomeError> {
        let take = |slot: u32| {
            let name = format!("spools/{stream}/{slot}");
            let locked = self.try_lock(&name).transpose()?;
            Some(locked.map(|lock| (name.clone(), FileDisk::new(self.0.join(name)), lock)))
        };
        let left: BTreeSet<u32> = self.names_in(&format!("spools/{stream}")).collect();
        let taken: Vec<_> = left.into_iter().filter_map(take).collect::<Result<_, _>>()?;
        if taken.is_empty() { (0..).filter_map(take).take(1).collect() } else { Ok(taken) }
    }

    /// The address at which the node has been told to look for its authority first, if it has been.
    pub(crate) fn located_authority(&self) -> Option<String> {
        self.read(LOCATION).ok().flatten().map(|Location { address }| address)
    }

    pub(crate) fn save_located_authority(&self, address: &str) -> Result<(), HomeError> {
        self.write(LOCATION, &Location { address: address.into() })
    }

    /// The streams that have a log in this home.
    pub fn logs(&self) -> Vec<StreamId> {
        self.names_in("logs").collect()
    }

    /// The streams that have spools in this home.
    pub fn spools(&self) -> BTreeSet<StreamId> {
        self.names_in("spools").collect()
    }

    /// How many events wait in a stream's spools.
    #[cfg(feature = "full")]
    pub fn spooled_events(&self, stream: StreamId) -> Result<u64, HomeError> {
        let count = |slot: u32| {
            let key = self.identity()?.spool_key(stream);
            let count = |path: &Path| Spool::count_pending(FileDisk::new(path.into()), &key);
            self.with_file(&format!("spools/{stream}/{slot}"), count)
        };
        self.names_in(&format!("spools/{stream}")).map(count).sum()
    }

    /// The names in a folder that can be parsed as a `T`.
    fn names_in<T: FromStr>(&self, folder: &str) -> impl Iterator<Item = T> + use<T> {
        let entries =
            self.1.is_none().then(|| fs::read_dir(self.0.join(folder))).into_iter().flatten().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// Reads and decodes a file. `None` if it does not exist.
    pub fn read<T: Stored>(&self, name: &str) -> Result<Option<T>, HomeError> {
        let path = self.0.join(name);
        let bytes = match &self.1 {
            Some(memory) => memory.files.lock().get(name).cloned().ok_or(io::ErrorKind::NotFound.into()),
            None => fs::read(&path).map(Zeroizing::new),
        };
        match bytes {
            Ok(bytes) => T::from_stored(&bytes).map(Some).map_err(|source| HomeError::Unreadable { path, source }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(source) => Err(HomeError::Io { path, source }),
        }
    }

    /// Encodes a value and replaces a file with it, atomically and durably.
    pub fn write<T: Stored>(&self, name: &str, value: &T) -> Result<(), HomeError> {
        let Some(memory) = &self.1 else {
            return self.with_file(name, |path| files::replace(path, &value.to_stored()));
        };
        memory.files.lock().insert(name.into(), value.to_stored());
        Ok(())
    }

    /// Takes the lock of this name, and blocks while another holds it.
    pub fn lock(&self, name: &str) -> Result<Lock, HomeError> {
        self.1
            .as_ref()
            .map_or_else(|| self.with_file(&format!("{name}.lock"), Lock::wait_for), |memory| Ok(memory.lock(name)))
    }

    /// Takes the lock of this name, or returns `None` if another holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>, HomeError> {
        self.1
            .as_ref()
            .map_or_else(|| self.with_file(&format!("{name}.lock"), Lock::try_take), |memory| Ok(memory.try_lock(name)))
    }

    /// Runs `work` on a file's path, after making its folder. Any error names the file.
    pub fn with_file<T>(&self, name: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, HomeError> {
        let path = self.1.is_none().then(|| self.0.join(name)).ok_or(HomeError::InMemory)?;
        let done = files::create_folder(path.parent().unwrap_or(&self.0)).and_then(|()| work(&path));
        done.map_err(|source| HomeError::Io { path, source })
    }
}
