//! Why a client could not do what was asked.

use sealbus_crypto::module::Obstacle;
use sealbus_crypto::stack::Unusable;
use sealbus_model::{Action, NameError, Time};
use sealbus_node::{AgentError, HomeError, JoinError};
use sealbus_proto::wire::management::HandshakeError;
use sealbus_proto::wire::snapshot::Expiry;

/// No error holds a key or event content. Members and streams are named as people in the member's domain write them.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder has not joined a domain.
    #[error("{0}")]
    NotJoined(String),
    /// A name, an invite, an event or a home is not what it must be.
    #[error("{0}")]
    Invalid(String),
    /// The authority will not take this invite: it is spent, expired, replaced or withdrawn.
    #[error("{0}")]
    InviteRefused(String),
    /// The member has no grant to publish. It is not told whether the stream exists.
    #[error("{member} may not publish on {stream}")]
    #[non_exhaustive]
    MayNotPublish {
        /// Who tried.
        member: String,
        /// Where.
        stream: String,
    },
    /// The member has no grant to subscribe. It is not told whether the stream exists.
    #[error("{member} may not subscribe to {stream}")]
    #[non_exhaustive]
    MayNotSubscribe {
        /// Who tried.
        member: String,
        /// Where.
        stream: String,
    },
    /// The member's grants do not cover this event. The publisher can go on with others.
    #[error("{member} may not publish this event on {stream}: it is outside its grants")]
    #[non_exhaustive]
    OutsideGrant {
        /// Who tried.
        member: String,
        /// Where.
        stream: String,
        /// What they do cover. It holds their filters, so keep it out of logs.
        allowed: String,
    },
    /// The member was revoked, or the grant in use was revoked or expired.
    #[error("{0}")]
    Revoked(String),
    /// The authority has been out of reach for longer than the stream's lease.
    #[error("the lease on {stream} ended at {at}, and the authority cannot be reached to renew it")]
    #[non_exhaustive]
    LeaseEnded {
        /// Which stream.
        stream: String,
        /// When.
        at: Time,
    },
    /// The authority, a relay or a carrier cannot be reached, or cannot serve now. Trying again later may work.
    #[error("{0}")]
    Unreachable(String),
    /// The stream or the network cannot give the rate, the latency or the paths that were asked for. It says what
    /// would.
    #[error("{0}")]
    NotAdmitted(String),
    /// The stream's stack has a module that this member cannot or will not run. Nothing is sealed without it.
    #[error("{0}")]
    ModuleUnusable(String),
    /// A module failed on some events, so they were not sealed, and subscribers were told. The run goes on.
    #[error("a module in the stack of {stream} failed, and at least {events} of the events were lost")]
    #[non_exhaustive]
    ModuleFailed {
        /// Which stream.
        stream: String,
        /// How many, since this was last reported.
        events: u64,
    },
    /// Another process is using this durable name or this port, or is joining in this home.
    #[error("{0}")]
    InUse(String),
    /// A file in the home cannot be read or written.
    #[error("{0}")]
    Storage(String),
}

/// A member's use of a stream, for naming in errors.
#[derive(Debug, Clone)]
pub(crate) struct Purpose {
    pub(crate) member: String,
    pub(crate) action: Action,
    pub(crate) stream: String,
}

impl Purpose {
    pub(crate) fn denied(&self) -> Error {
        let Self { member, action, stream } = self.clone();
        match action {
            Action::Publish => Error::MayNotPublish { member, stream },
            Action::Subscribe => Error::MayNotSubscribe { member, stream },
        }
    }

    pub(crate) fn changed_mode(&self) -> Error {
        Error::Invalid(format!("{} has changed its mode; subscribe again", self.stream))
    }

    pub(crate) fn unusable(&self, unusable: &Unusable) -> Error {
        let message = format!("cannot {} on {}: {unusable}", self.action, self.stream);
        if unusable.obstacle == Obstacle::Awaited {
            Error::Unreachable(message)
        } else {
            Error::ModuleUnusable(message)
        }
    }

    pub(crate) fn lapsed(&self, expiry: Expiry) -> Error {
        let Self { member, action, stream } = self;
        match expiry {
            Expiry::Revoked => {
                Error::Revoked(format!("{member}'s grant to {action} on {stream} was revoked, or has expired"))
            }
            Expiry::GrantExpired(at) => {
                Error::Revoked(format!("{member}'s grant to {action} on {stream} expired at {at}"))
            }
            Expiry::Rewound => {
                Error::Revoked(format!("the policy of {stream} went back to an earlier version, which ends this run"))
            }
            Expiry::LeaseEnded(at) => Error::LeaseEnded { stream: stream.clone(), at },
        }
    }
}

// These are functions and not `From` impls, which would put internal types in the public API.
impl Error {
    pub(crate) fn from_name(error: NameError) -> Self {
        Self::Invalid(error.to_string())
    }

    pub(crate) fn from_home(error: HomeError) -> Self {
        match error {
            HomeError::NotJoined(_) => Self::NotJoined(error.to_string()),
            HomeError::Io { .. } | HomeError::Unreadable { .. } => Self::Storage(error.to_string()),
        }
    }

    pub(crate) fn from_agent(error: AgentError) -> Self {
        match error {
            AgentError::Home(error) => Self::from_home(error),
            AgentError::Unreachable { .. } => Self::Unreachable(error.to_string()),
        }
    }

    pub(crate) fn from_join(error: JoinError) -> Self {
        let message = error.to_string();
        match error {
            JoinError::Home(error) => Self::from_home(error),
            JoinError::Occupied(_) => Self::Invalid(message),
            JoinError::Busy => Self::InUse(message),
            JoinError::Unreachable { .. } | JoinError::Rejected(HandshakeError::Version) => Self::Unreachable(message),
            JoinError::AlreadyJoined | JoinError::NotRecognised | JoinError::Rejected(_) => {
                Self::InviteRefused(message)
            }
        }
    }
}
