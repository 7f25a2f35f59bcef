//! Which brokers the authority passes, and what a host that holds the management link can do.

use sealbus_authority::Allowance;
use sealbus_crypto::digest;
use sealbus_model::{Time, ViewId};
use sealbus_proto::wire::attest::{AttestationClaim, Measurement, Platform, VerifiedEvidence};
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_sim::BrokerWorld;

use super::*;

fn measurement(version: u8) -> Measurement {
    Measurement(vec![version; 48])
}

fn allow(world: &mut BrokerWorld, version: u8, until: Option<Time>) {
    let (min_patch, accepted) = ("3.0.8.115".parse().ok(), ["Known".to_owned()].into());
    world
        .change(|draft| draft.allow(Allowance { measurement: measurement(version), min_patch, accepted, until }))
        .unwrap();
}

fn proof(claim: &AttestationClaim, version: u8) -> VerifiedEvidence {
    VerifiedEvidence {
        platform: Platform::Snp,
        measurement: measurement(version),
        report_data: claim.report_data(),
        patch_level: "3.0.9.115".parse().unwrap(),
        concerns: ["Known".to_owned()].into(),
        details: Vec::new(),
        good_until: Time::MAX,
    }
}

fn attest(world: &mut BrokerWorld, version: u8) -> Result<(), String> {
    let claim = world.challenge();
    world.answer(&claim, Ok(Some(proof(&claim, version))))
}

fn on_hardware() -> BrokerWorld {
    let mut world = BrokerWorld::new(1, &StreamOptions::default());
    world.stop_broker(Platform::Snp);
    allow(&mut world, 1, None);
    world
}

fn has_keys(world: &mut BrokerWorld, outer: &Snapshot) -> bool {
    let now = world.now();
    !world.enclave.admit(outer, now).config.streams.is_empty()
}

fn is_served(world: &mut BrokerWorld) -> bool {
    let outer = world.outer_snapshot();
    has_keys(world, &outer)
}

fn key_version(world: &BrokerWorld) -> u32 {
    world.state().stream(world.stream()).unwrap().live_views().find(|(id, ..)| *id == ViewId::FULL).unwrap().2
}

#[test]
fn evidence_that_is_wrong_in_any_way_gets_the_reason_and_no_keys() {
    let mut world = on_hardware();
    let stranger = BrokerWorld::new(2, &StreamOptions::default()).challenge();
    /// A function that makes an attestation wrong in one way.
    type Spoil<'a> = &'a dyn Fn(&mut BrokerWorld, &mut AttestationClaim, &mut VerifiedEvidence);
    let rebound = |claim: &AttestationClaim, proof: &mut VerifiedEvidence| proof.report_data = claim.report_data();
    let cases: [(&str, Spoil<'_>); 9] = [
        ("not on the list", &|_, _, proof| proof.measurement = measurement(2)),
        ("at least 3.0.8.115", &|_, _, proof| proof.patch_level = "4.0.7.200".parse().unwrap()),
        ("--accept: New", &|_, _, proof| _ = proof.concerns.insert("New".into())),
        ("another platform", &|_, _, proof| proof.platform = Platform::Simulated),
        ("binds another nonce or key", &|_, claim, _| claim.keys = stranger.keys.clone()),
        ("replayed", &|world, _, _| drop(world.challenge())),
        ("stale", &|world, _, _| world.run_for(seconds(61))),
        ("another node or authority", &|_, claim, proof| {
            claim.configuration.authority = stranger.configuration.authority.clone();
            rebound(claim, proof);
        }),
        ("replayed", &|_, claim, proof| {
            claim.nonce = digest(&[]);
            rebound(claim, proof);
        }),
    ];
    for (reason, spoil) in cases {
        let mut claim = world.challenge();
        let mut proof = proof(&claim, 1);
        spoil(&mut world, &mut claim, &mut proof);
        let refusal = world.answer(&claim, Ok(Some(proof))).unwrap_err();
        assert!(refusal.contains(reason) && !is_served(&mut world), "{reason}: {refusal}");
    }
    for (outcome, reason) in [(Ok(None), "no evidence"), (Err("debug mode".into()), "debug mode")] {
        let claim = world.challenge();
        assert!(world.answer(&claim, outcome).unwrap_err().contains(reason));
    }
    let claim = world.challenge();
    assert!(world.answer(&claim, Ok(Some(proof(&claim, 1)))).is_ok() && is_served(&mut world));
    assert!(world.answer(&claim, Ok(Some(proof(&claim, 1)))).unwrap_err().contains("replayed"));

    world.stop_broker(Platform::Trusted);
    let claim = world.challenge();
    assert!(world.answer(&claim, Ok(None)).unwrap_err().contains("cannot go back"));
}

#[test]
fn an_upgrade_overlaps_and_each_process_that_loses_its_place_costs_a_new_key() {
    let mut world = on_hardware();
    attest(&mut world, 1).unwrap();
    let (first, until) = (key_version(&world), world.now() + seconds(10));
    allow(&mut world, 2, None);
    allow(&mut world, 1, Some(until));
    world.change(|draft| draft.rotate_root(None, seconds(60)));
    attest(&mut world, 1).unwrap();
    assert_eq!((key_version(&world), is_served(&mut world)), (first, true));

    world.run_for(seconds(11));
    world.change(|draft| draft.upkeep());
    assert_eq!((key_version(&world), is_served(&mut world)), (first + 1, false));
    for version in [first + 1, first + 2] {
        world.stop_broker(Platform::Snp);
        attest(&mut world, 2).unwrap();
        assert_eq!((key_version(&world), is_served(&mut world)), (version, true));
    }
}

#[test]
fn an_attestation_that_is_not_renewed_ends_in_the_broker_and_at_the_authority() {
    let mut world = on_hardware();
    world.change(|draft| draft.set_attestation_period(seconds(5))).unwrap();
    attest(&mut world, 1).unwrap();
    let (bundle, version, end) = (world.outer_snapshot(), key_version(&world), world.now() + seconds(10));
    assert_eq!(world.state().next_deadline(), end);
    world.run_for(seconds(9));
    assert!(has_keys(&mut world, &bundle));
    world.run_for(seconds(1));
    assert!(!has_keys(&mut world, &bundle));
    world.change(|draft| draft.upkeep());
    assert_eq!(key_version(&world), version + 1);
}

#[test]
fn a_host_cannot_give_the_broker_an_older_bundle_or_one_of_its_own() {
    let mut world = BrokerWorld::new(1, &StreamOptions::default());
    let old = world.outer_snapshot();
    world.run_for(seconds(1));
    assert!(is_served(&mut world) && !has_keys(&mut world, &old));

    // The host's own authority passes the real process, and seals a provisioning bundle to it.
    let mut own = BrokerWorld::new(1, &StreamOptions::default());
    own.run_for(seconds(2));
    own.change(|draft| draft.rotate_root(None, seconds(0)));
    own.stop_broker(Platform::Trusted);
    let claim = AttestationClaim { keys: world.challenge().keys, ..own.challenge() };
    own.answer(&claim, Ok(None)).unwrap();
    assert!(!has_keys(&mut world, &own.outer_snapshot()));

    // The broker also ignores any config that lies outside a bundle.
    let (mut bare, now) = (world.outer_snapshot(), world.now());
    bare.config =
        sealbus_proto::wire::snapshot::NodeConfig { provisioning: None, ..world.enclave.admit(&bare, now).config };
    assert!(!bare.config.streams.is_empty() && !has_keys(&mut world, &bare));
}

#[test]
fn a_broker_that_is_kept_on_an_old_bundle_is_not_renewed_and_none_outlasts_its_collateral() {
    let mut world = on_hardware();
    attest(&mut world, 1).unwrap();
    let informed_at = world.enclave.signed_time();
    world.run_for(seconds(1));
    let claim = AttestationClaim { informed_at, ..world.challenge() };
    assert!(world.answer(&claim, Ok(Some(proof(&claim, 1)))).unwrap_err().contains("kept from hearing"));

    let (claim, good_until) = (world.challenge(), world.now() + seconds(5));
    world.answer(&claim, Ok(Some(VerifiedEvidence { good_until, ..proof(&claim, 1) }))).unwrap();
    assert_eq!(world.state().attested(claim.configuration.node), Some((Platform::Snp, good_until)));
}
