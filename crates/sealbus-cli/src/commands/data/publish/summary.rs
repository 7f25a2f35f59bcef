//! What `pub` says at the end. It gives counts and never a filter, since views are other members' grants.

use sealbus::{PublishSummary, ViewSummary};
use sealbus_model::{Time, describe_duration};
use serde_json::json;

use crate::args::Publish;
use crate::failure::Failure;
use crate::report::{self, WITHHELD, counted, when};

/// The most views that are listed one by one. With more, the limited ones are summed up.
const MAX_LISTED_VIEWS: usize = 8;

/// What `--skip-bad` has left out of the input.
#[derive(Clone, Copy)]
pub(super) struct LeftOut {
    /// Bad lines and damaged frames.
    pub(super) skipped: u64,
    /// Events of erased partitions. The run counts them among its own.
    pub(super) erased: u64,
}

pub(super) fn print(
    publish: &Publish,
    mut summary: PublishSummary,
    left_out: LeftOut,
    now: Time,
) -> Result<(), Failure> {
    let skipped = left_out.skipped + left_out.erased;
    if left_out.erased > 0 {
        say!("dropped {} of erased partitions", counted(left_out.erased, "event"));
        summary.events = summary.events.saturating_sub(left_out.erased);
    }
    let expires_at = (!summary.retained_for.is_zero()).then(|| now + summary.retained_for);
    let delivered = summary.views.first().map_or(0, |full| full.events);
    match summary.spooled {
        0 => say!("published {} on {}", counted(summary.events, "event"), publish.stream),
        left => {
            say!(
                "took {} for {}, and its spool has {left} to deliver",
                counted(summary.events, "event"),
                publish.stream
            );
            say!(
                "note: the next `sealbus pub {} --spool SIZE` in this home delivers them, even with no input",
                publish.stream
            );
        }
    }
    if publish.spool.is_some() && delivered > summary.events {
        say!("with those from the spool, it delivered {delivered}");
    }
    if summary.events > 0 {
        print_views(&summary.views);
    }
    if let Some(full) = summary.views.first().filter(|full| full.events < summary.events && publish.spool.is_none()) {
        say!("the stream's filters dropped {}", counted(summary.events - full.events, "event"));
    }
    if summary.capsules > 0 {
        let copies: u64 = summary.views.iter().map(|view| view.events).sum();
        let rate = 100.0 * copies.saturating_sub(summary.capsules) as f64 / copies.max(1) as f64;
        say!("they took {}, a hit rate of {rate:.1}%", counted(summary.capsules, "capsule"));
    }
    match expires_at {
        _ if summary.events == 0 || summary.spooled > 0 => {}
        Some(time) => say!("they expire in {}, at {}", describe_duration(summary.retained_for), when(time)),
        None => say!("the stream retains nothing, so only subscribers that were connected got them"),
    }
    let views = summary.views.iter().map(|ViewSummary { id, description, events, withheld, .. }| {
        json!({ "id": id, "description": description, "events": events, "withheld": withheld })
    });
    let json = json!({
        "stream": publish.stream, "events": summary.events, "skipped": skipped, "views": views.collect::<Vec<_>>(),
        "expires": expires_at.map(|time| time.to_string()), "capsules": summary.capsules, "spooled": summary.spooled,
    });
    report::print(publish.json.json, &json, "")
}

fn print_views(views: &[ViewSummary]) {
    let (listed, others) = views.split_at(if views.len() > MAX_LISTED_VIEWS { 1 } else { views.len() });
    for view in listed {
        say!("  {} to view {}", view.events, view.id);
        if view.withheld > 0 {
            say!("    it withheld {} {WITHHELD}", counted(view.withheld, "event"));
        }
    }
    if !others.is_empty() {
        let (copies, empty) = (others.iter().map(|view| view.events), others.iter().filter(|view| view.events == 0));
        say!("  {} to {} other views, of which {} got none", copies.sum::<u64>(), others.len(), empty.count());
    }
    let withheld = || others.iter().map(|view| view.withheld).filter(|count| *count > 0);
    if let Some(most) = withheld().max() {
        say!("    {} of those withheld up to {} {WITHHELD}", withheld().count(), counted(most, "event"));
    }
}
