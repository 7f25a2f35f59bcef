//! A Unix socket in a folder, which only its owner can use.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use tokio::net::UnixListener;
pub use tokio::net::UnixStream as LocalStream;

/// The longest path that fits a socket's address (unix(7)).
const MAX_PATH_BYTES: usize = 107;

/// A listening socket, which has a file in a folder.
#[derive(Debug)]
pub struct LocalListener {
    listener: UnixListener,
    folder: OwnedFd,
    name: &'static str,
}

impl LocalListener {
    /// Listens, in place of any earlier socket. The caller holds a lock which shows that nobody listens on that.
    pub fn bind(path: &Path, name: &'static str) -> io::Result<Self> {
        let (folder, address) = locate(path, name)?;
        // If an earlier file stays, binding fails and says so.
        let _ = fs::remove_file(&address);
        let bound = Self { listener: UnixListener::bind(&address)?, folder, name };
        fs::set_permissions(&address, Permissions::from_mode(0o600)).map(|()| bound)
    }

    /// Waits for a connection from this user or from root. The file's mode is set too late to be the only check.
    pub async fn accept(&self) -> io::Result<LocalStream> {
        loop {
            let (stream, _) = self.listener.accept().await?;
            if [0, rustix::process::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
                return Ok(stream);
            }
        }
    }

    /// Removes the socket's file, so that nobody else connects. Call it before the lock is let go.
    pub fn unlink(&self) {
        let _ = rustix::fs::unlinkat(&self.folder, self.name, AtFlags::empty());
    }
}

/// Connects to a [`LocalListener`]. This never waits: the kernel queues the connection, or refuses it.
pub async fn connect_local(path: &Path, name: &str) -> io::Result<LocalStream> {
    let (_folder, address) = locate(path, name)?;
    LocalStream::connect(address).await
}

/// Opens the folder, and returns an address for `name` in it that holds while it stays open.
fn locate(path: &Path, name: &str) -> io::Result<(OwnedFd, PathBuf)> {
    let folder = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let address = match path.join(name) {
        short if short.as_os_str().len() <= MAX_PATH_BYTES => short,
        _ => format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(),
    };
    Ok((folder, address))
}
