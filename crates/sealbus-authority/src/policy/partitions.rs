//! What a partitioned stream asks of its settings, its grants and its publishers.

use std::collections::BTreeSet;

use sealbus_model::{Action, Grant, Partitioning, Principal};

use super::access::{StreamGrants, filled_with, holders_of};
use super::tables::{MAX_WIDE_PUBLISHERS, PublisherTag, Stream, StreamSettings};
use crate::state::{Draft, Member, PolicyError, require};

/// Sets a stream's partitioning, unless `wanted` is `None`, and checks it against the stream's mode.
pub(super) fn apply_partitioning(
    draft: &mut Draft<'_>,
    stream: &mut Stream,
    wanted: Option<&Option<Partitioning>>,
) -> Result<(), PolicyError> {
    if let Some(wanted) = wanted.filter(|wanted| **wanted != stream.settings.partition_by) {
        require(
            !stream.has_had_runs && stream.latest_erasure() == 0,
            PolicyError::PartitionsFixed(stream.name.clone()),
        )?;
        stream.settings.partition_by.clone_from(wanted);
        let (state, now) = (&draft.state.clone(), draft.now);
        for grant in state.grants_on(&stream.name, now) {
            require_no_hidden_field(&stream.settings, grant)
                .map_err(|cause| PolicyError::GrantWouldNotFit(grant.id, cause.into()))?;
        }
        let publishing = state.grants_on(&stream.name, now).filter(|grant| grant.action == Action::Publish);
        require_few_wide_publishers(draft, stream, holders_of(state, publishing).into_iter())?;
        (stream.policy > 0).then(|| draft.streams_to_rotate.insert(stream.id));
    }
    let settings = &stream.settings;
    match (&settings.partition_by, &settings.broker, &settings.mesh, &settings.carrier) {
        (Some(_), Some(_), ..) => Err(PolicyError::Invalid(
            "partitions are for streams on relays; a broker already gives each reader only its own events, with no \
             limit on views",
        )),
        (Some(_), _, Some(_), _) => Err(PolicyError::Invalid(
            "partitions are for streams on relays, which index and erase them; in a mesh, index the field instead",
        )),
        (Some(_), .., Some(_)) => Err(PolicyError::Invalid(
            "partitions are for streams on relays, since a carrier can neither prove a partition's end nor erase it; \
             leave out the carrier, or give each reader a filter",
        )),
        _ => Ok(()),
    }
}

/// Refuses a grant to subscribe that hides a field by which the stream is partitioned.
pub(super) fn require_no_hidden_field(settings: &StreamSettings, grant: &Grant) -> Result<(), PolicyError> {
    let fields = settings.partition_by.as_ref().filter(|_| grant.action == Action::Subscribe);
    let hidden = fields.and_then(|fields| fields.hidden_by(&filled_with(&grant.scope, "a")));
    hidden.map_or(Ok(()), |field| Err(PolicyError::HidesPartition(field)))
}

/// Refuses if one of these members publishes under a prefix that is not a whole partition, and too many others do.
///
/// Another domain's new members cannot be refused. Past the limit their keys are handed out all the same.
pub(super) fn require_few_wide_publishers<'a>(
    draft: &mut Draft<'_>,
    stream: &Stream,
    members: impl Iterator<Item = Member<'a>>,
) -> Result<(), PolicyError> {
    let Some(fields) = &stream.settings.partition_by else { return Ok(()) };
    let (state, wide) = (&draft.state, draft.wide_publishers.entry(stream.id).or_default());
    let (grants, mut added) =
        (StreamGrants::new(state, &[], &stream.name, Action::Publish, draft.now), BTreeSet::new());
    for (member, access) in members.filter_map(|member| Some((member, grants.access(member)?))) {
        for prefix in fields.split(&access.view).prefixes.into_iter().filter(|one| one.depth() < fields.depth()) {
            // Those who share a grant have no record until they have joined.
            let shared = access.grants.iter().filter(|grant| matches!(grant, std::borrow::Cow::Borrowed(_)));
            let roles = shared.filter(|grant| matches!(grant.who, Principal::Role(_)));
            let others = roles.flat_map(|grant| state.members_with(&grant.who).take(MAX_WIDE_PUBLISHERS + 1));
            wide.entry(prefix.clone()).or_default().extend(others.chain([member]).map(|one| one.id));
            added.insert(prefix);
        }
    }
    for prefix in &added {
        let known = prefix.lineage().flat_map(|one| stream.publishers.tagged(PublisherTag::Reaches(one)));
        let known = known.filter(|(_, one)| one.prefixes().iter().any(|own| own.contains(prefix))).map(|(id, _)| id);
        let all = BTreeSet::from_iter(prefix.lineage().filter_map(|one| wide.get(&one)).flatten().chain(known));
        let others = all.into_iter().filter(|id| state.present_member(**id).is_some_and(|one| !one.is_admin));
        require(others.count() <= MAX_WIDE_PUBLISHERS, PolicyError::TooManyWidePublishers(stream.name.clone()))?;
    }
    Ok(())
}
