//! The files through which a platform gives evidence, and the errors of using them.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Why no attestation evidence could be had.
#[derive(Debug, thiserror::Error)]
pub enum EvidenceError {
    /// This machine is not the platform that it was said to be.
    #[error("{0}")]
    Unavailable(String),
    /// The platform is there, but gave no evidence.
    #[error("{0}")]
    Failed(String),
    #[error("cannot use {}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
}

impl EvidenceError {
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { path: path.to_owned(), source }
    }
}

/// Access to a platform's attestation files. They act on being opened and closed, so tests need a fake.
pub(super) trait DeviceFiles {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// Opens the file, writes once, and closes it.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    fn remove_folder(&self, path: &Path) -> io::Result<()>;
}

/// The real file system.
pub(super) struct SystemFiles;

impl DeviceFiles for SystemFiles {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        io::Write::write_all(&mut fs::OpenOptions::new().write(true).open(path)?, bytes)
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }
}
