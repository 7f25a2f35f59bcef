//! Conversions to and from whole seconds since 1970, in which certificates and collateral give dates.

use sealbus_model::Time;

pub(crate) fn unix_seconds(time: Time) -> u64 {
    time.since(Time::from_unix_nanos(0)).as_secs()
}

pub(crate) fn from_unix_seconds(seconds: u64) -> Time {
    Time::from_unix_nanos(0) + std::time::Duration::from_secs(seconds)
}
