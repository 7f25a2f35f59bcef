//! The form in which a notice is sent or stored. It is apart from the type, so that serde is no part of the public API.

use std::ops::Range;
use std::sync::Arc;

use sealbus_model::{RunId, Time};
use serde::{Deserialize, Serialize};

use crate::subscribe::{Fault, Notice};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeptNotice(#[serde(with = "NoticeForm")] pub(crate) Notice);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Notice")]
pub(super) enum NoticeForm {
    Gap {
        publisher: Option<Arc<str>>,
        run: Option<RunId>,
        missing: Option<Range<u64>>,
    },
    CannotOpen {
        publisher: Arc<str>,
        run: RunId,
        events: Range<u64>,
        #[serde(with = "FaultForm")]
        fault: Fault,
    },
    Rejected {
        #[serde(with = "FaultForm")]
        fault: Fault,
    },
    PathFaulty {
        relays: Vec<String>,
        #[serde(with = "FaultForm")]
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
    AccessInterrupted {},
    AwaitingAuthority {},
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fault")]
enum FaultForm {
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
