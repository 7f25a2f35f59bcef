//! Passing nodes' reports on to the domain that owns the stream.

use std::sync::Arc;
use std::time::Duration;

use sealbus_model::Time;
use sealbus_proto::wire::partner::{FederationUpdate, StreamReport};

use crate::state::Draft;

/// The most reports that wait for one partner. Past it the oldest is dropped.
pub(super) const MAX_UNSENT: usize = 1024;

/// Queues a report for the partner that gave the reporting node its part in the stream.
pub(crate) fn forward_stream_report(draft: &mut Draft<'_>, report: &StreamReport) -> Option<()> {
    let StreamReport { reporter, stream, .. } = report;
    let concerns = |update: &Arc<FederationUpdate>| {
        update.exports.iter().any(|export| (export.member, export.stream.id) == (*reporter, *stream))
            || update.carried.iter().any(|(relay, assignment)| (*relay, assignment.stream.id) == (*reporter, *stream))
    };
    let mut partner =
        draft.state.partners().find(|partner| partner.last_update.as_ref().is_some_and(concerns))?.clone();
    partner.unsent.iter().all(|(_, waiting)| waiting != report).then_some(())?;
    let after_last = partner.unsent.last().map_or(Time::MIN, |(at, _)| *at + Duration::from_nanos(1));
    partner.unsent.push((draft.now.max(after_last), report.clone()));
    partner.unsent.drain(..partner.unsent.len().saturating_sub(MAX_UNSENT));
    draft.state.partners.put(partner);
    Some(())
}
