//! What standard output leads to, and how much of what was written there has been delivered.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use tokio::sync::oneshot;

use super::sock_diag::SocketPeer;

/// The kind of thing that standard output leads to, which decides when bytes count as delivered.
pub enum StdoutKind {
    /// A pipe. Bytes are delivered once its reader has read them.
    Pipe(File),
    /// A Unix socket. Bytes are delivered once its reader has read them.
    Socket(SocketPeer),
    /// A regular file. Bytes are delivered once they are synced.
    File(File),
    /// Anything else, such as a terminal. It tells nothing of its reader, so bytes count as delivered once they are
    /// written.
    Other,
}

impl StdoutKind {
    /// Finds out what this process's standard output is.
    pub fn of_stdout() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let metadata = file.metadata()?;
        Ok(match metadata.file_type() {
            kind if kind.is_socket() => SocketPeer::of(metadata.ino()).map_or(Self::Other, Self::Socket),
            kind if kind.is_fifo() => Self::Pipe(file),
            kind if kind.is_file() => Self::File(file),
            _ => Self::Other,
        })
    }

    /// How many bytes wait for the reader. Those of other writers count too, which errs towards repeating.
    pub fn unread(&self) -> io::Result<u64> {
        match self {
            // Linux answers FIONREAD at either end of a pipe (pipe(7)), and still does once the reader has gone.
            Self::Pipe(pipe) => Ok(ioctl_fionread(pipe)?),
            // What a closed socket had not read is unknown, so nothing more counts as read.
            Self::Socket(peer) => Ok(peer.unread().map_or(u64::MAX, u64::from)),
            Self::File(_) | Self::Other => Ok(0),
        }
    }

    /// Makes what was written durable, if the output is a file.
    pub fn sync(&self) -> io::Result<()> {
        let Self::File(file) = self else { return Ok(()) };
        match file.sync_data() {
            // Some file systems have nothing to sync.
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
            outcome => outcome,
        }
    }
}

/// Returns when standard output is a pipe that no one reads any more, which a quiet stream would never find out.
pub async fn reader_gone() {
    let (gone, is_gone) = oneshot::channel();
    std::thread::spawn(move || {
        // With no event asked for, this wakes only for an error or a hang-up.
        let stdout = io::stdout();
        if retry_on_intr(|| poll(&mut [PollFd::new(&stdout, PollFlags::empty())], None)).is_ok() {
            let _ = gone.send(());
        }
    });
    if is_gone.await.is_err() {
        std::future::pending::<()>().await;
    }
}
