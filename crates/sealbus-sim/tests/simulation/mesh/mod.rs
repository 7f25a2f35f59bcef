//! Tests of mesh mode, and the helpers that they share.

mod joins;
mod keys;
mod overlay;
mod rogues;

use std::ops::Range;
use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event};
use sealbus_sim::mesh::{Mesh, ProcessId};

const CELLS: u32 = 4;

/// Makes a mesh whose attribute `x` has four cells. `source` may publish, and `reader` subscribe, without limit.
fn small(seed: u64, adjust: impl FnOnce(&mut StreamOptions)) -> Mesh {
    let mut mesh = Mesh::new(seed, &["x=int:0..4"], adjust);
    mesh.grant("source", Action::Publish, "");
    mesh.grant("reader", Action::Subscribe, "");
    mesh
}

fn numbered(number: u32) -> Event {
    Event::json(format!(r#"{{"x":{},"n":{number}}}"#, number % CELLS)).unwrap()
}

fn publish_numbered(mesh: &mut Mesh, source: ProcessId, numbers: Range<u32>) {
    for number in numbers {
        mesh.publish(source, numbered(number)).unwrap();
        let pause = mesh.rng().u64(..80);
        mesh.run_for(Duration::from_millis(pause));
    }
}

fn numbers(mesh: &Mesh, peer: ProcessId) -> Vec<u32> {
    let number =
        |event: &Event| str::from_utf8(event.content()).unwrap().rsplit([':', '}']).nth(1).unwrap().parse().unwrap();
    mesh.events(peer).iter().map(number).collect()
}

/// Checks that a peer got each of `all` that lies in `cells`: once, in order within its cell, and with no notice.
#[track_caller]
fn assert_got(mesh: &Mesh, peer: ProcessId, cells: Range<u32>, all: Range<u32>) {
    let (mut got, mut owed): (_, Vec<u32>) =
        (numbers(mesh, peer), all.filter(|one| cells.contains(&(one % CELLS))).collect());
    [&mut got, &mut owed].into_iter().for_each(|numbers| numbers.sort_by_key(|number| number % CELLS));
    assert_eq!((got, mesh.notices(peer)), (owed, Vec::new()), "peer {peer}");
}
