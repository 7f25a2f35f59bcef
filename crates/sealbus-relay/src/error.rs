//! Why a relay could not start or go on.

use std::path::PathBuf;

use sealbus_model::NodeName;
use sealbus_net::ListenError;
use sealbus_node::{AgentError, HomeError};
use sealbus_proto::wire::enrol::NodeKind;

/// Why a relay, or a server that has one, could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{} joined as a {joined}, so it cannot run a {wanted}", .name.local())]
    OtherKind { name: NodeName, joined: NodeKind, wanted: NodeKind },
    #[error("a server is already running in {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("{} has been revoked", .0.local())]
    Revoked(NodeName),
    #[error("the log of {stream} could not be made durable, so nothing more can be acknowledged: {cause}")]
    Sync { stream: String, cause: String },
}
