//! `completions` and `man`.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use clap_complete::Shell;

use crate::args;
use crate::failure::{Exit, Failure};

pub(crate) fn completions(shell: Shell) -> Result<(), Failure> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::command(), "sealbus", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub(crate) fn pages(folder: &Path) -> Result<(), Failure> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(args::command(), folder))
        .map_err(|error| Failure::new(Exit::BadInput, format!("cannot write to {}: {error}", folder.display())))?;
    say!("wrote sealbus.1, and a page for each command, to {}", folder.display());
    Ok(())
}
