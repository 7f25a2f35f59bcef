//! The room on a disk, and in its cache.

use std::fs::File;
use std::io;
use std::path::Path;

use sealbus_proto::wire::management::DiskSpace;

/// The size of the file system that holds `path`, and how much of it this process may still use.
pub(crate) fn disk_space(path: &Path) -> io::Result<DiskSpace> {
    let stats = rustix::fs::statvfs(path)?;
    Ok(DiskSpace {
        free: stats.f_bavail.saturating_mul(stats.f_frsize),
        total: stats.f_blocks.saturating_mul(stats.f_frsize),
    })
}

/// Begins to write a file's new data to the disk, and drops from the cache what has been written. It is only advice.
pub(crate) fn write_back(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}
