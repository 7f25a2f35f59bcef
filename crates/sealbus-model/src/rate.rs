//! Event rates, and thinning a stream to a lower rate. A tick is one period of a stream's declared rate, counted from
//! 1970.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Time;

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const MAX_HERTZ: u64 = 1_000_000;
/// The largest numerator of a rate. With this bound and the next, no product in this file overflows 128 bits.
const MAX_TICKS: u64 = 1_000_000_000;
const MAX_SECONDS: u64 = 1_000_000;

/// A rate in events per second, as an exact fraction. It parses from `120`, `29.97`, `1/60` or `50Hz`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rate {
    ticks: u32,
    seconds: u32,
}

/// The error for text or a fraction that is not a rate.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("not a rate: write it in hertz, above 0 and up to {MAX_HERTZ}, as 120, 29.97 or 1/60")]
#[non_exhaustive]
pub struct RateError;

impl Rate {
    /// The rate of `events` events in `seconds` seconds.
    pub fn new(events: u64, seconds: u64) -> Result<Self, RateError> {
        let (mut divisor, mut rest) = (events, seconds);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let (ticks, seconds) = (events / divisor.max(1), seconds / divisor.max(1));
        let is_valid =
            (1..=MAX_TICKS).contains(&ticks) && (1..=MAX_SECONDS).contains(&seconds) && ticks <= MAX_HERTZ * seconds;
        is_valid.then_some(Self { ticks: ticks as u32, seconds: seconds as u32 }).ok_or(RateError)
    }

    /// The events and the seconds, in lowest terms.
    pub fn as_fraction(self) -> (u32, u32) {
        (self.ticks, self.seconds)
    }

    /// How long this many events take.
    pub fn time_for(self, events: u64) -> Duration {
        let nanos = i128::from(events) * i128::from(self.seconds) * NANOS_PER_SECOND / i128::from(self.ticks);
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

/// The tick nearest to `time`, counted from 1970. Jitter of less than half a period makes no difference.
pub fn tick_at(rate: Rate, time: Time) -> i64 {
    let period = i128::from(rate.seconds) * NANOS_PER_SECOND;
    (i128::from(time.unix_nanos()) * i128::from(rate.ticks) + period / 2).div_euclid(period) as i64
}

/// A rule that keeps some ticks of a stream's declared rate, to give a lower rate. It has no state, so every path and
/// every stream picks the same instants.
#[derive(Debug, Clone, Copy)]
pub struct Thinning {
    kept: i128,
    out_of: i128,
}

impl Thinning {
    pub fn new(declared: Rate, wanted: Rate) -> Self {
        let out_of = i128::from(declared.ticks) * i128::from(wanted.seconds);
        Self { kept: out_of.min(i128::from(wanted.ticks) * i128::from(declared.seconds)), out_of }
    }

    /// Whether the tick is kept. With the declared period P and the wanted period S, this is `(t + P/2) mod S < P` at
    /// the tick's exact time `t`.
    pub fn selects(self, tick: i64) -> bool {
        self.selects_any(tick.saturating_sub(1), tick)
    }

    /// Whether any tick in `after + 1 ..= through` is kept.
    pub fn selects_any(self, after: i64, through: i64) -> bool {
        let window = |tick: i64| ((2 * i128::from(tick) + 1) * self.kept).div_euclid(2 * self.out_of);
        window(through) > window(after)
    }

    /// Whether the declared rate is a whole multiple of the wanted one.
    pub fn is_even(self) -> bool {
        self.out_of % self.kept == 0
    }

    /// The fraction of ticks that are kept.
    pub fn share(self) -> f64 {
        self.kept as f64 / self.out_of as f64
    }
}

/// Whether every tick that `narrow` selects is one that `wide` does too. `None` selects all.
pub fn includes(wide: Option<Rate>, narrow: Option<Rate>) -> bool {
    wide.is_none_or(|wide| narrow.is_some_and(|narrow| narrow <= wide && Thinning::new(wide, narrow).is_even()))
}

impl Ord for Rate {
    fn cmp(&self, other: &Self) -> Ordering {
        (u64::from(self.ticks) * u64::from(other.seconds)).cmp(&(u64::from(other.ticks) * u64::from(self.seconds)))
    }
}

impl PartialOrd for Rate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Rate {
    type Err = RateError;

    fn from_str(text: &str) -> Result<Self, RateError> {
        let text = text.to_ascii_lowercase();
        let text = text.strip_suffix("hz").unwrap_or(&text).trim();
        let whole = |digits: &str| digits.parse::<u64>().map_err(|_| RateError);
        if let Some((events, seconds)) = text.split_once('/') {
            return Self::new(whole(events)?, whole(seconds)?);
        }
        let (units, decimals) = text.split_once('.').unwrap_or((text, ""));
        Self::new(whole(&format!("{units}{decimals}"))?, 10_u64.checked_pow(decimals.len() as u32).ok_or(RateError)?)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match MAX_SECONDS % u64::from(self.seconds) {
            0 => write!(f, "{}", f64::from(self.ticks) / f64::from(self.seconds)),
            _ => write!(f, "{}/{}", self.ticks, self.seconds),
        }
    }
}

serde_as_text!(Rate);

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(text: &str) -> Rate {
        text.parse().unwrap()
    }

    #[test]
    fn rates_round_trip_and_doubtful_ones_are_refused() {
        for text in ["120", "29.97", "1/60", "30000/1001", "0.000001", "1000000"] {
            assert_eq!(rate(text).to_string(), text);
        }
        assert_eq!([rate("50 Hz"), rate("50.0"), rate("100/2")], [rate("50"); 3]);
        for text in ["", "0", "-1", "1/0", "0/0", "1e3", "1000001", "0.0000001", "fast", "1.2.3"] {
            assert_eq!(text.parse::<Rate>(), Err(RateError), "{text}");
        }
    }

    #[test]
    fn a_fractional_ratio_picks_exactly_one_tick_in_each_period() {
        for (declared, wanted) in [(120, 50), (120, 48), (60, 25), (50, 30), (120, 1), (7, 7)] {
            let thinning = Thinning::new(Rate::new(declared, 1).unwrap(), Rate::new(wanted, 1).unwrap());
            let (declared, wanted) = (declared as i64, wanted as i64);
            let picked: Vec<i64> = (-declared..declared).filter(|tick| thinning.selects(*tick)).collect();
            assert_eq!(picked.len() as i64, 2 * wanted);
            for (period, tick) in (-wanted..).zip(picked) {
                assert!(2 * (tick * wanted - period * declared).abs() <= wanted, "{declared} to {wanted}: {tick}");
            }
        }
    }

    #[test]
    fn jitter_and_the_declared_rate_do_not_change_the_instants() {
        let instants = |declared: u64, jitter: i64| -> Vec<i64> {
            let (declared_rate, start) = (Rate::new(declared, 1).unwrap(), 1_509_950_000_000_000_000);
            let exact = (0..declared as i64).map(|index| start + index * 1_000_000_000 / declared as i64);
            let thinning = Thinning::new(declared_rate, rate("10"));
            let shaken = |nanos: i64| Time::from_unix_nanos(nanos + if nanos % 3 == 0 { jitter } else { -jitter });
            exact.filter(|nanos| thinning.selects(tick_at(declared_rate, shaken(*nanos)))).collect()
        };
        assert_eq!(instants(120, 0).len(), 10);
        assert!(
            [(120, 4_000_000), (50, 9_000_000), (30, 31)].iter().all(|&(hz, by)| instants(hz, by) == instants(120, 0))
        );
    }

    #[test]
    fn only_a_whole_multiple_includes_a_rate() {
        assert!(includes(Some(rate("30")), Some(rate("10"))) && includes(None, Some(rate("7"))));
        assert!(!includes(Some(rate("30")), Some(rate("20"))) && !includes(Some(rate("30")), Some(rate("60"))));
        assert!(!includes(Some(rate("30")), None));
    }
}
