//! The room on a disk.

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
