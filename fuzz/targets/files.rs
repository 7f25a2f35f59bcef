//! CSV and JSON in any encoding, with times in any spelling. The first byte and the length choose the options.

#![no_main]

use std::io::Cursor;

use sealbus_formats::{Decimal, EventReader, EventWriter, InputFormat, OutputFormat, ReadOptions, TimeFormat};
use sealbus_model::{ContentType, Event};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    use TimeFormat::{DayFirst, MonthFirst, Spreadsheet, Unix, YearFirst};

    let Some((choice, file)) = input.split_first().map(|(choice, file)| (usize::from(*choice), file)) else { return };
    let options = ReadOptions {
        format: [InputFormat::Csv, InputFormat::JsonLines, InputFormat::Lines].get(choice % 4).copied(),
        time_field: (choice & 4 > 0).then(|| "t".into()),
        decimal: [Decimal::Point, Decimal::Comma].get(choice >> 3 & 3).copied(),
        time_format: [DayFirst, MonthFirst, YearFirst, Unix, Spreadsheet].get(choice >> 5).copied(),
        time_zone: ["America/Sao_Paulo", "+14:00"].get(file.len() % 3).and_then(|zone| zone.parse().ok()),
        encoding: file.len().is_multiple_of(7).then(|| "shift_jis".parse().unwrap()),
        each: (choice % 4 == 1 && file.len().is_multiple_of(2)).then(|| "a.b".parse().unwrap()),
        skip_rows: u64::from(choice.is_multiple_of(4) && file.len().is_multiple_of(2)),
        text_columns: Vec::from_iter((choice.is_multiple_of(4) && file.len().is_multiple_of(5)).then(|| "b".into())),
        ..ReadOptions::default()
    };
    let Ok(reader) = EventReader::new(Cursor::new(file.to_vec()), options) else { return };
    let mut writers = [OutputFormat::Csv, OutputFormat::JsonLines].map(EventWriter::new);
    for (count, item) in reader.enumerate() {
        assert!(count <= file.len(), "the reader never ends");
        let Ok(event) = item.inspect_err(|error| drop(error.to_string())) else { continue };
        if event.content_type() == ContentType::Json {
            Event::json(event.content().to_vec()).expect("it made an event that subscribers would refuse");
        }
        writers.iter_mut().for_each(|writer| _ = writer.write(&mut Vec::new(), &event, None));
    }
});
