//! The conformance suite: events, grants and filters, with what each subscriber must get.
//!
//! A mode changes who is trusted and what leaks, never what a subscriber may see. So every mode, over every transport,
//! must pass these same cases. To run them on a new one, give [`run`] a [`Deployment`] of it.

mod cases;
mod generated;
mod indexed;
mod partitioned;

use fastrand::Rng;
use sealbus_model::Event;

use self::cases::{Case, Step};
pub use self::partitioned::run_with_and_without;
use crate::filters::{Condition, Record};

/// The attributes that a mesh stream is given with `--index`.
pub type Index<'a> = &'a [&'a str];

/// The mode and transport of the stream under test, as given to `stream add`.
#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub mode: &'static str,
    /// The flags that choose the transport.
    pub transport: &'static [&'static str],
}

/// A domain with one new stream, and one member that may publish anything on it. Empty text means no limit.
pub trait Deployment {
    /// Grants a reader the right to subscribe, enrolling it if it is new. Returns once the grant is in effect.
    fn grant(&mut self, reader: &str, filter: &str, fields: &str, replace: bool);
    /// Starts a subscription, and returns once no later event can be missed.
    fn subscribe(&mut self, reader: &str, filter: &str);
    /// Publishes events, and returns once they are acknowledged. All calls belong to one run.
    fn publish(&mut self, events: Vec<Event>);
    /// Returns all that the reader got. `expected` is how many events to wait for. Panics on a notice.
    fn received(&mut self, reader: &str, expected: usize) -> Vec<Event>;
}

/// Runs every fixed case, each on a deployment of its own, and panics on the first difference. A mesh runs those that
/// an index can express, and a generated one.
pub fn run<D: Deployment>(setting: Setting, mut deploy: impl FnMut(Setting, Index) -> D) {
    let is_mesh = setting.mode == "mesh";
    let fixed = cases::all().into_iter().filter(|case| !is_mesh || case.index.is_some());
    for case in fixed.chain(is_mesh.then(|| generated::case(u64::MAX))) {
        run_case(case, setting, &mut deploy);
    }
}

/// Runs the case of this seed, which every mode can, and panics on a difference. Returns how many events were
/// delivered.
pub fn run_generated<D: Deployment>(setting: Setting, seed: u64, deploy: impl FnOnce(Setting, Index) -> D) -> usize {
    run_case(generated::case(seed), setting, deploy)
}

fn run_case<D: Deployment>(case: Case, setting: Setting, deploy: impl FnOnce(Setting, Index) -> D) -> usize {
    let (Case { name, index, steps }, is_mesh, mut delivered) = (case, setting.mode == "mesh", 0);
    let index = index.filter(|_| is_mesh).unwrap_or_default();
    let mut deployment = deploy(setting, &index);
    for step in &steps {
        match step {
            Step::Grant { reader, filter, fields, replace } => deployment.grant(reader, filter, fields, *replace),
            Step::Subscribe { reader, filter } => deployment.subscribe(reader, filter),
            Step::Publish(events) => deployment.publish(events.clone()),
            Step::Expect { reader, events } => {
                let mut received: Vec<String> =
                    deployment.received(reader, events.len()).iter().map(describe).collect();
                // A mesh keeps order only within a cell.
                if is_mesh {
                    received.sort_by_key(|one| events.iter().position(|expected| expected == one));
                }
                let is_own = |step: &&Step| match step {
                    Step::Grant { reader: who, .. } | Step::Subscribe { reader: who, .. } => who == reader,
                    _ => false,
                };
                let own: Vec<&Step> = steps.iter().filter(is_own).collect();
                assert_eq!(received, *events, "{name}, with {setting:?} and the index {index:?}: {own:?}");
                delivered += events.len();
            }
        }
    }
    delivered
}

/// Runs random grants, filters and events, and checks each reader's deliveries against the filter model. Returns how
/// many events were delivered.
pub fn run_random<D: Deployment>(setting: Setting, seed: u64, deploy: impl FnOnce(Setting, Index) -> D) -> usize {
    let (rng, is_mesh) = (&mut Rng::with_seed(seed), setting.mode == "mesh");
    let mut deployment = deploy(setting, if is_mesh { &["k=int:0..8/4"] } else { &[] });
    let readers = ["ada", "bo", "cy", "di", "ed", "flo", "gus", "hal"]
        .map(|reader| (reader, rng.bool(), Condition::random(rng, 2), Condition::random(rng, 1)));
    for (reader, needs_k, granted, own) in &readers {
        let indexed = if *needs_k { "k >= 4" } else { "" };
        // A mesh's grants test only indexed attributes, so there the subscriber's filter takes the rest.
        let (grant, filter) = match is_mesh {
            true => (indexed.to_owned(), format!("{granted} AND {own}")),
            false => (format!("{granted}{}{indexed}", if *needs_k { " AND " } else { "" }), own.to_string()),
        };
        deployment.grant(reader, &grant, "", false);
        deployment.subscribe(reader, &filter);
    }
    let records: Vec<Record> = (0..200).map(|id| Record::random(rng, id)).collect();
    deployment.publish(records.iter().map(|one| Event::json(one.to_string()).expect("valid JSON")).collect());
    let check = |(reader, needs_k, granted, own): &(&str, bool, Condition, Condition)| {
        let passes = |one: &&Record| [granted, own].iter().all(|test| test.truth(one) == Some(true));
        let due = records.iter().filter(|one| !needs_k || one.k() >= Some(4)).filter(passes);
        let mut expected: Vec<String> = due.map(Record::to_string).collect();
        let mut received: Vec<String> = deployment.received(reader, expected.len()).iter().map(describe).collect();
        [&mut expected, &mut received].into_iter().filter(|_| is_mesh).for_each(|events| events.sort());
        assert_eq!(received, expected, "seed {seed}: {granted}; {own}; with {setting:?}");
        expected.len()
    };
    readers.iter().map(check).sum()
}

/// Writes an event as its content, then any topic, time and metadata. Only a time that a case set is shown.
fn describe(event: &Event) -> String {
    let time = event.time().map(|time| time.to_string()).filter(|time| time.starts_with("19"));
    let metadata = event.metadata().iter().map(|(name, value)| format!("{name}={value}"));
    let extras = event.topic().map(str::to_owned).into_iter().chain(time).chain(metadata);
    [String::from_utf8_lossy(event.content()).into_owned()].into_iter().chain(extras).collect::<Vec<_>>().join(" | ")
}
