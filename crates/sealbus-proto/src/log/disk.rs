//! The file operations that a log needs from its driver.

use std::io;

use crate::wire::management::DiskSpace;

/// One folder of files. Clones share it.
pub trait Disk: Clone {
    /// Each file's name and length.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    /// Reads part of a file. Returns fewer bytes than asked for only where the file ends, or is damaged.
    fn read(&self, name: &str, at: u64, length: usize) -> io::Result<Vec<u8>>;
    /// Appends to a file. Any part of the data may be lost in a power cut, until `sync`.
    fn append(&self, name: &str, parts: &[&[u8]]) -> io::Result<()>;
    fn sync(&self, name: &str) -> io::Result<()>;
    /// Begins to write out what has been appended, which need not be cached. A later `sync` then has less to wait for.
    fn write_back(&self, _name: &str) {}
    /// Creates or replaces a file, atomically and durably.
    fn replace(&self, name: &str, data: &[u8]) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Removes the folder, if it exists, with all its files.
    fn remove_all(&self) -> io::Result<()>;
    /// The room on the disk that holds the folder.
    fn space(&self) -> io::Result<DiskSpace>;
}
