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

/// A folder that holds one stream's log. The folder is made when the first file is.
#[derive(Debug, Clone)]
pub struct FileDisk(Arc<LogFolder>);

/// The state that the clones of a [`FileDisk`] share.
#[derive(Debug)]
struct LogFolder {
    path: PathBuf,
    /// The file that was last appended to, and its name. Keeping it open saves a system call on each append, and only a
    /// descriptor that was open at the time is sure to report a failed write-back.
    appending: Mutex<Option<(String, Arc<File>)>>,
}

impl FileDisk {
    pub fn new(path: PathBuf) -> Self {
        Self(Arc::new(LogFolder { path, appending: Mutex::new(None) }))
    }

    fn open_file(&self, name: &str) -> Option<Arc<File>> {
        self.0.appending.lock().as_ref().filter(|(open, _)| open == name).map(|(_, file)| file.clone())
    }

    fn close_file(&self, name: &str) {
        self.0.appending.lock().take_if(|(open, _)| open == name);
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
        let file = match self.open_file(name) {
            Some(file) => file,
            None => {
                let file = Arc::new(files::private().append(true).open(self.0.path.join(name))?);
                *self.0.appending.lock() = Some((name.to_owned(), file.clone()));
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
        match self.open_file(name) {
            Some(file) => file.sync_data(),
            None => File::open(self.0.path.join(name))?.sync_data(),
        }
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
        *self.0.appending.lock() = None;
        match fs::remove_dir_all(&self.0.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn space(&self) -> io::Result<DiskSpace> {
        sys::disk_space(&self.0.path)
    }
}
