//! Lower rates, in subscriptions and in grants.

use std::time::Instant;

use serde_json::Value;

use crate::harness::{Domain, eventually};
use crate::real_data::data;

/// The times that the documented rule selects, `(t + P/2) mod S < P`. Times are scaled by both rates, which makes both
/// periods whole numbers.
fn selected(times: &[i64], declared: i128, wanted: i128) -> Vec<i64> {
    let (period, window) = (1_000_000_000 * wanted, 1_000_000_000 * declared);
    times
        .iter()
        .copied()
        .filter(|time| (i128::from(*time) * declared * wanted + period / 2) % window < period)
        .collect()
}

fn times_in(output: &str, field: &str) -> Vec<i64> {
    output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[field].as_i64().unwrap()).collect()
}

fn events_at(times: &[i64]) -> String {
    times.iter().map(|time| format!("{{\"t\":{time}}}\n")).collect()
}

/// Two seconds of ticks, each up to a millisecond early or late.
fn jittered(hertz: i64) -> Vec<i64> {
    (0..2 * hertz)
        .map(|tick| 1_700_000_000_000_000_000 + tick * 1_000_000_000 / hertz + (tick * 7919 % 2001 - 1000) * 1000)
        .collect()
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn a_real_file_reaches_three_rates_with_exactly_the_selected_ticks_and_bytes_in_step() {
    let mut domain = Domain::serving("");
    domain.add_relays("a m z120 z30 z10");
    domain.link("a-m m-z120 m-z30 m-z10");
    domain.admin("stream add s --rate 120");
    domain.enrol("alice", "--at a");
    domain.admin("grant alice publish s");
    domain.admin("grant role:reader subscribe s");
    let rates = [120, 30, 10];
    rates.iter().for_each(|rate| domain.enrol(&format!("at{rate}"), &format!("--role reader --at z{rate}")));
    let subscribers = rates.map(|rate| domain.start(&format!("at{rate}"), &format!("sub s --rate {rate}")));
    let mut all = Vec::new();
    for path in ["pmu/lbnl_B90_2017-11-05.csv", "pmu/lbnl_FL_2017-11-05.csv"].map(data) {
        let rows = csv::Reader::from_path(&path).unwrap().into_records();
        all.extend(rows.map(|row| row.unwrap()[0].parse::<i64>().unwrap()));
        domain.run("alice", &format!("pub s `{}` --time-field \"\" --realtime", path.display()), 0);
    }
    let expected = rates.map(|rate| selected(&all, 120, rate));
    assert_eq!(expected.each_ref().map(Vec::len), [273, 68, 23]);
    subscribers.iter().zip(&expected).for_each(|(subscriber, times)| subscriber.await_lines(times.len() as u64));
    let per_event =
        |index: usize| domain.bytes_on(&format!("m-z{}", rates[index])) as f64 / expected[index].len() as f64;
    // An event is over 800 bytes, so this waits for each relay's report of the last.
    eventually(|| domain.admin("link list --json").stdout, || (0..3).all(|index| per_event(index) > 1000.0));
    assert!(
        (1..3).all(|index| (0.95..1.15).contains(&(per_event(index) / per_event(0)))),
        "{:?}",
        [0, 1, 2].map(per_event)
    );
    assert!(domain.bytes_on("a-m") < domain.bytes_on("m-z120") * 11 / 10);
    for (subscriber, times) in subscribers.into_iter().zip(expected) {
        assert_eq!(times_in(&subscriber.terminate().stdout, ""), times);
    }
}

#[test]
fn fractional_ratios_and_jitter_work_and_two_streams_yield_the_same_instants() {
    let domain = Domain::new("--rate 120", &["bob"]);
    domain.admin("stream add t --rate 50");
    domain.admin("grant bob subscribe t");
    for (home, stream, hertz) in [("alice", "s", 120), ("admin", "t", 50)] {
        domain.write("in.jsonl", events_at(&jittered(hertz)));
        domain.run(home, &format!("pub {stream} in.jsonl --time-field t"), 0);
    }
    let read = |stream: &str, rate: &str| {
        times_in(&domain.run("bob", &format!("sub {stream} --rate {rate} --from start --no-follow"), 0).stdout, "t")
    };
    let in_milliseconds = |times: Vec<i64>, step: i64| {
        times.iter().map(|time| (time + step * 500_000) / (step * 1_000_000) * step).collect::<Vec<_>>()
    };
    assert_eq!(in_milliseconds(read("s", "10"), 5), in_milliseconds(read("t", "10"), 5));
    assert_eq!(
        [read("s", "10").len(), read("s", "50").len(), read("t", "30").len(), read("t", "0.5").len()],
        [20, 100, 60, 1]
    );
    assert_eq!(read("s", "30"), selected(&jittered(120), 120, 30));
}

#[test]
fn ticks_that_the_source_skips_repeats_or_takes_back_are_no_gap() {
    let domain = Domain::new("--rate 10", &["bob"]);
    let times = [0, 1, 2, 3, 6, 7, 10, 10, 11, 11, 12, 31, 32, 5, 6, 7, 8, 9, 10, 13]
        .map(|tick| 1_700_000_000_000_000_000 + tick * 100_000_000);
    domain.write("in.jsonl", events_at(&times));
    domain.run("alice", "pub s in.jsonl --time-field t", 0);
    assert_eq!(
        times_in(&domain.run("bob", "sub s --rate 2 --from start --no-follow", 0).stdout, "t"),
        selected(&times, 10, 2)
    );
}

#[test]
fn a_rate_in_a_grant_is_a_view_and_a_lower_one_can_be_asked_of_it() {
    let domain = Domain::new("", &[]);
    domain.enrol("bob", "");
    domain.run("admin", "grant bob subscribe s --rate 30", 2).says("sealbus stream set s --rate");
    domain.admin("stream set s --rate 120");
    domain.run("admin", "grant bob subscribe s --rate 240", 2).says("at most the stream's");
    domain.admin("grant bob subscribe s --rate 30");
    let times = jittered(120);
    domain.write("in.jsonl", events_at(&times));
    domain.run("alice", "pub s in.jsonl --time-field t", 0).says("60 to view 1");
    assert_eq!(times_in(&domain.history("bob"), "t"), selected(&times, 120, 30));
    assert_eq!(domain.admin("preview bob s in.jsonl --time-field t").stdout, domain.history("bob"));
    assert_eq!(
        times_in(&domain.run("bob", "sub s --rate 10 --from start --no-follow", 0).stdout, "t"),
        selected(&times, 120, 10)
    );
    domain.run("bob", "sub s --rate 60", 2).says("granted 30 Hz");
}

#[test]
fn realtime_paces_a_file_by_its_times_or_by_the_streams_rate() {
    let domain = Domain::new("", &["bob"]);
    domain.write("in.jsonl", events_at(&jittered(10)));
    domain.run("alice", "pub s in.jsonl --realtime", 2).says("--time-field");
    for flags in ["--time-field t", ""] {
        let began = Instant::now();
        domain.run("alice", &format!("pub s in.jsonl --realtime {flags}"), 0);
        assert!(began.elapsed().as_millis() >= 1890);
        domain.admin("stream set s --rate 10");
    }
    assert_eq!(domain.history("bob"), events_at(&jittered(10)).repeat(2));

    // At this rate the timer cannot wake for each tick, so only stamping the ticks themselves gives exactly a tenth.
    domain.admin("stream add fast --rate 5000");
    domain.write("many.jsonl", "{}\n".repeat(500));
    domain.admin("pub fast many.jsonl --realtime");
    assert_eq!(domain.admin("sub fast --from start --no-follow --rate 500").stdout.lines().count(), 50);
}
