//! Nodes that join with a reusable invite, and live in memory.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use sealbus::{Client, ClientOptions, Error, SubscribeOptions};
use sealbus_crypto::exchange;
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{InstanceCertificates, SigningKeys, SystemEntropy};
use sealbus_model::SignerId;
use sealbus_net::noise::{self, Greeted};
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{Admission, Invite, JoinTranscript, LinkPad};
use sealbus_proto::wire::management::{FromAuthority, JoinReply, JoinRequest, MAX_MESSAGE_BYTES, Purpose, ToAuthority};
use tokio::net::TcpListener;

use crate::harness::{Domain, Flow, eventually, numbered};

fn with_fleet(stream_flags: &str, invite_flags: &str) -> Domain {
    let domain = Domain::new(stream_flags, &["bob"]);
    domain.enrol_in_memory("fleet", invite_flags);
    domain.admin("grant fleet publish s");
    domain
}

fn invite_of(domain: &Domain) -> Invite {
    Invite::from_text(&fs::read_to_string(domain.path("fleet.reusable")).unwrap()).unwrap()
}

/// Connects as the node in a home, and counts the snapshots and deltas that come after the one that it asks for.
async fn count_pushes(home: Home) -> Arc<AtomicU32> {
    let (identity, pad) = (home.identity().unwrap(), home.pad().unwrap());
    let module = Modules::default().transform(&pad.module).unwrap();
    let (mut reader, mut writer) =
        noise::dial(&identity.authority, Purpose::Link, identity.id, &pad, &*module).await.unwrap();
    writer.send(&ToAuthority::Head(None)).await.unwrap();
    writer.send(&ToAuthority::Refresh { request: 0 }).await.unwrap();
    while !matches!(reader.read(MAX_MESSAGE_BYTES).await.unwrap(), FromAuthority::Snapshot { answers: Some(_), .. }) {}
    let count = Arc::new(AtomicU32::new(0));
    let counted = count.clone();
    tokio::spawn(async move {
        while let Ok(message) = reader.read(MAX_MESSAGE_BYTES).await {
            if let FromAuthority::Snapshot { answers: None, .. } | FromAuthority::Delta { answers: None, .. } = message
            {
                counted.fetch_add(1, SeqCst);
            }
        }
    });
    tokio::spawn(async move {
        for request in 1.. {
            tokio::time::sleep(sealbus_proto::link::REFRESH_INTERVAL / 2).await;
            let Ok(()) = writer.send(&ToAuthority::Refresh { request }).await else { break };
        }
    });
    count
}

/// The keys of the store's rows, and how many audit entries and rows of presence it has.
fn stored(domain: &Domain) -> (Vec<String>, [u32; 2]) {
    let database = rusqlite::Connection::open(domain.path("admin/authority.db")).unwrap();
    let mut query = database.prepare("SELECT key FROM records WHERE value IS NOT NULL").unwrap();
    let keys = query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    let count = |table| database.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap();
    (keys, ["changes", "presence"].map(count))
}

/// `SEALBUS_CONTAINERS` gives another number of them.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs faketime"]
async fn containers_come_and_go_and_leave_only_their_events() {
    let count = std::env::var("SEALBUS_CONTAINERS").map_or(70, |count| count.parse().unwrap());
    let mut domain = with_fleet("--retain 1h", "");
    fs::create_dir(domain.path("fleet")).unwrap();
    fs::set_permissions(domain.path("fleet"), std::os::unix::fs::PermissionsExt::from_mode(0o500)).unwrap();
    domain.publish("alice", "");
    let (subscriber, mut pushes) = (domain.start("bob", "sub s"), Vec::new());
    for home in ["alice", "bob", "relay"] {
        pushes.push(count_pushes(Home::new(domain.path(home))).await);
    }
    let (keys, [entries, _]) = stored(&domain);
    (0..count).for_each(|number| domain.publish("fleet", &numbered(number..number + 1)));
    subscriber.await_lines(count);
    let got = subscriber.terminate();
    assert!(got.stdout == numbered(0..count) && !got.stderr.contains("notice"), "{}", got.stderr);
    assert_eq!(domain.history("bob"), numbered(0..count));
    assert_eq!(Vec::from_iter(pushes.iter().map(|count| count.load(SeqCst))), [0; 3]);
    assert_eq!(fs::read_dir(domain.path("fleet")).unwrap().count(), 0);
    let joins = || domain.admin("member show fleet --json").json()["nodes"][0]["joins"].clone();
    eventually(|| joins().to_string(), || joins() == count);
    domain.admin("rotate s");
    eventually(|| "a change to be counted".into(), || pushes.iter().all(|count| count.load(SeqCst) > 0));

    let new_rows = |domain: &Domain| {
        let is_new = |key: &String| !keys.contains(key) && !key.starts_with("history/") && !key.contains("/view/");
        Vec::from_iter(stored(domain).0.into_iter().filter(is_new))
    };
    assert!(new_rows(&domain).iter().any(|key| key.starts_with("runs/")));
    (domain.authority, domain.relay) = (None, None);
    domain.set_clock("admin", "+2h");
    domain.serve_again();
    let count_only = [format!("joins/{}", invite_of(&domain).id)];
    eventually(|| format!("{:?}", new_rows(&domain)), || new_rows(&domain) == count_only);
    let [later, present] = stored(&domain).1;
    assert!(later < entries + 10 && present < 10, "{entries} {later} {present}");
}

#[tokio::test]
async fn a_holder_that_poses_as_the_authority_enrols_nobody() {
    let domain = with_fleet("", "");
    let (mut invite, listener) = (invite_of(&domain), TcpListener::bind((domain.host.as_str(), 0)).await.unwrap());
    invite.authority = vec![listener.local_addr().unwrap().to_string()];
    domain.write("fleet.reusable", invite.to_text().as_bytes());
    let (pad, shared) = (LinkPad::new(invite.pad.clone()), invite.reusable.as_ref().unwrap());
    let module = Modules::default().transform(&pad.module).unwrap();
    // It has the pad, and so passes the handshake. It signs with every key that it could have, or not at all.
    for signer in [None, Some(shared.module_keys.clone()), Some(SigningKeys::generate(&mut SystemEntropy))] {
        let victim = domain.spawn("fleet", "pub s");
        let greeted = Greeted::read(listener.accept().await.unwrap().0).await.unwrap();
        let (mut reader, mut writer) = greeted.answer(Ok((&pad.keys(), &*module))).await.unwrap();
        let request: JoinRequest = reader.read(1 << 16).await.unwrap();
        let (share, secret) = exchange::respond(&request.share).unwrap();
        let admission = signer.map(|keys| {
            let node = SignerId { node: invite.id, instance: 1 };
            let certificates = InstanceCertificates::issue(&keys, node, &request.keys.signing).unwrap();
            let transcript =
                JoinTranscript { invite: invite.id, keys: &request.keys, shares: [&request.share, &share] };
            Admission { number: 1, certificates, pad: invite.pad.clone() }.seal(transcript, &secret, &keys)
        });
        writer.send(&JoinReply { share, admission }).await.unwrap();
        victim.exits(4).says("is not its authority");
    }
}

#[test]
fn a_container_rides_out_an_outage_until_it_restarts_and_ends_with_its_invite() {
    let mut domain = with_fleet("", "--max-nodes 2");
    domain.admin("grant fleet subscribe s");
    let (reader, flow) = (domain.start("fleet", "sub s"), Flow::start(&domain, "fleet"));
    domain.run("fleet", "status", 3).says("--max-nodes");
    domain.authority = None;
    reader.await_progress();
    domain.run("fleet", "status", 4);
    domain.serve_again();
    domain.admin("rotate s");
    reader.await_progress();
    let total = flow.finish();
    reader.await_lines(total);

    let nodes = || domain.admin("member show fleet --json").json()["nodes"].as_array().unwrap().clone();
    eventually(|| format!("{:?}", nodes()), || nodes().len() == 2);
    domain.admin(&format!("revoke fleet --node {}", nodes()[1]["id"].as_str().unwrap())).says("every node");
    assert_eq!(reader.exits_unprompted(3).stdout, numbered(0..total));
    domain.run("fleet", "status", 3);
    fs::remove_file(domain.path("fleet.reusable")).unwrap();
    domain.enrol_in_memory("fleet", "--node");
    assert_eq!(domain.history("fleet"), numbered(0..total));
}

#[tokio::test]
async fn what_needs_a_disk_is_refused_in_memory() {
    let domain = with_fleet("", "");
    domain.admin("grant fleet subscribe s");
    domain.write("events.jsonl", "{\"n\":0}\n{oops\n");
    for command in ["pub s events.jsonl --resume", "pub s events.jsonl --spool 1MiB", "sub s --durable place"] {
        domain.run("fleet", command, 2).says("needs a home on a disk");
    }
    domain.run("fleet", "pub s events.jsonl --skip-bad", 0).says("line 2");
    domain.start("fleet", &format!("gateway mqtt s --listen {}:0", domain.host)).terminate();
    domain.run("other", "join fleet.reusable", 2).says("SEALBUS_INVITE");
    domain.run("admin", "rekey fleet", 2).says("--node --reusable");
    assert!(!domain.path("fleet").exists());

    let client = Client::open_in_memory(&invite_of(&domain).to_text(), ClientOptions::default()).await.unwrap();
    let durable = client.subscribe("s", SubscribeOptions::default().durable("place")).await;
    assert!(client.name() == "fleet@acme" && matches!(durable, Err(Error::Invalid(_))));
}
