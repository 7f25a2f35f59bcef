//! Each event's time, from one of its fields.

mod spelling;
mod zone;

use sealbus_model::json::{Json, Object};
use sealbus_model::{Event, Path, Time};

pub use self::spelling::TimeFormat;
use self::spelling::{Spellings, Written};
use self::zone::Label;
pub use self::zone::Zone;
use super::{Warnings, path_of};

pub(super) struct TimeField {
    name: String,
    /// The name as a path, if it reads as one.
    path: Option<Path>,
    spellings: Spellings,
    zone: Option<Zone>,
    /// The zone that the field's own name shows, as in `Date Time, GMT-07:00`.
    label: Option<Label>,
}

/// Why an event has no time.
pub(super) enum TimeFault {
    Bad(String),
    /// The field is empty or holds only words, as it does in a row of units.
    NoDigits(String),
    /// No local time in this field can be read until its zone is named.
    NeedsZone(String),
}

impl TimeField {
    pub(super) fn new(name: String, format: Option<TimeFormat>, zone: Option<Zone>) -> Self {
        Self { path: path_of(&name), spellings: Spellings::new(format), zone, label: Label::find(&name), name }
    }

    pub(super) fn read(&mut self, event: &Event, warnings: &mut Warnings) -> Result<Time, TimeFault> {
        let fields = Object::parse(event.content()).map_err(|error| TimeFault::Bad(error.to_string()))?;
        let value = fields.get(&self.name).or_else(|| *self.path.as_ref()?.values(&fields).first()?);
        let text = match value.map(|value| value.open()) {
            Some(Json::Number(text)) => text.into(),
            Some(Json::Text(text)) => text,
            _ => return Err(TimeFault::NoDigits(self.describe("absent or empty"))),
        };
        match self.spellings.read(&text, warnings) {
            Ok(Written::Instant(time)) => Ok(time),
            Ok(Written::Local(clock)) => self.place(clock, warnings),
            Err(cause) if text.bytes().any(|byte| byte.is_ascii_digit()) => Err(TimeFault::Bad(self.describe(&cause))),
            Err(cause) => Err(TimeFault::NoDigits(self.describe(&cause))),
        }
    }

    /// The instant of a local time. `clock` is that time as if it were UTC.
    fn place(&self, clock: Time, warnings: &mut Warnings) -> Result<Time, TimeFault> {
        let name = &self.name;
        match (&self.zone, &self.label) {
            (Some(zone), label) => {
                let time = zone.instant_of(clock).map_err(|cause| TimeFault::Bad(self.describe(&cause)))?;
                let labelled = label.as_ref().and_then(|label| label.zone.as_ref()?.instant_of(clock).ok());
                if labelled.is_some_and(|labelled| labelled != time) {
                    warnings.once("zone", || {
                        format!(
                            "the name of the time field {name:?} has another offset than --time-zone, which is used"
                        )
                    });
                }
                Ok(time)
            }
            (None, Some(label)) if label.zone.as_ref().is_some_and(Zone::is_utc) => Ok(clock),
            (None, Some(label)) => Err(TimeFault::NeedsZone(format!(
                "the times in {name:?} have no offset, and its name shows that they are not UTC; add --time-zone {}",
                label.advice
            ))),
            (None, None) => {
                warnings.once("zone", || {
                    format!(
                        "the times in {name:?} have no offset, and are read as UTC; --time-zone names their zone, or \
                         confirms UTC"
                    )
                });
                Ok(clock)
            }
        }
    }

    fn describe(&self, cause: &str) -> String {
        format!("the time field {:?} is {cause}", self.name)
    }
}
