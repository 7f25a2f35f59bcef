//! The settings, peers and trees of meshes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Presence, State};
use sealbus_model::{Action, NodeId, NodeName, StreamId, Time, describe_duration};
use sealbus_node::{Agent, Participant};
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::mesh::{KeyServerReply, KeyServerRequest, MeshInfo, PeerReport, VirtualPeerReport, peer_id};
use sealbus_proto::wire::snapshot::{Snapshot, StreamInfo};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::report::{or_dash, table};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A mesh peer, with the member that runs it and its own report.
struct ListedPeer<'a> {
    id: NodeId,
    member: &'a NodeName,
    report: &'a PeerReport,
}

pub(crate) fn describe_settings(facts: &MeshInfo) -> String {
    let settings = &facts.settings;
    let reuse = settings.events_per_capsule.map(|most| format!("; a capsule serves {most}")).unwrap_or_default();
    format!(
        "{}; {} to depth {}; epoch {}{reuse}",
        match settings.schema.attributes() {
            [] => "no index, so grants can test nothing".into(),
            attributes => format!("index {}", or_dash(attributes)),
        },
        settings.strategy,
        settings.schema.depth(),
        describe_duration(settings.epoch),
    )
}

pub(crate) fn settings_json(MeshInfo { settings, generations, .. }: &MeshInfo) -> Value {
    json!({
        "index": settings.schema.attributes(), "routing": settings.strategy.to_string(),
        "routing_depth": settings.schema.depth(), "epoch_seconds": settings.epoch.as_secs(),
        "events_per_capsule": settings.events_per_capsule,
        "generation": generations.last().map(|generation| generation.number),
    })
}

/// Describes every peer that is connected to the authority.
pub(crate) fn of_domain(state: &State, presence: &[Presence]) -> (Value, String) {
    let connected = presence.iter().filter(|one| one.is_connected).filter_map(|one| Some((state.node(one.node)?, one)));
    let peers = connected.flat_map(|(node, one)| {
        one.report.peers.iter().map(|report| ListedPeer {
            id: peer_id(node.id, &report.nonce),
            member: &node.name,
            report,
        })
    });
    describe(&state.streams().map(|stream| stream.facts()).collect::<Vec<_>>(), peers.collect())
}

/// Describes the peers that this member's other processes run. It asks the authority, which alone knows of them.
pub(crate) async fn of_member(agent: &Agent) -> (Value, String) {
    let (snapshot, identity) = (agent.snapshot(), agent.identity());
    let streams: Vec<StreamInfo> = snapshot.config.streams.iter().map(|access| access.stream.clone()).collect();
    let mut reports = Vec::new();
    if streams.iter().any(|stream| stream.mesh.is_some()) && agent.check_link().is_ok() {
        let (sender, mut answers) = mpsc::channel(1);
        let _attachment = agent.attach(Arc::new(AnswerListener(sender)));
        agent.send(vec![ToAuthority::Mesh(KeyServerRequest::OwnPeers)]);
        reports = tokio::time::timeout(ANSWER_TIMEOUT, answers.recv()).await.ok().flatten().unwrap_or_default();
    }
    let listed = |report| ListedPeer { member: &identity.name, report, id: peer_id(identity.id, &report.nonce) };
    describe(&streams, reports.iter().map(listed).collect())
}

fn describe(streams: &[StreamInfo], mut peers: Vec<ListedPeer<'_>>) -> (Value, String) {
    let meshes: BTreeMap<StreamId, (&str, &MeshInfo)> = streams
        .iter()
        .filter_map(|stream| Some((stream.id, (stream.name.local(), &**stream.mesh.as_ref()?))))
        .collect();
    peers.retain(|peer| meshes.contains_key(&peer.report.stream));
    peers.sort_by_key(|peer| (meshes[&peer.report.stream].0, peer.report.action, peer.member, peer.id));
    let members: BTreeMap<NodeId, &str> = peers.iter().map(|peer| (peer.id, peer.member.local())).collect();
    let title = |id: NodeId| members.get(&id).map_or(format!("{id:.8}"), |member| format!("{member} {id:.8}"));
    let (mut json, mut rows, mut tree_rows) = (Vec::new(), Vec::new(), Vec::new());
    for ListedPeer { id, member, report } in &peers {
        let ((stream, facts), counters) = (meshes[&report.stream], report.counters);
        let tree = |virtual_peer: &VirtualPeerReport| {
            facts.settings.schema.attributes().get(usize::from(virtual_peer.tree)).map(|one| one.name())
        };
        let virtual_peer_json = |virtual_peer: &VirtualPeerReport| {
            json!({
                "tree": tree(virtual_peer), "parent": virtual_peer.parent.map(|id| id.to_string()), "depth": virtual_peer.depth,
                "parent_name": virtual_peer.parent.and_then(|id| members.get(&id)), "children": virtual_peer.children,
            })
        };
        json.push(json!({
            "stream": stream, "name": member.local(), "peer": id.to_string(), "action": report.action.to_string(),
            "address": report.address, "seats": report.virtual_peers.iter().map(virtual_peer_json).collect::<Vec<_>>(),
            "children": report.children, "received": counters.received, "forwarded": counters.forwarded,
            "false_positives": counters.false_positives, "duplicates": counters.duplicates,
            "capsules": counters.capsules, "capsule_hit_rate": counters.hit_rate(), "pairings": counters.pairings,
            "rejected": counters.rejected, "repairs": counters.repairs,
        }));
        let incoming = |count: u64| or_dash((report.action == Action::Subscribe).then_some(count));
        rows.push([
            stream.into(),
            title(*id),
            report.action.to_string(),
            report.address.clone(),
            incoming(counters.received),
            counters.forwarded.to_string(),
            incoming(counters.false_positives),
            or_dash(counters.hit_rate().map(|rate| format!("{:.1}%", 100.0 * rate))),
            incoming(counters.repairs),
        ]);
        tree_rows.extend(report.virtual_peers.iter().map(|virtual_peer| {
            let parent = virtual_peer.parent.map_or("(a root)".into(), title);
            (
                virtual_peer.depth,
                [
                    stream.into(),
                    or_dash(tree(virtual_peer)),
                    virtual_peer.depth.to_string(),
                    title(*id),
                    parent,
                    virtual_peer.children.to_string(),
                ],
            )
        }));
    }
    tree_rows.sort_by(|(one, first), (two, second)| (&first[..2], one).cmp(&(&second[..2], two)));
    let header =
        ["MESH", "PEER", "DOES", "ADDRESS", "RECEIVED", "FORWARDED", "FALSE POSITIVES", "CAPSULE HITS", "REPAIRS"];
    let settings = meshes.values().map(|(stream, facts)| [(*stream).into(), describe_settings(facts)]);
    let tables = [
        table(["MESH", "SETTINGS"], settings),
        table(header, rows),
        table(["MESH", "TREE", "DEPTH", "PEER", "PARENT", "CHILDREN"], tree_rows.into_iter().map(|(_, row)| row)),
    ];
    (json.into(), tables.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n"))
}

/// A participant that only waits for the authority's list of this member's peers.
struct AnswerListener(mpsc::Sender<Vec<PeerReport>>);

impl Participant for AnswerListener {
    fn apply(&self, _: &Snapshot, _: Time) -> Vec<ToAuthority> {
        Vec::new()
    }

    fn describe(&self, _: &mut Report) {}

    fn handle_answer(&self, answer: &KeyServerReply) {
        if let KeyServerReply::OwnPeers(reports) = answer {
            let _ = self.0.try_send(reports.clone());
        }
    }
}
