//! Why a server, or a change to an authority, failed.

use std::path::PathBuf;

use sealbus_authority::PolicyError;
use sealbus_node::{AgentError, HomeError};
use sealbus_relay::ServiceError;

use crate::store::StoreError;

/// Why a server could not start or go on, or why a change to an authority failed.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Refused(#[from] PolicyError),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{} is not an authority's home", .0.display())]
    NotAnAuthority(PathBuf),
    #[error("{} has neither a domain to move nor the key to one in a database", .0.display())]
    NoStoreKey(PathBuf),
    #[error("{} is a further server's home, which lacks some of what a backup needs", .0.display())]
    NotFirstHome(PathBuf),
    #[error("that key does not open this backup")]
    OtherBackupKey,
    #[error("a further server needs an address of its own")]
    NoAddress,
    #[error("{} already holds a node's keys, which are never overwritten", .0.display())]
    Occupied(PathBuf),
    #[error(transparent)]
    Listen(#[from] sealbus_net::ListenError),
    #[error(transparent)]
    Service(#[from] ServiceError),
}
