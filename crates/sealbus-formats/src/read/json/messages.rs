//! The errors and warnings about JSON input.

use sealbus_model::EventError;

use crate::read::error::ReadError;
use crate::read::fault::InputFault;
use crate::read::record::Record;
use crate::read::warnings::{InputWarning, Warnings};

pub(super) fn warn_of_repair(line: u64, warnings: &mut Warnings) {
    warnings.once("repair", || {
        InputWarning::Other(format!(
            "the object on line {line} is not quite JSON; in it and any others, NaN and infinities are read as null, \
             and trailing NUL bytes are dropped"
        ))
    });
}

/// The error for a record whose text, after any repair, is `parsed`. It names the line at which parsing stopped.
pub(super) fn json_error(record: &Record, parsed: &[u8], error: &EventError) -> ReadError {
    let stop = serde_json::from_slice::<&serde_json::value::RawValue>(parsed).err();
    let lines = stop.map_or(0, |error| error.line().max(1) as u64 - 1);
    match error {
        EventError::Malformed { .. } if parsed.contains(&0) => record.bad_below(lines, InputFault::NulBytes),
        _ => record.bad_below(lines, error.to_string()),
    }
}
