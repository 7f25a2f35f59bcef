//! A peer's authority that says more than it is entitled to.

use sealbus_authority::{GrantRequest, InviteRequest, stream_id};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{Grant, NodeId, Principal, StreamId};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::{Identity, Invite, NodeKind};
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember, SharedRelay};
use sealbus_proto::wire::routing::Feed;
use sealbus_proto::wire::snapshot::{RelayAssignment, StreamInfo};

use sealbus_model::FixedBytes;
use sealbus_proto::wire::enrol::{KeyStatus, KeySuccession, NodeKeys};

use super::*;

/// A world, and a peer domain whose federation updates the test writes.
struct FakePeer {
    world: World,
    invite: Invite,
}

impl FakePeer {
    fn new() -> Self {
        let (mut world, mut invite) = (populated(1, &StreamOptions::default()), None);
        let (name, lifetime) = ("clinic@sim".parse().unwrap(), seconds(60));
        let request = InviteRequest::new(name, NodeKind::Peer, lifetime);
        world.change(|draft, _| draft.invite(request).map(|made| invite = Some(made)));
        Self { world, invite: invite.unwrap() }
    }

    fn member(&self, id: u8, name: &str, roles: &[&str]) -> SharedMember {
        SharedMember {
            id: NodeId::from_bytes([id; 16]),
            name: name.parse().unwrap(),
            roles: roles.iter().map(|role| role.parse().unwrap()).collect(),
            keys: Some(Identity::generate(&self.invite, &mut SystemEntropy).public_keys()),
            first_node: None,
            at: [].into(),
        }
    }

    fn grant(&mut self, who: &str, fields: &str, adjust: impl FnOnce(&mut GrantRequest)) -> Grant {
        let (who, mut made) = (Principal::parse_in(who, self.world.state().domain()).unwrap(), None);
        self.world.change(|draft, stream| {
            let (action, stream, scope) = (Action::Subscribe, stream.clone(), scope("", fields));
            let mut request =
                GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace: false };
            adjust(&mut request);
            draft.grant(request).map(|grant| made = Some(grant))
        });
        made.unwrap()
    }

    /// Imports an update from the peer, and returns the members to whom keys are then wrapped.
    fn sends(&mut self, update: FederationUpdate) -> Vec<NodeId> {
        self.world.change(|draft, _| {
            draft.import_update(self.invite.id, Some(&update));
            Ok(())
        });
        let state = self.world.state();
        state
            .federation_update(state.partner_on(self.invite.id).unwrap(), self.world.now())
            .exports
            .iter()
            .map(|export| export.member)
            .collect()
    }

    /// Has the peer ask the relay to carry a stream with each of these ids and feeds. Returns the assignments that the
    /// relay then gets.
    fn asks_to_carry(&mut self, streams: Vec<(StreamId, Vec<Feed>)>) -> Vec<RelayAssignment> {
        let (state, now) = (self.world.state(), self.world.now());
        let (relay, own) = (state.relays().next().unwrap().id, state.streams().next().unwrap().facts());
        let assignment = |(id, feeds)| {
            let stream = StreamInfo { id, name: "theirs@clinic".parse().unwrap(), ..own.clone() };
            (
                relay,
                RelayAssignment {
                    bridge: None,
                    narrowing: None,
                    copying: Default::default(),
                    stream,
                    publishers: Default::default(),
                    erasures: Default::default(),
                    readers: Default::default(),
                    cutoff_requests: Vec::new(),
                    feeds,
                },
            )
        };
        self.sends(FederationUpdate {
            carried: streams.into_iter().map(assignment).collect(),
            ..FederationUpdate::default()
        });
        let carried = self.world.state().snapshot(relay, now).unwrap().config.carried;
        carried.iter().filter(|assignment| assignment.stream.name != own.name).cloned().collect()
    }

    fn lists(&mut self, members: &[SharedMember]) -> Vec<NodeId> {
        self.sends(FederationUpdate { members: members.to_vec(), ..FederationUpdate::default() })
    }
}

#[test]
fn a_peer_speaks_only_for_its_own_names_and_ids() {
    let mut peer = FakePeer::new();
    ["role:nurse", "role:nurse@clinic", "alice@clinic"].iter().for_each(|who| drop(peer.grant(who, "", |_| {})));
    let local = peer.world.state().node_named(&"north@sim".parse().unwrap()).unwrap().id;
    let before = peer.world.state().snapshot(local, peer.world.now()).unwrap().config;
    let members = [
        peer.member(1, "bob@clinic", &["nurse@clinic"]),
        peer.member(2, "full@sim", &[]),
        peer.member(3, "admin@clinic", &[]),
        peer.member(4, "carol@clinic", &["nurse@sim"]),
        peer.member(5, "alice@other", &["nurse@clinic"]),
        SharedMember { id: local, ..peer.member(6, "alice@clinic", &[]) },
    ];
    assert_eq!(peer.lists(&members), [members[0].id]);
    assert_eq!(
        peer.world.state().snapshot(local, peer.world.now()).unwrap().config.streams[0].read,
        before.streams[0].read
    );

    let relay = |id, name: &str| SharedRelay {
        successor: None,
        id,
        name: name.parse().unwrap(),
        listens: true,
        is_open: true,
        address: Some("internal:1".into()),
        gateway_rank: Some(0),
        health: Default::default(),
    };
    let own_relay = peer.world.state().relays().next().unwrap().id;
    let relays = vec![
        relay(own_relay, "a@clinic"),
        relay(local, "b@clinic"),
        relay(members[3].id, "c@sim"),
        relay(NodeId::from_bytes([9; 16]), "d@clinic"),
    ];
    peer.sends(FederationUpdate { relays, ..FederationUpdate::default() });
    let neighbours = peer.world.state().snapshot(own_relay, peer.world.now()).unwrap().config.neighbours;
    assert!(matches!(&neighbours[..], [only] if only.name.local() == "d" && only.path.is_none()), "{neighbours:?}");
}

#[test]
fn a_peer_cannot_put_its_own_keys_behind_a_pinned_members_id() {
    let mut peer = FakePeer::new();
    let (alice, impostor) = (peer.member(1, "alice@clinic", &[]), peer.member(1, "alice@clinic", &[]));
    peer.grant("alice@clinic", "", |request| request.pin = alice.keys.as_ref().map(|keys| keys.fingerprint()));
    peer.grant("alice@clinic", "id", |_| {});
    assert_eq!(peer.lists(std::slice::from_ref(&alice)), [alice.id]);
    assert_eq!(peer.lists(&[impostor]), []);
}

#[test]
fn a_pin_follows_only_keys_that_the_pinned_ones_have_signed() {
    let mut peer = FakePeer::new();
    let listed = peer.member(1, "alice@clinic", &[]);
    let [alice, impostor] = [(); 2].map(|()| {
        let mut identity = Identity { id: listed.id, ..Identity::generate(&peer.invite, &mut SystemEntropy) };
        let status = KeyStatus { id: identity.signing_keys.id(), order: Some(FixedBytes([1; 16])), awaits_use: false };
        assert!(identity.follow_order(status, &mut SystemEntropy));
        identity.key_change(status).unwrap()
    });
    let first = alice.successions[0].from.clone();
    peer.grant("alice@clinic", "", |request| request.pin = Some(first.fingerprint()));
    let mut offers = |keys: &NodeKeys, successions: &[KeySuccession]| {
        let members = vec![SharedMember { keys: Some(keys.clone()), ..listed.clone() }];
        let key_successions = [(listed.id, successions.to_vec())].into();
        peer.sends(FederationUpdate { members, key_successions, ..FederationUpdate::default() }) == [listed.id]
    };
    let mut forged = impostor.successions.clone();
    forged[0].from = first.clone();
    assert!(offers(&first, &[]));
    for successions in [&forged, &impostor.successions, &alice.successions] {
        assert!(!offers(&impostor.keys, successions));
    }
    assert!(offers(&alice.keys, &alice.successions));
}

#[test]
fn a_peers_own_grants_count_only_within_the_one_that_it_holds() {
    let mut peer = FakePeer::new();
    let outer = peer.grant("clinic", "id,site", |_| {});
    let members: Vec<SharedMember> =
        (0..5).map(|number| peer.member(number, &format!("m{number}@clinic"), &[])).collect();
    let inner = |index: usize, filter, fields| Grant {
        who: Principal::Member(members[index].name.clone()),
        scope: scope(filter, fields),
        ..outer.clone()
    };
    let subgrants = vec![
        inner(0, "site = 'north'", "id"),
        inner(1, "kv > 50", "id"),
        inner(2, "", "kv"),
        Grant { history: true, ..inner(3, "", "") },
        Grant { action: Action::Publish, ..inner(4, "", "") },
        Grant { who: Principal::Member("north@sim".parse().unwrap()), ..inner(0, "", "") },
    ];
    assert_eq!(
        peer.sends(FederationUpdate { members: members.clone(), subgrants, ..FederationUpdate::default() }),
        [members[0].id]
    );
    assert_eq!(peer.world.state().subgrants(peer.world.now()).len(), 1);
}

#[test]
fn a_peer_cannot_take_the_id_of_another_domains_stream() {
    let [own, third] = ["theirs@clinic", "theirs@third"].map(|name| stream_id(&name.parse().unwrap(), [7; 16]));
    let carried = FakePeer::new().asks_to_carry(vec![(third, Vec::new()), (own, Vec::new())]);
    assert_eq!(carried.iter().map(|assignment| assignment.stream.id).collect::<Vec<_>>(), [own]);
}

#[test]
fn a_peer_cannot_state_an_endless_former_lease() {
    let mut peer = FakePeer::new();
    let id = stream_id(&"theirs@clinic".parse().unwrap(), [7; 16]);
    let mut assignment = peer.asks_to_carry(vec![(id, Vec::new())]).remove(0);
    assignment.stream.former_lease = Some(Duration::MAX);
    let relay = peer.world.state().relays().next().unwrap().id;
    peer.sends(FederationUpdate { carried: vec![(relay, assignment)], ..FederationUpdate::default() });
    assert!(peer.world.state().snapshot(relay, peer.world.now()).unwrap().config.carried.get(id).is_none());
}

#[test]
fn a_peer_cannot_make_a_snapshot_too_large_to_send() {
    let mut peer = FakePeer::new();
    let feed = Feed { upstream: vec![peer.world.state().relays().next().unwrap().id; 60], downstream: Vec::new() };
    let stream = |number| (stream_id(&"theirs@clinic".parse().unwrap(), [number; 16]), vec![feed.clone(); 5000]);
    let carried = peer.asks_to_carry((0..6).map(stream).collect());
    assert!(!carried.is_empty() && wire::encode(&carried).len() <= wire::management::MAX_MESSAGE_BYTES / 2);
}

#[test]
fn a_peer_that_mixes_roles_cannot_use_up_a_streams_views() {
    let mut peer = FakePeer::new();
    (0..9).for_each(|bit| drop(peer.grant(&format!("role:r{bit}@clinic"), &format!("f{bit}"), |_| {})));
    let model = peer.member(0, "m@clinic", &[]);
    let mixed = |bits: u128| SharedMember {
        id: NodeId::from_bytes(bits.to_be_bytes()),
        name: format!("m{bits}@clinic").parse().unwrap(),
        roles: (0..9).filter(|bit| bits >> bit & 1 == 1).map(|bit| format!("r{bit}@clinic").parse().unwrap()).collect(),
        ..model.clone()
    };
    assert_eq!(peer.lists(&(1..300).map(mixed).collect::<Vec<_>>()).len(), 9 + 64);
    peer.world.grant("late", Action::Subscribe, scope("", "kv"));
    peer.world.settle();
    assert!(!peer.world.view_keys("late").is_empty());
}
