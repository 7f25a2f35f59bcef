//! The error type of the whole library.

use std::path::Path;

use sealbus_model::{NameError, Time};
use sealbus_node::{AgentError, HomeError, JoinError};
use sealbus_proto::wire::management::HandshakeError;

use super::detail::{Detail, Facts};
use crate::features::Feature;

/// The reason why a client could not do what was asked.
///
/// Match on the variant to decide what to do. The facts are in its fields, or behind [`Error::stream`],
/// [`Error::address`], [`Error::path`] and [`Error::module`]. Where something lower failed, such as a socket or a file,
/// [`source`](std::error::Error::source) returns that error. The message already includes its text.
///
/// No error holds a key or event content. Members and streams are named as people in the member's domain write them.
///
/// ```no_run
/// use std::error::Error as _;
///
/// use sealbus::{Client, Error};
///
/// # async fn example(client: Client) {
/// match client.publisher("weather").await {
///     Ok(publisher) => println!("began run {}", publisher.run()),
///     Err(Error::MayNotPublish { member, stream, .. }) => eprintln!("ask for a grant of {stream} to {member}"),
///     Err(error @ Error::Unreachable(_)) => {
///         let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
///         eprintln!("{:?} is down: {:?}", error.address(), cause.map(|cause| cause.kind()));
///     }
///     Err(error) => eprintln!("{error}"),
/// }
/// # }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder has not joined a domain.
    #[error(transparent)]
    NotJoined(Detail),
    /// A name, an invite, an event, an option or a home is not what it must be.
    #[error(transparent)]
    Invalid(Detail),
    /// The authority will not take this invite: it is spent, expired, replaced or withdrawn.
    #[error(transparent)]
    InviteRefused(Detail),
    /// The member has no grant to publish. It is not told whether the stream exists.
    #[error("{member} may not publish on {stream}")]
    #[non_exhaustive]
    MayNotPublish {
        /// The member that tried.
        member: String,
        /// The stream that it named.
        stream: String,
    },
    /// The member has no grant to subscribe. It is not told whether the stream exists.
    #[error("{member} may not subscribe to {stream}")]
    #[non_exhaustive]
    MayNotSubscribe {
        /// The member that tried.
        member: String,
        /// The stream that it named.
        stream: String,
    },
    /// The member's grants do not cover this event. The publisher can go on with others.
    #[error("{member} may not publish this event on {stream}: it is outside its grants")]
    #[non_exhaustive]
    OutsideGrant {
        /// The member that tried.
        member: String,
        /// The stream that it named.
        stream: String,
        /// What its grants do cover. This holds their filters, so keep it out of logs.
        allowed: String,
    },
    /// The member was revoked, or the grant in use was revoked or expired.
    #[error(transparent)]
    Revoked(Detail),
    /// The authority has been out of reach for longer than the stream's lease.
    #[error("the lease on {stream} ended at {at}, and the authority cannot be reached to renew it")]
    #[non_exhaustive]
    LeaseEnded {
        /// The stream.
        stream: String,
        /// The time at which the lease ended.
        at: Time,
    },
    /// The authority, a relay or a carrier cannot be reached, or cannot serve now. Trying again later may work.
    #[error(transparent)]
    Unreachable(Detail),
    /// The stream or the network cannot give the rate, the latency or the paths that were asked for. The message
    /// says what would.
    #[error(transparent)]
    NotAdmitted(Detail),
    /// The stream's stack has a module that this member cannot or will not run. Nothing is sealed without it.
    #[error(transparent)]
    ModuleUnusable(Detail),
    /// A module failed on some events, so they were not sealed, and subscribers were told. The run goes on.
    #[error("a module in the stack of {stream} failed, and at least {events} of the events were lost")]
    #[non_exhaustive]
    ModuleFailed {
        /// The stream.
        stream: String,
        /// How many events were lost since this handle last reported a loss.
        events: u64,
    },
    /// The spool is full, and no relay is emptying it. The event was dropped and counted, and subscribers will get a gap.
    #[error(transparent)]
    SpoolFull(Detail),
    /// Another process is using this durable name or this port, or is joining in this home.
    #[error(transparent)]
    InUse(Detail),
    /// A file in the home cannot be read or written.
    #[error(transparent)]
    Storage(Detail),
    /// The program was built without a Cargo feature of this crate that is needed here.
    #[error(
        "{} needs the `{feature}` feature of sealbus, which this program was built without",
        stream.as_deref().unwrap_or("the module of this member's link to its authority")
    )]
    #[non_exhaustive]
    FeatureDisabled {
        /// The feature to turn on.
        feature: Feature,
        /// The stream that needs it. `None` if the member's management link does.
        stream: Option<String>,
    },
    /// A clone of this publisher has finished the run, which takes no more events.
    #[error("this run on {stream} has been finished; begin another with a new publisher")]
    #[non_exhaustive]
    Finished {
        /// The stream.
        stream: String,
    },
}

impl Error {
    /// The stream that the error concerns, if it concerns one.
    pub fn stream(&self) -> Option<&str> {
        match self {
            Self::MayNotPublish { stream, .. }
            | Self::MayNotSubscribe { stream, .. }
            | Self::OutsideGrant { stream, .. }
            | Self::LeaseEnded { stream, .. }
            | Self::ModuleFailed { stream, .. }
            | Self::Finished { stream } => Some(stream),
            Self::FeatureDisabled { stream, .. } => stream.as_deref(),
            _ => self.facts()?.stream.as_deref(),
        }
    }

    /// The address that could not be reached or listened on, if there was one. It is a `host:port`, several with commas
    /// between them, or a carrier's URL.
    pub fn address(&self) -> Option<&str> {
        self.facts()?.address.as_deref()
    }

    /// The home of [`Error::NotJoined`], or the file of [`Error::Storage`].
    pub fn path(&self) -> Option<&Path> {
        self.facts()?.path.as_deref()
    }

    /// The name of the module that cannot be used, or that has not yet come from the authority.
    pub fn module(&self) -> Option<&str> {
        self.facts()?.module.as_deref()
    }

    fn facts(&self) -> Option<&Facts> {
        match self {
            Self::NotJoined(detail)
            | Self::Invalid(detail)
            | Self::InviteRefused(detail)
            | Self::Revoked(detail)
            | Self::Unreachable(detail)
            | Self::NotAdmitted(detail)
            | Self::ModuleUnusable(detail)
            | Self::SpoolFull(detail)
            | Self::InUse(detail)
            | Self::Storage(detail) => Some(detail.facts()),
            _ => None,
        }
    }
}

// These are functions and not `From` impls, which would put internal types in the public API.
impl Error {
    pub(crate) fn invalid(detail: impl Into<Detail>) -> Self {
        Self::Invalid(detail.into())
    }

    pub(crate) fn unreachable(detail: impl Into<Detail>) -> Self {
        Self::Unreachable(detail.into())
    }

    pub(crate) fn from_name(error: NameError) -> Self {
        Self::invalid(error.to_string())
    }

    pub(crate) fn from_home(error: HomeError) -> Self {
        let detail = Detail::from(error.to_string());
        match error {
            HomeError::NotJoined(path) => Self::NotJoined(detail.with_path(path)),
            HomeError::InMemory => Self::invalid(detail),
            HomeError::Io { path, source } => Self::Storage(detail.with_path(path).with_cause(source)),
            HomeError::Unreadable { path, source } => Self::Storage(detail.with_path(path).with_cause(source)),
        }
    }

    pub(crate) fn from_agent(error: AgentError) -> Self {
        let detail = Detail::from(error.to_string());
        match error {
            AgentError::Home(error) => Self::from_home(error),
            AgentError::Unreachable { address, cause } => {
                Self::unreachable(detail.with_address(address).with_cause(cause))
            }
        }
    }

    /// The refusal of something that would not outlast a node in memory.
    pub(crate) fn needs_home(what: &str) -> Self {
        Self::invalid(format!("{what} needs a home on a disk, and a node that joins with a reusable invite has none"))
    }

    pub(crate) fn from_join(error: JoinError) -> Self {
        let detail = Detail::from(error.to_string());
        match error {
            JoinError::Home(error) => Self::from_home(error),
            JoinError::Occupied(_) | JoinError::Reusable | JoinError::NotReusable | JoinError::Unreadable { .. } => {
                Self::invalid(detail)
            }
            JoinError::Busy => Self::InUse(detail),
            JoinError::Unreachable { address, source } => {
                Self::unreachable(detail.with_address(address).with_cause(source))
            }
            JoinError::Rejected(HandshakeError::Version | HandshakeError::TooFast) | JoinError::Impostor(_) => {
                Self::unreachable(detail)
            }
            JoinError::AlreadyJoined | JoinError::NotRecognised | JoinError::Rejected(_) => Self::InviteRefused(detail),
        }
    }
}
