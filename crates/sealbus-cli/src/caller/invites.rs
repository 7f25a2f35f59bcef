//! Writing invites where `--out` says. No path comes from a server, so it can have nothing written elsewhere.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sealbus_model::NodeName;
use sealbus_net::files;
use sealbus_proto::wire::enrol::Invite;
use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Failure};

/// A step in writing one invite to a file, or many to a folder.
#[derive(Serialize, Deserialize)]
pub(crate) enum InviteStep {
    /// Creates the file, empty. It is removed again unless `WriteFile` follows.
    CreateFile,
    WriteFile(Box<Invite>),
    /// Checks that the folder has no invite for any of these.
    CheckFolder(Vec<NodeName>),
    CreateFolder,
    WriteFolder(Vec<Invite>),
}

/// The file or folder that takes a command's invites. Nothing in it is ever overwritten.
pub(crate) struct InviteFiles {
    /// `None` for any command but `invite`.
    out: Option<PathBuf>,
    /// The file, from when it is created until it holds its invite.
    unwritten: Option<File>,
}

impl InviteFiles {
    pub(crate) fn new(out: Option<PathBuf>) -> Self {
        Self { out, unwritten: None }
    }

    pub(super) fn take(&mut self, step: InviteStep) -> Result<(), Failure> {
        let unasked = || Failure::new(Exit::Other, "the server sent an invite that was not asked for");
        let out = self.out.as_deref().ok_or_else(unasked)?;
        let cannot_create = |error| Failure::new(Exit::BadInput, format!("cannot create {}: {error}", out.display()));
        match step {
            InviteStep::CreateFile => {
                let help = "name a new file with --out; none is ever overwritten";
                self.unwritten = Some(create(out).map_err(|error| cannot_create(error).help(help))?);
            }
            InviteStep::WriteFile(invite) => {
                let mut file = self.unwritten.as_ref().ok_or_else(unasked)?;
                file.write_all(invite.to_text().as_bytes()).and_then(|()| file.sync_all())?;
                self.unwritten = None;
            }
            InviteStep::CheckFolder(names) => {
                if let Some(taken) = names.iter().map(|name| file_for(out, name)).find(|file| file.exists()) {
                    return Err(Failure::new(Exit::BadInput, format!("{} exists", taken.display()))
                        .help("name a new folder with --out; no invite is ever overwritten"));
                }
            }
            InviteStep::CreateFolder => files::create_folder(out).map_err(cannot_create)?,
            InviteStep::WriteFolder(invites) => {
                write_all(out, &invites).map_err(|error| Failure::from(error).at(out.display()))?
            }
        }
        Ok(())
    }
}

impl Drop for InviteFiles {
    fn drop(&mut self) {
        if let (Some(out), Some(_)) = (&self.out, &self.unwritten) {
            let _ = fs::remove_file(out);
        }
    }
}

fn write_all(folder: &Path, invites: &[Invite]) -> io::Result<()> {
    for invite in invites {
        create(&file_for(folder, &invite.name))?.write_all(invite.to_text().as_bytes())?;
    }
    // The files are synced after all are written, so that the disk can take them together.
    invites.iter().try_for_each(|invite| File::open(file_for(folder, &invite.name))?.sync_all())
}

fn create(path: &Path) -> io::Result<File> {
    files::private().create_new(true).open(path)
}

/// A name is checked as it is decoded, and holds no slash.
fn file_for(folder: &Path, name: &NodeName) -> PathBuf {
    folder.join(format!("{}.invite", name.local()))
}
