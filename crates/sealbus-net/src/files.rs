//! Files that only their owner can read, written so that a crash leaves the old or the new and never a mixture.

use std::fmt::Debug;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::Path;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;

use crate::sys;

/// Creates a folder and any missing parents, with mode 0700, unless it exists.
pub fn create_folder(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        sys::private_folder().recursive(true).create(path)?;
        sync_parent(path)?;
    }
    Ok(())
}

/// Options that give a new file mode 0600.
pub fn private() -> OpenOptions {
    sys::private_file()
}

/// Creates or replaces a file, atomically and durably.
pub fn replace(path: &Path, data: &[u8]) -> io::Result<()> {
    let temporary = path.with_file_name(format!(".{:.12}.tmp", FixedBytes(SystemEntropy.id())));
    let written = private().create_new(true).open(&temporary).and_then(|mut file| {
        file.write_all(data)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    });
    if written.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&temporary);
    }
    written.and_then(|()| sync_parent(path))
}

/// Renames a file within one folder, durably.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to).and_then(|()| sync_parent(to))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(parent)?.sync_all()
}

/// An exclusive lock on a file, held until it is dropped or its process dies.
#[derive(Debug)]
pub struct Lock {
    _guard: Box<dyn Debug + Send + Sync>,
}

impl Lock {
    /// A lock among the threads of this process, which is held for as long as `guard` is.
    pub fn in_process(guard: impl Debug + Send + Sync + 'static) -> Self {
        Self { _guard: Box::new(guard) }
    }

    /// Takes the lock, and blocks while another holds it.
    pub fn wait_for(path: &Path) -> io::Result<Self> {
        let file = private().create(true).open(path)?;
        file.lock().map(|()| Self { _guard: Box::new(file) })
    }

    /// Takes the lock, or returns `None` if another holds it.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let file = private().create(true).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _guard: Box::new(file) })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
