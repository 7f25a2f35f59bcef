//! Durable subscribers that write to pipes and files, and publishers that resume.

use std::fs;
use std::io::{PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use sealbus_crypto::digest;

use crate::harness::{Domain, eventually, files_under, numbered};

/// A process that runs `sub s --durable d` in bob's home. Dropping it is `kill -9`.
struct PipedSubscriber(Child);

impl PipedSubscriber {
    fn start(domain: &Domain, flags: &str) -> (Self, PipeReader) {
        let (reader, writer) = std::io::pipe().unwrap();
        (Self::writing_to(writer.into(), domain, flags), reader)
    }

    fn writing_to(output: Stdio, domain: &Domain, flags: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sealbus"));
        command.env("SEALBUS_HOME", domain.path("bob")).args(["sub", "s", "--durable", "d", "--from", "start"]);
        Self(command.args(flags.split_whitespace()).stdout(output).stderr(Stdio::null()).spawn().unwrap())
    }

    fn terminate(&self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
    }

    fn exit_code(mut self) -> Option<i32> {
        eventually(|| "sub to exit".into(), || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for PipedSubscriber {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Reads exactly this text, and no byte more.
#[track_caller]
fn expect(reader: &mut impl Read, text: &str) {
    let mut read = vec![0; text.len()];
    reader.read_exact(&mut read).unwrap();
    assert!(read == text.as_bytes(), "other events came");
}

/// Reads the rest of `d`, and returns the number of its first event.
#[track_caller]
fn resumes_at(domain: &Domain, total: u64) -> u64 {
    let rest = domain.run("bob", "sub s --durable d --no-follow", 0).stdout;
    let first = total - rest.lines().count() as u64;
    assert!(rest == numbered(first..total), "the rest has a hole");
    first
}

fn published(total: u64) -> Domain {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..total));
    domain
}

#[test]
fn a_reader_that_goes_away_is_sent_again_what_it_had_not_read_whole() {
    for domain in [Domain::new("", &["bob"]), Domain::brokered("", &["bob"])] {
        domain.publish("alice", &numbered(0..100));
        for (round, flags) in (0..).zip(["", "--no-follow", "--count 50", "--idle 100ms"]) {
            let (subscriber, mut reader) = PipedSubscriber::start(&domain, flags);
            expect(&mut reader, &(numbered(3 * round..3 * round + 3) + "{\"n\""));
            drop(reader);
            assert_eq!(subscriber.exit_code(), Some(0), "{flags}");
        }
        assert_eq!(resumes_at(&domain, 100), 12);
    }
}

#[test]
fn a_reader_that_reads_everything_is_sent_nothing_twice() {
    let domain = published(20_000);
    let (subscriber, mut reader) = PipedSubscriber::start(&domain, "--count 19000");
    expect(&mut reader, &numbered(0..19_000));
    assert_eq!(subscriber.exit_code(), Some(0));
    assert_eq!(resumes_at(&domain, 20_000), 19_000);
}

#[test]
fn a_unix_socket_is_treated_like_a_pipe() {
    let domain = published(100);
    let start = |flags| {
        let (reader, writer) = UnixStream::pair().unwrap();
        (PipedSubscriber::writing_to(OwnedFd::from(writer).into(), &domain, flags), reader)
    };
    let (subscriber, mut reader) = start("--count 10");
    expect(&mut reader, &numbered(0..10));
    assert_eq!(subscriber.exit_code(), Some(0));
    let (subscriber, mut reader) = start("--no-follow");
    expect(&mut reader, &numbered(10..13));
    drop(reader);
    assert_eq!(subscriber.exit_code(), Some(0));
    assert!((10..=13).contains(&resumes_at(&domain, 100)));
}

#[test]
fn a_signal_ends_it_though_the_reader_is_stuck() {
    // The longer stream fills the pipe.
    for total in [100, 20_000] {
        let domain = published(total);
        let (subscriber, mut reader) = PipedSubscriber::start(&domain, "");
        expect(&mut reader, &numbered(0..5));
        subscriber.terminate();
        assert!(subscriber.exit_code().is_some());
        assert!(resumes_at(&domain, total) <= 5);
    }
}

#[test]
fn an_error_commits_no_unread_event() {
    let domain = published(100);
    domain.publish("alice", "{\"other\":1}\n");
    let (subscriber, mut reader) = PipedSubscriber::start(&domain, "--format csv");
    expect(&mut reader, "n\n0\n1\n");
    drop(reader);
    assert!(subscriber.exit_code().is_some());
    assert_eq!(domain.run("bob", "sub s --durable d --count 1", 0).stdout, numbered(2..3));
}

#[test]
fn the_position_follows_a_reader_that_never_empties_the_pipe() {
    let domain = published(50_000);
    let (subscriber, mut reader) = PipedSubscriber::start(&domain, "");
    let position = || {
        let files = files_under(&domain.path("bob/positions"));
        fs::read(files.iter().find(|file| file.extension().is_some_and(|kind| kind == "position")).unwrap()).unwrap()
    };
    expect(&mut reader, &numbered(0..1));
    for start in [1, 10_001, 20_001] {
        let earlier = position();
        expect(&mut reader, &numbered(start..start + 10_000));
        eventually(|| "a commit".into(), || position() != earlier);
    }
    drop(subscriber);
    assert!((1..=30_001).contains(&resumes_at(&domain, 50_000)));
}

/// Makes the peers `acme` and `clinic`, each with a stream `s`. The clinic's member `lab` may publish on both.
fn with_namesakes() -> (Domain, Domain) {
    let (acme, clinic) = (Domain::named("acme", ""), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("lab", "");
    for (domain, who) in [(&acme, "lab@clinic"), (&clinic, "lab")] {
        domain.admin("stream add s");
        domain.admin(&format!("grant {who} publish s"));
    }
    eventually(|| "the grant to arrive".into(), || clinic.spawn("lab", "pub s@acme").exit_code() == 0);
    clinic.write("in.jsonl", numbered(0..3));
    (acme, clinic)
}

/// Gives the record of `in.jsonl` on this stream the name that release 0.1.0 gave it. The content is the same.
fn store_as_first_release(clinic: &Domain, stream: &str) {
    let file = clinic.path("in.jsonl").canonicalize().unwrap();
    let record = |stream: &str| -> PathBuf {
        clinic.path(&format!("lab/resume/{:.32}", digest(&[stream.as_bytes(), b"\0", file.as_os_str().as_bytes()])))
    };
    fs::rename(record(stream), record("s")).unwrap();
}

#[test]
fn resuming_tells_domains_apart_and_knows_both_names_of_a_stream() {
    let (acme, clinic) = with_namesakes();
    clinic.run("lab", "pub s in.jsonl --resume", 0);
    clinic.run("lab", "pub s@acme in.jsonl --resume", 0).says("published 3 events");
    clinic.write("in.jsonl", numbered(0..5));
    for stream in ["s@clinic", "s@acme"] {
        clinic.run("lab", &format!("pub {stream} in.jsonl --resume"), 0).says("resuming after 3 events");
    }
    assert_eq!([acme.history("admin"), clinic.history("admin")], [numbered(0..5), numbered(0..5)]);
}

#[test]
fn progress_of_the_first_release_counts_only_for_its_own_stream() {
    for [own, other] in [["s@clinic", "s@acme"], ["s@acme", "s@clinic"]] {
        let (acme, clinic) = with_namesakes();
        clinic.run("lab", &format!("pub {own} in.jsonl"), 0);
        store_as_first_release(&clinic, own);
        clinic.write("in.jsonl", numbered(0..5));
        clinic.run("lab", &format!("pub {other} in.jsonl --resume"), 0).says("begins at the start");
        clinic.run("lab", &format!("pub {own} in.jsonl --resume"), 0).says("resuming after 3 events");
        assert_eq!([acme.history("admin"), clinic.history("admin")], [numbered(0..5), numbered(0..5)]);
    }
}

#[test]
fn progress_of_the_first_release_is_refused_where_its_stream_cannot_be_told() {
    let (_acme, clinic) = with_namesakes();
    clinic.run("lab", "pub s in.jsonl", 0);
    store_as_first_release(&clinic, "s@clinic");
    clinic.admin("revoke lab s");
    clinic.run("lab", "pub s@acme in.jsonl --resume", 2).says("leave out --resume");
    clinic.run("lab", "pub s@acme in.jsonl", 0).says("published 3 events");
}
