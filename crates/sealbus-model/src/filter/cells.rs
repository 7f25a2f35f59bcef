//! Between filters and regions of a mesh's cells.

use std::ops::Range;

use super::{Comparison, Expr, Filter, Glyph, Number, Operand, Test, lowered};
use crate::mesh::{Attribute, Axis, Bound, Kind, MAX_REGIONS, Region, Schema, Subject};

/// What becomes of cells in which a test is true of some events only.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    Inward,
    Outward,
}

/// `None` if it would take too many.
pub(crate) fn regions_of(schema: &Schema, filter: &Filter, rounding: Rounding) -> Option<Vec<Region>> {
    Conversion { schema, rounding }.expression(&filter.expr, false)
}

/// The first test that cuts through cells, or that the index knows nothing of.
pub(crate) fn inexact_test(schema: &Schema, filter: &Filter) -> Option<String> {
    let mut pending = vec![(&*filter.expr, false)];
    while let Some((expr, negated)) = pending.pop() {
        let rounded = |rounding| Conversion { schema, rounding }.expression(expr, negated);
        match expr {
            Expr::Not(inner) => pending.push((inner, !negated)),
            Expr::And(terms) | Expr::Or(terms) => pending.extend(terms.iter().rev().map(|term| (term, negated))),
            _ if rounded(Rounding::Inward) == rounded(Rounding::Outward) => {}
            _ => return Some(format!("{}{expr}", if negated { "NOT " } else { "" })),
        }
    }
    None
}

/// `None` for nothing, and for everything.
pub(crate) fn to_filter(schema: &Schema, regions: &[Region]) -> Option<Filter> {
    let conjunction = |region: &Region| {
        let bounds = schema.attributes.iter().zip(&region.0).filter_map(|(one, bound)| Some((one, bound.as_ref()?)));
        Expr::And(bounds.flat_map(|(attribute, bound)| tests(attribute, bound)).collect())
    };
    let is_filter = !regions.is_empty() && !regions.iter().any(Region::is_everything);
    is_filter.then(|| Filter::of(Expr::Or(regions.iter().map(conjunction).collect())))
}

/// `None` if it is not indexed at all.
pub(super) fn is_indexed_as_number(schema: &Schema, subject: &Operand) -> Option<bool> {
    let attribute = schema.attributes.iter().find(|attribute| operand(attribute) == *subject)?;
    Some(matches!(attribute.kind, Kind::Number(_)))
}

struct Conversion<'a> {
    schema: &'a Schema,
    rounding: Rounding,
}

impl Conversion<'_> {
    /// Where the expression is true, or with `negated` false. Unknown is neither.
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
            Test::Topic(pattern) => match lowered(pattern) {
                (same, true) => self.expression(&same, negated),
                (wider, false) if !negated && self.rounding == Rounding::Outward => self.expression(&wider, false),
                _ => Some(self.undecided()),
            },
            Test::Like { .. } | Test::Null { .. } => Some(self.undecided()),
        }
    }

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
                self.pattern(subject, &text.chars().map(Glyph::Exactly).collect::<Vec<_>>())
            }
            (_, _, Operand::Number(text)) => match self.indexing(subject).next().zip(Number::parse(text)) {
                Some(((place, Kind::Number(axis)), number)) => {
                    let ranges = self.ranges(axis, comparison, number).into_iter();
                    let bounds = ranges.filter(|cells| !cells.is_empty()).map(Bound::Cells);
                    Region::union(bounds.map(|bound| self.region([(place, bound)])))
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

    fn pattern(&self, subject: &Operand, pattern: &[Glyph]) -> Vec<Region> {
        let all = || self.indexing(subject).filter_map(|(place, kind)| Some((place, implied(kind, pattern)?)));
        match (all().find(|(_, (_, is_exact))| *is_exact), self.rounding) {
            (Some((place, (bound, _))), _) => vec![self.region([(place, bound)])],
            (None, Rounding::Outward) => vec![self.region(all().map(|(place, (bound, _))| (place, bound)))],
            (None, Rounding::Inward) => Vec::new(),
        }
    }

    fn indexing(&self, subject: &Operand) -> impl Iterator<Item = (usize, &Kind)> {
        let all = self.schema.attributes.iter().enumerate();
        all.filter(move |(_, attribute)| operand(attribute) == *subject).map(|(place, one)| (place, &one.kind))
    }

    fn region(&self, bounds: impl IntoIterator<Item = (usize, Bound)>) -> Region {
        let mut region = self.schema.everything();
        bounds.into_iter().for_each(|(place, bound)| region.0[place] = Some(bound));
        region
    }

    fn undecided(&self) -> Vec<Region> {
        (self.rounding == Rounding::Outward).then(|| self.schema.everything()).into_iter().collect()
    }
}

/// What a pattern implies of an attribute, and whether that is all it says.
fn implied(kind: &Kind, pattern: &[Glyph]) -> Option<(Bound, bool)> {
    let mut glyphs = pattern.to_vec();
    let is_suffix = matches!(kind, Kind::Suffix(_));
    is_suffix.then(|| glyphs.reverse());
    let literal = glyphs.iter().map_while(|glyph| if let Glyph::Exactly(one) = glyph { Some(*one) } else { None });
    let mut literal: Vec<char> = literal.collect();
    let rest = &glyphs[literal.len()..];
    let bytes = |literal: &[char]| match is_suffix {
        true => kind.indexed_part(&literal.iter().rev().collect::<String>()),
        false => kind.indexed_part(&literal.iter().collect::<String>()),
    };
    let length = |literal: &[char]| literal.iter().map(|one| one.len_utf8()).sum::<usize>();
    let room = match kind {
        Kind::Number(_) => return None,
        Kind::Text => return rest.is_empty().then(|| (Bound::Is(bytes(&literal)), true)),
        Kind::Prefix(room) | Kind::Suffix(room) => usize::from(*room),
    };
    if rest.is_empty() && length(&literal) < room {
        return Some((Bound::Is(bytes(&literal)), true));
    }
    let is_exact = length(&literal) <= room && !rest.is_empty() && rest.iter().all(|glyph| *glyph == Glyph::AnyRun);
    while length(&literal) > room {
        literal.pop();
    }
    (!literal.is_empty()).then(|| (Bound::Begins(bytes(&literal)), is_exact))
}

fn operand(attribute: &Attribute) -> Operand {
    match &attribute.subject {
        Subject::Field(path) => Operand::Field(path.clone()),
        Subject::Topic => Operand::Topic,
    }
}

fn tests(attribute: &Attribute, bound: &Bound) -> Vec<Expr> {
    let is_suffix = matches!(attribute.kind, Kind::Suffix(_));
    let text = |bytes: &[u8]| {
        let forward: Vec<u8> = if is_suffix { bytes.iter().rev().copied().collect() } else { bytes.to_vec() };
        String::from_utf8_lossy(&forward).into_owned()
    };
    let tests = match (&attribute.kind, bound) {
        (Kind::Number(axis), Bound::Cells(cells)) => {
            let edge = |comparison, cell| Test::Compare(comparison, Operand::Number(axis.edge_text(cell)));
            let below = (cells.end < axis.cells()).then(|| edge(Comparison::Lt, cells.end));
            let from = (cells.start > 0 || below.is_none()).then(|| edge(Comparison::Ge, cells.start));
            from.into_iter().chain(below).collect()
        }
        (_, Bound::Is(bytes)) => vec![Test::Compare(Comparison::Eq, Operand::Text(text(bytes)))],
        (_, Bound::Begins(bytes)) => {
            let mut pattern: Vec<Glyph> = text(bytes).chars().map(Glyph::Exactly).collect();
            pattern.insert(if is_suffix { 0 } else { pattern.len() }, Glyph::AnyRun);
            vec![Test::Like { negated: false, pattern }]
        }
        (_, Bound::Cells(_)) => Vec::new(),
    };
    tests.into_iter().map(|test| Expr::Test(operand(attribute), test)).collect()
}

impl Comparison {
    fn opposite(self) -> Self {
        match self {
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Lt => Self::Ge,
            Self::Le => Self::Gt,
            Self::Gt => Self::Le,
            Self::Ge => Self::Lt,
        }
    }
}
