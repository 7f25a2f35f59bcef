//! A disk that forgets, in a power cut, whatever was not synced.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use sealbus_proto::log::Disk;
use sealbus_proto::wire::management::DiskSpace;

/// A disk in memory. Clones share the same files.
#[derive(Debug, Clone, Default)]
pub struct MemoryDisk(pub(crate) Rc<RefCell<DiskState>>);

/// The files of a `MemoryDisk`, its faults, and a record of its reads.
#[derive(Debug, Default)]
pub(crate) struct DiskState {
    /// Each file's bytes, and how many of them are durable.
    pub(crate) files: BTreeMap<String, (Vec<u8>, usize)>,
    /// Whether the disk is full. An append then writes half of its bytes, and fails.
    pub(crate) is_full: bool,
    /// The size that it reports, if that is not a TiB.
    pub(crate) size: Option<u64>,
    /// The offset and length of each read since this list was last emptied.
    pub(crate) reads: Vec<(u64, usize)>,
}

impl MemoryDisk {
    /// Simulates a power cut. Each file keeps none, some or all of its unsynced bytes, and those may be damaged.
    pub(crate) fn cut_power(&self, rng: &mut fastrand::Rng) {
        let state = &mut *self.0.borrow_mut();
        for (bytes, synced) in state.files.values_mut() {
            let kept = [*synced, rng.usize(*synced..=bytes.len()), bytes.len()][rng.usize(..3)];
            bytes.truncate(kept);
            if kept > *synced && rng.bool() {
                let hole = rng.usize(*synced..kept);
                let end = if rng.bool() { kept } else { kept.min(hole + 20) };
                bytes[hole..end].fill(0);
            }
            *synced = kept;
        }
    }

    /// Damages one durable segment of a log, if there is one: it flips a bit, or empties the file.
    pub(crate) fn damage(&self, rng: &mut fastrand::Rng) {
        let state = &mut *self.0.borrow_mut();
        let segments: Vec<_> =
            state.files.iter_mut().filter(|(name, (_, synced))| name.ends_with(".log") && *synced > 8).collect();
        match rng.choice(segments) {
            Some((_, (bytes, synced))) if rng.u8(..4) == 0 => (*bytes, *synced) = Default::default(),
            Some((_, (bytes, synced))) => bytes[rng.usize(..*synced)] ^= 1 << rng.u8(..8),
            None => {}
        }
    }

    /// Copies the files, and returns a function that restores the copy.
    pub(crate) fn copy(&self) -> impl FnOnce() + use<> {
        let (disk, files) = (self.clone(), self.0.borrow().files.clone());
        move || disk.0.borrow_mut().files = files
    }

    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Vec<u8>, &mut usize) -> T) -> io::Result<T> {
        let mut state = self.0.borrow_mut();
        let (bytes, synced) = state.files.get_mut(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(work(bytes, synced))
    }
}

impl Disk for MemoryDisk {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        Ok(self.0.borrow().files.iter().map(|(name, (bytes, _))| (name.clone(), bytes.len() as u64)).collect())
    }

    fn read(&self, name: &str, at: u64, length: usize) -> io::Result<Vec<u8>> {
        let data = self.with(name, |bytes, _| {
            let rest = bytes.get(at as usize..).unwrap_or_default();
            rest[..length.min(rest.len())].to_vec()
        })?;
        self.0.borrow_mut().reads.push((at, data.len()));
        Ok(data)
    }

    fn append(&self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        let (data, is_full) = (parts.concat(), self.0.borrow().is_full);
        self.with(name, |bytes, _| bytes.extend_from_slice(&data[..data.len() / if is_full { 2 } else { 1 }]))?;
        if is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.with(name, |bytes, synced| *synced = bytes.len())
    }

    fn replace(&self, name: &str, data: &[u8]) -> io::Result<()> {
        let mut state = self.0.borrow_mut();
        if state.is_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        state.files.insert(name.to_owned(), (data.to_vec(), data.len()));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.borrow_mut().files.remove(name).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn remove_all(&self) -> io::Result<()> {
        self.0.borrow_mut().files.clear();
        Ok(())
    }

    fn space(&self) -> io::Result<DiskSpace> {
        let (state, total) = (self.0.borrow(), self.0.borrow().size.unwrap_or(1 << 40));
        Ok(DiskSpace {
            free: total.saturating_sub(state.files.values().map(|(bytes, _)| bytes.len() as u64).sum()),
            total,
        })
    }
}
