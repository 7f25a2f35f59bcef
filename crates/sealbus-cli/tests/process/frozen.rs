//! What earlier releases stored, as `../frozen/freeze` made it, and what later ones might.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::harness::{Domain, eventually, files_under, numbered};

fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen")).unwrap();
    let releases: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

fn thaw(release: &Path) -> Domain {
    let domain = Domain::empty();
    for file in files_under(release) {
        let copy = domain.path(file.strip_prefix(release).unwrap().to_str().unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, &copy).unwrap();
        fs::set_permissions(copy, fs::Permissions::from_mode(0o600)).unwrap();
    }
    domain
}

/// These checks share one test because the frozen homes all name the same port.
#[test]
fn frozen_homes_stores_logs_and_invites_work_and_later_formats_are_left_alone() {
    for release in releases() {
        works(thaw(&release));
        is_restored(thaw(&release));
        for (file, home, command) in [
            ("bob/identity", "bob", "sub s"),
            ("bob/pad", "bob", "sub s"),
            ("bob/lease", "bob", "sub s"),
            (".position", "bob", "sub s --durable place"),
            ("authority.db", "admin", "grants"),
            ("authority.db", "admin", "serve"),
        ] {
            let domain = thaw(&release);
            let _server = (home != "admin").then(|| domain.start("admin", "serve"));
            let path = make_later(&domain, file);
            let before = fs::read(&path).unwrap();
            domain.run(home, command, 1).says("a later release of Sealbus");
            assert!(fs::read(&path).unwrap() == before, "{file}");
        }
        let domain = thaw(&release);
        let folder = make_later(&domain, "checkpoint").parent().unwrap().to_owned();
        let contents =
            || BTreeMap::from_iter(files_under(&folder).into_iter().map(|at| (at.clone(), fs::read(at).unwrap())));
        let (before, server) = (contents(), domain.start("admin", "serve"));
        server.await_words("release of Sealbus");
        server.terminate();
        assert!(contents() == before);

        // A segment's own version cannot be told from damage, which must not stop its stream.
        let domain = thaw(&release);
        make_later(&domain, ".log");
        works(domain);
    }
}

#[test]
fn grants_and_events_that_only_the_first_format_allowed_still_open() {
    let domain = thaw(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen-grants/0.1.0"));
    let _server = domain.start("admin", "serve");
    let whole = "{\"device\":\"m7\",\"patient\":\"ada\"}\n{\"device\":[\"m9\",\"m7\"],\"patient\":\"bo\"}\n";
    let pseudonymous = fs::read_to_string(domain.path("study.jsonl")).unwrap();
    assert_eq!((domain.history("admin"), domain.history("study")), (whole.into(), pseudonymous.clone()));
    assert!(domain.admin("grants").stdout.contains("tag = 12E345"));
    assert_eq!(domain.status_of("streams", "s")["stack"], "pad,aes-256-gcm,ed25519");

    // From here on the new rules hold, and the pseudonyms are the same.
    domain.write("again.jsonl", whole);
    domain.run("meter", "pub s again.jsonl", 3).says("line 2");
    domain.publish("meter", "{\"device\":\"m7\",\"Patient\":\"cy\"}\n");
    assert_eq!(domain.history("study"), format!("{pseudonymous}{}\n", pseudonymous.lines().next().unwrap()));
    domain.admin("audit verify");
}

fn works(domain: Domain) {
    let _server = domain.start("admin", "serve");
    let whole: String = (0..4).map(|number| format!("{{\"n\":{number},\"hidden\":true}}\n")).collect();
    assert_eq!((domain.history("admin"), domain.history("bob")), (whole, numbered(1..4)));
    domain.publish("alice", &numbered(4..5));
    assert_eq!(domain.run("bob", "sub s --durable place --no-follow", 0).stdout, numbered(2..5));
    domain.run("carol", "join carol.invite", 0);
    domain.admin("grant carol subscribe s");
    domain.publish("alice", &numbered(5..6));
    assert_eq!(domain.history("carol"), numbered(5..6));

    domain.admin("member set carol --operator yes");
    domain.run("carol", "invite bob --node --out spare.invite", 0);
    domain.run("spare", "join spare.invite", 0);
    domain.publish("alice", &numbered(6..7));
    assert_eq!(domain.history("spare"), numbered(6..7));
    domain.run("carol", "audit verify", 0);
    let log = domain.run("carol", "audit log --json", 0).stdout;
    let makers = Vec::from_iter(log.lines().map(|line| line.contains("\"by\":")));
    assert!(!makers[0] && makers.is_sorted() && log.contains("\"by\":\"carol@frozen\""), "{log}");
}

fn is_restored(domain: Domain) {
    fs::remove_file(domain.path("admin/authority.db")).unwrap();
    domain.admin("restore frozen.backup --key backup.key");
    let _server = domain.start("admin", "serve");
    let holder = domain.spawn("bob", "sub s");
    eventually(|| "the recovery copy".into(), || domain.admin("audit log").stdout.contains("dave@frozen was revoked"));
    drop(holder);
    domain.admin("recover --confirm");
    assert_eq!(domain.history("bob"), numbered(1..4));
    domain.admin("audit verify");

    make_later(&domain, "frozen.backup");
    domain.run("new", "restore frozen.backup --key backup.key", 2).says("a later release of Sealbus");
}

/// Raises the format version of the one file whose path has this ending.
fn make_later(domain: &Domain, ending: &str) -> PathBuf {
    let path = files_under(&domain.path("")).into_iter().find(|path| path.to_str().unwrap().ends_with(ending)).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let last_byte_of_version = match &bytes[..7] {
        b"SQLite " => 63,
        b"SBUSlog" => 7,
        _ => 9,
    };
    bytes[last_byte_of_version] = 99;
    if let Some((record, checksum)) = bytes.split_last_chunk_mut().filter(|_| last_byte_of_version == 9) {
        *checksum = crc32fast::hash(record).to_be_bytes();
    }
    fs::write(&path, bytes).unwrap();
    path
}
