//! The delimiters, encodings, layouts and notations in which people and their programs save files.

use std::io::{self, Cursor, Read};

use sealbus_formats::{
    ColumnWarning, Decimal, EventReader, InputFault, InputFormat, InputWarning, ReadError, ReadOptions, TimeFault,
    TimeFormat,
};

const TABLE: &str = "site,temp,note\nZürich,1.50,a b\nb,,€\n";
const EVENTS: [&str; 2] = [r#"{"site":"Zürich","temp":1.50,"note":"a b"}"#, r#"{"site":"b","temp":null,"note":"€"}"#];

/// A pipe that brings one byte at a time.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(buffer)
    }
}

/// Each event's content or time, or the error in its place; and the warnings. How the bytes arrive must not matter.
pub(crate) fn read(input: impl Into<Vec<u8>>, options: ReadOptions) -> (Vec<String>, String) {
    let input = Cursor::new(input.into());
    let [whole, trickled] = [Box::new(input.clone()) as Box<dyn Read + Send>, Box::new(Trickle(input))].map(|input| {
        let mut reader = EventReader::new(input, options.clone()).unwrap();
        let items = reader.by_ref().map(|item| match item {
            Ok(event) => event.time().map_or(String::from_utf8_lossy(event.content()).into(), |time| time.to_string()),
            Err(error) => error.to_string(),
        });
        (items.collect(), reader.take_warnings().iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
    });
    assert_eq!(whole, trickled);
    whole
}

/// The fault of the whole input, or else of each bad record; and the warnings.
pub(crate) fn diagnose(input: impl Into<Vec<u8>>, options: ReadOptions) -> (Vec<InputFault>, Vec<InputWarning>) {
    match EventReader::new(Cursor::new(input.into()), options) {
        Ok(mut reader) => (reader.by_ref().filter_map(Result::err).map(fault_of).collect(), reader.take_warnings()),
        Err(error) => (vec![fault_of(error)], Vec::new()),
    }
}

pub(crate) fn fault_of(error: ReadError) -> InputFault {
    match error {
        ReadError::Bad(bad) => *bad.cause,
        ReadError::Unusable(fault) => fault,
        other => panic!("{other}"),
    }
}

/// Why the input cannot be read at all.
pub(crate) fn refusal(input: impl Into<Vec<u8>>, options: ReadOptions) -> String {
    EventReader::new(Cursor::new(input.into()), options).err().unwrap().to_string()
}

pub(crate) fn csv() -> ReadOptions {
    ReadOptions { format: Some(InputFormat::Csv), ..ReadOptions::default() }
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

fn in_every_encoding_and_line_end(text: &str) -> impl Iterator<Item = Vec<u8>> {
    [text.into(), text.trim_end().into(), text.replace('\n', "\r\n"), text.replace('\n', "\r")].into_iter().flat_map(
        |text: String| {
            let marked = format!("\u{feff}{text}");
            [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), text.into_bytes(), marked.into_bytes()]
        },
    )
}

#[test]
fn one_table_reads_the_same_however_it_was_saved() {
    let layouts = [
        TABLE.into(),
        TABLE.replace(',', ";"),
        TABLE.replace(',', ";").replace('.', ","),
        TABLE.replace(',', "\t"),
        TABLE.replace(',', "|"),
        TABLE.replace('\n', "\n\n,,\n"),
        TABLE.replace('\n', ",\n"),
        TABLE.replace(',', " , "),
        TABLE.replace("a b", " \"a b\" ").replace("1.50", "\"1.50\""),
        TABLE.replace("\nb", "\nsite,temp,note\nb"),
        format!("sep=;\n{}", TABLE.replace(',', ";")),
        format!("Report\n{TABLE}"),
        format!("Report\n{}", TABLE.replace(',', ";").replace('.', ",")),
        format!("Report\n\n{}", TABLE.replace(',', "\t")),
        format!("\nWeather report\nAll sites\n\n{TABLE}"),
        format!("Weather report,,\n,,\n{TABLE}"),
        format!("Weather, by site\n\n{}", TABLE.replace(',', ";")),
        format!("Station:,Oslo\nYear:,2024\n{TABLE}"),
        format!("# Exported, by night, by a script\n{TABLE}"),
    ];
    for layout in layouts {
        for input in in_every_encoding_and_line_end(&layout) {
            assert_eq!(read(input.clone(), csv()).0, EVENTS, "{layout:?} as {input:?}");
        }
    }
}

#[test]
fn json_reads_the_same_however_it_was_laid_out() {
    let pretty =
        EVENTS.map(|event| event.replace('{', "{\n  ").replace(',', ",\n  ").replace(':', ": ").replace('}', "\n}"));
    let layouts = [
        EVENTS.join("\n\n"),
        EVENTS.join(",\n"),
        pretty.join("\n"),
        format!("[{}]", EVENTS.join(", ")),
        format!("[{}]\n[]\n[{}]", EVENTS[0], EVENTS[1]),
        format!("[\n{}\n]", pretty.join(",\n")),
    ];
    for layout in layouts {
        for input in in_every_encoding_and_line_end(&format!("{layout}\n")) {
            assert_eq!(read(input, ReadOptions::default()).0, EVENTS, "{layout:?}");
        }
    }
    let long = format!("[{}]", vec![EVENTS[0]; 30_000].join(","));
    assert_eq!(
        EventReader::new(Cursor::new(long), ReadOptions::default()).unwrap().map(Result::unwrap).count(),
        30_000
    );
}

#[test]
fn a_broken_object_costs_only_itself_and_no_part_of_it_passes_for_an_event() {
    let read = |text: &str| read(text, ReadOptions::default()).0;
    let unclosed = "line 1: the object that begins here is never closed";
    assert_eq!(read("{\"a\":\n{\"b\":2}\n{\"c\":3}\n"), [unclosed, "{\"b\":2}", "{\"c\":3}"]);
    let inner = read("[\n  {\"a\": \"x,\n    \"b\":\n    {\"c\":3}\n  },\n  {\"d\":4}\n]\n");
    assert!(inner[..4].iter().all(|item| item.starts_with("line")) && inner[4..] == ["{\"d\":4}"], "{inner:?}");
    assert!(read("{\n\"a\": 1,\n\"b\": oops\n}\n")[0].starts_with("line 3: invalid JSON"));
    assert!(read("{\n\"a\": 1\n}, \"b\": 2}\n")[0].contains("invalid JSON"));
    let cut = [
        "{\"a\":1}",
        "line 1: a JSON event must be an object, in braces",
        "line 1: the array that begins here is never closed",
    ];
    assert_eq!(read("[{\"a\":1}, 5,\n"), cut);
}

#[test]
fn a_first_row_is_not_mistaken_for_a_title() {
    for (text, first) in [
        ("name\nAda\nBo\n", r#"{"name":"Ada"}"#),
        ("full name\nAda L\nBo\n", r#"{"full name":"Ada L"}"#),
        (",value\n0,x\n1,y\n", r#"{"":0,"value":"x"}"#),
        ("a,b\nx,y,z\nx,y,z\n", "line 2: the header has 2 cells, but this row has 3"),
        ("\"a\nb\",c\n1,2\n", r#"{"a\nb":1,"c":2}"#),
        ("a,b\r\n\"x\r\ny\",2\r\n", r#"{"a":"x\r\ny","b":2}"#),
        (",a,a,a_2,\n1,2,3,4,5", r#"{"":1,"a":2,"a_3":3,"a_2":4,"_2":5}"#),
    ] {
        let (events, warnings) = read(text, csv());
        assert_eq!((&*events[0], &*warnings), (first, ""));
    }
    assert_eq!(diagnose("a,b\nx,y,z\n", csv()).0, [InputFault::WrongWidth { header: 2, row: 3, may_be_title: true }]);
    assert_eq!(read("a,b\nc,d\n1,2\n", ReadOptions { header_line: Some(2), ..csv() }).0, [r#"{"c":1,"d":2}"#]);
}

#[test]
fn every_guess_is_told_once() {
    let header = |line, doubt| InputWarning::DoubtfulHeader { line, doubt };
    let column = |warning| InputWarning::Column { name: "a".into(), warning };
    for (text, warning) in [
        ("Report\na,b\n1,2\n", header(2, "and the lines above it are skipped as a title")),
        ("1,2\n3,4\n", header(1, "but it has numbers, as a row of data would")),
        ("Report, March\n\na,b\nx,y\n", header(1, "but an empty line follows it, as one would a title")),
        ("Station,Oslo\nUnit,C\n\ndate,temp\nx,y\n", InputWarning::RowLikeHeader { line: 4 }),
        ("Name, first;b\nLee, Al;1\n", InputWarning::SeveralDelimiters { chosen: ';' }),
        ("a, C;b, hPa\n1;2\n", InputWarning::SeveralDelimiters { chosen: ';' }),
        ("a,b\n1.5,x\n(2.5),y\n3-,z\n", column(ColumnWarning::Mixed)),
        ("a;b\n1,5;x\n2,5;y\n", column(ColumnWarning::TakenAsComma)),
        ("a;b\n1.234;x\n2.345;y\n", column(ColumnWarning::TakenAsPoint)),
        ("a\tb\n1.234\tx\n2.345\ty\n", column(ColumnWarning::TakenAsPoint)),
        ("a;b\n1.5;x\n1,234;y\n", column(ColumnWarning::TakenAsGrouped)),
        ("a,b\n\"1,234\",x\n\"2,345\",y\n", column(ColumnWarning::LeftAsText)),
    ] {
        assert_eq!(read(text, csv()).1, warning.to_string());
        assert_eq!(diagnose(text, csv()).1, [warning]);
    }
    assert_eq!(read(TABLE, csv()).1, "");
    let named = ReadOptions { encoding: "windows-1251".parse().ok(), ..csv() };
    assert_eq!(read(&b"a,b\n\xc4\xe0,1\n"[..], named), (vec![r#"{"a":"Да","b":1}"#.into()], String::new()));
}

#[test]
fn a_number_in_another_notation_is_read_only_where_that_is_certain() {
    for (cells, decimal, expected) in [
        ("1,234 0,125 1,234 1.234,5 1.5", None, r#""1,234" 0.125 1.234 1234.5 "1.5""#),
        ("1,234.5 1,234 1,5", None, r#"1234.5 1234 "1,5""#),
        ("1\u{a0}234,5 \u{2212}2,5e3 -,5", None, "1234.5 -2.5e3 -0.5"),
        (
            "1'234 1,234,567 1.2.3 1,2,3 007 2024-01-31 5,",
            None,
            r#""1'234" "1,234,567" "1.2.3" "1,2,3" "007" "2024-01-31" "5,""#,
        ),
        ("1,234 1.234 192.168.100.200", Some(Decimal::Comma), r#"1.234 1234 "192.168.100.200""#),
        ("1,234 1.234 1'234", Some(Decimal::Point), "1234 1.234 1234"),
    ] {
        let rows: String = cells.split(' ').map(|cell| format!("x;{cell}\n")).collect();
        let events = read(format!("a;b\n{rows}"), ReadOptions { decimal, ..csv() }).0;
        let values: Vec<&str> = events.iter().map(|event| &event[13..event.len() - 1]).collect();
        assert_eq!(values.join(" "), expected);
    }
}

fn times(cells: &[&str], time_format: Option<TimeFormat>) -> (Vec<String>, String) {
    let rows: String = cells.iter().map(|cell| format!("x|{cell}\n")).collect();
    let options = ReadOptions { time_field: Some("t".into()), time_format, time_zone: "UTC".parse().ok(), ..csv() };
    read(format!("a|t\n{rows}"), options)
}

#[test]
fn the_usual_spellings_of_a_time_name_one_instant() {
    for (text, format) in [
        ("2024/01/31 13:05", None),
        ("2024-01-31 13:05:00 UTC", None),
        ("2024-1-31T14:05:00 +01:00", None),
        ("20240131T130500Z", None),
        ("31.01.2024 13:05:00,000", None),
        ("1/31/2024 1:05 PM", None),
        ("Wed, 31 Jan 2024 13:05:00 GMT", None),
        ("January 31st, 2024 at 8:05 am -0500", None),
        ("31/Jan/2024:13:05:00 +0000", None),
        ("Wed Jan 31 13:05:00 UTC 2024", None),
        ("Wed Jan 31 2024 14:05:00 GMT+0100 (Central European Time)", None),
        ("2024-01-31 13:05 (UTC)", None),
        ("1706706300", None),
        ("1.7067063e9", None),
        ("310120241305", Some(TimeFormat::DayFirst)),
        ("31-Jan-24 13:05", Some(TimeFormat::DayFirst)),
        ("1/31/24 13:05", Some(TimeFormat::MonthFirst)),
        ("20240131130500", Some(TimeFormat::YearFirst)),
        ("45322.5451388889", Some(TimeFormat::Spreadsheet)),
    ] {
        assert_eq!(times(&[text], format), (vec!["2024-01-31T13:05:00Z".into()], String::new()), "{text}");
    }
    assert_eq!(times(&["-86400"], Some(TimeFormat::Unix)).0, ["1969-12-31T00:00:00Z"]);
}

#[test]
fn a_doubtful_time_is_refused_or_warned_of() {
    let doubts = [
        (&["1/2/2020", "1.2.2020", "31/01/20", "20-Jan-24"][..], TimeFault::UnknownOrder),
        (&["20240131", "310120241200", "01312024120000"], TimeFault::AmbiguousDigits),
    ];
    let diagnose = |text| diagnose(format!("a|t\nx|{text}\n"), ReadOptions { time_field: Some("t".into()), ..csv() });
    for (texts, cause) in doubts {
        let fault = InputFault::BadTime { field: "t".into(), cause };
        for text in texts {
            assert_eq!(times(&[text], None).0, [format!("line 2: {fault}")]);
            assert_eq!(diagnose(*text).0, std::slice::from_ref(&fault));
        }
    }
    for text in [
        "2024-01-31 13:05 CST",
        "2024-01-31 13:05 (EST)",
        "2024-01-31T13:05[Europe/Oslo]",
        "31/02/2024",
        "13:05",
        "1/31/2024 13:05 PM",
    ] {
        assert!(times(&[text], None).0[0].starts_with("line 2"), "{text}");
    }
    let learnt = times(&["31/01/2020", "01/02/2020", "02/13/2020"], None).0;
    assert!(learnt[1] == "2020-02-01T00:00:00Z" && learnt[2].starts_with("line 4"));
    assert!(learnt[2].contains("the other way round") && times(&["2024-02-30"], None).0[0].contains("does not exist"));
    assert_eq!(times(&["2024-01-05 10:00 GMT+2"], None).0, ["2024-01-05T08:00:00Z"]);
    assert_eq!(diagnose("45322").1, [InputWarning::SmallUnixTime]);
    assert!(times(&["2024013112"], None).1.contains("a date and an hour"));
    assert_eq!(times(&["2024013099", "2024013100"], None).1, "");
    assert_eq!(times(&["2024013112"], Some(TimeFormat::YearFirst)).0, ["2024-01-31T12:00:00Z"]);
}

#[test]
fn files_that_were_joined_read_as_one() {
    for (part, options) in [(TABLE.into(), csv()), (EVENTS.join("\n") + "\n", ReadOptions::default())] {
        let joined = format!("\u{feff}{part}").repeat(2);
        for input in [utf16(&joined, u16::to_le_bytes), joined.into_bytes()] {
            assert_eq!(read(input, options.clone()).0, EVENTS.repeat(2));
        }
    }
}

#[test]
fn bytes_that_an_encoding_lacks_are_never_published_as_something_else() {
    let japanese = ReadOptions { encoding: "shift_jis".parse().ok(), ..csv() };
    let events = read(&b"a,b\n1,K\xf6\n2,x\n"[..], japanese.clone()).0;
    assert!(events[0].starts_with("line 2: it has bytes that are not Shift_JIS") && events[1] == r#"{"a":2,"b":"x"}"#);
    let lone_surrogate = [utf16("\u{feff}a,b\n1,", u16::to_le_bytes), vec![0, 0xd8, b'\n', 0]].concat();
    assert!(read(lone_surrogate, csv()).0[0].contains("not UTF-16LE"));
    assert_eq!(read("\u{feff}a,b\n1,\u{fffd}\n", csv()).0, ["{\"a\":1,\"b\":\"\u{fffd}\"}"]);

    let polish = ReadOptions { encoding: "windows-1250".parse().ok(), ..csv() };
    assert!(read(b"a,b\n1,\x81\n", polish).0[0].starts_with("line 2: it has bytes that are not windows-1250"));
    assert!(read(b"a,b\n1,\x93", japanese.clone()).0[0].contains("not Shift_JIS"), "the input ends within a character");

    assert!(refusal(b"a,K\xf6\n1,2\n", japanese).contains("the header cannot be read"));
    let lines = ReadOptions { format: Some(InputFormat::Lines), ..ReadOptions::default() };
    assert_eq!(diagnose(utf16("\u{feff}one\ntwo\n", u16::to_le_bytes), lines).0, [InputFault::Utf16Lines]);
}

#[test]
fn text_in_another_encoding_is_refused_at_its_line_until_that_is_named() {
    for (name, city) in [("windows-1250", "Łódź"), ("shift_jis", "表参道"), ("windows-1252", "Zürich")] {
        let encoding = encoding_rs::Encoding::for_label(name.as_bytes()).unwrap();
        let named = ReadOptions { encoding: name.parse().ok(), ..ReadOptions::default() };
        let expected = [r#"{"n":1,"city":"x"}"#.into(), format!(r#"{{"n":2,"city":"{city}"}}"#)];
        let json = format!("{}\n{}\n", expected[0], expected[1].replace(',', ",\n"));
        for text in [format!("n,city\n1,x\n2,{city}\n"), json] {
            let bytes = encoding.encode(&text).0.into_owned();
            let refused = "line 3: it has bytes that are not UTF-8";
            let faults = diagnose(bytes.clone(), ReadOptions::default()).0;
            assert_eq!(faults, [InputFault::InvalidBytes { encoding: "UTF-8" }]);
            assert_eq!(read(bytes.clone(), ReadOptions::default()).0, [&expected[0], refused]);
            assert_eq!(read(bytes, named.clone()).0, expected);
            assert_eq!(read(format!("\u{feff}{text}"), named.clone()).0, expected, "a mark outranks the option");
        }
    }
}

#[test]
fn utf16_with_no_mark_needs_its_name() {
    for (name, to_bytes) in [("utf-16le", u16::to_le_bytes as fn(u16) -> [u8; 2]), ("utf-16be", u16::to_be_bytes)] {
        let table = utf16(TABLE, to_bytes);
        assert_eq!(read(table.clone(), ReadOptions { encoding: name.parse().ok(), ..csv() }).0, EVENTS);
        let in_header = InputFault::BadHeader { line: 1, cause: InputFault::HeaderNotText.into() };
        assert_eq!(diagnose(table.clone(), csv()).0, [in_header]);
        assert_eq!(diagnose(table, ReadOptions::default()).0, [InputFault::FirstLineNotText { line: 1 }]);
        for text in ["{\"a\":1}\n", "{\n\"a\":{}\n}\n"] {
            let json = ReadOptions { format: Some(InputFormat::JsonLines), ..ReadOptions::default() };
            assert_eq!(diagnose(utf16(text, to_bytes), json.clone()).0[0], InputFault::NulBytes);
            let items = read(utf16(text, to_bytes), json).0;
            assert!(items.iter().all(|item| item.starts_with("line")), "{items:?}");
        }
    }
}

#[test]
fn numbers_that_json_lacks_are_null_with_one_warning() {
    let text = "{\"v\":1}\n{\"v\":NaN,\"w\":\"NaN\"}\n{\n\"v\": [Infinity, -Infinity]\n}\n{\"v\":2}\0\n{\"v\":NaN,}\n";
    let (events, warnings) = read(text, ReadOptions::default());
    assert_eq!(events[..4], [r#"{"v":1}"#, r#"{"v":null,"w":"NaN"}"#, r#"{"v":[null,null]}"#, r#"{"v":2}"#]);
    assert!(events[4].starts_with("line 7: invalid JSON") && events[4].contains("trailing comma"), "{events:?}");
    assert!(warnings.contains("line 2") && warnings.lines().count() == 1, "{warnings}");
}

#[test]
fn a_pipe_gives_each_event_before_the_next_line_comes() {
    /// A pipe on which nothing more comes.
    struct Stalled;
    impl Read for Stalled {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            panic!("it would have waited here")
        }
    }
    for text in [
        &b"a,b\r\nx,y\r"[..],
        b"name\nAda\n",
        b"Report\na,b\n\xc3\xbc,1\n",
        b"sep=~\na~b\n1~2\n",
        b"{}\n",
        b"{\n}\n",
        b"[\n{}",
    ] {
        let format = Some(if matches!(text[0], b'{' | b'[') { InputFormat::JsonLines } else { InputFormat::Csv });
        EventReader::new(text.chain(Stalled), ReadOptions { format, ..csv() }).unwrap().next().unwrap().unwrap();
    }
    let mut short_line = EventReader::new(b"x\n".chain(Stalled), ReadOptions::default()).unwrap();
    assert_eq!(short_line.next().unwrap().unwrap().content(), "x");
}
