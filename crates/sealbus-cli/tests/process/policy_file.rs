//! `export` and `apply`.

use crate::harness::{Domain, numbered};

fn with_every_kind_of_setting() -> Domain {
    let domain = Domain::new("--rate 30000/1001 --bandwidth 1234567bit --rotate-every 1h --stack pad:to=64", &["bob"]);
    for command in [
        "stream add a.b --retain 0 --overflow block",
        "stream add mesh --mode mesh --index site --index kv=-20..44/4 --routing multi-credential --events-per-capsule 9",
        "stream add brokered --mode broker --shape 1KiB@20Hz --share-per-event --danger-simulated",
        "grant role:x subscribe s --where `\"a b\" = 'it''s'` --topic p/+ --fields a,$time --pseudonym id --until 2200-01-01",
        "grant bob subscribe a.b --history",
        "grant bob subscribe mesh --where `site = 'north'`",
    ] {
        domain.admin(command);
    }
    domain
}

#[test]
fn an_export_makes_the_same_policy_elsewhere_and_changes_nothing_here() {
    let domain = with_every_kind_of_setting();
    let (exported, head) = (domain.admin("export").stdout, || domain.admin("audit log --stream s").stdout);
    domain.write("policy.toml", &exported);
    let before = head();
    assert_eq!(domain.admin("apply policy.toml").says("already as the file says").stdout, "");
    assert_eq!(head(), before);

    let other = Domain::empty();
    other.admin("init acme");
    ["alice", "bob"].iter().for_each(|name| _ = other.admin(&format!("invite {name} --out {name}.invite")));
    other.write("policy.toml", &exported);
    other.admin("apply policy.toml");
    assert_eq!(other.admin("export").stdout, exported);
}

#[test]
fn a_dry_run_shows_what_applying_then_does_to_a_running_stream() {
    let domain = Domain::new("--lease 2d", &["bob", "eve"]);
    let (bob, eve, before) =
        (domain.start("bob", "sub s"), domain.start("eve", "sub s"), domain.admin("export").stdout);
    let grant = |who, action| format!("[[grants]]\nwho = '{who}'\naction = '{action}'\nstream = 's'\n");
    let (streams, grants) = ("[streams.s]\nretain = '2d'\n", grant("alice", "publish") + &grant("bob", "subscribe"));
    let limited = grant("role:x", "subscribe") + "fields = ['a', 'b']";
    domain.write("policy.toml", format!("version = 1\ndomain = 'acme'\n{streams}{grants}{limited}"));
    let shown = domain.admin("apply policy.toml --dry-run").stdout;
    assert_eq!(
        shown,
        "~ stream s: lease = \"1d\" (was \"2d\"), retain = \"2d\" (was \"1d\")\n\
         - eve may subscribe on s: everything\n+ role:x may subscribe on s: fields a,b\n"
    );
    assert_eq!(domain.admin("export").stdout, before);
    assert_eq!(domain.admin("apply policy.toml").says("made 3 changes").stdout, shown);
    eve.exits_unprompted(3);
    domain.publish("alice", &numbered(0..2));
    bob.assert_got_all(2);
}

#[test]
fn a_faulty_file_changes_nothing() {
    let domain = Domain::new("--rate 10", &["bob"]);
    let before = domain.admin("export").stdout;
    let grant = "[[grants]]\nwho = 'bob'\naction = 'subscribe'\nstream = 's'\n";
    for (text, words) in [
        (String::new(), "missing field"),
        (before.replace("acme", "other"), "for the domain other"),
        (before.replace("version = 1", "version = 2"), "version 2"),
        (before.replace("lease =", "laese ="), "no key `laese`"),
        (before.replace("lease = \"1d\"", "lease = 5"), "`lease`: not a duration"),
        (before.replace("rate = \"10\"\n", ""), "cannot be taken away"),
        (before.replace("\"subscribe\"", "\"read\""), "`action` must be one of publish, subscribe"),
        (before.replace("alice", "nobody"), "no member"),
        (format!("{before}{grant}feilds = 'a'"), "no key `feilds`"),
        (format!("{before}{grant}rate = 'x'"), &format!("the grant at line {}", before.lines().count() + 1)),
        (format!("{before}{grant}fields = []"), "expected a field name"),
        (format!("{before}{grant}where = []"), "--where"),
        (format!("{before}{grant}until = '7d'"), "must be a time"),
    ] {
        domain.write("policy.toml", text);
        domain.run("admin", "apply policy.toml", 2).says(words);
    }
    assert_eq!(domain.admin("export").stdout, before);
}

#[test]
fn leaving_out_a_protection_is_refused_with_the_line_to_add() {
    let mut domain = with_every_kind_of_setting();
    domain.add_relays("east west");
    domain.admin("stream set s --retain 365d --copies 2 --lease 1h");
    domain.admin("stream set mesh --epoch 1m --routing-depth 2");
    let before = domain.admin("export").stdout;
    for (stream, line) in [
        ("s", "retain = \"365d\""),
        ("s", "copies = 2"),
        ("s", "stack = \"pad:to=64,aes-256-gcm,ed25519\""),
        ("s", "rotate-every = \"1h\""),
        ("s", "lease = \"1h\""),
        ("s", "bandwidth = \"1234567bit\""),
        ("a.b", "overflow = \"block\""),
        ("brokered", "shape = \"1KiB@20Hz\""),
        ("brokered", "share-per-event = true"),
        ("mesh", "epoch = \"1m\""),
        ("mesh", "routing-depth = 2"),
        ("mesh", "events-per-capsule = \"9\""),
    ] {
        assert!(before.contains(line), "{line} in {before}");
        domain.write("policy.toml", before.replace(line, "") + "[streams.new]\n");
        domain.run("admin", "apply policy.toml --discard", 2).says(&format!("the table of {stream}: {line}"));
    }
    assert_eq!(domain.admin("export").stdout, before);
}

#[test]
fn a_setting_can_be_weakened_by_naming_it_and_strengthened_by_leaving_it_out() {
    let domain = Domain::named("acme", "");
    domain.admin("stream add s --retain 1h --lease 7d --rotate-every 1h --stack aes-256-gcm,ed25519");
    domain.write("policy.toml", "version = 1\ndomain = 'acme'\n[streams.s]\nrotate-every = 0\n");
    domain.admin("apply policy.toml").says("made 1 change");
    let after = domain.admin("export").stdout;
    assert!(after.contains("lease = \"1d\"\nretain = \"1d\"") && !after.contains("rotate-every"), "{after}");
}
