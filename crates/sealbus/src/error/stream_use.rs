//! Making the errors that concern one member's use of one stream.

use sealbus_crypto::module::LoadError;
use sealbus_crypto::stack::Unusable;
use sealbus_model::Action;
use sealbus_proto::wire::snapshot::Expiry;

use super::detail::Detail;
use super::kinds::Error;
use crate::features::Feature;

/// A member, a stream and what the one does on the other, as errors name them.
#[derive(Debug, Clone)]
pub(crate) struct StreamUse {
    pub(crate) member: String,
    pub(crate) action: Action,
    pub(crate) stream: String,
}

impl StreamUse {
    /// Adds the stream's name to the facts of an error.
    pub(crate) fn detail(&self, detail: impl Into<Detail>) -> Detail {
        detail.into().with_stream(&self.stream)
    }

    pub(crate) fn invalid(&self, detail: impl Into<Detail>) -> Error {
        Error::invalid(self.detail(detail))
    }

    pub(crate) fn unreachable(&self, detail: impl Into<Detail>) -> Error {
        Error::unreachable(self.detail(detail))
    }

    pub(crate) fn not_admitted(&self, detail: impl Into<Detail>) -> Error {
        Error::NotAdmitted(self.detail(detail))
    }

    pub(crate) fn revoked(&self, detail: impl Into<Detail>) -> Error {
        Error::Revoked(self.detail(detail))
    }

    pub(crate) fn denied(&self) -> Error {
        let Self { member, action, stream } = self.clone();
        match action {
            Action::Publish => Error::MayNotPublish { member, stream },
            Action::Subscribe => Error::MayNotSubscribe { member, stream },
        }
    }

    pub(crate) fn finished(&self) -> Error {
        Error::Finished { stream: self.stream.clone() }
    }

    pub(crate) fn needs(&self, feature: Feature) -> Error {
        Error::FeatureDisabled { feature, stream: Some(self.stream.clone()) }
    }

    pub(crate) fn changed_mode(&self) -> Error {
        self.invalid(format!("{} has changed its mode; subscribe again", self.stream))
    }

    /// The error for a module that cannot be loaded. One that is only late counts as an outage.
    pub(crate) fn unusable(&self, unusable: &Unusable) -> Error {
        let message = format!("cannot {} on {}: {unusable}", self.action, self.stream);
        let detail = self.detail(message).with_module(&unusable.module);
        match unusable.obstacle {
            LoadError::Awaited => Error::unreachable(detail),
            _ => Error::ModuleUnusable(detail),
        }
    }

    /// The error for a right that has ended.
    pub(crate) fn expired(&self, expiry: Expiry) -> Error {
        let Self { member, action, stream } = self;
        self.revoked(match expiry {
            Expiry::Revoked => format!("{member}'s grant to {action} on {stream} was revoked, or has expired"),
            Expiry::GrantExpired(at) => format!("{member}'s grant to {action} on {stream} expired at {at}"),
            Expiry::Rewound => format!("the policy of {stream} went back to an earlier version, which ends this run"),
            Expiry::LeaseEnded(at) => return Error::LeaseEnded { stream: stream.clone(), at },
        })
    }
}
