//! The wording of faults and warnings about input, with the flags that bear on them.

use sealbus_formats::{ColumnWarning, CsvOption, InputFault, InputWarning, TimeFault};

/// Says what is wrong with an input or a record, and which flag would help.
pub(crate) fn describe_fault(fault: &InputFault) -> String {
    match fault {
        InputFault::OnlyForCsv(option) => format!("{} is only for CSV", flag_of(*option)),
        InputFault::OnlyForJson => "--each is only for JSON".into(),
        InputFault::NotDecoded => format!("{fault}, so they take no --encoding"),
        InputFault::Utf16Lines => format!("{fault}; save it as UTF-8, or send it whole with --format raw"),
        InputFault::FirstLineNotText { .. } | InputFault::HeaderNotText => {
            format!("{fault}; save a spreadsheet as CSV, or name the --encoding")
        }
        InputFault::InvalidBytes { .. } | InputFault::NulBytes => {
            format!("{fault}; save the file as UTF-8, or name its --encoding")
        }
        InputFault::BadHeader { line, cause } => {
            InputFault::BadHeader { line: *line, cause: Box::new(describe_fault(cause).into()) }.to_string()
        }
        InputFault::HeaderPastEnd => format!("{fault}; check --header-line"),
        InputFault::NoSuchColumn { .. } => format!("{fault}, unless --header-line names another line"),
        InputFault::WrongWidth { may_be_title: false, .. } | InputFault::Other(_) => fault.to_string(),
        InputFault::WrongWidth { header: 1, .. } => {
            format!("{fault}; if it has a title above it, name its line with --header-line, or else the --delimiter")
        }
        InputFault::WrongWidth { .. } => format!("{fault}; if that is a title, use --header-line"),
        InputFault::MayBeUnits { rows, cause } => format!("{}; {}", describe_fault(cause), how_to_skip(*rows)),
        InputFault::ObjectTooLarge { is_document: true, .. } => format!("{fault}; split it into several"),
        InputFault::ObjectTooLarge { .. } => format!("{fault}; if it holds many events, name their path with --each"),
        InputFault::NothingAtPath { path, cause } => format!("--each finds nothing at {path}: {cause}"),
        InputFault::BadTime { cause, .. } => match cause {
            TimeFault::AmbiguousDigits => format!("{fault}; add --time-format ymd, dmy, mdy or unix"),
            TimeFault::UnknownOrder => format!("{fault}; add --time-format dmy, mdy or ymd"),
            TimeFault::SwappedOrder => format!("{fault} from --time-format, or from earlier dates"),
            TimeFault::Skipped { offset } => {
                format!("{fault}; if this clock keeps no summer time, use --time-zone {offset}")
            }
            TimeFault::Other(_) => fault.to_string(),
        },
        InputFault::NeedsZone { zone, .. } => {
            format!("{fault}; add --time-zone {}", zone.as_deref().unwrap_or("with an offset or a name"))
        }
    }
}

/// Says what was guessed about an input, and which flag confirms or overrides the guess.
pub(crate) fn describe_warning(warning: &InputWarning) -> String {
    let remedy = match warning {
        InputWarning::DoubtfulHeader { .. } => "name another with --header-line, or add one",
        InputWarning::RowLikeHeader { line } => &format!("if it is, use --header-line {line}"),
        InputWarning::SeveralDelimiters { .. } => "--delimiter overrides that",
        InputWarning::TextAboveNumbers { line, rows } => {
            &format!("{}; for the real header, --header-line {line}", how_to_skip(*rows))
        }
        InputWarning::Column { warning, .. } => match warning {
            ColumnWarning::Mixed => "if they are codes, --text keeps them all as text",
            ColumnWarning::LeftAsText => {
                "--decimal point or --decimal comma settles it, and --text confirms that they are text"
            }
            ColumnWarning::TakenAsPoint => "if that groups thousands, add --decimal comma",
            ColumnWarning::TakenAsGrouped => "--decimal point confirms that",
            ColumnWarning::TakenAsComma => "--decimal point overrides that",
        },
        InputWarning::SmallUnixTime => {
            "--time-format unix confirms that, and --time-format excel reads a spreadsheet's days"
        }
        InputWarning::UnixTimeLikeDate => "--time-format unix confirms that, and ymd, dmy or mdy reads the date",
        InputWarning::AssumedUtc { .. } => "--time-zone names their zone, or confirms UTC",
        InputWarning::ZoneOverridden { field } => {
            return format!("the name of the time field {field:?} has another offset than --time-zone, which is used");
        }
        InputWarning::Other(text) => return text.clone(),
    };
    format!("{warning}; {remedy}")
}

fn flag_of(option: CsvOption) -> &'static str {
    match option {
        CsvOption::Delimiter => "--delimiter",
        CsvOption::Decimal => "--decimal",
        CsvOption::HeaderLine => "--header-line",
        CsvOption::SkipRows => "--skip-rows",
        CsvOption::TextColumns => "--text",
    }
}

fn how_to_skip(rows: u64) -> String {
    format!("for units or descriptions under the header, add --skip-rows {rows}")
}
