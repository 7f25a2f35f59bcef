//! Several servers of one authority, on PostgreSQL.

use std::fs;

use rustix::process::Signal;
use sealbus_sim::servers::{POSTGRES_PASSWORD, Postgres, free_port};

use crate::carrier_servers::write_certificates;
use crate::harness::{Domain, Flow, Process, eventually, files_under, listening_address, numbered};
use crate::pads::{copy_files, first_slice};

/// Moves the domain, and starts a second server in the home `second`.
fn doubled(domain: &mut Domain) -> (Postgres, Process) {
    let database = Postgres::start(&domain.host);
    domain.authority = None;
    domain.authority = Some(domain.start("admin", &format!("serve --no-relay --store {}", database.url())));
    fs::create_dir(domain.path("second")).unwrap();
    fs::copy(domain.path("admin/store.key"), domain.path("second/store.key")).unwrap();
    let second = domain.start("second", &format!("serve --listen {}:0", domain.host));
    // A running relay hears of the second server only from the first, so that must not be stopped before then.
    if domain.relay.is_some() {
        let (home, address) = (sealbus_node::Home::new(domain.path("relay")), listening_address(&second));
        eventually(
            || "the relay to hear of the second server".into(),
            || home.lease().unwrap().is_some_and(|lease| lease.snapshot.config.authority.contains(&address)),
        );
    }
    (database, second)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn one_command_moves_a_domain_whole_and_the_database_holds_no_secret() {
    let mut domain = Domain::named("acme", "").with_publisher();
    let database = Postgres::start(&domain.host);
    domain.enrol("bob", "--role cardiologist");
    domain.admin("grant role:cardiologist subscribe s --fields n,diagnosis");
    domain.admin("invite carol --out carol.invite");
    domain.publish("alice", &numbered(0..5));
    let (moving, listings) =
        (format!("store move {}", database.url()), ["members --json", "grants --json", "streams --json"]);
    domain.run("admin", &moving, 1).says("already running");
    domain.authority = None;
    let before = listings.map(|listing| domain.admin(listing).stdout);
    let audited: i64 = rusqlite::Connection::open(domain.path("admin/authority.db"))
        .unwrap()
        .query_row("SELECT count(*) FROM changes", [], |row| row.get(0))
        .unwrap();

    let nobody = format!("postgres://sealbus:hunter2@{}:{}/postgres", domain.host, free_port(&domain.host));
    for (url, words) in [
        (nobody, "refused"),
        (database.url().replace(POSTGRES_PASSWORD, "hunter2"), "authentication failed"),
        ("mysql://a:hunter2@b/c".into(), "has the form"),
    ] {
        assert!(!domain.run("admin", &format!("store move {url}"), 4).says(words).stderr.contains("hunter2"));
    }
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_sealbus"));
    command.args(["--home", "admin", "store", "move", &database.bare_url()]).env("PGPASSWORD", POSTGRES_PASSWORD);
    domain.launch(&mut command, "move".into()).exits(0).says("moved the domain");
    domain.admin(&moving).says("the domain is at");
    assert_eq!(listings.map(|listing| domain.admin(listing).stdout), before);
    assert_eq!(database.sql("SELECT count(*) FROM sealbus_changes"), audited.to_string());
    assert!(files_under(&domain.path("admin")).iter().all(|file| !file.to_string_lossy().contains("authority.db")));

    domain.authority = Some(domain.start("admin", "serve"));
    domain.run("carol", "join carol.invite", 0);
    domain.publish("alice", &numbered(5..10));
    assert_eq!(domain.history("bob"), numbered(0..10));
    assert!(!domain.admin("status --json").stdout.contains(POSTGRES_PASSWORD));
    let dump = ["records", "changes", "presence", "servers"]
        .map(|table| database.sql(&format!("SELECT * FROM sealbus_{table}")))
        .concat();
    assert!(dump.len() > 2 * 5 * 16_384);
    for secret in [&first_slice(&domain, "alice")[..16], b"cardiologist", b"diagnosis", b"alice"] {
        assert!(!dump.contains(&hex::encode(secret)));
    }

    domain.run("other", "init clinic", 0);
    domain.run("other", &moving, 4).says("no key to");
    domain.run("other", "stream add s", 0);
    domain.run("empty", &format!("serve --store {} --listen {}:0", database.url(), domain.host), 2).says("store.key");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn killing_either_server_during_joins_rotations_and_pad_switches_leaves_every_member_working() {
    let mut domain = Domain::new("", &["bob"]);
    domain.admin("grant role:late subscribe s --history");
    let (_database, second) = doubled(&mut domain);
    let mut servers = [domain.authority.take(), Some(second)];
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let (standing, mut late) = (["alice", "bob", "relay"], Vec::new());
    for (round, (victim, home)) in (1..).zip([(0, "admin"), (1, "second"), (0, "admin")]) {
        let names: Vec<String> = (0..4).map(|number| format!("m{round}-{number}")).collect();
        domain.write("list", names.join("\n"));
        domain.run(home, &format!("invite --from list --out invites{round} --role late"), 0);
        let join = |name: &String| domain.spawn(name, &format!("join invites{round}/{name}.invite"));
        // A command runs in the server of its home, so these go to the one that will survive.
        let survivor = ["second", "admin"][victim];
        let (joins, rotation) = (names.iter().map(join).collect::<Vec<_>>(), domain.spawn(survivor, "rotate s"));
        let switches = standing.map(|node| domain.spawn(survivor, &format!("pad rekey {node} --deadline 10m")));
        // The kill comes once the work has begun, and before it has ended.
        eventually(
            || "a join to be answered".into(),
            || names.iter().any(|name| domain.path(name).join("identity").exists()),
        );
        servers[victim] = None;
        for (name, process) in names.iter().zip(joins) {
            match process.exit_code() {
                0 => {}
                4 => _ = join(name).exits(0),
                other => panic!("{name} exited with {other}"),
            }
        }
        switches.into_iter().chain([rotation]).for_each(|command| _ = command.exits(0));
        standing.iter().for_each(|node| domain.await_status("pads", node, "/generation", round));
        domain.run("second", "rotate s", 0);
        let newest = domain.admin("streams --json").json()[0]["views"][0]["key_version"].take();
        domain.await_status("processes", "alice", "/publishing/0/views/0/key_version", newest);
        subscriber.await_progress();
        names.iter().for_each(|name| _ = domain.run(name, "sub s --count 1", 0));
        late.extend(names);
        servers[victim] = Some(domain.start(home, "serve --no-relay"));
    }
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history(&late[0]) == numbered(0..total));
    assert_eq!(domain.admin("status --json").json()["alarms"], serde_json::json!([]));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_mesh_spans_two_servers_and_either_one_issues_its_keys() {
    let mut domain = crate::mesh::domain("--index n=int:0..1000000/62500");
    let (_database, second) = doubled(&mut domain);
    domain.admin("grant role:peer subscribe s");
    // Which server a member tries first follows from its random id.
    let mut homes = std::collections::BTreeMap::new();
    for name in (0..).map(|number| format!("m{number}")) {
        domain.enrol(&name, "--role peer");
        homes.insert(sealbus_node::Home::new(domain.path(&name)).identity().unwrap().authority[0].clone(), name);
        if homes.len() == 2 {
            break;
        }
    }
    let subscribers: Vec<Process> = homes.values().map(|home| domain.start(home, "sub s")).collect();
    let flow = Flow::at(200, &domain, "alice");
    subscribers.iter().for_each(Process::await_progress);
    domain.authority = None;
    domain.run("second", "rotate s", 0);
    domain.run(&homes[&listening_address(&second)], "sub s --count 1", 0);
    subscribers.iter().for_each(Process::await_progress);
    let total = flow.finish();
    subscribers.into_iter().for_each(|subscriber| subscriber.assert_got_all(total));
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn members_ride_out_a_frozen_server_and_a_crash_of_the_database() {
    let mut domain = Domain::new("", &["bob"]);
    let (database, second) = doubled(&mut domain);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let first = domain.authority.as_ref().unwrap();
    first.signal(Signal::STOP);
    domain.enrol("carol", "");
    domain.admin("grant carol subscribe s");
    assert_eq!(domain.run("bob", "status --json", 0).json()["authority_reached"], true);
    first.signal(Signal::CONT);
    // Until alice hears of the grant, carol is rightly told of a gap.
    eventually(|| "carol to read".into(), || domain.spawn("carol", "sub s --count 1").exit_code() == 0);

    database.halt();
    domain.run("admin", "rotate s", 4).says("cannot use the database");
    second.await_words("cannot use the database");
    subscriber.await_progress();
    write_certificates(&domain);
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| database.write(name, &fs::read(domain.path(name)).unwrap()));
    database.resume(&format!("-c ssl=on -c ssl_cert_file={} -c ssl_key_file={}", certificate.display(), key.display()));
    second.await_words("works again");
    domain.run("admin", &format!("store move {}?sslmode=require", database.bare_url()), 4).says("certificate");
    domain.admin(&format!("store move {}?sslrootcert=ca.pem", database.bare_url()));
    domain.admin("revoke carol");
    domain.run("carol", "sub s", 3);
    domain.await_status("processes", "alice", "/connected", true);

    let address = listening_address(&second);
    domain.run("admin", &format!("store forget {address}"), 2).says("is running");
    drop(second);
    eventually(
        || "it to count as stopped".into(),
        || domain.admin("status --json").json()["servers"][1]["running"] == false,
    );
    domain.admin(&format!("store forget {address}"));
    assert!(!domain.run("bob", "status", 0).stdout.contains(&address));
    subscriber.assert_got_all(flow.finish());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_server_in_the_same_home_or_in_a_copy_leaves_the_built_in_relay_to_the_first() {
    let mut domain = Domain::named("acme", "").with_publisher();
    let database = Postgres::start(&domain.host);
    domain.authority = None;
    domain.authority = Some(domain.start("admin", &format!("serve --store {}", database.url())));
    domain.publish("alice", &numbered(0..5));
    copy_files(&domain, "admin", "copy");
    let further = format!("serve --store {} --listen {}:0", database.url(), domain.host);
    let servers = ["admin", "copy"].map(|home| domain.start(home, &further));
    assert!(
        servers
            .iter()
            .all(|server| server.stderr().contains("stop with it: s") && !server.stderr().contains("and relay"))
    );
    domain.publish("alice", &numbered(5..10));
    assert_eq!([domain.history("admin"), domain.history("copy")], [numbered(0..10), numbered(0..10)]);
    assert_eq!(domain.admin("status --json").json()["servers"].as_array().unwrap().len(), 3);
}
