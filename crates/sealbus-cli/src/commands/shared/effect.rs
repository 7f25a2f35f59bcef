//! Waiting for a committed change to take effect.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_authority::{State, Unaware};
use sealbus_model::Time;
use sealbus_server::authority::{Authority, Committed};

use crate::failure::Failure;
use crate::report::{or_dash, when};

/// Waits for the change to take effect, and names whoever has not confirmed it.
pub(crate) fn await_effect<T>(
    authority: &Authority,
    committed: &Committed<T>,
) -> impl Future<Output = Result<(), Failure>> {
    await_and_report(authority, &committed.before, &committed.after)
}

async fn await_and_report(authority: &Authority, before: &State, after: &State) -> Result<(), Failure> {
    let unconfirmed = |error| Failure::from(error).note("the change was made, but it is not known who has heard of it");
    let effect = authority.await_effect(before, after).await.map_err(unconfirmed)?;
    // One line stands for all of a member's processes, of which containers can leave many.
    let mut named = BTreeMap::new();
    for late in &effect.stragglers {
        let end = named.entry((late.node.local(), late.is_connected, late.stream.local())).or_insert(late.lease_end);
        *end = late.lease_end.max(*end);
    }
    for ((node, is_connected, stream), end) in named {
        let why = if is_connected { "has not confirmed the change" } else { "is not connected" };
        say!("warning: {node} {why}, and may use the old policy of {stream} until its lease ends, by {}", when(end));
    }
    let mut unaware: BTreeMap<_, (BTreeSet<&str>, Time)> = BTreeMap::new();
    for Unaware { stream, publishers, lease_end } in &effect.unaware {
        let (streams, last_end) = unaware.entry(publishers).or_insert((BTreeSet::new(), *lease_end));
        streams.insert(stream.local());
        *last_end = (*lease_end).max(*last_end);
    }
    for (publishers, (streams, lease_end)) in unaware {
        say!(
            "note: yet to hear of this on {}: {}. Each changes key before it next seals, if it can reach its authority, \
             or a relay or carrier that has stored the change. Otherwise it may use the old key until its lease ends, \
             by {}",
            or_dash(streams),
            or_dash(publishers.iter().map(|name| name.seen_from(after.domain()))),
            when(lease_end)
        );
    }
    for stream in &effect.awaiting_cutoff {
        say!(
            "warning: the end of the publisher's runs on {} has yet to be pinned from its log; readers of \
             them wait until it is",
            stream.local()
        );
    }
    if after.is_recovering() {
        say!("note: the authority is in recovery, so nodes may not hear of this until `sealbus recover --confirm`");
    } else if !effect.is_serving && after.nodes().any(|node| !node.is_admin() && !node.is_built_in_relay()) {
        say!("note: the authority is not running, so nodes will hear of this when `sealbus serve` starts");
    }
    Ok(())
}
