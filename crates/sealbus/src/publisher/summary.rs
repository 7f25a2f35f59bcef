//! What a finished run reports.

use std::time::Duration;

/// A summary of what a finished run published.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishSummary {
    /// Events published. All are acknowledged, unless some are `spooled`.
    pub events: u64,
    /// Each view that the publisher's grants can reach, the full view first.
    pub views: Vec<ViewSummary>,
    /// How long the relay keeps events. Zero if the stream has no log.
    pub retained_for: Duration,
    /// In a mesh, how many capsules the run used. Each cost pairings, here and at every peer.
    pub capsules: u64,
    /// How many events are left in the spool, those of earlier publishers and those that it dropped among them.
    pub spooled: u64,
}

/// One view's share of a run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ViewSummary {
    /// The view's number in its stream.
    pub id: u32,
    /// Whether it is the whole stream or a part, in words. It never holds a reader's filter.
    pub description: String,
    /// How many events it let through.
    pub events: u64,
    /// How many events were kept from it because they had no fields, or lacked one that is to get a pseudonym. A
    /// broker's are not known.
    pub withheld: u64,
}
