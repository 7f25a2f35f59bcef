//! Why a server, or a change to an authority, failed.

use std::path::PathBuf;

use sealbus_authority::PolicyError;
use sealbus_model::NodeName;
use sealbus_node::{AgentError, HomeError};
use sealbus_proto::wire::enrol::NodeKind;

use crate::broker::EvidenceError;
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
    #[error("{} joined as a {joined}, so it cannot run a {wanted}", .name.local())]
    OtherKind { name: NodeName, joined: NodeKind, wanted: NodeKind },
    #[error("the authority refused this broker: {0}")]
    NotAttested(String),
    #[error("cannot get evidence: {0}")]
    NoEvidence(#[from] EvidenceError),
    #[error("a server is already running in {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Listen(#[from] sealbus_net::ListenError),
    #[error("{} has been revoked", .0.local())]
    Revoked(NodeName),
    #[error("the log of {stream} could not be made durable, so nothing more can be acknowledged: {cause}")]
    Sync { stream: String, cause: String },
}
