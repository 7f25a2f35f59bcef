//! Settings that a policy file may not reset by leaving them out, because the default protects less.

use sealbus_authority::StreamSettings;
use sealbus_proto::wire::snapshot::Overflow;

use super::write::stream_keys;
use crate::failure::{Exit, Failure};

/// Refuses a stream's table that weakens it by leaving a key out. `given` are the table's keys, and `new` is what the
/// table makes of `old`.
pub(super) fn check(stream: &str, given: &[String], old: &StreamSettings, new: &StreamSettings) -> Result<(), Failure> {
    let omitted = stream_keys(old).into_iter().filter(|(key, _)| given.iter().all(|one| one != key));
    let (harms, lines): (Vec<String>, Vec<String>) = omitted
        .filter_map(|(key, value)| {
            Some((format!("leaving out `{key}` would {}", harm(key, old, new)?), format!("{key} = {value}")))
        })
        .unzip();
    if harms.is_empty() {
        return Ok(());
    }
    let keep = |failure: Failure, line| failure.help(format!("to keep it, add to the table of {stream}: {line}"));
    let failure = lines.into_iter().fold(Failure::new(Exit::BadInput, harms.join("; ")), keep);
    Err(failure.help("to change a setting, write its new value"))
}

/// What the stream would lose through this setting, if anything.
fn harm(key: &str, old: &StreamSettings, new: &StreamSettings) -> Option<String> {
    let has_log = !new.retention.time.is_zero();
    let meshes = old.mesh.as_ref().zip(new.mesh.as_ref());
    let (is_weaker, harm) = match key {
        "stack" => {
            let lost = old.stack.layers().iter().filter(|layer| !new.stack.layers().contains(layer));
            let lost: Vec<String> = lost.map(ToString::to_string).collect();
            return (!lost.is_empty()).then(|| format!("take {} out of its stack", lost.join(" and ")));
        }
        "mode" => (old.mode() != new.mode(), "move it to relay mode"),
        "retain" => (has_log && new.retention.time < old.retention.time, "shorten its retention"),
        "copies" => (has_log && new.copies < old.copies, "keep fewer copies of its log"),
        "overflow" => (!has_log && old.retention.overflow == Overflow::Block, "let slow subscribers miss events"),
        "lease" => (new.lease > old.lease, "let nodes that are cut off ignore a revocation for longer"),
        "rotate-every" => (true, "stop the rotation of its keys"),
        "bandwidth" => (new.is_relayed() || new.broker.is_some(), "lift the limit on its publishers"),
        "replicas" => (new.carrier.as_ref()?.replicas < old.carrier.as_ref()?.replicas, "keep fewer copies of its log"),
        "via-rate" | "via-bandwidth" => (true, "stop the pacing that its carrier needs"),
        "shape" => (new.broker.is_some(), "show the broker's host which events match"),
        "share-per-event" => (new.broker.is_some(), "let events into other domains whatever their publishers say"),
        "epoch" => (meshes.is_some_and(|(old, new)| new.epoch > old.epoch), "make its keys last longer"),
        "routing-depth" => {
            (meshes.is_some_and(|(old, new)| new.schema.depth() > old.schema.depth()), "let peers learn more")
        }
        "events-per-capsule" => (meshes.is_some(), "show peers which events share a cell"),
        _ => return None,
    };
    is_weaker.then(|| harm.into())
}
