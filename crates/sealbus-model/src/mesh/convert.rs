//! Converting filters to regions of a mesh's cells, and back.

use std::ops::Range;

use super::attribute::{Attribute, AttributeKind, AttributeSubject};
use super::axis::Axis;
use super::region::{Bound, MAX_REGIONS, Region};
use super::schema::Schema;
use crate::Filter;
use crate::filter::comparison::Comparison;
use crate::filter::expr::{Expr, LikeToken, Operand, Test, lower_topic_filter};
use crate::filter::value::Number;

/// The treatment of cells in which a test is true of only some events.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    /// They are left out.
    Inward,
    /// They are included.
    Outward,
}

/// The regions in which a filter is true. `None` if it would take more than [`MAX_REGIONS`].
pub(super) fn regions_of(schema: &Schema, filter: &Filter, rounding: Rounding) -> Option<Vec<Region>> {
    Converter { schema, rounding }.expression(&filter.expr, false)
}

/// The first test that cuts through cells, or that the index knows nothing of.
pub(super) fn inexact_test(schema: &Schema, filter: &Filter) -> Option<String> {
    let mut pending = vec![(&*filter.expr, false)];
    while let Some((expr, negated)) = pending.pop() {
        let rounded = |rounding| Converter { schema, rounding }.expression(expr, negated);
        match expr {
            Expr::Not(inner) => pending.push((inner, !negated)),
            Expr::And(terms) | Expr::Or(terms) => pending.extend(terms.iter().rev().map(|term| (term, negated))),
            _ if rounded(Rounding::Inward) == rounded(Rounding::Outward) => {}
            _ => return Some(format!("{}{expr}", if negated { "NOT " } else { "" })),
        }
    }
    None
}

/// A filter that is true in exactly these regions. `None` if they hold nothing, or everything.
pub(super) fn to_filter(schema: &Schema, regions: &[Region]) -> Option<Filter> {
    let conjunction = |region: &Region| {
        let bounds = schema.attributes.iter().zip(&region.0).filter_map(|(one, bound)| Some((one, bound.as_ref()?)));
        Expr::And(bounds.flat_map(|(attribute, bound)| tests(attribute, bound)).collect())
    };
    let is_filter = !regions.is_empty() && !regions.iter().any(Region::is_everything);
    is_filter.then(|| Filter::of(Expr::Or(regions.iter().map(conjunction).collect())))
}

/// Whether a subject is indexed as a number rather than as text. `None` if it is not indexed at all.
pub(super) fn is_indexed_as_number(schema: &Schema, subject: &Operand) -> Option<bool> {
    let attribute = schema.attributes.iter().find(|attribute| operand(attribute) == *subject)?;
    Some(matches!(attribute.kind, AttributeKind::Number(_)))
}

/// A converter of expressions to regions, for one schema and one way of rounding.
struct Converter<'a> {
    schema: &'a Schema,
    rounding: Rounding,
}

impl Converter<'_> {
    /// The regions where the expression is true, or with `negated` false. Unknown is neither. `None` if there are too
    /// many.
    fn expression(&self, expr: &Expr, negated: bool) -> Option<Vec<Region>> {
        match expr {
            Expr::Not(inner) => self.expression(inner, !negated),
            Expr::And(terms) | Expr::Or(terms) => {
                let needs_all = matches!(expr, Expr::And(_)) != negated;
                self.combine(needs_all, terms.iter().map(|term| self.expression(term, negated)))
            }
            Expr::Test(subject, test) => self.test(subject, test, negated),
            Expr::Any(..) => Some(self.undecided()),
        }
    }

    fn test(&self, subject: &Operand, test: &Test, negated: bool) -> Option<Vec<Region>> {
        let compare = |comparison: Comparison, other, negated: bool| {
            Some(self.comparison(subject, if negated { comparison.opposite() } else { comparison }, other))
        };
        match test {
            Test::Compare(comparison, other) => compare(*comparison, other, negated),
            Test::Between { negated: own, low, high } => {
                let (negated, ends) = (negated != *own, [(Comparison::Ge, low), (Comparison::Le, high)]);
                self.combine(!negated, ends.map(|(comparison, end)| compare(comparison, end, negated)))
            }
            Test::In { negated: own, list } => {
                let negated = negated != *own;
                self.combine(negated, list.iter().map(|one| compare(Comparison::Eq, one, negated)))
            }
            Test::Like { negated: own, pattern } if negated == *own => Some(self.pattern(subject, pattern)),
            Test::Topic(pattern) => match lower_topic_filter(pattern) {
                (same, true) => self.expression(&same, negated),
                (wider, false) if !negated && self.rounding == Rounding::Outward => self.expression(&wider, false),
                _ => Some(self.undecided()),
            },
            Test::Like { .. } | Test::Null { .. } | Test::TopicTemplate(_) => Some(self.undecided()),
        }
    }

    /// The intersection of the terms with `needs_all`, and otherwise their union.
    fn combine(&self, needs_all: bool, terms: impl IntoIterator<Item = Option<Vec<Region>>>) -> Option<Vec<Region>> {
        let neutral = if needs_all { vec![self.schema.everything()] } else { Vec::new() };
        terms.into_iter().try_fold(neutral, |so_far, term| {
            let term = term?;
            let regions = match needs_all {
                true => {
                    Region::union(so_far.iter().flat_map(|one| term.iter().filter_map(|two| one.intersection(two))))
                }
                false => Region::union(so_far.into_iter().chain(term)),
            };
            (regions.len() <= MAX_REGIONS).then_some(regions)
        })
    }

    fn comparison(&self, subject: &Operand, comparison: Comparison, other: &Operand) -> Vec<Region> {
        match (subject, comparison, other) {
            (Operand::Number(_) | Operand::Text(_), _, Operand::Field(_) | Operand::Topic) => {
                self.comparison(other, comparison.mirrored(), subject)
            }
            (_, Comparison::Eq, Operand::Text(text)) => {
                self.pattern(subject, &text.chars().map(LikeToken::Literal).collect::<Vec<_>>())
            }
            (_, _, Operand::Number(text)) => match self.indexing(subject).next().zip(Number::parse(text)) {
                Some(((position, AttributeKind::Number(axis)), number)) => {
                    let ranges = self.ranges(axis, comparison, number).into_iter();
                    let bounds = ranges.filter(|cells| !cells.is_empty()).map(Bound::Cells);
                    Region::union(bounds.map(|bound| self.region([(position, bound)])))
                }
                _ => self.undecided(),
            },
            _ => self.undecided(),
        }
    }

    fn ranges(&self, axis: &Axis, comparison: Comparison, value: Number) -> [Range<u32>; 2] {
        let is_inward = self.rounding == Rounding::Inward;
        let sides = |is_above_inclusive| {
            let cut = axis.cut(value, is_above_inclusive);
            let (end, start) = if is_inward { (cut.start, cut.end) } else { (cut.end, cut.start) };
            (0..end, start..axis.cells())
        };
        let ((less, at_least), (at_most, more)) = (sides(true), sides(false));
        match comparison {
            Comparison::Eq => [at_least.start..at_most.end, 0..0],
            Comparison::Ne => [less, more],
            Comparison::Lt => [less, 0..0],
            Comparison::Le => [at_most, 0..0],
            Comparison::Gt => [more, 0..0],
            Comparison::Ge => [at_least, 0..0],
        }
    }

    fn pattern(&self, subject: &Operand, pattern: &[LikeToken]) -> Vec<Region> {
        let all = || self.indexing(subject).filter_map(|(position, kind)| Some((position, implied(kind, pattern)?)));
        match (all().find(|(_, (_, is_exact))| *is_exact), self.rounding) {
            (Some((position, (bound, _))), _) => vec![self.region([(position, bound)])],
            (None, Rounding::Outward) => vec![self.region(all().map(|(position, (bound, _))| (position, bound)))],
            (None, Rounding::Inward) => Vec::new(),
        }
    }

    /// The attributes that index a subject, each with its position in the schema.
    fn indexing(&self, subject: &Operand) -> impl Iterator<Item = (usize, &AttributeKind)> {
        let all = self.schema.attributes.iter().enumerate();
        all.filter(move |(_, attribute)| operand(attribute) == *subject).map(|(position, one)| (position, &one.kind))
    }

    fn region(&self, bounds: impl IntoIterator<Item = (usize, Bound)>) -> Region {
        let mut region = self.schema.everything();
        bounds.into_iter().for_each(|(position, bound)| region.0[position] = Some(bound));
        region
    }

    /// The regions for a test that the index cannot decide: everything when rounding outward, and otherwise nothing.
    fn undecided(&self) -> Vec<Region> {
        (self.rounding == Rounding::Outward).then(|| self.schema.everything()).into_iter().collect()
    }
}

/// The bound that a pattern implies on an attribute, and whether the two are equivalent. `None` if it implies none.
fn implied(kind: &AttributeKind, pattern: &[LikeToken]) -> Option<(Bound, bool)> {
    let mut tokens = pattern.to_vec();
    let is_suffix = matches!(kind, AttributeKind::Suffix(_));
    is_suffix.then(|| tokens.reverse());
    let literal = tokens.iter().map_while(|token| if let LikeToken::Literal(one) = token { Some(*one) } else { None });
    let mut literal: Vec<char> = literal.collect();
    let rest = &tokens[literal.len()..];
    let bytes = |literal: &[char]| match is_suffix {
        true => kind.indexed_part(&literal.iter().rev().collect::<String>()),
        false => kind.indexed_part(&literal.iter().collect::<String>()),
    };
    let length = |literal: &[char]| literal.iter().map(|one| one.len_utf8()).sum::<usize>();
    let room = match kind {
        AttributeKind::Number(_) => return None,
        AttributeKind::Text => return rest.is_empty().then(|| (Bound::Exact(bytes(&literal)), true)),
        AttributeKind::Prefix(room) | AttributeKind::Suffix(room) => usize::from(*room),
    };
    if rest.is_empty() && length(&literal) < room {
        return Some((Bound::Exact(bytes(&literal)), true));
    }
    let is_exact =
        length(&literal) <= room && !rest.is_empty() && rest.iter().all(|token| *token == LikeToken::AnyString);
    while length(&literal) > room {
        literal.pop();
    }
    (!literal.is_empty()).then(|| (Bound::StartsWith(bytes(&literal)), is_exact))
}

fn operand(attribute: &Attribute) -> Operand {
    match &attribute.subject {
        AttributeSubject::Field(path) => Operand::Field(path.clone()),
        AttributeSubject::Topic => Operand::Topic,
    }
}

/// Tests that together are true exactly within a bound.
fn tests(attribute: &Attribute, bound: &Bound) -> Vec<Expr> {
    let is_suffix = matches!(attribute.kind, AttributeKind::Suffix(_));
    let text = |bytes: &[u8]| {
        let forward: Vec<u8> = if is_suffix { bytes.iter().rev().copied().collect() } else { bytes.to_vec() };
        String::from_utf8_lossy(&forward).into_owned()
    };
    let tests = match (&attribute.kind, bound) {
        (AttributeKind::Number(axis), Bound::Cells(cells)) => {
            let edge = |comparison, cell| Test::Compare(comparison, Operand::Number(axis.edge_text(cell)));
            let below = (cells.end < axis.cells()).then(|| edge(Comparison::Lt, cells.end));
            let from = (cells.start > 0 || below.is_none()).then(|| edge(Comparison::Ge, cells.start));
            from.into_iter().chain(below).collect()
        }
        (_, Bound::Exact(bytes)) => vec![Test::Compare(Comparison::Eq, Operand::Text(text(bytes)))],
        (_, Bound::StartsWith(bytes)) => {
            let mut pattern: Vec<LikeToken> = text(bytes).chars().map(LikeToken::Literal).collect();
            pattern.insert(if is_suffix { 0 } else { pattern.len() }, LikeToken::AnyString);
            vec![Test::Like { negated: false, pattern }]
        }
        (_, Bound::Cells(_)) => Vec::new(),
    };
    tests.into_iter().map(|test| Expr::Test(operand(attribute), test)).collect()
}
