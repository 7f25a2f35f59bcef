//! Saving leases with a journal, in real files.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::StreamId;
use sealbus_proto::link::Lease;
use sealbus_proto::wire::snapshot::{AssignmentChange, Delta, RelayAssignment, Snapshot};
use sealbus_proto::wire::stored::{Stored, StoredError};
use tempfile::TempDir;

use crate::journal::Journal;
use crate::{Home, HomeError};

/// Leases as release 0.1.0 saved them.
const RELAY: &[u8] = include_bytes!("../../sealbus-cli/tests/frozen/0.1.0/admin/relay/lease");
const MEMBER: &[u8] = include_bytes!("../../sealbus-cli/tests/frozen/0.1.0/bob/lease");

/// One process that saves its leases in a home.
struct Process {
    home: Home,
    lease: Lease,
    journal: Option<Journal>,
}

impl Process {
    /// Starts in a new home, and saves a first lease. A relay is given more streams.
    fn new(folder: &TempDir, stored: &[u8]) -> Self {
        let (home, mut lease, mut journal) = (Home::new(folder.path()), Lease::from_stored(stored).unwrap(), None);
        let carried = &mut Arc::make_mut(&mut lease.snapshot).config.carried;
        for (mut assignment, number) in carried.first().cloned().into_iter().cycle().zip(0..20) {
            assignment.stream.id = StreamId::from_bytes([number; 16]);
            carried.insert(assignment);
        }
        home.save_changed_lease(&lease, Vec::new(), &mut journal).unwrap();
        Self { home, lease, journal }
    }

    /// Applies and saves a renewal, with whatever `change` adds to it.
    fn save(&mut self, change: impl FnOnce(&mut Delta, &Snapshot)) {
        let (old, (head, general, streams, imported, carried, heard_at)) = (&self.lease.snapshot, Default::default());
        let (base, revision, issued_at) =
            ((old.revision, old.issued_at), old.revision + 1, old.issued_at + Duration::from_secs(30));
        let mut delta = Delta { base, revision, issued_at, head, general, streams, imported, carried, heard_at };
        change(&mut delta, old);
        self.lease.snapshot = delta.clone().apply(old).unwrap().into();
        self.lease.clock_offset += 1;
        self.home.save_changed_lease(&self.lease, vec![delta], &mut self.journal).unwrap();
    }

    fn renew(&mut self) {
        self.save(|_, _| {});
    }

    fn is_saved(&self) -> bool {
        self.home.lease().unwrap().unwrap().to_stored() == self.lease.to_stored()
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.home.path().join(name)).unwrap_or_default()
    }
}

fn raise_policy(delta: &mut Delta, base: &Snapshot) {
    let mut assignment = base.config.carried[0].clone();
    assignment.stream.policy += 1;
    delta.carried.insert(assignment.stream.id, Some(AssignmentChange { assignment, lists: None }));
}

#[test]
fn a_relays_changes_are_appended_until_they_outgrow_its_lease() {
    let folder = TempDir::new().unwrap();
    let (mut relay, mut rewrites) = (Process::new(&folder, RELAY), 0);
    for _ in 0..40 {
        let before = relay.file("lease");
        relay.save(raise_policy);
        rewrites += usize::from(relay.file("lease") != before);
        assert!(relay.is_saved() && relay.file("lease-journal").len() <= relay.file("lease").len());
    }
    assert!((1..=3).contains(&rewrites), "{rewrites}");
}

#[test]
fn a_torn_renewal_costs_only_itself_and_the_loss_of_a_change_is_not_passed_over() {
    let folder = TempDir::new().unwrap();
    let (mut relay, path) = (Process::new(&folder, RELAY), folder.path().join("lease-journal"));
    relay.save(raise_policy);
    let (confirmed, length) = (relay.lease.snapshot.clone(), relay.file("lease-journal").len());
    relay.renew();
    let whole = relay.file("lease-journal");
    for (end, zeros) in (length..whole.len() - 4).flat_map(|end| [(end, 0), (end, whole.len() - end)]) {
        fs::write(&path, [&whole[..end], &vec![0; zeros]].concat()).unwrap();
        assert_eq!(relay.home.lease().unwrap().unwrap().snapshot, confirmed);
    }
    let is_refused = || matches!(relay.home.lease(), Err(HomeError::Unreadable { source: StoredError::Damaged, .. }));
    for at in [0, 3, 8, length / 2, length - 1] {
        let mut damaged = whole.clone();
        damaged[at] ^= 1;
        for content in [&damaged, &damaged[..length - 1], &whole[..at]] {
            fs::write(&path, content).unwrap();
            assert!(is_refused(), "{at}");
        }
    }
    fs::remove_file(&path).unwrap();
    assert!(is_refused());
    fs::write(&path, &whole[..length + 9]).unwrap();
    relay.renew();
    assert!(relay.is_saved());
}

#[test]
fn a_relay_that_cannot_save_a_revocation_keeps_no_older_lease() {
    let folder = TempDir::new().unwrap();
    let Process { home, mut lease, .. } = Process::new(&folder, RELAY);
    let carried = &mut Arc::make_mut(&mut lease.snapshot).config.carried;
    let mut assignment = carried[0].clone();
    assignment.stream.policy += 1;
    carried.insert(assignment.clone());
    home.remove_outdated_lease(None, &lease);
    assert!(home.lease().unwrap().is_some());
    let before = lease.clone();
    assignment.narrowing = Some(1);
    Arc::make_mut(&mut lease.snapshot).config.carried.insert(assignment);
    home.remove_outdated_lease(None, &lease);
    assert!(home.lease().unwrap().is_none());

    // A lost publisher or reader counts too, and the stored lease need not be readable.
    let held = before.snapshot.config.carried[0].clone();
    let without_publishers = RelayAssignment { publishers: Default::default(), ..held.clone() };
    for assignment in [without_publishers, RelayAssignment { readers: Default::default(), ..held }] {
        fs::write(folder.path().join("lease"), "").unwrap();
        let mut unsaved = before.clone();
        Arc::make_mut(&mut unsaved.snapshot).config.carried.insert(assignment);
        home.remove_outdated_lease(Some(before.snapshot.clone()), &unsaved);
        assert!(home.lease().unwrap().is_none());
    }
}

#[test]
fn the_newest_lease_stands_whichever_process_saves_last() {
    let folder = TempDir::new().unwrap();
    let mut relay = Process::new(&folder, RELAY);
    let mut other = Process { home: relay.home.clone(), lease: relay.lease.clone(), journal: None };
    // The other's lease is as long as the first, and neither has a journal yet.
    other.save(|delta, _| delta.issued_at = delta.issued_at - Duration::from_secs(1));
    relay.save(raise_policy);
    assert!(relay.is_saved());
    (0..2).for_each(|_| relay.renew());
    let left_behind = relay.file("lease-journal");
    other.renew();
    assert!(relay.is_saved());
    (0..3).for_each(|_| other.renew());
    relay.renew();
    assert!(other.is_saved());
    other.home.mark_lease_behind().unwrap();
    // A crash can come between writing the lease and removing the journal.
    fs::write(folder.path().join("lease-journal"), left_behind).unwrap();
    other.lease.is_behind = true;
    assert!(other.is_saved());
}

#[test]
fn a_key_that_is_taken_back_is_in_none_of_the_files() {
    let folder = TempDir::new().unwrap();
    let mut member = Process::new(&folder, MEMBER);
    let key = sealbus_proto::wire::encode(&member.lease.snapshot.config.streams[0].read.as_ref().unwrap().keys[0]);
    let has_key = |member: &Process| {
        ["lease", "lease-journal"].iter().any(|name| member.file(name).windows(key.len()).any(|part| part == key))
    };
    member.renew();
    assert!(member.is_saved() && has_key(&member) && !member.file("lease-journal").is_empty());
    member.save(|delta, base| delta.streams.extend(base.config.streams.iter().map(|access| (access.stream.id, None))));
    assert!(member.is_saved() && !has_key(&member));
}
