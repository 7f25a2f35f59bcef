//! Publishers and peers that send what no honest one would.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, ChunkHeader, NO_PRIOR, Payload};
use sealbus_crypto::mesh::{Capsule, Signer, Tags};
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{SigningKeys, Stack};
use sealbus_model::{Action, ParsedEvent, Pseudonyms, RunId, Scope, Time, ViewId};
use sealbus_proto::mesh::{Labelling, context};
use sealbus_proto::subscribe::{Fault, Notice};
use sealbus_proto::wire;
use sealbus_proto::wire::mesh::{Announcement, Frame, GRACE, IssuedTicket, KeyTerm, Message, Signed};
use sealbus_sim::mesh::{Behaviour, Mesh, ProcessId};

use super::{assert_got, numbered, numbers, publish_numbered, small};
use crate::{seconds, seeds};

/// A publisher that may publish `x < 2`, with its keys in hand, and a subscriber that it is linked to.
struct Rogue {
    mesh: Mesh,
    source: ProcessId,
    victim: ProcessId,
    keys: SigningKeys,
    ticket: IssuedTicket,
    last_substream: u32,
}

impl Rogue {
    fn new(seed: u64) -> Self {
        let mut mesh = small(seed, |options| options.mesh.epoch = Some(seconds(30)));
        mesh.grant("rogue", Action::Publish, "x < 2");
        let (victim, keys) = (mesh.subscribe("reader", "x >= 1"), SigningKeys::generate(mesh.entropy()));
        let source = mesh.begin_run_with("rogue", &keys);
        mesh.run_for(seconds(1));
        Self { ticket: mesh.issues(source)[0].tickets[0].clone(), mesh, source, victim, keys, last_substream: 1000 }
    }

    /// Makes a capsule for the cell of event `in_cell_of`, and a batch under it that holds event `number`.
    fn seal(&mut self, in_cell_of: u32, number: u32) -> (Announcement, Bytes) {
        let (facts, stream, ticket) = (self.mesh.facts(), self.mesh.stream(), self.ticket.ticket.unverified().unwrap());
        let (labelling, parameters) =
            (Labelling::new(stream, &facts.settings.schema), facts.generations[0].parameters.decode().unwrap());
        let (view, _, key_version) = self.mesh.state().stream(stream).unwrap().live_views().last().unwrap();
        let (term, context) = (KeyTerm { epoch: ticket.epoch, view, key_version }, context(&self.ticket.ticket));
        let cell = labelling.schema.cell_of(&ParsedEvent::new(&numbered(in_cell_of))).unwrap();
        let content = [&labelling.schema.encode_cell(&cell)[..], &self.ticket.advertisement].concat();
        let (capsule, key) =
            Capsule::seal(&parameters, &context, &labelling.labels(term, &cell), &content, self.mesh.entropy());
        let tags = Tags::seal(&parameters, &context, &labelling.route(term.epoch, &cell), self.mesh.entropy());
        self.last_substream += 1;

        let (signer, now, modules) = (ticket.holder.id, self.mesh.now(), Modules::default());
        let (kind, run) = (BatchKind::Events, RunId::from_bytes(*signer.as_bytes()));
        let header = BatchHeader {
            link: None,
            partitioned: None,
            kind,
            stream,
            signer,
            run,
            number: 1000,
            sealed_at: now,
            policy: 0,
            began_at: now,
            began_policy: 0,
        };
        let chunk = ChunkHeader {
            view: ViewId(self.last_substream),
            key_version: 1,
            first: 0,
            count: 1,
            ticks: None,
            prior_at: Time::MIN,
            prior: NO_PRIOR,
        };
        let mut payload = Payload::default();
        payload.push(&numbered(number));
        let plaintext = [payload.into_bytes(), [u64::MAX, 0, number.into()].map(u64::to_be_bytes).concat()].concat();
        let mut cipher = key.for_run(run, &modules.transforms(&Stack::default()).unwrap());
        let signers = modules.authenticators(&Stack::default()).unwrap().signers(&self.keys, stream).unwrap();
        let batch =
            Batch::sign(header, vec![Chunk::seal_bytes(&header, (chunk, None), plaintext, &mut cipher)], &signers)
                .unwrap();
        let (ticket, substream) = (self.ticket.ticket.clone(), self.last_substream);
        (Announcement { ticket, substream, policy: 0, view, key_version, capsule, tags }, Frame::of_batch(&batch))
    }

    fn send(&mut self, (announcement, batch): &(Announcement, Bytes)) {
        let capsule = Message::Capsule(Signed::new(announcement, &Signer::new(&self.keys))).encode();
        [&capsule, batch].into_iter().for_each(|frame| self.mesh.inject(self.source, self.victim, frame));
        self.mesh.run_for(seconds(2));
    }

    fn faults(&self) -> Vec<Fault> {
        let fault = |notice| if let Notice::CannotOpen { fault, .. } = notice { fault } else { panic!("{notice}") };
        self.mesh.notices(self.victim).into_iter().map(fault).collect()
    }
}

#[test]
fn an_event_outside_the_advertisement_or_outside_its_cell_is_rejected() {
    for seed in seeds(2) {
        let mut rogue = Rogue::new(seed);
        let outside = rogue.mesh.rng().u32(2..4);
        for (cell, number) in [(1, 1), (outside, outside), (1, 4 + outside)] {
            let sealed = rogue.seal(cell, number);
            rogue.send(&sealed);
        }
        let wide = rogue.mesh.begin_run("source");
        rogue.ticket.advertisement = rogue.mesh.issues(wide)[0].tickets[0].advertisement.clone();
        let under_anothers_advertisement = rogue.seal(outside, 8 + outside);
        rogue.send(&under_anothers_advertisement);
        assert_eq!(numbers(&rogue.mesh, rogue.victim), [1], "seed {seed}");
        assert_eq!(rogue.faults(), [Fault::OutsideGrant, Fault::Undecryptable, Fault::OutsideGrant], "seed {seed}");
    }
}

#[test]
fn a_reader_with_pseudonyms_checks_the_advertisement_too() {
    let mut rogue = Rogue::new(1);
    let pseudonyms = Some(Pseudonyms::new("name".parse().unwrap()));
    rogue.mesh.try_grant("masked", Action::Subscribe, Scope { pseudonyms, ..Scope::default() }, false).unwrap();
    rogue.mesh.kill(rogue.victim);
    rogue.victim = rogue.mesh.subscribe("masked", "");
    rogue.mesh.run_for(seconds(1));
    for number in [1, 3] {
        let sealed = rogue.seal(number, number);
        rogue.send(&sealed);
    }
    assert_eq!((numbers(&rogue.mesh, rogue.victim), rogue.faults()), (vec![1], vec![Fault::OutsideGrant]));
}

#[test]
fn a_duplicate_is_rejected_even_under_a_new_capsule_or_after_its_run() {
    for seed in seeds(2) {
        let mut rogue = Rogue::new(seed);
        let (sealed, again) = (rogue.seal(1, 1), rogue.seal(1, 1));
        [&sealed, &sealed, &again].into_iter().for_each(|sealed| rogue.send(sealed));
        assert_eq!(numbers(&rogue.mesh, rogue.victim), [1]);

        let mut mesh = small(seed, |_| {});
        let [top, child] = ["", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
        mesh.set_behaviour(top, Behaviour::Repeats);
        mesh.tapped = Some(Vec::new());
        let source = mesh.begin_run("source");
        publish_numbered(&mut mesh, source, 0..12);
        mesh.finish(source);
        let sent = mesh.tapped.take().unwrap().into_iter().filter(|(from, to, _)| (from.0, to.0) == (top, child));
        sent.for_each(|(.., frame)| mesh.inject(top, child, &frame));
        mesh.run_for(seconds(1));
        assert_got(&mesh, child, 0..2, 0..12);
    }
}

#[test]
fn forged_tickets_invalid_points_and_old_epochs_cost_no_pairing() {
    let mut rogue = Rogue::new(1);
    let ((honest, batch), before) = (rogue.seal(1, 1), rogue.mesh.counters(rogue.victim));
    let ticket = honest.ticket.unverified().unwrap();
    let forged = Signed::new(&ticket, &Signer::new(&rogue.keys));
    rogue.send(&(Announcement { ticket: forged, ..honest.clone() }, batch.clone()));

    let mut tags = wire::encode(&honest.tags);
    tags[20] ^= 1;
    let invalid = Announcement { tags: wire::decode(&tags).unwrap(), substream: 2000, ..honest.clone() };
    rogue.send(&(invalid, batch.clone()));

    rogue.mesh.run_for(seconds(30) + GRACE);
    rogue.send(&(honest, batch));
    let after = rogue.mesh.counters(rogue.victim);
    assert_eq!((after.rejected - before.rejected, after.pairings - before.pairings), (3, 0));
    assert!(numbers(&rogue.mesh, rogue.victim).is_empty());
}

#[test]
fn a_flood_of_joins_loses_its_link_and_a_flood_of_capsules_its_quota() {
    let mut mesh = small(1, |_| {});
    let [top, child] = ["", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
    let (hello, before) = (Message::Hello(mesh.issues(child)[0].pass.clone()).encode(), mesh.counters(top));
    (0..100).for_each(|_| mesh.inject(child, top, &hello));
    mesh.run_for(seconds(1));
    assert_eq!(mesh.counters(top).rejected - before.rejected, 1);

    let mut rogue = Rogue::new(1);
    let ((mut announcement, _), signer) = (rogue.seal(1, 1), Signer::new(&rogue.keys));
    let mut tags = wire::encode(&announcement.tags);
    // Invalid tags spare this test the pairings for the capsules that are within the quota.
    tags[20] ^= 1;
    announcement.tags = wire::decode(&tags).unwrap();
    for substream in 2000..15_000 {
        let capsule = Message::Capsule(Signed::new(&Announcement { substream, ..announcement.clone() }, &signer));
        rogue.mesh.inject(rogue.source, rogue.victim, &capsule.encode());
    }
    rogue.mesh.run_for(seconds(1));
    assert_eq!(rogue.mesh.counters(rogue.victim).capsules, 12_288);
}

#[test]
fn damaged_frames_never_cause_a_panic_or_a_wrong_delivery() {
    for seed in seeds(2) {
        let mut mesh = small(seed, |_| {});
        mesh.tapped = Some(Vec::new());
        let (peer, source) = (mesh.subscribe("reader", "x < 2"), mesh.begin_run("source"));
        mesh.subscribe("reader", "x = 0");
        publish_numbered(&mut mesh, source, 0..8);
        let frames = mesh.tapped.take().unwrap();
        for _ in 0..60 {
            let mut frame = frames[mesh.rng().usize(..frames.len())].2.to_vec();
            let place = mesh.rng().usize(..frame.len());
            if mesh.rng().bool() {
                frame[place] = mesh.rng().u8(..)
            } else {
                frame.truncate(place)
            }
            mesh.run_until(|mesh| mesh.are_linked(source, peer));
            let (from, to) = if mesh.rng().bool() { (source, peer) } else { (peer, source) };
            mesh.inject(from, to, &frame.into());
            mesh.run_for(std::time::Duration::from_millis(200));
        }
        publish_numbered(&mut mesh, source, 8..16);
        mesh.run_for(seconds(5));
        assert_got(&mesh, peer, 0..2, 0..16);
    }
}
