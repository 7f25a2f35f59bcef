//! Each event's time, from one of its fields.

mod parse;
mod zone;

use sealbus_model::json::{Json, Object};
use sealbus_model::{Event, Path, Time};

pub use self::parse::TimeFormat;
use self::parse::{ParsedTime, TimeParser};
pub use self::zone::Zone;
use self::zone::ZoneHint;
use super::fault::{InputFault, TimeFault};
use super::path::path_of;
use super::warnings::{InputWarning, Warnings};

/// A reader of each event's time from one named field.
pub(super) struct TimeField {
    name: String,
    /// The name as a path, if it reads as one.
    path: Option<Path>,
    parser: TimeParser,
    /// The zone of local times, if the user named one.
    zone: Option<Zone>,
    /// The zone that the field's own name shows, as in `Date Time, GMT-07:00`.
    hint: Option<ZoneHint>,
}

/// The reason that an event's time cannot be read.
pub(super) enum TimeFieldError {
    /// The field has digits, but is not a valid time.
    Bad(InputFault),
    /// The field is empty or holds only words, as it does in a row of units.
    NoDigits(InputFault),
    /// No local time in this field can be read until its zone is named.
    NeedsZone(InputFault),
}

impl TimeField {
    pub(super) fn new(name: String, format: Option<TimeFormat>, zone: Option<Zone>) -> Self {
        Self { path: path_of(&name), parser: TimeParser::new(format), zone, hint: ZoneHint::find(&name), name }
    }

    pub(super) fn read(&mut self, event: &Event, warnings: &mut Warnings) -> Result<Time, TimeFieldError> {
        let fields = Object::parse(event.content()).map_err(|error| TimeFieldError::Bad(error.into()))?;
        let value = fields.get(&self.name).or_else(|| *self.path.as_ref()?.values(&fields).first()?);
        let text = match value.map(|value| value.open()) {
            Some(Json::Number(text)) => text.into(),
            Some(Json::Text(text)) => text,
            _ => return Err(TimeFieldError::NoDigits(self.fault(TimeFault::Other("absent or empty".into())))),
        };
        match self.parser.read(&text, warnings) {
            Ok(ParsedTime::Instant(time)) => Ok(time),
            Ok(ParsedTime::Local(clock)) => self.resolve_local(clock, warnings),
            Err(cause) if text.bytes().any(|byte| byte.is_ascii_digit()) => Err(TimeFieldError::Bad(self.fault(cause))),
            Err(cause) => Err(TimeFieldError::NoDigits(self.fault(cause))),
        }
    }

    /// The instant of a local time. `clock` is that time as if it were UTC.
    fn resolve_local(&self, clock: Time, warnings: &mut Warnings) -> Result<Time, TimeFieldError> {
        let field = || self.name.clone();
        match (&self.zone, &self.hint) {
            (Some(zone), hint) => {
                let time = zone.instant_of(clock).map_err(|cause| TimeFieldError::Bad(self.fault(cause)))?;
                let hinted = hint.as_ref().and_then(|hint| hint.zone.as_ref()?.instant_of(clock).ok());
                if hinted.is_some_and(|hinted| hinted != time) {
                    warnings.once("zone", || InputWarning::ZoneOverridden { field: field() });
                }
                Ok(time)
            }
            (None, Some(hint)) if hint.zone.as_ref().is_some_and(Zone::is_utc) => Ok(clock),
            (None, Some(hint)) => {
                Err(TimeFieldError::NeedsZone(InputFault::NeedsZone { field: field(), zone: hint.text.clone() }))
            }
            (None, None) => {
                warnings.once("zone", || InputWarning::AssumedUtc { field: field() });
                Ok(clock)
            }
        }
    }

    fn fault(&self, cause: TimeFault) -> InputFault {
        InputFault::BadTime { field: self.name.clone(), cause }
    }
}
