//! Commands that would discard stored events or weaken a stream.

use crate::brokers::SIMULATED;
use crate::carrier_servers::{JETSTREAM, Server};
use crate::harness::{Domain, Output, eventually, numbered};

/// Checks that the command is refused with these words, and leaves no trace in the audit log.
#[track_caller]
fn assert_refused(domain: &Domain, command: &str, words: &str) -> Output {
    let policy = || (domain.admin("export").stdout, domain.admin("audit log --stream s").stdout);
    let before = policy();
    let refusal = domain.run("admin", command, 2).says(words).says("--discard");
    assert_eq!(policy(), before);
    refusal
}

#[test]
fn shortening_retention_needs_discard_once_something_is_published() {
    let domain = Domain::new("--retain 30d", &["bob"]);
    assert!(!domain.admin("stream set s --retain 7d --retain-size 512MiB").stderr.contains("discard"));
    domain.publish("alice", &numbered(0..3));
    assert_refused(&domain, "stream set s --retain 1h", "the events of s that are older than 1h (it retained 7d)");
    assert_refused(&domain, "stream set s --retain-size 1MiB", "all but the newest 1MiB of s (it retained 512MiB)");
    assert_refused(&domain, "stream set s --retain 0", "all stored events of s");
    domain.admin("stream set s --retain 8d --retain-size 2GiB --lease 1h");
    assert_eq!(domain.history("bob"), numbered(0..3));

    domain.admin("stream set s --retain 0 --discard").says("discarding all stored events of s");
    domain.admin("stream set s --retain-size 1MiB");
}

#[test]
fn a_file_that_shortens_retention_needs_discard_and_a_dry_run_says_so() {
    let domain = Domain::new("--retain 7d", &["bob"]);
    domain.publish("alice", &numbered(0..3));
    domain.write("policy.toml", domain.admin("export").stdout.replace("\"7d\"", "\"2d\""));
    domain.admin("apply policy.toml --dry-run").says("older than 2d").says("needs --discard");
    assert_refused(&domain, "apply policy.toml", "older than 2d");
    domain.admin("apply policy.toml --discard").says("discarding the events of s that are older than 2d");
}

#[test]
fn events_published_while_the_authority_was_away_are_protected_too() {
    let mut domain = Domain::new("", &["bob"]);
    domain.run("alice", "status", 0);
    domain.authority = None;
    domain.publish("alice", &numbered(0..3));
    assert_refused(&domain, "stream set s --retain 0", "without the authority hearing of it");
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    assert_refused(&domain, "stream set s --retain 0", "without the authority hearing of it");
    assert_refused(&domain, "stream set s --mode broker", "does not move with it");
    assert_eq!(domain.history("bob"), numbered(0..3));

    domain.admin("stream add later");
    domain.admin("stream set later --retain 0");
}

#[test]
fn revoking_a_relay_needs_discard_only_if_it_holds_a_log() {
    let mut domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..3));
    domain.add_relays("spare west");
    domain.admin("revoke spare");
    domain.admin("attach alice --at west");
    assert_refused(&domain, "revoke relay", "the events of s that only relay holds");
    domain.admin("revoke alice");
    domain.admin("revoke relay --discard").says("discarding the events of s that only relay holds");
}

#[test]
fn leaving_or_revoking_a_broker_needs_discard() {
    let domain = Domain::serving("").with_broker("simulated", "").with_stream(SIMULATED, &["bob"]);
    domain.publish("alice", &numbered(0..3));
    domain.enrol("other", "--kind broker");
    assert_refused(&domain, "stream set s --broker other", "the events of s that only broker holds");
    assert_refused(&domain, "revoke broker", "the events of s that only broker holds");
    domain.admin("stream set s --broker broker");
    domain.admin("revoke other");
    assert_eq!(domain.history("bob"), numbered(0..3));
}

#[test]
fn ending_a_peering_needs_discard_if_the_peer_holds_a_log() {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("lab", "");
    acme.admin("grant lab@clinic publish s");
    clinic.write("in.jsonl", numbered(0..3));
    eventually(|| "the grant to arrive".into(), || clinic.spawn("lab", "pub s@acme in.jsonl").exit_code() == 0);
    assert_refused(&acme, "revoke clinic", "the events of s that only built-in@clinic holds");
    acme.admin("revoke clinic --discard").says("discarding");
}

#[test]
fn turning_off_the_built_in_relay_needs_discard_if_it_holds_a_log() {
    let mut domain = Domain::named("acme", "").with_publisher();
    domain.publish("alice", &numbered(0..3));
    domain.authority = None;
    assert_refused(&domain, "serve --no-relay", "the events of s that only built-in holds");
    domain.start("admin", "serve --no-relay --discard").terminate().says("discarding");
    domain.start("admin", "serve --no-relay");
}

#[test]
#[ignore = "needs nats-server"]
fn a_refused_change_does_not_reach_jetstream() {
    let (server, other) = (Server::nats(JETSTREAM), Server::nats(JETSTREAM));
    let domain = Domain::new(&format!("--via {} --retain-size 8MiB", server.url()), &["bob"]);
    domain.publish("alice", &numbered(0..2000));
    assert_refused(&domain, "stream set s --retain-size 1KiB", "all but the newest 1KiB");
    assert_refused(&domain, &format!("stream set s --via {}", other.url()), &format!("on {}", server.url()));
    assert!(domain.history("bob") == numbered(0..2000));
}

#[test]
fn only_stream_add_shows_defaults() {
    let domain = Domain::empty();
    let (add, set) = (domain.admin("stream add --help").stdout, domain.admin("stream set --help").stdout);
    let words = |help: &str| help.split_whitespace().collect::<Vec<_>>().join(" ");
    for default in ["relay", "24h", "0", "1", "off", "10m"] {
        assert!(words(&add).contains(&format!("[default: {default}]")), "{default} in {add}");
    }
    assert_eq!(set.matches("[default:").count(), 2, "only --home and --log-format have one in {set}");
    assert!(set.contains("How long the relay keeps events") && set.contains("--discard") && !add.contains("--discard"));
}
