//! What the key server gives, and what that opens.

use sealbus_authority::PolicyError;
use sealbus_crypto::digest;
use sealbus_crypto::mesh::{Capsule, SubscriptionKey};
use sealbus_model::mesh::Credential;
use sealbus_model::{Action, Event, Filter, FixedBytes, ParsedEvent, ViewId};
use sealbus_proto::mesh::{Halt, Labelling, context};
use sealbus_proto::subscribe::Notice;
use sealbus_proto::wire::mesh::{Epoch, Frame, KeyRefusal, KeyTerm, Message, WantedKeys};
use sealbus_proto::wire::snapshot::Expiry;
use sealbus_sim::mesh::{Mesh, ProcessId};
use sealbus_sim::scope;

use super::{assert_got, numbered, numbers, publish_numbered, small};
use crate::{seconds, seeds};

const INDEX: [&str; 5] = ["t=-4..4/0.5", "n=int:0..8", "site", "code=prefix:2", "host=suffix:2"];
const WORDS: [&str; 3] = ["a", "ab", "ba"];

fn conjunction(rng: &mut fastrand::Rng) -> String {
    let (low, word) = (rng.i8(-8..0), WORDS[rng.usize(..3)]);
    let mut tests = [
        format!("t >= {} AND t < {}", f32::from(low) / 2.0, f32::from(low + rng.i8(5..12)) / 2.0),
        format!("n BETWEEN {} AND {}", rng.u8(..3), rng.u8(3..8)),
        format!("site = '{word}'"),
        format!("code LIKE '{}%'", &word[..1]),
        format!("host LIKE '%{word}'"),
    ];
    rng.shuffle(&mut tests);
    tests[..rng.usize(1..3)].join(" AND ")
}

fn reading(rng: &mut fastrand::Rng) -> Event {
    let [site, code, host] = [(); 3].map(|()| WORDS[rng.usize(..3)]);
    let (t, n) =
        (f32::from(rng.i8(-40..40)) / 10.0, if rng.u8(..8) == 0 { "null".into() } else { rng.u8(..8).to_string() });
    Event::json(format!(r#"{{"t":{t},"n":{n},"site":"{site}","code":"{code}","host":"{host}"}}"#)).unwrap()
}

fn present_term(mesh: &Mesh, view: ViewId) -> KeyTerm {
    let key_version = mesh.state().stream(mesh.stream()).unwrap().live_views().find(|(id, ..)| *id == view).unwrap().2;
    KeyTerm { epoch: mesh.facts().epochs_at(mesh.now())[0], view, key_version }
}

fn keys(mesh: &mut Mesh, member: &str, term: KeyTerm) -> Vec<SubscriptionKey> {
    let issue = mesh
        .issue(member, WantedKeys::Keys { credentials: Vec::new(), epochs: Vec::new(), terms: vec![term] })
        .unwrap();
    issue.keys.iter().flat_map(|(_, keys)| keys.clone()).collect()
}

fn labelling(mesh: &Mesh) -> Labelling {
    Labelling::new(mesh.stream(), &mesh.facts().settings.schema)
}

fn seal(mesh: &mut Mesh, term: KeyTerm, event: &Event) -> Capsule {
    let (labelling, parameters) =
        (labelling(mesh), mesh.facts().generation(term.epoch.generation).unwrap().parameters.decode().unwrap());
    let cell = labelling.schema.cell_of(&ParsedEvent::new(event)).unwrap();
    let (labels, content) = (labelling.labels(term, &cell), labelling.schema.encode_cell(&cell));
    Capsule::seal(&parameters, &digest(&[]), &labels, &content, mesh.entropy()).0
}

/// Whether any of the keys decrypts the capsule's content. An attacker would skip the checks that follow decryption.
fn unmasks(mesh: &Mesh, keys: &[SubscriptionKey], capsule: &Capsule, context: &sealbus_crypto::Digest) -> bool {
    let (parameters, mut has_content) = (mesh.facts().generations[0].parameters.decode().unwrap(), false);
    for key in keys {
        capsule.open(key, &parameters, context, |_| {
            has_content = true;
            None
        });
    }
    has_content
}

/// Returns how many of the tapped capsules the keys ever given to `peer` decrypt, and how many were tapped.
fn tapped_capsules_opened(mesh: &mut Mesh, peer: ProcessId) -> (usize, usize) {
    let keys: Vec<_> =
        mesh.issues(peer).iter().flat_map(|issue| &issue.keys).flat_map(|(_, keys)| keys.clone()).collect();
    let capsules = mesh.tapped.take().unwrap().into_iter().filter_map(|(.., frame)| match Frame::decode(frame) {
        Ok(Frame::Message(Message::Capsule(signed))) => signed.unverified(),
        _ => None,
    });
    let opened: Vec<bool> = capsules.map(|one| unmasks(mesh, &keys, &one.capsule, &context(&one.ticket))).collect();
    (opened.iter().filter(|is_opened| **is_opened).count(), opened.len())
}

#[test]
fn a_key_opens_a_capsule_exactly_when_its_filter_matches() {
    let mut outcomes = [0, 0];
    for seed in seeds(3) {
        let mut mesh = Mesh::new(seed, &INDEX, |_| {});
        let filters: Vec<(String, Filter)> =
            (0..5).map(|one| (format!("m{one}"), conjunction(mesh.rng()).parse().unwrap())).collect();
        filters.iter().for_each(|(member, filter)| mesh.grant(member, Action::Subscribe, &filter.to_string()));
        let (term, labelling) = (present_term(&mesh, ViewId::FULL), labelling(&mesh));
        let held: Vec<_> = filters.iter().map(|(member, _)| keys(&mut mesh, member, term)).collect();
        let parameters = mesh.facts().generations[0].parameters.decode().unwrap();
        for _ in 0..10 {
            let event = reading(mesh.rng());
            let capsule = seal(&mut mesh, term, &event);
            for ((_, filter), keys) in filters.iter().zip(&held) {
                let labels = |content: &[u8]| Some(labelling.labels(term, &labelling.schema.decode_cell(content)?.0));
                let opens = capsule.open(&keys[0], &parameters, &digest(&[]), labels).is_some();
                assert_eq!(opens, filter.matches(&event), "seed {seed}: {filter}, {:?}", event.content());
                assert!(opens || !unmasks(&mesh, keys, &capsule, &digest(&[])), "seed {seed}: {filter}");
                outcomes[usize::from(opens)] += 1;
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count >= 20), "{outcomes:?}");
}

#[test]
fn a_key_of_another_epoch_view_version_or_generation_opens_nothing() {
    for seed in seeds(2) {
        let mut mesh = small(seed, |_| {});
        mesh.try_grant("narrow", Action::Subscribe, scope("", "x"), false).unwrap();
        let (term, event) = (present_term(&mesh, ViewId::FULL), numbered(mesh.rng().u32(..4)));
        let (own, narrow_term) = (keys(&mut mesh, "reader", term), present_term(&mesh, ViewId(1)));
        let narrow = keys(&mut mesh, "narrow", narrow_term);
        assert!(keys(&mut mesh, "narrow", term).is_empty() && !narrow.is_empty());
        let capsule = seal(&mut mesh, term, &event);
        assert!(unmasks(&mesh, &own, &capsule, &digest(&[])) && !unmasks(&mesh, &narrow, &capsule, &digest(&[])));

        mesh.change(|draft, stream| draft.rotate(stream)).unwrap();
        let (epoch, later) =
            (term.epoch, |by| KeyTerm { epoch: Epoch { number: term.epoch.number + by, ..term.epoch }, ..term });
        let others = [
            later(1),
            KeyTerm { key_version: term.key_version + 1, ..term },
            KeyTerm { epoch: Epoch { generation: 2, ..epoch }, ..term },
        ];
        for other in others {
            let capsule = seal(&mut mesh, other, &event);
            assert!(!unmasks(&mesh, &own, &capsule, &digest(&[])), "seed {seed}: {other:?}");
        }
        assert!(keys(&mut mesh, "reader", later(2)).is_empty(), "keys are issued one epoch ahead, and no more");
    }
}

#[test]
fn a_publisher_gets_no_key_and_a_subscriber_no_ticket_and_no_route_key_beyond_its_grant() {
    let mut mesh = small(1, |_| {});
    mesh.grant("low", Action::Subscribe, "x < 2");
    let (term, source) = (present_term(&mesh, ViewId::FULL), mesh.begin_run("source"));
    let request = |path: &[u8]| WantedKeys::Keys {
        credentials: vec![Credential { tree: 0, path: path.into() }],
        epochs: vec![term.epoch],
        terms: vec![term],
    };
    assert!(mesh.issue("low", request(&[0, 1])).is_ok());
    assert_eq!(mesh.issue("low", request(&[1])).err(), Some(KeyRefusal::NotGranted));
    assert_eq!(mesh.issue("source", request(&[])).err(), Some(KeyRefusal::NotGranted));
    let issued = mesh.issues(source)[0].clone();
    assert!(issued.keys.is_empty() && issued.virtual_peers.is_empty());
    let key = issued.tickets[0].ticket.unverified().unwrap().what.key;
    assert_eq!(
        mesh.issue("low", WantedKeys::Tickets { key, salt: FixedBytes([0; 16]), epochs: vec![term.epoch] }).err(),
        Some(KeyRefusal::NotGranted)
    );
}

#[test]
fn the_key_server_stores_nothing_for_peers_or_events_and_keys_do_not_grow_with_their_number() {
    let mut mesh = small(1, |_| {});
    let (first, source) = (mesh.subscribe("reader", "x >= 1"), mesh.begin_run("source"));
    mesh.run_for(seconds(1));
    let revision = mesh.state().revision();
    let last = (0..6).map(|_| mesh.subscribe("reader", "x >= 1")).last().unwrap();
    publish_numbered(&mut mesh, source, 0..20);
    let size = |peer| {
        mesh.issues(peer)
            .iter()
            .map(|issue| (issue.keys[0].1.len(), issue.virtual_peers[0].1.len()))
            .collect::<Vec<_>>()
    };
    assert_eq!((size(first), size(last), mesh.state().revision()), (vec![(1, 2)], vec![(1, 2)], revision));
}

#[test]
fn a_revoked_subscriber_opens_nothing_new_and_its_children_lose_nothing() {
    for seed in seeds(2) {
        let mut mesh = small(seed, |_| {});
        mesh.grant("leaver", Action::Subscribe, "");
        let [leaver, child] =
            [("leaver", ""), ("reader", "x < 2")].map(|(member, filter)| mesh.subscribe(member, filter));
        let source = mesh.begin_run("source");
        mesh.tapped = Some(Vec::new());
        publish_numbered(&mut mesh, source, 0..12);
        let (opened, sent) = tapped_capsules_opened(&mut mesh, leaver);
        assert!(opened == sent && sent >= 8, "seed {seed}: {opened} of {sent}");
        // The leaver does not hear of its revocation, and would go on if its peers let it.
        mesh.cut_off_from_authority(leaver);
        mesh.revoke("leaver");
        mesh.run_for(seconds(1));
        mesh.tapped = Some(Vec::new());
        publish_numbered(&mut mesh, source, 12..24);
        mesh.finish(source);
        assert!(mesh.tapped.iter().flatten().all(|(_, to, frame)| to.0 != leaver || frame.len() < 512));
        assert_eq!(tapped_capsules_opened(&mut mesh, leaver), (0, 4));
        assert_eq!(numbers(&mesh, leaver).len(), 12);
        assert_got(&mesh, child, 0..2, 0..24);
    }
}

#[test]
fn a_narrowed_subscriber_opens_only_what_is_left_and_a_widened_one_misses_nothing() {
    let mut mesh = small(1, |_| {});
    mesh.grant("moving", Action::Subscribe, "x < 2");
    let (moving, source) = (mesh.subscribe("moving", ""), mesh.begin_run("source"));
    publish_numbered(&mut mesh, source, 0..8);
    mesh.try_grant("moving", Action::Subscribe, scope("x >= 1", ""), true).unwrap();
    mesh.run_for(std::time::Duration::from_millis(300));
    publish_numbered(&mut mesh, source, 8..16);
    mesh.finish(source);
    let mut got = numbers(&mesh, moving);
    got.sort();
    assert_eq!((got, mesh.notices(moving)), (vec![0, 1, 4, 5, 9, 10, 11, 13, 14, 15], Vec::new()));
}

#[test]
fn a_revoked_publisher_is_not_heard_even_if_it_goes_on() {
    let mut mesh = small(1, |_| {});
    let (peer, cut_off, told) = (mesh.subscribe("reader", ""), mesh.begin_run("source"), mesh.begin_run("source"));
    publish_numbered(&mut mesh, cut_off, 0..4);
    mesh.flush(cut_off);
    mesh.cut_off_from_authority(cut_off);
    mesh.revoke("source");
    mesh.run_for(seconds(1));
    publish_numbered(&mut mesh, cut_off, 4..8);
    mesh.run_for(seconds(20));
    assert_eq!((numbers(&mesh, peer), mesh.halt(told)), (vec![0, 1, 2, 3], Some(Halt::Expired(Expiry::Revoked))));
    assert!(matches!(mesh.notices(peer)[..], [Notice::PublisherRevoked { .. }, Notice::PublisherRevoked { .. }]));
}

#[test]
fn a_grant_that_does_not_fit_is_refused_and_so_is_an_index_that_a_grant_would_not_fit() {
    let mut mesh = small(1, |_| {});
    let mut refusal = |filter, fields| mesh.try_grant("one", Action::Subscribe, scope(filter, fields), false).err();
    assert!(matches!(refusal("n > 1", ""), Some(PolicyError::Inexpressible(_))));
    assert_eq!(refusal("", "n"), Some(PolicyError::HidesIndexed(vec!["x".into()])));
    assert_eq!(refusal("x = 1", "x"), None);
    let mut options = sealbus_authority::StreamOptions::default();
    options.mesh.index = Some(vec!["x=0..4/2".parse().unwrap()]);
    assert!(matches!(
        mesh.change(|draft, stream| draft.set_stream(stream, &options)),
        Err(PolicyError::GrantWouldNotFit(..))
    ));
}
