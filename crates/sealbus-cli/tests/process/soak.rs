//! A stream under random `kill -9`, rotation and slow readers. `SEALBUS_SOAK=20m` makes it long, and then checks too
//! that memory and descriptors stay flat.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Domain, Flow, Process, numbered};

const DURABLE: &str = "sub s --from start --durable place";
const RESUMING: &str = "pub s file.jsonl --resume";
/// The number of the file's first event. It is high, to tell the file's events from the steady publisher's.
const FIRST_IN_FILE: u64 = 1 << 40;

/// A process's anonymous memory in KiB, and its open descriptors.
fn usage(process: &Process) -> [u64; 2] {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    let memory = memory.unwrap_or_else(|| panic!("{}", process.exit_report()));
    [memory, fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().count() as u64]
}

/// The numbers of the events in a subscriber's output. Half a line, which a killed one may leave, is skipped.
fn numbers(output: &str) -> impl Iterator<Item = u64> {
    output.lines().filter_map(|line| line.strip_prefix("{\"n\":")?.strip_suffix('}')?.parse().ok())
}

#[test]
fn nothing_acknowledged_is_lost_in_a_soak() {
    let asked = std::env::var("SEALBUS_SOAK").ok().map(|text| sealbus_model::parse_duration(&text).unwrap());
    let (length, mut rng) = (asked.unwrap_or(Duration::from_secs(12)), fastrand::Rng::with_seed(1));
    let mut domain = Domain::new("", &["steady", "slow", "killed"]);
    domain.enrol("dave", "");
    domain.admin("grant dave publish s");
    let [steady, slow] = ["steady", "slow"].map(|home| domain.start(home, "sub s"));
    let (mut file, mut end_of_file) = (File::create(domain.path("file.jsonl")).unwrap(), FIRST_IN_FILE);
    let (flow, mut killed, mut resuming) = (Flow::start(&domain, "alice"), domain.start("killed", DURABLE), None);
    let (mut outputs, mut done, mut usages) = (Vec::new(), BTreeMap::<&str, u32>::new(), Vec::new());
    let started = Instant::now();
    while started.elapsed() < length {
        // In the middle half no server is killed, so that growth would show.
        let spares_servers = (length / 4..length * 3 / 4).contains(&started.elapsed());
        let action = match rng.u8(..12) {
            0 | 1 if !spares_servers => {
                domain.relay = None;
                domain.relay = Some(domain.start("relay", "relay"));
                "kills of the relay"
            }
            2 if !spares_servers => {
                domain.authority = None;
                domain.authority = Some(domain.start("admin", "serve --no-relay"));
                "kills of the authority"
            }
            3 => {
                domain.admin("rotate s");
                "rotations"
            }
            4 | 5 => {
                outputs.push(killed.kill());
                killed = domain.spawn("killed", DURABLE);
                "kills of a durable subscriber"
            }
            6..9 => {
                drop(resuming.take());
                file.write_all(numbered(end_of_file..end_of_file + 2000).as_bytes()).unwrap();
                end_of_file += 2000;
                resuming = Some(domain.spawn("dave", RESUMING));
                thread::sleep(Duration::from_millis(rng.u64(..150)));
                resuming.take_if(|_| rng.bool());
                "runs of pub --resume, half of them killed"
            }
            choice => {
                slow.signal(if choice == 11 { Signal::CONT } else { Signal::STOP });
                "stops and starts of a slow reader"
            }
        };
        *done.entry(action).or_default() += 1;
        thread::sleep(Duration::from_millis(rng.u64(..if asked.is_some() { 2000 } else { 400 })));
        let servers = [&domain.authority, &domain.relay].map(|server| server.as_ref().unwrap());
        let sample = [servers[0], servers[1], &flow.publisher, &steady, &slow].map(usage);
        usages.extend(spares_servers.then_some(sample));
    }
    slow.signal(Signal::CONT);
    drop(resuming);
    outputs.push(killed.kill());
    domain.run("dave", RESUMING, 0);
    let owed: Vec<u64> = (0..flow.finish()).chain(FIRST_IN_FILE..end_of_file).collect();
    for subscriber in [steady, slow] {
        subscriber.await_lines(owed.len() as u64);
        let mut got: Vec<u64> = numbers(&subscriber.terminate().stdout).collect();
        got.sort_by_key(|number| *number >= FIRST_IN_FILE);
        assert!(got == owed, "events were lost, repeated or reordered");
    }
    outputs.push(domain.run("killed", &format!("{DURABLE} --no-follow"), 0).stdout);
    let got: BTreeSet<u64> = outputs.iter().flat_map(|output| numbers(output)).collect();
    assert!(got.iter().eq(&owed), "the durable subscriber lost events");
    println!("{} events, under {done:?}", owed.len());
    if asked.is_some() {
        assert_flat(&usages);
    }
}

/// Checks that no process has grown: the median of the last third of the samples is near that of the first.
fn assert_flat(usages: &[[[u64; 2]; 5]]) {
    let thirds = [&usages[..usages.len() / 3], &usages[usages.len() * 2 / 3..]];
    let mut grown = Vec::new();
    for (process, name) in ["authority", "relay", "publisher", "subscriber", "slow subscriber"].iter().enumerate() {
        for (measure, (unit, slack)) in [("KiB", 1024), ("descriptors", 2)].into_iter().enumerate() {
            let [early, late] = thirds.map(|third| {
                let mut values: Vec<u64> = third.iter().map(|sample| sample[process][measure]).collect();
                *values.select_nth_unstable(third.len() / 2).1
            });
            println!("{name}: {early} {unit}, then {late}");
            grown.extend((late > early + early / 10 + slack).then_some((name, unit)));
        }
    }
    assert!(grown.is_empty(), "{grown:?}");
}
