//! A range of numbers, cut into half-open cells.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::error::AttributeError;
use crate::filter::value::Number;

const MAX_BITS: u8 = 24;
const MAX_DECIMALS: usize = 9;
/// The largest magnitude of an axis with decimals, in its units. Up to this, an edge divides to the same float that its
/// text would parse to, so cells agree with filters.
const MAX_EXACT_UNITS: i128 = 1 << 53;

/// A numeric attribute's range, cut into cells of equal width. `low`, `high` and `width` are in units of
/// `10^-decimals`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Axis {
    low: i128,
    high: i128,
    width: i128,
    decimals: u32,
    /// Whether values must be whole numbers.
    pub(super) is_whole: bool,
}

impl Axis {
    pub(super) fn cells(&self) -> u32 {
        ((self.high - self.low + self.width - 1) / self.width) as u32
    }

    /// The bits in a cell's number, which is at least one.
    pub(super) fn bits(&self) -> u8 {
        (self.cells().next_power_of_two().ilog2() as u8).max(1)
    }

    /// The cell that holds `value`. `None` if it is out of range, or has a fraction on an axis of whole numbers.
    pub(super) fn cell_of(&self, value: Number) -> Option<u32> {
        let is_of_type = match value {
            Number::Integer(_) => true,
            Number::Real(real) => !self.is_whole || real.fract() == 0.0,
        };
        self.edges_where(value, Ordering::is_le).checked_sub(1).filter(|cell| is_of_type && *cell < self.cells())
    }

    /// The cells that have values both below and above `value`; with `is_above_inclusive`, `value` itself counts as
    /// above. All cells before them are wholly below, and all after them wholly above.
    pub(super) fn cut(&self, value: Number, is_above_inclusive: bool) -> Range<u32> {
        let first_above = match (self.is_whole, value) {
            (true, Number::Integer(whole)) => Some(whole.saturating_add((!is_above_inclusive).into())),
            (true, Number::Real(real)) if is_above_inclusive => Some(real.ceil() as i128),
            (true, Number::Real(real)) => Some((real.floor() as i128).saturating_add(1)),
            _ => None,
        };
        let first_above = first_above.map(Number::Integer);
        let (value, is_inclusive) = first_above.map_or((value, is_above_inclusive), |whole| (whole, true));
        let reached = self.edges_where(value, Ordering::is_le);
        let below = if is_inclusive { self.edges_where(value, Ordering::is_lt) } else { reached };
        reached.saturating_sub(1).min(self.cells())..below.min(self.cells())
    }

    /// Where a cell begins, as a filter would write it.
    pub(super) fn edge_text(&self, cell: u32) -> String {
        self.text(self.units(cell))
    }

    /// The fewest dyadic ranges (halves, quarters and so on) that together hold these cells, each as its bits from the
    /// top. With fewer `levels` than the axis has bits, the cells are rounded outward.
    pub(super) fn cover(&self, cells: &Range<u32>, levels: u8) -> Vec<Vec<u8>> {
        // No value lies past the last cell, and reaching to the end of the tree takes fewer nodes.
        let end = if cells.end == self.cells() { 1 << self.bits() } else { cells.end };
        let dropped = self.bits() - levels;
        let (mut start, end, mut nodes) = (cells.start >> dropped, end.div_ceil(1 << dropped), Vec::new());
        while start < end {
            let height = start.trailing_zeros().min((end - start).ilog2()).min(u32::from(levels) - 1);
            nodes.push(self.path(start << dropped, levels - height as u8));
            start += 1 << height;
        }
        nodes
    }

    /// The top `levels` bits of a cell's number.
    pub(super) fn path(&self, cell: u32, levels: u8) -> Vec<u8> {
        let bits = self.bits();
        (1..=levels).map(|level| (cell >> (bits - level)) as u8 & 1).collect()
    }

    /// The values that the axis takes, in words for a message.
    pub(super) fn describe(&self) -> String {
        let kind = if self.is_whole { "a whole number" } else { "a number" };
        format!("{kind} from {} to below {}", self.text(self.low), self.text(self.high))
    }

    /// How many edges, from the first, have an order against `value` for which `holds` is true.
    fn edges_where(&self, value: Number, holds: fn(Ordering) -> bool) -> u32 {
        let (mut low, mut high) = (0, self.cells() + 1);
        while low < high {
            let middle = low.midpoint(high);
            if self.edge(middle).compare(value).is_some_and(holds) { low = middle + 1 } else { high = middle }
        }
        low
    }

    fn edge(&self, cell: u32) -> Number {
        match self.decimals {
            0 => Number::Integer(self.units(cell)),
            decimals => Number::Real(self.units(cell) as i64 as f64 / f64::from(10u32.pow(decimals))),
        }
    }

    fn units(&self, cell: u32) -> i128 {
        self.high.min(self.low + self.width * i128::from(cell))
    }

    fn text(&self, units: i128) -> String {
        let (one, sign) = (10i128.pow(self.decimals), if units < 0 { "-" } else { "" });
        let digits = format!("{}.{:0width$}", units.abs() / one, units.abs() % one, width = self.decimals as usize);
        format!("{sign}{}", digits.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl FromStr for Axis {
    type Err = AttributeError;

    fn from_str(text: &str) -> Result<Self, AttributeError> {
        let (is_whole, text) = text.strip_prefix("int:").map_or((false, text), |rest| (true, rest));
        let (ends, width) = text.split_once('/').or(is_whole.then_some((text, "1"))).ok_or(AttributeError::Form)?;
        let (low, high) = ends.split_once("..").ok_or(AttributeError::Form)?;
        let parts = [low, high, width].map(str::trim).map(|text| text.split_once('.').unwrap_or((text, "")));
        let parts = parts.map(|(whole, fraction)| (whole, fraction.trim_end_matches('0')));
        let decimals = parts.iter().map(|(_, fraction)| fraction.len()).max().unwrap_or(0);
        let units = |(whole, fraction): (&str, &str)| {
            whole.parse::<i128>().ok().and(format!("{whole}{fraction:0<decimals$}").parse::<i128>().ok())
        };
        let [Some(low), Some(high), Some(width)] = parts.map(units) else { return Err(AttributeError::Form) };
        let largest = if decimals == 0 { u64::MAX.into() } else { MAX_EXACT_UNITS };
        let fault = if decimals > MAX_DECIMALS || [low, high, width].iter().any(|n| !(-largest..=largest).contains(n)) {
            "its numbers are 64-bit integers, or have at most 15 digits, of which 9 may follow the point"
        } else if is_whole && decimals > 0 {
            "the range and the width of a whole number's cells must be whole"
        } else if low >= high || width <= 0 {
            "the range must rise, and the width must be above 0"
        } else if (high - low - 1) / width >= 1 << MAX_BITS {
            "that makes more than 16,777,216 cells; make them wider"
        } else {
            return Ok(Self { low, high, width, decimals: decimals as u32, is_whole });
        };
        Err(AttributeError::Range(fault))
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, high, width] = [self.low, self.high, self.width].map(|units| self.text(units));
        write!(f, "{}{low}..{high}/{width}", if self.is_whole { "int:" } else { "" })
    }
}
