//! Files that loggers, spreadsheets and record systems write.

use serde_json::{Value, json};

use crate::harness::{Domain, Output, numbered};

/// The text of the file in which `pub --skip-bad` set lines aside.
fn set_aside(domain: &Domain, output: &Output) -> String {
    let path = output.stderr.lines().find_map(|line| Some(line.split_once(" aside in ")?.1)).unwrap();
    std::fs::read_to_string(domain.path(path)).unwrap()
}

/// The time of each event that `bob` can read.
fn times(domain: &Domain) -> Vec<Value> {
    let events = domain.run("bob", "sub s --from start --no-follow --meta", 0).stdout;
    events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["time"].clone()).collect()
}

#[test]
fn each_entry_of_a_large_bundle_is_an_event_that_can_be_skipped_or_resumed() {
    let domain = Domain::new("", &["bob"]);
    let write = |bad: Option<usize>| {
        let resource = |n| if bad == Some(n) { json!("gone") } else { json!({ "n": n }) };
        let entries = (0..3000).map(|n| json!({ "fullUrl": "x".repeat(500), "resource": resource(n) }));
        domain.write("b.json", format!("{:#}", json!({ "entry": entries.collect::<Vec<_>>() })));
    };
    write(Some(2));
    domain.run("alice", "pub s b.json", 2).says("limit of 1 MiB").says("--each");
    domain
        .run("alice", "pub s b.json --each entry.resorce", 2)
        .says(r#"no field "resorce" among ["fullUrl", "resource"]"#);
    let stopped = domain.run("alice", "pub s b.json --each entry.resource", 2);
    stopped.says("b.json, line 17: an element at entry.resource is not an object").says("2 events published before");
    write(None);
    domain.run("alice", "pub s b.json --each entry.resource --resume", 0).says("resuming after 2 events");
    assert!(domain.history("bob") == numbered(0..3000));

    write(Some(2));
    let skipped = domain.run("alice", "pub s b.json --each entry.resource --skip-bad", 0).says("published 2999 events");
    assert_eq!(set_aside(&domain, &skipped), "{\"entry\":{\"resource\":\"gone\"}}\n");
}

#[test]
fn a_loggers_local_times_need_the_zone_that_their_column_names() {
    let domain = Domain::new("", &["bob"]);
    let table = "\u{feff}\"Plot Title: Loft\"\r\n\"#\",\"Date Time, GMT-05:00\",\"Temp, °F\"\r\n1,01/02/23 04:00:00 PM,61.5\r\n";
    domain.write("loft.csv", table);
    let publish = "pub s loft.csv --time-field `Date Time, GMT-05:00` --time-format mdy";
    domain.run("alice", &format!("{publish} --skip-bad"), 2).says("add --time-zone -05:00");
    domain.run("alice", &format!("{publish} --time-zone Mars/Olympus"), 2).says("not a time zone");
    for zone in ["-05:00", "America/New_York"] {
        domain.run("alice", &format!("{publish} --time-zone {zone}"), 0);
    }
    domain.write("plain.csv", "t,v\n2023-01-02 21:00,1\n");
    domain.run("alice", "pub s plain.csv --time-field t", 0).says("are read as UTC; --time-zone");
    assert_eq!(times(&domain), ["2023-01-02T21:00:00Z"; 3]);
}

#[test]
fn dates_that_are_not_iso_can_be_filtered_as_event_times() {
    let domain = Domain::new("", &[]);
    domain.write("f.csv", "day,n\n9/30/2023,0\n10/1/2023,1\n1/2/2024,2\n");
    let shown =
        domain.admin("preview a s f.csv --time-field day --time-format mdy --where `$time >= '2023-10-01'` --fields n");
    assert_eq!(shown.stdout, numbered(1..3));
}

#[test]
fn exports_are_previewed_and_published_with_the_values_that_they_hold() {
    let domain = Domain::new("", &["bob"]);
    let toa5 = "\"TOA5\",\"Weir\",\"CR300\",\"77\"\n\"TS\",\"N\",\"Level\",\"Flow\"\n\"TS\",\"RN\",\"m\",\"l/s\"\n\
                \"\",\"\",\"Avg\",\"Avg\"\n\"noon\",0,\"NAN\",1.5\n";
    let units = "flow;depth\nl/s;m\n3;4\n";
    let cases: [(&str, &[u8], &str, &str); 9] = [
        (
            "f.csv --text a --text b",
            b"a,b,c\n410.00,31E002,31E345\n",
            r#"{"a":"410.00","b":"31E002","c":"31E345"}"#,
            "",
        ),
        ("f.jsonl", b"{\"a\":NaN}\n{\"a\":-Infinity}\n", r#"{"a":null} {"a":null}"#, "line 1 is not quite JSON"),
        ("f.dat", toa5.as_bytes(), r#"{"TS":"noon","N":0,"Level":null,"Flow":1.5}"#, ""),
        ("f.csv --skip-rows 1", units.as_bytes(), r#"{"flow":3,"depth":4}"#, ""),
        ("f.csv", units.as_bytes(), r#"{"flow":"l/s","depth":"m"} {"flow":3,"depth":4}"#, "--skip-rows 1"),
        ("f.csv", b"sep=^\r\na^b^c\r\nx^1^y\r\n", r#"{"a":"x","b":1,"c":"y"}"#, ""),
        ("f.csv", b"a,b\nx,1\nTotal,1\n", r#"{"a":"x","b":1} {"a":"Total","b":1}"#, "line 3 looks like a total"),
        ("f.csv --encoding windows-1250", b"a,b\n\xa3\xf3d\x9f,1\n", r#"{"a":"Łódź","b":1}"#, ""),
        ("f.txt --each a", b"{\"a\":[{\"n\":1},{\"n\":2}]}", r#"{"n":1} {"n":2}"#, ""),
    ];
    for (arguments, content, events, warning) in cases {
        domain.write(arguments.split(' ').next().unwrap(), content);
        let previewed = domain.admin(&format!("preview bob s {arguments}"));
        let published = domain.run("alice", &format!("pub s {arguments}"), 0);
        let received = domain.run("bob", "sub s --from start --durable d --no-follow", 0).stdout;
        assert_eq!([&previewed.stdout, &received], [&(events.replace(' ', "\n") + "\n"); 2], "{arguments}");
        for output in [previewed, published] {
            assert_eq!(
                output.stderr.matches("warning:").count(),
                usize::from(!warning.is_empty()),
                "{}",
                output.stderr
            );
            output.says(warning);
        }
    }
}

#[test]
fn text_that_is_not_utf8_is_never_signed_until_its_encoding_is_named() {
    let domain = Domain::new("", &["bob"]);
    domain.write("f.csv", b"city,n\nOslo,1\n\xa3\xf3d\x9f,2\n");
    domain.run("alice", "pub s f.csv", 2).says("f.csv, line 3: it has bytes that are not UTF-8").says("--encoding");
    domain.run("alice", "pub s f.csv --encoding windows-1250 --resume", 0);
    assert_eq!(domain.history("bob"), "{\"city\":\"Oslo\",\"n\":1}\n{\"city\":\"Łódź\",\"n\":2}\n");
}

#[test]
fn rows_that_were_set_aside_read_the_same_with_the_same_options() {
    let domain = Domain::new("", &["bob"]);
    domain.write("f.csv", "sep=~\nn~unit\ncount~name\n0~x~oops\n1~x\n");
    let output = domain.run("alice", "pub s f.csv --skip-rows 1 --skip-bad", 0);
    domain.write("again.csv", set_aside(&domain, &output).replace("~oops", ""));
    for options in ["--skip-rows 1", ""] {
        assert_eq!(domain.admin(&format!("preview bob s again.csv {options}")).stdout, "{\"n\":0,\"unit\":\"x\"}\n");
    }
}
