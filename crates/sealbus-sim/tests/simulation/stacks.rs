//! Changes of stack, and keys that rotate by themselves.

use sealbus_authority::{MAX_SCHEDULED_KEYS, StreamOptions};
use sealbus_crypto::batch::{BatchHeader, BatchKind, ChunkHeader};
use sealbus_model::ViewId;
use sealbus_proto::subscribe::{Fault, Notice};
use sealbus_sim::{Forger, World};

use crate::*;

fn set(world: &mut World, options: StreamOptions) {
    world.change(|draft, stream| draft.set_stream(stream, &options).map(drop));
}

fn set_stack(world: &mut World, stack: &str) {
    set(world, StreamOptions { stack: Some(stack.parse().unwrap()), ..StreamOptions::default() });
}

#[test]
fn stacks_change_among_grants_and_outages_with_nothing_lost() {
    let stacks = ["ml-dsa-65", "pad:to=64,chacha20-poly1305", "aes-256-gcm-siv,ed25519-ml-dsa-65", "ed25519"];
    for seed in seeds(3) {
        let mut world = populated(seed, &StreamOptions::default());
        for _ in 0..12 {
            publish_bursts(&mut world, &PUBLISHERS, 4);
            let (stack, is_cut_off) = (stacks[world.rng().usize(..stacks.len())], world.rng().bool());
            world.set_cut_off("gauge", is_cut_off);
            set_stack(&mut world, stack);
            change_the_moving_grant(&mut world);
        }
        world.set_cut_off("gauge", false);
        wind_down(&mut world);
        READERS.iter().for_each(|reader| assert_complete(&world, reader, seed));
    }
}

/// The forger is a subscriber that can make Ed25519 signatures for the publisher, as if that algorithm had fallen.
#[test]
fn a_run_cannot_be_taken_back_to_an_authenticator_that_was_replaced() {
    for (is_replaced, claims_old_policy) in [(false, true), (true, true), (true, false)] {
        let mut world = populated(1, &StreamOptions::default());
        let newest = |world: &mut World| {
            publish_bursts(world, &["meter"], 2);
            world.settle();
            let batch = world.relayed().last().unwrap();
            let chunk = batch.chunks().find(|chunk| chunk.header().view == ViewId::FULL).unwrap();
            (
                *batch.header(),
                ChunkHeader { first: chunk.header().end(), count: 1, prior: chunk.link(), ..*chunk.header() },
            )
        };
        let (old_batch, old_chunk) = newest(&mut world);
        if is_replaced {
            set_stack(&mut world, "ml-dsa-65");
            world.settle();
        }
        let (batch, chunk) = newest(&mut world);
        let policy = if claims_old_policy { old_batch.policy } else { batch.policy };
        let header = BatchHeader { kind: BatchKind::Events, number: batch.number + 1, policy, ..batch };
        let forged =
            world.forger("full", "meter").forge(header, ChunkHeader { key_version: old_chunk.key_version, ..chunk });
        world.inject(&forged.unwrap());
        world.settle();
        assert_eq!(contents(&world, "full").contains(&Forger::CONTENT.into()), !is_replaced);
        let is_rejected = |notice: &&Notice| matches!(notice, Notice::Rejected { fault: Fault::NotAuthentic, .. });
        assert_eq!(notices(&world, "full").iter().any(is_rejected), is_replaced);
    }
}

#[test]
fn scheduled_rotation_keeps_time_and_loses_nothing() {
    let mut world = populated(1, &StreamOptions { rotate_every: Some(seconds(60)), ..StreamOptions::default() });
    let version = |world: &World| world.view_keys("full").last().unwrap().version;
    let first = version(&world);
    for _ in 0..21 {
        publish_bursts(&mut world, &PUBLISHERS, 1);
        world.run_for(seconds(15));
    }
    assert_eq!(version(&world), first + 5);
    set(&mut world, StreamOptions { rotate_every: Some(seconds(0)), ..StreamOptions::default() });
    world.run_for(seconds(100));
    wind_down(&mut world);
    assert_eq!(version(&world), first + 5);
    READERS.iter().for_each(|reader| assert_complete(&world, reader, 1));
}

#[test]
fn scheduled_rotation_waits_while_a_view_has_too_many_keys() {
    let mut world = World::new(1, &StreamOptions { rotate_every: Some(seconds(1)), ..StreamOptions::default() });
    let version = |world: &World| world.state().streams().next().unwrap().live_views().next().unwrap().2 as usize;
    world.run_for(seconds(2 * MAX_SCHEDULED_KEYS as u64));
    assert_eq!(version(&world), MAX_SCHEDULED_KEYS);
    world.rotate();
    assert_eq!(version(&world), MAX_SCHEDULED_KEYS + 1, "the operator's own rotation never waits");
}
