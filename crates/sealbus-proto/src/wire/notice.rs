//! Notices, which tell a subscriber about events that it did not get, and their encoding.
//!
//! The `sealbus` crate re-exports [`Notice`] and [`Fault`]. Their encoding is defined on mirror types, so that serde is
//! no part of that public API.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use sealbus_model::{RunId, Time};
use serde::{Deserialize, Serialize};

/// A report that events are missing, or may be. No notice holds event content, but for the values of an erasure,
/// which its text leaves out.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// Events did not arrive: they expired, overflowed a queue or a spool, or were withheld.
    #[non_exhaustive]
    Gap {
        /// Whose they were, if that is known.
        publisher: Option<Arc<str>>,
        /// Their run, if that is known.
        run: Option<RunId>,
        /// Their sequence numbers, if those are known.
        missing: Option<Range<u64>>,
    },
    /// Signed events arrived but cannot be delivered.
    #[non_exhaustive]
    CannotOpen {
        /// Who signed them.
        publisher: Arc<str>,
        /// Their run.
        run: RunId,
        /// Their sequence numbers.
        events: Range<u64>,
        /// What is wrong with them.
        fault: Fault,
    },
    /// A batch was thrown away unread. If it stood in for a real one, a gap follows.
    #[non_exhaustive]
    Rejected {
        /// What is wrong with it.
        fault: Fault,
    },
    /// One of several routes brought a batch that was thrown away. The others are read instead. It is given once for
    /// each route.
    #[non_exhaustive]
    PathFaulty {
        /// Its relays, from the publisher's end.
        relays: Vec<String>,
        /// What was wrong with the batch.
        fault: Fault,
    },
    /// A publisher signed two histories of one run, so events delivered earlier may not be the ones that others got.
    #[non_exhaustive]
    Rewritten {
        /// Who signed them.
        publisher: Arc<str>,
        /// The run.
        run: RunId,
    },
    /// A run has no signed end, and nothing newer has arrived from it.
    #[non_exhaustive]
    PublisherSilent {
        /// Whose run it is.
        publisher: Arc<str>,
        /// The run.
        run: RunId,
        /// When its last batch was sealed, if any arrived.
        last_heard: Option<Time>,
    },
    /// A run ends here, because its publisher's grant did.
    #[non_exhaustive]
    PublisherRevoked {
        /// Whose run it was.
        publisher: Arc<str>,
        /// The run.
        run: RunId,
    },
    /// A run that arrives after the subscription began is dated well before that. A clock is wrong, the publisher was
    /// cut off, or a relay is sending old events as new. Its events follow.
    #[non_exhaustive]
    Backdated {
        /// Whose run it is.
        publisher: Arc<str>,
        /// The run.
        run: RunId,
    },
    /// This member's grant was narrowed, or it had none for a time. Earlier events that it had not read are out of
    /// reach.
    #[non_exhaustive]
    AccessInterrupted {},
    /// The next batch needs a key, a policy or a module that has not come from the authority. Delivery waits for it.
    #[non_exhaustive]
    AwaitingAuthority {},
    /// The stream's owner has erased all events under these values. A reader that keeps copies should delete its own.
    #[non_exhaustive]
    Erased {
        /// The stream's leading partition fields, each with its value as this member sees it. A hidden one is empty.
        values: Vec<(String, String)>,
    },
}

/// The reason why a batch or an event was not accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Not a batch of this stream, in a format that this release reads.
    #[error("it is malformed, or from a later release of Sealbus")]
    Malformed,
    /// Altered, or not signed by a publisher of this stream.
    #[error("it was altered or forged on the way")]
    NotAuthentic,
    /// Beyond the point that its publisher's run had reached when the publisher was revoked.
    #[error("its publisher lost its grant, and no relay has vouched that it came before that")]
    AfterRevocation,
    /// Sealed under a key that this member does not hold.
    #[error("this member does not hold the key; it has expired, or was never granted")]
    NoKey,
    /// Properly signed, but it does not decrypt to valid events.
    #[error("the publisher sealed it wrongly")]
    Undecryptable,
    /// The publisher's grant does not cover it.
    #[error("it is outside the publisher's grant")]
    OutsideGrant,
    /// An added module trapped, looped or overran its limits, at the publisher or here. Or a new policy refused an event
    /// that the publisher had queued.
    #[error(
        "a module of the stream's stack failed, at the publisher or here, or a new policy refused it at the publisher"
    )]
    ModuleFailed,
    /// Sealed with a module that the domain has since banned.
    #[error("it was sealed with a module that is now banned")]
    ModuleBanned,
    /// Sealed with a module that this member cannot or will not run.
    #[error("it needs a module that is not approved, or that does not work here")]
    ModuleUnusable,
}

impl Notice {
    pub(crate) fn publisher_mut(&mut self) -> Option<&mut Arc<str>> {
        match self {
            Self::Gap { publisher, .. } => publisher.as_mut(),
            Self::CannotOpen { publisher, .. }
            | Self::Rewritten { publisher, .. }
            | Self::Backdated { publisher, .. }
            | Self::PublisherSilent { publisher, .. }
            | Self::PublisherRevoked { publisher, .. } => Some(publisher),
            Self::Rejected { .. }
            | Self::PathFaulty { .. }
            | Self::AccessInterrupted {}
            | Self::Erased { .. }
            | Self::AwaitingAuthority {} => None,
        }
    }

    /// Whether the notice reports loss or tampering, and not something that may only be late.
    pub fn is_loss(&self) -> bool {
        !matches!(
            self,
            Self::PublisherSilent { .. }
                | Self::PublisherRevoked { .. }
                | Self::Backdated { .. }
                | Self::AwaitingAuthority { .. }
                | Self::PathFaulty { .. }
                | Self::Erased { .. }
        )
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |range: &Range<u64>| match range.end - range.start {
            1 => format!("1 event (seq {})", range.start),
            many => format!("{many} events (seq {} to {})", range.start, range.end - 1),
        };
        let short = |run: &RunId| format!("{run:.8}");
        match self {
            Self::Gap { publisher: Some(publisher), run: Some(run), missing } => {
                let what = missing.as_ref().map_or("an unknown number of events".to_owned(), count);
                write!(f, "gap: {what} from {publisher} (run {}) expired or did not arrive", short(run))
            }
            Self::Gap { publisher: Some(publisher), .. } => {
                write!(f, "gap: whole runs from {publisher} expired or did not arrive")
            }
            Self::Backdated { publisher, run } => write!(
                f,
                "backdated: run {} of {publisher} is dated before this subscription began; a clock is wrong, or its \
                 events are late or replayed",
                short(run)
            ),
            Self::Gap { .. } => {
                f.write_str("gap: an unknown number of events expired, or overflowed a queue, before they were read")
            }
            Self::CannotOpen { publisher, run, events, fault } => {
                write!(f, "cannot open {} from {publisher} (run {}): {fault}", count(events), short(run))
            }
            Self::Rejected { fault } => write!(f, "cannot open a batch: {fault}"),
            Self::PathFaulty { relays, fault } => {
                write!(f, "faulty path: a batch that came by {} was set aside, as {fault}", relays.join(" > "))
            }
            Self::Rewritten { publisher, run } => {
                write!(f, "history rewritten: {publisher} signed two versions of run {}", short(run))
            }
            Self::PublisherSilent { publisher, run, last_heard } => {
                write!(f, "publisher silent: {publisher} has not signed the end of run {}, ", short(run))?;
                match last_heard {
                    Some(time) => write!(f, "and was last heard at {time}"),
                    None => f.write_str("and none of it has arrived"),
                }
            }
            Self::PublisherRevoked { publisher, run } => {
                write!(f, "publisher revoked: run {} of {publisher} ends here", short(run))
            }
            Self::AccessInterrupted {} => f.write_str(
                "gap: the grant was narrowed, or ended and was given again, so events unread until then are missing",
            ),
            Self::AwaitingAuthority {} => {
                f.write_str("cannot open the next batch yet: waiting for keys or a module from the authority")
            }
            Self::Erased { values } => {
                let fields = Vec::from_iter(values.iter().map(|(field, _)| field.as_str()));
                write!(f, "erased: the stream's owner has erased the events of one {}", fields.join(" and "))
            }
        }
    }
}

/// A [`Notice`] that can be serialised, for saving with a position.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredNotice(#[serde(with = "NoticeDef")] pub(crate) Notice);

/// The serialised form of [`Notice`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Notice")]
pub(super) enum NoticeDef {
    Gap {
        publisher: Option<Arc<str>>,
        run: Option<RunId>,
        missing: Option<Range<u64>>,
    },
    CannotOpen {
        publisher: Arc<str>,
        run: RunId,
        events: Range<u64>,
        #[serde(with = "FaultDef")]
        fault: Fault,
    },
    Rejected {
        #[serde(with = "FaultDef")]
        fault: Fault,
    },
    PathFaulty {
        relays: Vec<String>,
        #[serde(with = "FaultDef")]
        fault: Fault,
    },
    Rewritten {
        publisher: Arc<str>,
        run: RunId,
    },
    PublisherSilent {
        publisher: Arc<str>,
        run: RunId,
        last_heard: Option<Time>,
    },
    PublisherRevoked {
        publisher: Arc<str>,
        run: RunId,
    },
    Backdated {
        publisher: Arc<str>,
        run: RunId,
    },
    AccessInterrupted {},
    AwaitingAuthority {},
    Erased {
        values: Vec<(String, String)>,
    },
}

/// The serialised form of [`Fault`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Fault")]
enum FaultDef {
    Malformed,
    NotAuthentic,
    AfterRevocation,
    NoKey,
    Undecryptable,
    OutsideGrant,
    ModuleFailed,
    ModuleBanned,
    ModuleUnusable,
}
