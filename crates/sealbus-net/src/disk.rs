//! A log's [`Disk`], as a real folder.

use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_proto::log::Disk;
use sealbus_proto::wire::management::DiskSpace;

use crate::files;
use crate::sys::{self, Errno};

const MAX_OPEN_FILES: usize = 4;

/// A folder that holds one stream's log. The folder is made when the first file is.
#[derive(Debug, Clone)]
pub struct FileDisk(Arc<LogFolder>);

/// The state that the clones of a [`FileDisk`] share.
#[derive(Debug)]
struct LogFolder {
    path: PathBuf,
    /// The files that are being appended to. Keeping one open saves a system call on each append, and only a descriptor
    /// that was open at the time is sure to report a failed write-back.
    appending: Mutex<Vec<OpenFile>>,
}

/// A file that is open for appending.
#[derive(Debug)]
struct OpenFile {
    name: String,
    file: Arc<File>,
    is_synced: bool,
}

impl FileDisk {
    pub fn new(path: PathBuf) -> Self {
        Self(Arc::new(LogFolder { path, appending: Mutex::default() }))
    }

    /// The file, if it is open. It then counts as synced, or not.
    fn open_file(&self, name: &str, is_synced: bool) -> Option<Arc<File>> {
        let mut all = self.0.appending.lock();
        let open = all.iter_mut().find(|open| open.name == name)?;
        open.is_synced = is_synced;
        Some(open.file.clone())
    }

    fn close_file(&self, name: &str) {
        self.0.appending.lock().retain(|open| open.name != name);
    }
}

impl Disk for FileDisk {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let entries = match fs::read_dir(&self.0.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        // A running relay may remove a file while another process lists them.
        let describe =
            |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len()));
        Ok(entries.into_iter().filter_map(describe).collect())
    }

    fn read(&self, name: &str, at: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut file = File::open(self.0.path.join(name))?;
        file.seek(SeekFrom::Start(at))?;
        let mut data = Vec::with_capacity(if length == usize::MAX { 0 } else { length });
        match file.take(length as u64).read_to_end(&mut data) {
            // What comes before a block that the disk cannot read is still good.
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => Err(error),
            _ => Ok(data),
        }
    }

    fn append(&self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        let file = match self.open_file(name, false) {
            Some(file) => file,
            None => {
                let file = Arc::new(files::private().append(true).open(self.0.path.join(name))?);
                let mut all = self.0.appending.lock();
                all.retain(|open| !open.is_synced);
                // A file whose write failed may never be synced.
                (all.len() >= MAX_OPEN_FILES).then(|| all.remove(0));
                all.push(OpenFile { name: name.into(), file: file.clone(), is_synced: false });
                file
            }
        };
        let mut slices: Vec<IoSlice<'_>> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut rest = slices.as_mut_slice();
        while !rest.is_empty() {
            match (&*file).write_vectored(rest)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        Ok(())
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        match self.open_file(name, true) {
            Some(file) => file.sync_data(),
            None => File::open(self.0.path.join(name))?.sync_data(),
        }
    }

    fn write_back(&self, name: &str) {
        self.open_file(name, false).inspect(|file| sys::write_back(file));
    }

    fn replace(&self, name: &str, data: &[u8]) -> io::Result<()> {
        self.close_file(name);
        files::create_folder(&self.0.path)?;
        files::replace(&self.0.path.join(name), data)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.close_file(name);
        fs::remove_file(self.0.path.join(name))
    }

    fn remove_all(&self) -> io::Result<()> {
        self.0.appending.lock().clear();
        match fs::remove_dir_all(&self.0.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn space(&self) -> io::Result<DiskSpace> {
        sys::disk_space(&self.0.path)
    }
}
