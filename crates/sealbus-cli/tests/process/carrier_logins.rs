//! Who logs in to a carrier with what, and what that lets them do.

use std::process::Command;

use sealbus_sim::servers::free_port;

use crate::carrier_servers::{JETSTREAM, Server, Tenant, is_nats_recent, write_certificates};
use crate::carriers::domain;
use crate::harness::{Domain, eventually, files_under, numbered};

const SETUP_PASSWORD: &str = "only-the-authority-has-this";

/// Starts a server afresh with the user `setup`, and with these others and their permissions.
fn with_users(mut server: Server, users: &[(&str, &str)]) -> Server {
    let user = |(name, permissions): &(&str, &str)| format!("{{ user: {name}, password: {name}\n{permissions} }}\n");
    let users: String = users.iter().map(user).collect();
    server.folder.write(
        "users.conf",
        format!("authorization {{ users: [{{ user: setup, password: {SETUP_PASSWORD} }}\n{users}] }}"),
    );
    server.process = None;
    server.started()
}

fn write_login(domain: &Domain, user: &str, password: &str) {
    domain.write(&format!("{user}.toml"), format!("user = '{user}'\npassword = '{password}'\n"));
}

#[test]
#[ignore = "needs nats-server"]
fn credentials_that_can_delete_the_log_are_not_handed_to_members() {
    let server = with_users(Server::configured(true, |_| format!("{JETSTREAM}\ninclude users.conf")), &[]);
    let domain = Domain::serving("");
    write_login(&domain, "setup", SETUP_PASSWORD);
    let add = format!("stream add s --via {} --via-credentials setup.toml", server.url());
    domain.run("admin", &add, 2).says("--via-setup-credentials");
    domain.admin(&format!("{add} --danger-share-setup"));
    domain.publish("admin", &numbered(0..5));
    // Finding out what they may do must itself delete nothing.
    domain.admin("stream set s --retain 2d").says("could delete the stream's log");
    assert_eq!(domain.history("admin"), numbered(0..5));
}

#[test]
#[ignore = "needs nats-server"]
fn the_printed_permissions_are_enough_for_members_and_open_only_their_stream() {
    for (settings, flags) in [(JETSTREAM, ""), ("jetstream { store_dir: store, domain: hub }", "--via-domain hub")] {
        let server = with_users(Server::configured(true, |_| format!("{settings}\ninclude users.conf")), &[]);
        let mut domain = Domain::serving("");
        write_login(&domain, "setup", SETUP_PASSWORD);
        let [own, other] = ["s", "t"].map(|name| {
            let add = format!("stream add {name} --via {} {flags} --via-setup-credentials setup.toml", server.url());
            domain.admin(&add).says(&format!("stream permissions {name}"));
            write_login(&domain, name, name);
            domain.admin(&format!("stream permissions {name}")).stdout
        });
        let lacking: String =
            own.lines().filter(|line| !line.contains("MSG.NEXT")).map(|line| format!("{line}\n")).collect();
        let server = with_users(server, &[("s", &own), ("t", &other), ("lacking", &lacking)]);
        write_login(&domain, "lacking", "lacking");
        domain.run("admin", "stream set s --via-credentials lacking.toml", 4).says("MSG.NEXT");
        domain.run("admin", "stream set s --via-credentials t.toml", 4).says("iolation");
        domain.admin("stream set s --via-credentials s.toml");

        for (member, action) in [("alice", "publish"), ("bob", "subscribe")] {
            domain.enrol(member, "");
            domain.admin(&format!("grant {member} {action} s"));
        }
        let subscriber = domain.start("bob", "sub s --durable d");
        domain.publish("alice", &numbered(0..5));
        subscriber.assert_got_all(5);
        domain.admin("grant bob subscribe s --fields n --replace");
        domain.authority = None;
        domain.publish("alice", "{\"n\":5,\"hidden\":1}\n");
        domain.serve_again();
        assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 0).stdout, numbered(5..6));
        let has_password = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(SETUP_PASSWORD);
        assert!(!["alice", "bob"].iter().flat_map(|home| files_under(&domain.path(home))).any(has_password));

        let id =
            |permissions: &str| permissions.split_once("sealbus.").unwrap().1.split_once('.').unwrap().0.to_owned();
        let (own, other) = (id(&own), id(&other));
        let mut denied =
            vec![format!("sealbus.{other}.log.0.a.b"), format!("sealbus.{own}.policy.a"), format!("_INBOX.{own}.a")];
        denied.extend(
            ["UPDATE", "PURGE", "DELETE", "MSG.DELETE"].map(|action| format!("$JS.API.STREAM.{action}.sealbus-{own}")),
        );
        denied.extend(
            ["STREAM.INFO", "STREAM.MSG.GET", "CONSUMER.CREATE"]
                .map(|action| format!("$JS.API.{action}.sealbus-{other}")),
        );
        let assert_denied = |member: Tenant<'_>, subject: &str| {
            let is_denial =
                |(topic, text): &(String, Vec<u8>)| topic == "-ERR" && String::from_utf8_lossy(text).contains(subject);
            eventually(|| format!("{subject} to be denied"), || member.received().iter().any(is_denial));
        };
        for subject in denied {
            let member = Tenant::as_user(&server, "s", &format!("_INBOX.{own}.a"));
            member.send(&subject, b"");
            assert_denied(member, &subject);
        }
        for subject in [format!("sealbus.{other}.>"), format!("_INBOX.{other}.>"), "_INBOX.>".into()] {
            assert_denied(Tenant::as_user(&server, "s", &subject), &subject);
        }
        domain.admin("stream remove s --discard");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_bare_nkey_seed_logs_in() {
    let server = Server::nats(&format!("authorization {{ users: [{{ nkey: {NKEY} }}] }}"));
    server.folder.write("user.nk", format!("{NKEY_SEED}\r\n"));
    let flags =
        format!("--via {} --retain 0 --via-credentials {}", server.url(), server.folder.path("user.nk").display());
    let domain = domain(&flags, &["bob"]);
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..3));
    subscriber.assert_got_all(3);
}

/// A NATS user's key, and its seed of 32 zero bytes.
const NKEY: &str = "UA5WUJ54Z23KILLCUOUNAKTPBVZWKMQVO4O6EQ5GHLAERIMLLHNCTYM5";
const NKEY_SEED: &str = "SUAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAEQ";

#[test]
#[ignore = "needs nats-server, openssl and socat"]
fn a_server_that_wants_tls_before_its_greeting_is_used() {
    let server = Server::configured(true, |folder| {
        write_certificates(folder);
        let tls = "tls { cert_file: cert.pem, key_file: key.pem, handshake_first: true }";
        format!("{JETSTREAM}\n{}", if is_nats_recent() { tls } else { "" })
    });
    let (server, mut proxy) = (server.started(), None);
    let mut address = server.address.clone();
    // A proxy that ends TLS looks the same to a client.
    if !is_nats_recent() {
        let (host, port) = (&server.folder.host, free_port(&server.folder.host));
        let listen = format!("OPENSSL-LISTEN:{port},bind={host},fork,verify=0,cert=cert.pem,key=key.pem");
        let mut socat = Command::new("socat");
        socat.args(["-d", "-d", &listen, &format!("TCP:{address}")]);
        proxy.insert(server.folder.launch(&mut socat, "socat".into())).await_words("listening on");
        address = format!("{host}:{port}");
    }
    server.folder.write("ca.toml", "ca = 'ca.pem'");
    let domain = domain(
        &format!("--via tls://{address} --via-credentials {}", server.folder.path("ca.toml").display()),
        &["bob"],
    );
    domain.publish("alice", &numbered(0..3));
    assert_eq!(domain.history("bob"), numbered(0..3));
    domain.run("admin", &format!("stream add t --via tls://{address}"), 4).says("UnknownIssuer");
}

#[test]
fn a_password_is_not_sent_beyond_loopback_without_tls() {
    let domain = Domain::serving("");
    write_login(&domain, "acme", "hunter2");
    for command in [
        "stream add s --via nats://carrier.invalid --via-credentials acme.toml",
        "stream add s --via mqtt://carrier.invalid --retain 0 --via-setup-credentials acme.toml",
        "store move postgres://acme:hunter2@database.invalid/d?sslmode=disable",
        "gateway mqtt s --listen 0.0.0.0:0 --users users.toml",
    ] {
        assert!(!domain.run("admin", command, 2).says("--danger-plaintext").stderr.contains("hunter2"));
    }
}
