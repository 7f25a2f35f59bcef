//! How much of what the gateway has read its present grants still cover.

use sealbus_model::{Event, ParsedEvent, View, ViewId};
use sealbus_proto::wire::snapshot::{AccessInterval, ReadRights, WithdrawnInterval};

/// The part of what the gateway could read before that its present grants still cover. The numbers are versions of the
/// stream's policy.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Coverage {
    /// The earliest version from which the present grants cover all that the gateway could read.
    pub(super) since: u64,
    /// The version that last changed the grants.
    pub(super) changed_at: u64,
    /// The version since which it has held some grant without a break.
    pub(super) granted_since: u64,
    /// Earlier views that show more than the present grants do. Their events may still be on the way.
    pub(super) wider_views: Vec<ViewId>,
    /// As much of the present grants as the gateway is told.
    pub(super) still_granted: Option<View>,
}

impl Coverage {
    /// Returns `None` if the rights have no open access interval.
    pub(crate) fn of(rights: &ReadRights) -> Option<Self> {
        let present = rights.intervals.iter().find(|interval| interval.to.is_none())?;
        let (changed_at, granted_since) = (present.from, rights.granted_since);
        // In a mesh, members with different filters share the full view.
        if present.view == ViewId::FULL
            && present.part == 0
            && rights.entitlements.iter().filter(|one| one.interval.is(present)).all(|one| one.granted.is_full())
        {
            return Some(Self {
                since: granted_since,
                changed_at,
                granted_since,
                wider_views: Vec::new(),
                still_granted: None,
            });
        }
        let wider = || rights.withdrawn.iter().map(|one| one.interval);
        // Nothing is known of access intervals so old that the authority has forgotten them.
        let first = rights.intervals.iter().map(|interval| interval.from).fold(changed_at, u64::min);
        let since = wider().filter_map(|interval| interval.to).fold(first, u64::max);
        // Other prefixes of a view that it still reads can come only during a crossing.
        let is_wider = |WithdrawnInterval { interval: old, withdrawal }: &&WithdrawnInterval| {
            let is_kept =
                |own: &AccessInterval| own.view == old.view && (own.part == old.part || !withdrawal.is_crossing);
            !rights.intervals.iter().any(is_kept)
        };
        let wider_views = rights.withdrawn.iter().filter(is_wider).map(|one| one.interval.view);
        Some(Self {
            since,
            changed_at,
            granted_since,
            wider_views: wider_views.collect(),
            still_granted: rights.still_granted.clone(),
        })
    }

    /// Whether the present grants are known to show all of the event.
    pub(super) fn shows(&self, event: &Event) -> bool {
        let seen = self.still_granted.as_ref().and_then(|view| view.project(&ParsedEvent::new(event)));
        seen.is_some_and(|seen| {
            (seen.content(), seen.topic(), seen.metadata()) == (event.content(), event.topic(), event.metadata())
        })
    }
}
