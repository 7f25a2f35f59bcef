//! An authority that is brought back from a backup, or from a copy of its folder.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Domain, Flow, eventually, numbered};

impl Domain {
    pub(crate) fn back_up(&self) {
        self.admin("backup backup --new-key backup.key").says("backed up acme");
    }

    /// Kills the authority and deletes its home. It first waits until the relay has the current policy, and so the
    /// recovery copy that is sent before it.
    pub(crate) fn lose_authority(&mut self) {
        self.admin("rotate s");
        self.lose_authority_once_held("relay", 1);
    }

    fn lose_authority_once_held(&mut self, holder: &str, epochs: usize) {
        let files = || fs::read_dir(self.path(holder).join("keepsakes")).into_iter().flatten().flatten();
        let held = || files().filter(|file| file.path().extension().is_none()).count();
        eventually(|| "a recovery copy".into(), || held() == epochs);
        self.authority = None;
        fs::remove_dir_all(self.path("admin")).unwrap();
    }

    pub(crate) fn restore(&self) -> String {
        self.admin("restore backup --key backup.key").stdout
    }

    /// Waits until `recover` has heard from these nodes, and returns what it says.
    fn await_heard(&self, nodes: &[&str]) -> Value {
        let recovery = || self.admin("recover --json").json();
        let has = |recovery: &Value, node: &&str| {
            recovery["heard_from"].as_array().is_some_and(|all| all.contains(&(*node).into()))
        };
        eventually(|| recovery().to_string(), || nodes.iter().all(|node| has(&recovery(), node)));
        recovery()
    }

    /// Starts the restored authority, waits for a recovery copy, and confirms.
    pub(crate) fn recover(&mut self) {
        self.serve_again();
        self.await_copy();
        self.confirm();
    }

    fn await_copy(&self) {
        eventually(|| self.admin("recover").stdout, || self.admin("recover --json").json()["keys_as_of"].is_string());
    }

    fn confirm(&self) {
        assert_eq!(self.admin("recover --confirm --json").json()["confirmed"], true);
    }

    fn generation_of(&self, name: &str) -> u64 {
        self.status_of("pads", name)["generation"].as_u64().unwrap()
    }
}

#[test]
fn an_authority_restored_in_mid_stream_loses_nothing_and_revives_nobody() {
    let mut domain = Domain::new("", &["bob", "away", "eve"]);
    domain.admin("invite unused --out unused.invite");
    domain.admin("invite late --out late.invite");
    let (bob, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    domain.run("away", "sub s --durable place --from start --count 1", 0);
    domain.back_up();

    domain.admin("revoke eve");
    domain.admin("pad rekey bob");
    domain.admin("pad remodule relay chacha20-poly1305");
    domain.admin("stream add later");
    domain.admin("grant bob subscribe later --fields n");
    domain.admin("grant unused subscribe later");
    domain.admin("root rotate");
    domain.run("late", "join late.invite", 0);
    domain.await_status("pads", "bob", "/generation", 1);
    domain.await_status("pads", "relay", "/generation", 1);
    let retired_root = domain.admin("audit log").stdout.matches("the root is").count();
    bob.await_progress();
    domain.lose_authority();
    bob.await_progress();

    let told = domain.restore();
    assert!(
        ["alice, away, bob, eve, relay", "late, unused", "lacks"].iter().all(|words| told.contains(words)),
        "{told}"
    );
    domain.serve_again();
    domain.await_heard(&["alice", "bob", "relay"]);
    domain.await_copy();
    bob.await_progress();
    domain.confirm();
    bob.await_progress();
    assert!(domain.alarms().contains("invited and granted again: late"), "{}", domain.alarms());

    domain.run("eve", "sub s --from start --no-follow", 3).says("revoked");
    domain.run("unused", "join unused.invite", 3);
    assert_eq!(domain.admin("grants later --json").json()[0]["fields"], "n");
    assert!(domain.admin("grants later").stdout.contains("unused"));
    assert_eq!((domain.generation_of("alice"), domain.generation_of("bob")), (3, 4));
    assert_eq!(domain.status_of("pads", "relay")["module"], "chacha20-poly1305");
    assert_eq!(domain.admin("audit log").stdout.matches("the root is").count(), retired_root);
    domain.admin("audit who s --from 1h").says("a restore lost the entries");

    let total = flow.finish();
    bob.assert_got_all(total);
    assert!(domain.run("away", "sub s --durable place --no-follow", 0).stdout == numbered(1..total));
    assert!(domain.history("admin") == numbered(0..total));

    domain.run("late", "doctor", 3).says("new invite");
    domain.admin("invite late --out again.invite");
    domain.run("late", "join again.invite", 2).says("already belongs");
    domain.run("again", "join again.invite", 0);
    domain.enrol("newcomer", "");
}

#[test]
fn recovery_waits_for_the_operator_and_a_late_node_still_revokes() {
    let mut domain = Domain::new("", &["bob", "eve", "mallory"]);
    assert!(domain.admin("recover --confirm").stdout.contains("not in recovery"));
    domain.back_up();
    domain.admin("revoke eve");
    domain.admin("revoke mallory s");
    domain.lose_authority();
    domain.relay = None;
    domain.restore();
    domain.serve_again();
    for command in ["stream set s --lease 1h", "grant bob publish s", "invite new --out new.invite", "backup other"] {
        domain.run("admin", command, 2).says("recover --confirm");
    }
    domain.run("eve", "sub s --no-follow", 3).says("in recovery");
    let recovery = domain.await_heard(&["eve"]);
    assert!(
        recovery["access"].to_string().contains("mallory") && recovery["not_heard_from"].to_string().contains("relay")
    );
    domain.confirm();

    domain.relay = Some(domain.start("relay", "relay"));
    eventually(|| domain.alarms(), || domain.alarms().contains("after the confirmation"));
    ["eve", "mallory"].iter().for_each(|home| _ = domain.run(home, "sub s --no-follow", 3));
    domain.publish("alice", &numbered(0..2));
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn an_idle_publisher_brings_a_revocation_back_to_a_restored_or_copied_back_authority() {
    for is_restore in [true, false] {
        let mut domain = Domain::named("acme", "").with_publisher();
        domain.enrol("eve", "");
        domain.admin("grant eve subscribe s");
        assert_eq!(domain.admin("status --json").json()["has_backup_key"], false);
        domain.back_up();
        domain.run("eve", "status", 0);
        domain.authority.take().unwrap().terminate();
        domain.launch(Command::new("cp").args(["-a", "admin", "copy"]), "cp".into()).exits(0);
        domain.authority = Some(domain.start("admin", "serve"));
        domain.admin("revoke eve");
        domain.run("alice", "status", 0);
        domain.authority = None;
        fs::remove_dir_all(domain.path("admin")).unwrap();
        match is_restore {
            true => drop(domain.restore()),
            false => fs::rename(domain.path("copy"), domain.path("admin")).unwrap(),
        }
        domain.authority = Some(domain.start("admin", "serve"));
        domain.spawn("alice", "status").exit_code();
        let recovery = domain.await_heard(&["alice"]);
        assert_eq!(recovery["cause"], if is_restore { "restore" } else { "rollback" });
        assert!(
            !recovery["access"].to_string().contains("\"eve\"")
                && domain.alarms().contains("rolled-back") != is_restore
        );
        domain.confirm();
        domain.publish("alice", &numbered(0..1));
        domain.run("eve", "sub s --from start --no-follow", 3).says("revoked");
        assert_eq!(domain.history("admin"), numbered(0..1));
    }
}

#[test]
fn what_a_member_published_that_joined_after_the_backup_stays_readable() {
    let mut domain = Domain::new("", &["bob"]);
    domain.back_up();
    domain.enrol("late", "");
    domain.admin("grant late publish s");
    domain.publish("late", &numbered(0..2));
    domain.lose_authority();
    domain.restore();
    domain.run("admin", "recover --confirm", 2).says("relay may hold keys").says("--discard");
    domain.serve_again();
    domain.await_copy();
    assert_eq!(domain.admin("recover --json").json()["unknown"], serde_json::json!(["late"]));
    assert!(domain.run("bob", "doctor", 4).stdout.contains("read `sealbus recover`"));
    domain.confirm();
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn recover_lists_the_members_that_a_peer_has_granted_access() {
    let (mut domain, clinic) = (Domain::new("", &[]), Domain::named("clinic", "").with_publisher());
    domain.invite_peer(&clinic, "clinic", "");
    domain.enrol("al", "--role nurse");
    clinic.admin("grant role:nurse@acme subscribe s");
    domain.run("al", "sub s@clinic --no-follow", 0);
    domain.back_up();
    domain.lose_authority();
    domain.restore();
    let access = domain.admin("recover --json").json()["access"].clone();
    assert!(access.as_array().unwrap().iter().any(|row| row["member"] == "al" && row["stream"] == "s@clinic"));
}

#[test]
fn a_node_that_missed_two_recoveries_still_revokes_at_the_third() {
    let mut domain = Domain::new("", &["eve"]);
    domain.enrol("spare", "--kind relay");
    domain.back_up();
    domain.admin("revoke eve");
    domain.lose_authority();
    domain.relay = None;
    for epochs in [1, 2] {
        domain.restore();
        domain.serve_again();
        domain.confirm();
        let _spare = domain.start("spare", "relay --no-listen");
        assert!(domain.admin("grants").stdout.contains("eve"));
        domain.lose_authority_once_held("spare", epochs);
    }
    domain.relay = Some(domain.start("relay", "relay"));
    domain.restore();
    domain.recover();
    domain.run("eve", "sub s --no-follow", 3).says("revoked");
}

#[test]
fn restoring_the_wrong_backup_first_revives_nobody_and_loses_no_key() {
    let mut domain = Domain::new("", &["bob"]);
    domain.admin("backup stale --new-key stale.key");
    domain.admin("backup early --new-key backup.key");
    domain.enrol("eve", "--role readers");
    domain.admin("grant role:readers subscribe s");
    domain.admin("backup backup");
    domain.admin("revoke eve");
    domain.enrol("spare", "--kind relay");
    domain.admin("link add relay spare");
    domain.admin("stream add t --relay spare");
    domain.publish("alice", &numbered(0..2));
    domain.lose_authority();

    domain.admin("restore stale --key stale.key");
    domain.recover();
    assert!(domain.alarms().contains("are lost: t"), "{}", domain.alarms());
    assert_eq!(domain.admin("link list --json").json(), Value::Array(Vec::new()));
    domain.lose_authority_once_held("relay", 2);
    fs::remove_file(domain.path("relay/keepsakes/0")).unwrap();
    domain.restore();
    domain.recover();
    domain.run("eve", "sub s --no-follow", 3).says("revoked");
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn a_recovery_copy_that_could_not_be_saved_is_saved_with_its_next_part() {
    let mut domain = Domain::new("", &["bob", "eve"]);
    domain.write("names", Vec::from_iter((0..300).map(|n| format!("member-{n}"))).join("\n"));
    domain.admin("invite --from names --out invites --pad 4KiB");
    domain.relay = None;
    let folder = domain.path("relay/keepsakes");
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "").unwrap();
    let relay = domain.start("relay", "relay");
    eventually(|| relay.stderr(), || relay.stderr().contains("could not help its authority"));
    fs::remove_file(&folder).unwrap();
    domain.admin("revoke eve");
    eventually(|| "a recovery copy".into(), || folder.join("0").exists());
}

#[test]
fn a_later_backup_does_not_undo_what_was_done_after_an_earlier_ones_restore() {
    let mut domain = Domain::new("", &["bob"]);
    domain.admin("grant role:staff subscribe s");
    domain.admin("backup early --new-key backup.key");
    for name in ["eve", "fay"] {
        domain.enrol(name, "--role staff");
    }
    domain.admin("grant bob publish s");
    domain.admin("backup backup");
    domain.lose_authority();
    domain.relay = None;
    fs::remove_dir_all(domain.path("relay/keepsakes")).unwrap();
    domain.relay = Some(domain.start("relay", "relay"));
    domain.admin("restore early --key backup.key");
    domain.serve_again();
    domain.confirm();
    domain.admin("revoke bob");
    domain.admin("revoke role:staff");
    domain.lose_authority();
    domain.restore();
    domain.recover();
    ["bob", "eve", "fay"].iter().for_each(|home| _ = domain.run(home, "sub s --no-follow", 3));
}

#[test]
fn an_old_recovery_copy_neither_replaces_nor_weakens_a_later_root() {
    let mut domain = Domain::new("", &[]);
    domain.admin("backup early --new-key backup.key");
    domain.lose_authority();
    domain.relay = None;
    domain.admin("restore early --key backup.key");
    domain.serve_again();
    domain.confirm();
    domain.admin("root rotate --algorithm ml-dsa-65");
    domain.admin("backup backup");
    domain.lose_authority_once_held("relay", 1);

    domain.restore();
    domain.serve_again();
    let roots = |domain: &Domain| domain.admin("audit log").stdout.matches("the root is").count();
    let before = roots(&domain);
    domain.relay = Some(domain.start("relay", "relay"));
    domain.await_heard(&["relay"]);
    domain.confirm();
    assert_eq!(roots(&domain), before);
}

#[test]
fn members_hold_the_recovery_copy_where_the_only_relay_is_the_authoritys_own() {
    let mut domain = Domain::named("acme", "").with_publisher();
    for member in ["bob", "eve"] {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} subscribe s"));
    }
    domain.back_up();
    domain.admin("revoke eve");
    let (bob, mut alice) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    alice.feed(&numbered(0..3));
    bob.await_lines(3);
    eventually(|| "a recovery copy".into(), || domain.path("bob/keepsakes/0").exists());
    domain.authority = None;
    fs::remove_dir_all(domain.path("admin")).unwrap();

    domain.restore();
    domain.authority = Some(domain.start("admin", "serve"));
    domain.await_copy();
    domain.confirm();
    alice.feed(&numbered(3..6));
    alice.exits(0);
    bob.await_lines(6);
    assert_eq!(bob.stdout(), numbered(0..6));
    domain.run("eve", "sub s --no-follow", 3);
}

#[test]
fn a_peers_streams_and_readers_go_on_and_what_is_revoked_before_serving_stays_so() {
    let (mut domain, clinic) = (Domain::new("", &["bob"]), Domain::named("clinic", "").with_publisher());
    domain.invite_peer(&clinic, "clinic", "");
    clinic.enrol("nurse", "");
    clinic.admin("grant bob@acme subscribe s");
    domain.back_up();

    domain.admin("grant nurse@clinic subscribe s");
    domain.admin("grant bob subscribe s --fields n");
    clinic.admin("rotate s");
    let (nurse, bob) = (clinic.start("nurse", "sub s@acme"), domain.start("bob", "sub s@clinic"));
    let (out, back) = (Flow::at(100, &domain, "alice"), Flow::at(100, &clinic, "alice"));
    [&nurse, &bob].iter().for_each(|subscriber| subscriber.await_progress());
    domain.lose_authority();
    domain.restore();
    domain.admin("revoke bob s");
    domain.recover();

    [&nurse, &bob].iter().for_each(|subscriber| subscriber.await_progress());
    let total = out.finish();
    nurse.assert_got_all(total);
    bob.assert_got_all(back.finish());
    assert!(clinic.run("nurse", "sub s@acme --from start --no-follow", 0).stdout == numbered(0..total));
    domain.run("bob", "sub s --no-follow", 3);
}

#[test]
fn a_peering_that_was_ended_and_made_again_does_not_come_back_on_its_old_link() {
    let (mut domain, clinic) = (Domain::new("", &[]), Domain::named("clinic", ""));
    clinic.invite_peer(&domain, "acme", "");
    domain.back_up();
    domain.admin("revoke clinic");
    eventually(|| "the peer to hear".into(), || clinic.admin("peers --json").json()[0]["state"] == "ended");
    clinic.invite_peer(&domain, "acme", "");
    domain.admin("grant role:nurse@clinic subscribe s");
    domain.lose_authority();
    domain.restore();
    domain.recover();
    assert_eq!(domain.admin("peers --json").json()[0]["state"], "ended");
    assert!(!domain.admin("grants").stdout.contains("nurse") && domain.alarms().contains("granted again: clinic"));
}

#[test]
fn a_backup_is_sealed_and_nothing_is_overwritten() {
    let domain = Domain::new("", &["bob"]);
    domain.admin("grant bob subscribe s --where `diagnosis = 'secret'`");
    domain.run("admin", "backup backup", 2).says("--new-key");
    domain.run("admin", "backup no/such/folder --new-key backup.key", 2);
    assert!(!domain.path("backup").exists());
    domain.back_up();
    domain.run("admin", "backup backup", 2).says("ever overwritten");
    domain.run("admin", "backup other --new-key backup.key", 2).says("ever overwritten");
    assert_ne!(domain.admin("status --json").json()["backed_up"], Value::Null);
    domain.admin("rotate s");
    eventually(|| "a recovery copy".into(), || domain.path("relay/keepsakes/0").exists());
    for file in ["backup", "relay/keepsakes/0"] {
        assert!(!fs::read(domain.path(file)).unwrap().windows(9).any(|window| window == b"diagnosis"));
    }

    domain.admin("backup second --new-key second.key").says("need the earlier key");
    domain.run("new", "restore backup --key second.key", 2).says("does not open");
    domain.run("new", "restore backup.key --key backup", 2).says("must be a backup");
    let whole = fs::read(domain.path("backup")).unwrap();
    domain.write("cut", &whole[..whole.len() - 1]);
    domain.run("new", "restore cut --key backup.key", 2).says("damaged or incomplete");
    ["admin", "bob"]
        .iter()
        .for_each(|home| _ = domain.run(home, "restore backup --key backup.key", 2).says("never overwritten"));
    domain.run("new", "restore backup --key backup.key", 0);
    domain.run("new", "audit verify", 0);
}

#[test]
fn a_late_head_leaves_alone_a_peering_that_was_made_after_the_confirmation() {
    let (mut domain, clinic) = (Domain::new("", &[]), Domain::named("clinic", ""));
    domain.back_up();
    domain.invite_peer(&clinic, "clinic", "");
    domain.run("alice", "status", 0);
    domain.lose_authority();
    domain.relay = None;
    domain.restore();
    domain.serve_again();
    domain.confirm();
    clinic.admin("revoke acme");
    domain.invite_peer(&clinic, "clinic", "");
    domain.admin("grant role:nurse@clinic subscribe s");
    domain.run("alice", "status", 0);
    assert!(domain.admin("grants").stdout.contains("nurse"), "{}", domain.alarms());
}
