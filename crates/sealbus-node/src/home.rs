//! A node's folder. Several processes may use one at once.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sealbus_crypto::Digest;
use sealbus_crypto::backup::Sealed;
use sealbus_crypto::module::{Approver, Package, Succession};
use sealbus_model::{StreamId, Time};
use sealbus_proto::link::Lease;
use sealbus_proto::wire::enrol::{Identity, LinkPad};
use sealbus_proto::wire::management::MAX_RECOVERY_COPIES;
use sealbus_proto::wire::stored::{Stored, StoredError};
use zeroize::Zeroizing;

use sealbus_net::FileDisk;
use sealbus_net::{files, files::Lock};

const IDENTITY: &str = "identity";
const PAD: &str = "pad";
const LEASE: &str = "lease";
const APPROVER: &str = "approver";
const RECOVERY_COPIES: &str = "keepsakes";

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("{} has not joined a domain", .0.display())]
    NotJoined(PathBuf),
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: StoredError },
}

impl Home {
    /// The files that make a home the node that it is. Its authority can send the rest again.
    pub const LASTING_FILES: [&str; 3] = [APPROVER, PAD, IDENTITY];

    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn identity(&self) -> Result<Identity, HomeError> {
        self.read(IDENTITY)?.ok_or_else(|| HomeError::NotJoined(self.0.clone()))
    }

    pub fn pad(&self) -> Result<LinkPad, HomeError> {
        self.read(PAD)?.ok_or_else(|| HomeError::NotJoined(self.0.clone()))
    }

    /// `None` until the node has once heard from its authority.
    pub fn lease(&self) -> Result<Option<Lease>, HomeError> {
        self.read(LEASE)
    }

    /// The caller holds `lock("identity")`, and has checked that this replaces no other node's keys.
    pub fn save_identity(&self, identity: &Identity, pad: &LinkPad) -> Result<(), HomeError> {
        self.write(PAD, pad)?;
        self.write(IDENTITY, identity)
    }

    /// Hold it from reading the pad until saving it.
    pub(crate) fn lock_pad(&self) -> Result<Lock, HomeError> {
        self.lock("identity")
    }

    pub(crate) fn save_pad(&self, pad: &LinkPad) -> Result<(), HomeError> {
        self.write(PAD, pad)
    }

    /// `None` also if the copy here is damaged, since another can be fetched.
    pub fn module(&self, hash: &Digest) -> Option<Package> {
        self.read(&format!("modules/{hash}")).ok().flatten().filter(|package: &Package| package.hash() == *hash)
    }

    /// The caller has checked its approval.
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

    /// Keeps whichever is newer, since another process may have heard from the authority later.
    pub(crate) fn save_lease(&self, lease: &Lease) -> Result<(), HomeError> {
        let _lock = self.lock(LEASE)?;
        match self.lease() {
            Ok(Some(stored)) if !lease.supersedes(&stored) => Ok(()),
            Err(newer @ HomeError::Unreadable { source: StoredError::Newer(_), .. }) => Err(newer),
            _ => self.write(LEASE, lease),
        }
    }

    /// Without any that is damaged, since other nodes have them too.
    pub(crate) fn recovery_copies(&self) -> Vec<Sealed> {
        self.recovery_copy_files().iter().filter_map(|name| self.read(name).ok().flatten()).collect()
    }

    /// Those of earlier lives stay, since a restore that went wrong can be made again.
    pub(crate) fn save_recovery_copy(&self, incarnation: Time, recovery_copy: &Sealed) -> Result<(), HomeError> {
        let name = format!("{RECOVERY_COPIES}/{}", incarnation.unix_nanos());
        self.write(&name, recovery_copy)?;
        let mut surplus =
            self.recovery_copy_files().into_iter().filter(|other| *other != name).skip(MAX_RECOVERY_COPIES - 1);
        surplus.try_for_each(|name| self.with_file(&name, |path| fs::remove_file(path)))
    }

    /// The newest first.
    fn recovery_copy_files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(RECOVERY_COPIES)).into_iter().flatten().flatten();
        let incarnations: BTreeSet<i64> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        incarnations.iter().rev().map(|incarnation| format!("{RECOVERY_COPIES}/{incarnation}")).collect()
    }

    pub fn log_disk(&self, stream: StreamId) -> FileDisk {
        FileDisk::new(self.0.join("logs").join(stream.to_string()))
    }

    pub fn read<T: Stored>(&self, name: &str) -> Result<Option<T>, HomeError> {
        let path = self.0.join(name);
        match fs::read(&path).map(Zeroizing::new) {
            Ok(bytes) => T::from_stored(&bytes).map(Some).map_err(|source| HomeError::Unreadable { path, source }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(source) => Err(HomeError::Io { path, source }),
        }
    }

    pub fn write<T: Stored>(&self, name: &str, value: &T) -> Result<(), HomeError> {
        self.with_file(name, |path| files::replace(path, &value.to_stored()))
    }

    pub fn lock(&self, name: &str) -> Result<Lock, HomeError> {
        self.with_file(&format!("{name}.lock"), Lock::wait_for)
    }

    /// `None` if another process has it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>, HomeError> {
        self.with_file(&format!("{name}.lock"), Lock::try_take)
    }

    /// Makes the file's folder, and names the file in any error.
    pub fn with_file<T>(&self, name: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, HomeError> {
        let path = self.0.join(name);
        let done = files::create_folder(path.parent().unwrap_or(&self.0)).and_then(|()| work(&path));
        done.map_err(|source| HomeError::Io { path, source })
    }
}
