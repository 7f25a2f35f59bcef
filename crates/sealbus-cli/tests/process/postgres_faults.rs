//! PostgreSQL that freezes, fails over, holds locks, or is set up otherwise than by default.

use std::fs;

use sealbus_sim::servers::Postgres;

use crate::carrier_servers::{JETSTREAM, Server, Tenant, openssl, write_certificates};
use crate::harness::{Domain, Process, eventually, numbered};
use crate::monitoring::get;

/// A domain in the database at `url`, whose server has metrics.
fn served_from(mut domain: Domain, url: &str) -> Domain {
    domain.authority = None;
    domain.authority = Some(domain.start("admin", &format!("serve --no-relay --metrics 127.0.0.1:0 --store {url}")));
    domain
}

/// A session that has run these statements, and stays open.
fn session(domain: &Domain, database: &Postgres, statements: &str) -> Process {
    let mut psql = domain.launch(&mut database.psql(&database.url()), "psql".into());
    psql.feed(&format!("{statements}; SELECT 'done';\n"));
    psql.await_ending("done\n");
    psql
}

#[test]
#[ignore = "needs PostgreSQL"]
fn revocation_goes_on_at_the_standby_of_a_frozen_primary() {
    let domain = Domain::new("", &["bob", "eve"]);
    let primary = Postgres::start(&domain.host);
    let standby = primary.standby();
    let url = format!("{}?target_session_attrs=read-write&connect_timeout=3", primary.url_with(&standby));
    let domain = served_from(domain, &url);
    let (server, subscribers) =
        (domain.authority.as_ref().unwrap(), ["bob", "eve"].map(|home| domain.start(home, "sub s")));
    assert_eq!(get(server, "/readyz").0, 200);

    primary.signal("STOP");
    eventually(|| "it not to be ready".into(), || get(server, "/readyz").0 != 200);
    assert_eq!(get(server, "/readyz"), (503, "its database does not answer\n".into()));
    assert!(get(server, "/metrics").1.contains("sealbus_ready 0"));
    standby.promote();
    assert!(!domain.admin("revoke eve").stderr.contains("not running"));
    let [bob, eve] = subscribers;
    eve.exits_unprompted(3).says("revoked");
    eventually(|| "it to be ready".into(), || get(server, "/readyz").0 == 200);

    // The former primary knows nothing of the revocation, and still takes writes.
    primary.signal("CONT");
    assert_eq!(primary.sql("SHOW transaction_read_only"), "off");
    domain.run("admin", "grant eve subscribe s", 2);
    domain.publish("alice", &numbered(0..5));
    bob.assert_got_all(5);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_failover_that_loses_a_revocation_begins_a_recovery_though_no_node_heard_of_it() {
    for is_serving in [true, false] {
        let domain = Domain::new("", &["eve"]);
        let primary = Postgres::start(&domain.host);
        let standby = primary.standby();
        let mut domain = served_from(domain, &primary.url_with(&standby));
        primary.sql("ALTER SYSTEM RESET synchronous_standby_names");
        primary.sql("SELECT pg_reload_conf()");
        standby.halt();
        domain.authority.take_if(|_| !is_serving);
        domain.admin("revoke eve");
        // The answer shows that the server has read the revocation.
        domain.authority.iter().for_each(|server| assert_eq!(get(server, "/readyz").0, 200));
        primary.halt();
        if let Some(server) = &domain.authority {
            // The server must then go by what it remembers.
            eventually(|| "the server to miss its database".into(), || server.stderr().contains("cannot use"));
            fs::remove_file(domain.path("admin/store.head")).unwrap();
        }
        standby.resume("");
        standby.promote();
        if let Some(server) = &domain.authority {
            eventually(|| "the server to go on".into(), || server.stderr().contains("works again"));
        }
        domain.admin("rotate s").says("is in recovery");
        domain.admin("recover --confirm --discard");
        domain.run("admin", "grant eve subscribe s", 2).says("eve");
        assert!(!domain.admin("rotate s").stderr.contains("recovery"));
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_restore_in_the_same_home_keeps_a_revocation_that_no_node_heard_of() {
    let domain = Domain::new("", &["eve"]);
    let database = Postgres::start(&domain.host);
    let mut domain = served_from(domain, &database.url());
    domain.authority = None;
    domain.admin("backup first.backup --new-key backup.key");
    fs::write(domain.path("admin/store.head"), "damaged").unwrap();
    domain.admin("revoke eve").says("may not notice");
    fs::remove_file(domain.path("admin/store.key")).unwrap();
    domain.admin("restore first.backup --key backup.key");
    domain.admin("recover --confirm --discard");
    domain.run("admin", "grant eve subscribe s", 2).says("eve");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_that_is_promoted_during_the_search_is_found() {
    let domain = Domain::new("", &["eve"]);
    let primary = Postgres::start(&domain.host);
    let standby = primary.standby();
    let mut domain = served_from(domain, &format!("{}?connect_timeout=600", primary.url_with(&standby)));
    domain.authority = None;
    primary.signal("STOP");
    let revoking = domain.spawn("admin", "revoke eve");
    std::thread::sleep(std::time::Duration::from_secs(1));
    standby.promote();
    revoking.exits(0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_that_times_out_is_cancelled_and_says_so() {
    let domain = Domain::new("", &["bob"]);
    let database = Postgres::start(&domain.host);
    let mut domain = served_from(domain, &database.url());
    domain.authority = None;
    let holder = session(&domain, &database, "BEGIN; SELECT FROM sealbus_head FOR UPDATE");
    let refused = domain.run("admin", "revoke bob", 4);
    assert_eq!(database.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"), "0");
    refused.says("changed nothing");
    holder.exits(0);
    domain.admin("revoke bob");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_that_is_never_answered_has_an_unknown_outcome() {
    let domain = Domain::new("", &["bob"]);
    let database = Postgres::start(&domain.host);
    let mut domain = served_from(domain, &format!("{}?connect_timeout=2", database.url()));
    domain.authority = None;
    let _holder = session(&domain, &database, "BEGIN; SELECT FROM sealbus_head FOR UPDATE");
    let revoking = domain.spawn("admin", "revoke bob");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    eventually(|| "the commit to wait".into(), || database.sql(waiting) == "1");
    database.signal("STOP");
    revoking.exits(4).says("not known whether the change was made");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_waits_for_the_standby_whatever_the_default_and_says_if_that_is_gone() {
    let domain = Domain::new("", &["bob"]);
    let primary = Postgres::start(&domain.host);
    primary.sql("ALTER ROLE sealbus SET synchronous_commit = off");
    let standby = primary.standby();
    let mut domain = served_from(domain, &primary.url());
    domain.authority = None;
    standby.halt();
    domain.admin("revoke bob").says("its standby has not confirmed");
    assert_eq!(primary.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), "0");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_command_that_runs_in_the_server_is_told_that_the_standby_is_gone() {
    let mut domain = Domain::serving("");
    domain.enrol("bob", "");
    let primary = Postgres::start(&domain.host);
    let standby = primary.standby();
    domain = served_from(domain, &format!("{}?connect_timeout=2", primary.url()));
    standby.halt();
    domain.admin("revoke bob").says("its standby has not confirmed");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_serialization_failure_is_retried() {
    let domain = Domain::new("", &["bob"]);
    let database = Postgres::start(&domain.host);
    database.sql("ALTER ROLE sealbus SET default_transaction_isolation = serializable");
    let mut domain = served_from(domain, &database.url());
    domain.authority = None;
    let mut rival = session(&domain, &database, "BEGIN; UPDATE sealbus_head SET revision = revision");
    let revoking = domain.spawn("admin", "revoke bob");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    eventually(|| "the commit to wait".into(), || database.sql(waiting) == "1");
    rival.feed("COMMIT;\n");
    revoking.exits(0);
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn urls_that_psql_takes_work() {
    let domain = Domain::named("acme", "");
    let database = Postgres::start(&domain.host);
    let domain = served_from(domain, &database.url());
    write_certificates(&domain);
    // These are made as PostgreSQL's manual makes them: with only a common name, and the client's of version 1.
    let key = "-new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    openssl(&domain, &format!("req -x509 {key} -subj /CN={} -keyout own.key -out own.pem", domain.host));
    openssl(&domain, &format!("req -x509 {key} -subj /CN={} -keyout other.key -out other.pem", domain.host));
    let elsewhere = "-subj /CN=elsewhere -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
    openssl(&domain, &format!("req -x509 {key} {elsewhere} -keyout elsewhere.key -out elsewhere.pem"));
    openssl(&domain, &format!("req {key} -subj /CN=sealbus -keyout client.key -out client.csr"));
    openssl(&domain, "x509 -req -in client.csr -CA ca.pem -CAkey ca.key -out client.pem");
    let share = |name: &str| database.write(name, &fs::read(domain.path(name)).unwrap()).display().to_string();
    let [ca, own, other, client, client_key] =
        ["ca.pem", "own.pem", "other.pem", "client.pem", "client.key"].map(share);
    let spaced = database
        .write("our ca.pem", &fs::read(domain.path("ca.pem")).unwrap())
        .display()
        .to_string()
        .replace(' ', "%20");
    let rules = database.write("rules", b"hostssl all all 0.0.0.0/0 cert\n").display().to_string();
    let with_client = format!("sslmode=verify-ca&sslrootcert={ca}&sslcert={client}&sslkey={client_key}");
    let mut failures = Vec::new();
    for (certificate, more, queries) in [
        (
            "own",
            String::new(),
            vec![
                ("target_session_attrs=primary".to_owned(), true),
                (format!("sslmode=verify-full&sslrootcert={own}"), true),
                (format!("sslmode=verify-ca&sslrootcert={other}"), false),
            ],
        ),
        (
            "elsewhere",
            String::new(),
            vec![
                (format!("sslmode=verify-ca&sslrootcert={ca}"), true),
                (format!("sslmode=verify-ca&sslrootcert={spaced}"), true),
                (format!("sslmode=verify-full&sslrootcert={ca}"), false),
            ],
        ),
        (
            "elsewhere",
            format!("-c ssl_ca_file={ca} -c hba_file={rules}"),
            vec![(with_client, true), (format!("sslmode=verify-ca&sslrootcert={ca}"), false)],
        ),
    ] {
        database.halt();
        let [certificate, key] = ["pem", "key"].map(|kind| share(&format!("{certificate}.{kind}")));
        database.resume(&format!("-c ssl=on -c ssl_cert_file={certificate} -c ssl_key_file={key} {more}"));
        for (query, works) in queries {
            let url = format!("{}?{query}", database.url());
            assert_eq!(
                database.psql(&url).args(["-c", "SELECT"]).output().unwrap().status.success(),
                works,
                "psql: {query}"
            );
            failures.extend(
                ((domain.spawn("admin", &format!("store move {url}")).exit_code() == 0) != works).then_some(query),
            );
        }
    }
    assert_eq!(failures, [""; 0]);
}

#[test]
#[ignore = "needs PostgreSQL and nats-server"]
fn a_stream_that_the_database_refuses_leaves_no_log() {
    let (domain, server) = (Domain::new("", &[]), Server::nats(JETSTREAM));
    let database = Postgres::start(&domain.host);
    let domain = served_from(domain, &database.url());
    database.sql("ALTER TABLE sealbus_changes ADD CONSTRAINT closed CHECK (false) NOT VALID");
    domain.run("admin", &format!("stream add t --via {}", server.url()), 4).says("closed");
    assert_eq!(Tenant::of(&server).api("STREAM.NAMES", "")["total"], 0);
}
