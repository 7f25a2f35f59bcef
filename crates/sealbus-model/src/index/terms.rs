//! Terms, under which filters are stored in the tree, and probes, with which an event searches it.
//!
//! A filter is true only if one of its terms is. A term is a few equalities or prefixes, each as a hash, and a range.

use std::hash::{BuildHasher, RandomState};

use super::attributes::{AttributeId, AttributeValues};
use super::program::{Check, Constant, MAX_PREFIX_BYTES, Program};
use super::ranges::{Dimension, Span};
use crate::filter::comparison::Comparison;
use crate::filter::value::{Number, Value};

/// The most terms that multiplying out an `AND` of alternatives may give. One long list of alternatives still gets a
/// term for each.
const MAX_PRODUCT: usize = 16;
/// The most keys in a term. With this many equalities, a term is narrow enough.
const MAX_KEYS: usize = 6;

/// The hash of an attribute with a value or a prefix. Its top six bits are those of the attribute's number, so that
/// all terms list their keys in one order of attributes.
pub(super) type Key = u64;

/// One alternative of a filter, reduced to conditions that an event must meet to satisfy it.
#[derive(Clone, Default)]
pub(super) struct Term {
    /// The equalities and prefixes that the event must have, sorted.
    pub(super) keys: Vec<Key>,
    /// The narrowest range that the event must reach. `None` if the term has no range.
    pub(super) span: Option<Span>,
}

/// The keys and ranges of one event, with which the tree is searched.
pub(super) struct Probe {
    /// The key of each value and of each prefix that filters ask for, sorted.
    pub(super) keys: Vec<Key>,
    /// Each attribute's least and greatest value, sorted by dimension.
    spans: Vec<Span>,
}

/// A term before its ranges have been cut down to one.
#[derive(Clone, Default)]
struct Conjunction {
    keys: Vec<Key>,
    spans: Vec<Span>,
}

/// The terms of a program, always in the same order.
pub(super) fn of(program: &Program, hasher: &RandomState) -> Vec<Term> {
    alternatives(program, hasher).into_iter().map(Conjunction::into_term).collect()
}

/// One term of a program, by its number in that order.
pub(super) fn nth(program: &Program, number: u16, hasher: &RandomState) -> Term {
    alternatives(program, hasher).swap_remove(number.into()).into_term()
}

fn alternatives(program: &Program, hasher: &RandomState) -> Vec<Conjunction> {
    match program {
        Program::Check { attribute, is_negated: false, check } => of_check(*attribute, check, hasher),
        Program::Check { .. } | Program::Other(_) => vec![Conjunction::default()],
        Program::Any(parts) => {
            let all: Vec<_> = parts.iter().flat_map(|part| alternatives(part, hasher)).collect();
            if all.iter().any(Conjunction::is_empty) { vec![Conjunction::default()] } else { all }
        }
        Program::All(parts) => {
            let mut factors: Vec<_> = parts.iter().map(|part| alternatives(part, hasher)).collect();
            factors.sort_by_key(Vec::len);
            factors.iter().fold(vec![Conjunction::default()], |product, factor| {
                // A long list is worth its terms where there is no other equality to go by.
                let is_needed = product.len() == 1 && product[0].keys.is_empty();
                if product.len() * factor.len() > MAX_PRODUCT && !is_needed {
                    return product;
                }
                product.iter().flat_map(|left| factor.iter().map(|right| left.and(right))).collect()
            })
        }
    }
}

fn of_check(attribute: AttributeId, check: &Check, hasher: &RandomState) -> Vec<Conjunction> {
    let keyed = |key: Option<Key>| Conjunction { keys: key.into_iter().collect(), spans: Vec::new() };
    let spanned = |span: Option<Span>| vec![Conjunction { keys: Vec::new(), spans: span.into_iter().collect() }];
    let key_of = |constant: &Constant| {
        let value = constant.value();
        key(attribute, &value, value.as_number(), hasher)
    };
    match check {
        Check::Equals(constant) => vec![keyed(key_of(constant))],
        Check::OneOf(list) => list.iter().map(|constant| keyed(key_of(constant))).collect(),
        Check::StartsWith(prefix) => {
            let start = &prefix.as_bytes()[..prefix.len().min(MAX_PREFIX_BYTES)];
            vec![keyed((!start.is_empty()).then(|| prefix_key(attribute, start, hasher)))]
        }
        Check::Inequality(side, bound) => spanned(point(attribute, &bound.value()).map(|at| match side {
            Comparison::Lt | Comparison::Le => Span { low: 0, ..at },
            _ => Span { high: u64::MAX, ..at },
        })),
        Check::Between(ends) => {
            let ends = point(attribute, &ends[0].value()).zip(point(attribute, &ends[1].value()));
            spanned(ends.and_then(|(low, high)| Span { high: u64::MAX, ..low }.intersection(&Span { low: 0, ..high })))
        }
    }
}

impl Conjunction {
    fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.spans.is_empty()
    }

    /// The conjunction of both. Two ranges on one attribute become their overlap. An array can meet both without having
    /// a value in that overlap, but its least and greatest values then lie on either side of it.
    fn and(&self, other: &Self) -> Self {
        let mut spans = self.spans.clone();
        for span in &other.spans {
            match spans.iter_mut().find_map(|own| Some((own.intersection(span)?, own))) {
                Some((overlap, own)) => *own = overlap,
                None => spans.push(*span),
            }
        }
        Self { keys: [&self.keys[..], &other.keys].concat(), spans }
    }

    fn into_term(mut self) -> Term {
        self.keys.sort_unstable();
        self.keys.dedup();
        self.keys.truncate(MAX_KEYS);
        Term { keys: self.keys, span: self.spans.into_iter().min_by_key(|span| span.high - span.low) }
    }
}

impl Probe {
    pub(super) fn new(values: &AttributeValues<'_>, hasher: &RandomState) -> Self {
        let (mut keys, mut spans) = (Vec::new(), Vec::new());
        for (attribute, prefix_lengths) in values.present() {
            for value in values.at(attribute) {
                let number = value.as_number();
                keys.extend(key(attribute, value, number, hasher));
                spans.extend(point(attribute, value));
                if let (Value::Text(text), Some(number)) = (value, number) {
                    spans.extend(point(attribute, &Value::Number(number, text)));
                }
                if let (Some(text), 1..) = (value.as_text(), prefix_lengths) {
                    let lengths = (1..=text.len().min(MAX_PREFIX_BYTES)).filter(|n| prefix_lengths >> (n - 1) & 1 == 1);
                    keys.extend(lengths.map(|length| prefix_key(attribute, &text.as_bytes()[..length], hasher)));
                }
            }
        }
        keys.sort_unstable();
        keys.dedup();
        spans.sort_unstable_by_key(|span| (span.dimension, span.low));
        spans.dedup_by(|later, kept| {
            kept.high = if later.dimension == kept.dimension { later.high } else { kept.high };
            later.dimension == kept.dimension
        });
        Self { keys, spans }
    }

    pub(super) fn span(&self, dimension: Dimension) -> Option<&Span> {
        self.spans.binary_search_by_key(&dimension, |span| span.dimension).ok().map(|index| &self.spans[index])
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.spans
    }
}

/// The key of a value. Text that is a `number` has the key of that number, so that either form finds a filter on the
/// other.
fn key(attribute: AttributeId, value: &Value<'_>, number: Option<Number>, hasher: &RandomState) -> Option<Key> {
    let hash = match (value, number) {
        (_, Some(Number::Integer(whole))) => hasher.hash_one((attribute, 2_u8, whole)),
        (_, Some(Number::Real(real))) if real.fract() == 0.0 => hasher.hash_one((attribute, 2_u8, real as i128)),
        (_, Some(Number::Real(real))) => hasher.hash_one((attribute, 4_u8, real.to_bits())),
        (Value::Bool(value), _) => hasher.hash_one((attribute, 0_u8, value)),
        (Value::Text(text), _) => hasher.hash_one((attribute, 1_u8, text)),
        _ => return None,
    };
    Some(tagged(attribute, hash))
}

fn prefix_key(attribute: AttributeId, start: &[u8], hasher: &RandomState) -> Key {
    tagged(attribute, hasher.hash_one((attribute, 3_u8, start)))
}

fn tagged(attribute: AttributeId, hash: u64) -> Key {
    u64::from(attribute) << 58 | hash >> 6
}

/// A number's or a text's position on its dimension, as a range of one point. Values that differ may share a point, but
/// their order is never reversed.
fn point(attribute: AttributeId, value: &Value<'_>) -> Option<Span> {
    let of_number = |number: f64| {
        // Adding zero turns -0 into 0.
        let bits = (number + 0.0).to_bits();
        if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }
    };
    let (is_text, at) = match value {
        Value::Number(number, _) => (false, of_number(number.rounded())),
        Value::Text(text) => (true, u64::from_be_bytes(std::array::from_fn(|n| *text.as_bytes().get(n).unwrap_or(&0)))),
        _ => return None,
    };
    Some(Span { dimension: attribute << 1 | u32::from(is_text), low: at, high: at })
}
