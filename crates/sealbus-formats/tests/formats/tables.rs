//! CSV with codes in it, and with rows that are not records.

use sealbus_formats::{ColumnWarning, CsvOption, InputFault, InputFormat, InputWarning, ReadOptions};

use crate::dialects::{csv, diagnose, read, refusal};

const TOA5: &str = "\"TOA5\",\"Weir\",\"CR300\",\"77\",\"CR300.Std.10\",\"CPU:weir.CR300\",\"9\",\"Daily\"\r\n\
                    \"TIMESTAMP\",\"RECORD\",\"Level\"\r\n\"TS\",\"RN\",\"m\"\r\n\"\",\"\",\"\"\r\n\
                    \"2023-02-01 00:00:00\",0,\"NAN\"\r\n\"2023-02-02 00:00:00\",1,0.40\r\n\
                    \"2023-02-03 00:00:00\",2,\"-INF\"\r\n";
const UNITS: &str = "at;flow;depth\n;l/s;m\n2024-06-18T12:00Z;3;4\n";

fn mixed(name: &str) -> InputWarning {
    InputWarning::Column { name: name.into(), warning: ColumnWarning::Mixed }
}

fn text_in(columns: &[&str]) -> ReadOptions {
    ReadOptions { text_columns: columns.iter().map(|name| (*name).into()).collect(), ..ReadOptions::default() }
}

#[test]
fn a_code_keeps_its_spelling_and_is_text_if_it_overflows_or_its_column_is_named() {
    let long = "9".repeat(400);
    let cells = ["\"410.00\"", "31E002", "31E345", "-2e308", &long, "+1.5", ""];
    let table = format!("n,code\n{}", cells.map(|cell| format!("1,{cell}\n")).concat());
    let codes = |options| {
        let (events, warnings) = read(table.clone(), options);
        (events.iter().map(|event| &event[14..event.len() - 1]).collect::<Vec<_>>().join(" "), warnings)
    };
    let (values, warnings) = codes(csv());
    assert_eq!(values, format!(r#"410.00 31E002 "31E345" "-2e308" "{long}" 1.5 null"#));
    assert!(warnings.contains("\"code\" has both numbers and text"), "{warnings}");
    assert!(diagnose(table.clone(), csv()).1.contains(&mixed("code")));
    let texts = format!(r#""410.00" "31E002" "31E345" "-2e308" "{long}" "+1.5" null"#);
    assert_eq!(codes(text_in(&["code"])), (texts, String::new()));
    assert_eq!(read("a;b.c;d\n1,5;2;3\n", text_in(&["a", "b.c"])).0, [r#"{"a":"1,5","b.c":"2","d":3}"#]);
}

#[test]
fn an_option_that_would_do_nothing_is_refused() {
    assert!(refusal("a,b\n1,2\n", text_in(&["c"])).starts_with(r#"there is no column "c" to keep as text"#));
    let json = ReadOptions { format: Some(InputFormat::JsonLines), ..text_in(&["a"]) };
    assert_eq!(diagnose("{}", json).0, [InputFault::OnlyForCsv(CsvOption::TextColumns)]);
}

#[test]
fn a_sep_line_names_the_delimiter() {
    for (first, delimiter) in [("sep=~", "~"), ("\u{feff}\"SEP=^\"", "^"), ("sep=\t", "\t"), ("sep=;;", ";")] {
        let table = format!("{first}\r\nname, full{delimiter}kwh\r\nA{delimiter}2.5\r\n");
        let (events, warnings) = read(table.clone(), ReadOptions::default());
        assert_eq!((&events[..], &*warnings), (&[r#"{"name, full":"A","kwh":2.5}"#.into()][..], ""), "{first}");
        assert_eq!(read(table.repeat(2), csv()).0.len(), 2);
    }
    assert_eq!(read("sep=a,b\n1,2\n", csv()).0, [r#"{"sep=a":1,"b":2}"#]);
    assert!(refusal("sep=§\na§b\n", csv()).contains("line 1: the delimiter is not ASCII"));
}

#[test]
fn a_toa5_table_is_named_by_its_second_line_and_its_nan_is_null() {
    let expected = [
        r#"{"TIMESTAMP":"2023-02-01 00:00:00","RECORD":0,"Level":null}"#,
        r#"{"TIMESTAMP":"2023-02-02 00:00:00","RECORD":1,"Level":0.40}"#,
        r#"{"TIMESTAMP":"2023-02-03 00:00:00","RECORD":2,"Level":null}"#,
    ];
    let spelled_out = ReadOptions { header_line: Some(2), skip_rows: 2, ..csv() };
    for (table, options) in [
        (TOA5.into(), ReadOptions::default()),
        (TOA5.replace('"', ""), ReadOptions::default()),
        (TOA5.replace("\r\n", "\n\n"), csv()),
        (TOA5.into(), spelled_out),
    ] {
        assert_eq!(read(table, options), (expected.map(String::from).into(), String::new()));
    }
    assert_eq!(read(TOA5.to_owned() + &TOA5.replace("\"9\"", "\"10\""), csv()).0, expected.repeat(2));
    let without_units = TOA5.replace("\"TS\",\"RN\",\"m\"\r\n", "");
    assert!(refusal(without_units, csv()).starts_with("line 4 is a record, where TOA5 has its rows of units"));
    let other = read(TOA5.to_owned() + &TOA5.replace("Level", "Flow"), csv()).0;
    assert!(other[3].starts_with("line 8 begins a table with other columns"), "{other:?}");
}

#[test]
fn rows_under_the_header_are_skipped_when_asked_and_otherwise_counted() {
    let event = r#"{"at":"2024-06-18T12:00Z","flow":3,"depth":4}"#;
    for (table, rows) in
        [(UNITS.into(), 1), (UNITS.replace(";m\n", ";m\nTS;Avg;Max\n"), 2), (UNITS.replace("h\n", "h\n;;\n"), 2)]
    {
        let csv = || ReadOptions { header_line: Some(1), ..csv() };
        let skipping = ReadOptions { skip_rows: rows, ..csv() };
        assert_eq!(read(table.clone(), skipping.clone()), (vec![event.into()], String::new()));
        assert_eq!(read(table.repeat(2), skipping).0, [event; 2]);
        let warnings = diagnose(table.clone(), csv()).1;
        assert!(
            matches!(warnings[..], [InputWarning::TextAboveNumbers { rows: told, .. }] if told == rows),
            "{warnings:?}"
        );
        let faults = diagnose(table, ReadOptions { time_field: Some("at".into()), ..csv() }).0;
        assert!(matches!(faults[..], [.., InputFault::MayBeUnits { rows: told, .. }] if told == rows), "{faults:?}");
    }
    for (codes, column) in [("id,n\nV45.1,x\n410.0,y\n", "id"), ("day,kwh\n2024-06-18,n/a\n2024-06-19,4\n", "kwh")] {
        assert_eq!(diagnose(codes, csv()).1, [mixed(column)], "to skip a row would drop a record");
    }
    let pages = format!("{UNITS}at;flow;depth\n2024-06-18T12:00Z;3;4\n");
    assert_eq!(read(pages, ReadOptions { skip_rows: 1, ..csv() }).0, [event; 2], "a repeated header hides no record");
}

#[test]
fn a_total_is_published_with_a_warning_that_names_its_line() {
    let table = |last: &str| read(format!("site,day,kwh\nA,Mon,1.25\nB,Tue,2.5\n{last}\n"), csv());
    for total in
        ["Total,,3.75", "GRAND TOTAL:,all,3.75", ",Average,1.9", "Total for May,,9\nC,Wed,1", ",,3.75", "Yht.,,3.75"]
    {
        let (events, warnings) = table(total);
        assert!(
            warnings.starts_with("line 4 looks like a total") && warnings.lines().count() == 1,
            "{total}: {warnings}"
        );
        assert!(events[2].starts_with('{'));
    }
    for record in ["Total Energy,Wed,4", "C,Wed,3.75", "C,,4", "C,,3.75\nD,Thu,1"] {
        assert_eq!(table(record).1, "", "{record}");
    }
}
