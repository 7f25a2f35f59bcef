//! A record of what was done to a log in JetStream, so that it can be undone.

/// What [`provision`](crate::provision) has done to a log.
#[derive(Default)]
pub struct LogChanges {
    /// Whether it made the log.
    pub is_new: bool,
    pub(crate) limits: Vec<ChangedLimit>,
}

/// One of a log's settings, under JetStream's name for it.
pub(crate) struct ChangedLimit {
    pub(crate) key: &'static str,
    pub(crate) old: i64,
    pub(crate) new: i64,
}
