//! The servers of Sealbus: drivers that put the authority's and the relay's state machines on sockets and disks.
//!
//! This crate is internal. Servers log names, addresses and causes, and never keys or event content.

pub mod authority;
mod listener;
pub mod relay;

use std::io;
use std::path::PathBuf;

use authority::StoreError;
use sealbus_model::NodeName;
use sealbus_net::{AgentError, HomeError};
use sealbus_proto::authority::Refused;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Refused(#[from] Refused),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{} is not an authority's home", .0.display())]
    NotAnAuthority(PathBuf),
    #[error("{} already holds a node's keys, which are never overwritten", .0.display())]
    Occupied(PathBuf),
    #[error("{} joined as a member, so it cannot run a relay", .0.local())]
    NotARelay(NodeName),
    #[error("a server is already running in {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("cannot listen on {address}: {source}")]
    Listen { address: String, source: io::Error },
    #[error("the relay {} has been revoked", .0.local())]
    Revoked(NodeName),
    #[error("the log of {stream} could not be made durable, so nothing more can be acknowledged: {cause}")]
    Sync { stream: String, cause: String },
}
