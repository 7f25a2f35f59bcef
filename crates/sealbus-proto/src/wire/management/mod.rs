//! The messages of the management link, between a node and its authority.

mod greeting;
mod logs;
mod messages;
mod report;

pub use greeting::{Greeting, HandshakeError, JoinReply, JoinRequest, Purpose, RequestRefusal};
pub use logs::{CopyProgress, DiskSpace, Erased, LogReport, StorageReport};
pub use messages::{
    ALARM_INTERVAL, FromAuthority, MAX_MESSAGE_BYTES, MAX_RECOVERY_COPIES, MAX_SNAPSHOT_BYTES, MODULE_PIECE_BYTES,
    ToAuthority,
};
pub use report::{
    Count, LinkReport, MAX_REPORTED, PathReport, Report, RunReport, RunStage, SubscriptionReport, Traffic,
};
