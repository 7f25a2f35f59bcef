//! Reading and writing, through the crate's public interface.

mod dialects;
mod each;
mod tables;
mod zones;

use std::io::{self, Cursor, Read};

use sealbus_formats::{
    EventOrigin, EventReader, EventWriter, InputFault, InputFormat, OutputFormat, ReadError, ReadOptions,
};
use sealbus_model::Event;

use crate::dialects::diagnose;

fn reader(input: impl Read + Send + 'static, format: Option<InputFormat>) -> EventReader {
    EventReader::new(input, ReadOptions { format, ..ReadOptions::default() }).unwrap()
}

/// Each event's content, or the error in its place.
fn read(input: impl Into<Vec<u8>>, format: Option<InputFormat>) -> Vec<String> {
    let describe = |item: Result<Event, ReadError>| {
        item.map_or_else(|error| error.to_string(), |event| String::from_utf8_lossy(event.content()).into())
    };
    reader(Cursor::new(input.into()), format).map(describe).collect()
}

fn written(format: OutputFormat, events: &[Event], meta: Option<EventOrigin<'_>>) -> String {
    let (mut writer, mut out) = (EventWriter::new(format), Vec::new());
    events.iter().for_each(|event| writer.write(&mut out, event, meta).unwrap());
    String::from_utf8(out).unwrap()
}

#[test]
fn a_bad_row_is_named_by_its_line_and_reading_goes_on() {
    let table = &b"\xef\xbb\xbfa,b\r\n\"x\r\ny\",1\r\n\r\n1,2,3\r\n\xff,2\r\n3,4\r\n5,\"open\r\n6,7\r\n"[..];
    let expected = [
        r#"{"a":"x\r\ny","b":1}"#,
        "line 5: the header has 2 cells, but this row has 3",
        "line 6: it has bytes that are not UTF-8",
        r#"{"a":3,"b":4}"#,
        "line 8: a quote is opened and never closed",
        r#"{"a":6,"b":7}"#,
    ];
    assert_eq!(read(table, Some(InputFormat::Csv)), expected);
    let too_wide = InputFault::WrongWidth { header: 2, row: 3, may_be_title: true };
    assert_eq!(diagnose(table, dialects::csv()).0[..2], [too_wide, InputFault::InvalidBytes { encoding: "UTF-8" }]);
}

#[test]
fn a_stray_quote_costs_only_its_own_line() {
    let rows = read("a,b\n1,\"oops\n2,\"x\"\n3,5\" \"\"tall\n4,\"a \"\"b\"\"\"\n5\n", Some(InputFormat::Csv));
    let expected = [
        "line 2: a quote is not closed at the end of its cell",
        r#"{"a":2,"b":"x"}"#,
        r#"{"a":3,"b":"5\" \"\"tall"}"#,
        r#"{"a":4,"b":"a \"b\""}"#,
        "line 6: the header has 2 cells, but this row has 1",
    ];
    assert_eq!(rows, expected);
    assert_eq!(
        diagnose("a,b\n1,2\n5\n", dialects::csv()).0,
        [InputFault::WrongWidth { header: 2, row: 1, may_be_title: false }]
    );
}

#[test]
fn an_endless_record_is_refused_without_reading_it_all() {
    for format in [InputFormat::Csv, InputFormat::JsonLines, InputFormat::Lines, InputFormat::Raw] {
        for filler in *b"x," {
            let endless = Cursor::new(if format == InputFormat::Csv { "a,b\n" } else { "" }).chain(io::repeat(filler));
            let error = reader(endless, Some(format)).next().unwrap().unwrap_err().to_string();
            assert!(error.contains("1 MiB"), "{format:?}: {error}");
        }
    }
}

#[test]
fn reading_goes_on_after_an_oversized_line() {
    let long = "x".repeat(3 << 20);
    assert_eq!(read(format!("{long}\nnext\n"), Some(InputFormat::Lines))[1..], ["next"]);
    assert_eq!(read(format!("a,b\n{long}\n1\n"), None)[1..], ["line 3: the header has 2 cells, but this row has 1"]);
}

#[test]
fn the_format_is_taken_from_the_first_line() {
    let guess = |text: &'static str| reader(text.as_bytes(), None).format();
    assert_eq!(guess("\n {\"a\":1}\n"), InputFormat::JsonLines);
    assert_eq!(guess(",Wind [m/s]\n"), InputFormat::Csv);
    assert_eq!(["hello, world\n", "1,2\n", "[info] up\n", "12:00:01,250 up"].map(guess), [InputFormat::Lines; 4]);
}

#[test]
fn times_come_from_a_column_or_a_nested_field() {
    for (input, field) in
        [("t.x,v\n2024-05-01,1\n", "t.x"), ("{\"t\":{\"x\":1714521600}}", "t.x"), (",v\n1714521600000,1", "")]
    {
        let mut events = EventReader::new(
            input.as_bytes(),
            ReadOptions { time_field: Some(field.into()), ..ReadOptions::default() },
        )
        .unwrap();
        assert_eq!(events.next().unwrap().unwrap().time(), "2024-05-01".parse().ok(), "{input}");
    }
}

#[test]
fn output_keeps_order_and_precision() {
    let events = [
        Event::json("{ \"z\": 1.50,\n\"a\": \"x,y\", \"n\": [1, 2] }").unwrap(),
        Event::json(r#"{"a":null,"z":2}"#).unwrap(),
    ];
    assert_eq!(written(OutputFormat::JsonLines, &events[..1], None), "{\"z\":1.50,\"a\":\"x,y\",\"n\":[1,2]}\n");
    assert_eq!(written(OutputFormat::Csv, &events, None), "z,a,n\n1.50,\"x,y\",\"[1,2]\"\n2,,\n");
    let (opaque, run) = ([Event::opaque("hi").unwrap()], sealbus_model::RunId::from_bytes([0xab; 16]));
    let meta = Some(EventOrigin { publisher: "alice", seq: 3, id: "x-1", run });
    assert_eq!(written(OutputFormat::Lines, &opaque, None), "hi\n");
    let wrapped = format!(
        r#"{{"publisher":"alice","seq":3,"time":null,"topic":null,"id":"x-1","run":"{run}","data":{{"$base64":"aGk="}}}}"#
    );
    assert_eq!(written(OutputFormat::JsonLines, &opaque, meta).trim_end(), wrapped);
    assert_eq!(
        written(OutputFormat::Csv, &opaque, meta),
        format!("$publisher,$seq,$time,$topic,$id,$run,$base64\nalice,3,,,x-1,{run},aGk=\n")
    );
}

#[test]
fn csv_output_refuses_to_drop_a_field() {
    let (mut writer, mut out) = (EventWriter::new(OutputFormat::Csv), Vec::new());
    writer.write(&mut out, &Event::json(r#"{"a":1}"#).unwrap(), None).unwrap();
    assert!(writer.write(&mut out, &Event::json(r#"{"b":1}"#).unwrap(), None).is_err());
    assert_eq!(out, b"a\n1\n");
}

#[test]
fn csv_output_has_no_formulas() {
    let event = Event::json(r#"{"=a":"=1+1","b":" @x","c":"x;=1","d":-1.5,"e":"-2+3","f":"\t+1"}"#).unwrap();
    assert_eq!(
        written(OutputFormat::Csv, &[event], None),
        "'=a,b,c,d,e,f\n'=1+1,' @x,\"x;'=1\",-1.5,'-2+3,\"\t'+1\"\n"
    );
}

#[test]
fn csv_output_has_none_where_a_spreadsheet_splits_at_semicolons() {
    let event = Event::json(r#"{"a":-1,"b":"2+f(1)","c":3,"d":"y;\"=1"}"#).unwrap();
    assert_eq!(written(OutputFormat::Csv, &[event], None), "a,b,c,d\n-1,\"2+f(1)\",3,\"y;'\"\"=1\"\n");
}

#[test]
fn text_that_would_take_quadratic_time_is_given_up() {
    let options = ReadOptions { format: Some(InputFormat::JsonLines), ..ReadOptions::default() };
    let mut reader = EventReader::new(std::io::Cursor::new("[]".repeat(40_000)), options).unwrap();
    assert!(reader.next().unwrap().unwrap_err().to_string().contains("too much of the input"));
}

#[test]
fn rows_are_read_and_written_as_the_csv_crate_has_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cell = || {
        format!(
            "x{}y",
            (0..4).map(|_| rng.choice([",", "\"", "\n", "\r\n", " ", "é", ";"]).unwrap()).collect::<String>()
        )
    };
    let rows: Vec<[String; 2]> = (0..500).map(|_| [cell(), cell()]).collect();
    let mut theirs = csv::Writer::from_writer(b"a,b\n".to_vec());
    rows.iter().for_each(|row| theirs.write_record(row).unwrap());
    let events: Vec<Event> = reader(Cursor::new(theirs.into_inner().unwrap()), None).map(Result::unwrap).collect();
    let expected = rows.iter().map(|[a, b]| Event::json(serde_json::json!({ "a": a, "b": b }).to_string()).unwrap());
    assert_eq!(events, expected.collect::<Vec<_>>());
    let ours = written(OutputFormat::Csv, &events, None);
    assert_eq!(
        csv::Reader::from_reader(ours.as_bytes()).records().map(Result::unwrap).collect::<Vec<_>>(),
        rows.iter().map(|row| row.to_vec()).collect::<Vec<_>>()
    );
}
