//! Cutting a publisher's filter down to what a subscriber with hidden fields can check.

use super::expr::{Expr, Operand};
use crate::Fields;

/// Replaces each test that the subscriber cannot repeat by whichever constant makes the whole filter more lenient,
/// and simplifies. `None` is that constant: true, or false if `negated`.
pub(super) fn weaken(expr: &Expr, negated: bool, lists: &[&Fields]) -> Option<Expr> {
    let (terms, join): (_, fn(Vec<Expr>) -> Expr) = match expr {
        Expr::And(terms) => (terms, Expr::And),
        Expr::Or(terms) => (terms, Expr::Or),
        Expr::Not(inner) => return weaken(inner, !negated, lists).map(|inner| Expr::Not(inner.into())),
        leaf => return lists.iter().all(|list| survives(leaf, negated, &[], list)).then(|| leaf.clone()),
    };
    let weakened = terms.iter().map(|term| weaken(term, negated, lists));
    let constant_is_neutral = matches!(expr, Expr::And(_)) != negated;
    let mut kept: Vec<Expr> =
        if constant_is_neutral { weakened.flatten().collect() } else { weakened.collect::<Option<_>>()? };
    if kept.len() > 1 { Some(join(kept)) } else { kept.pop() }
}

/// Whether an expression that is true (false, if `negated`) of an event stays so once `list` has projected it.
fn survives(expr: &Expr, negated: bool, base: &[String], list: &Fields) -> bool {
    match expr {
        Expr::And(terms) | Expr::Or(terms) => terms.iter().all(|term| survives(term, negated, base, list)),
        Expr::Not(inner) => survives(inner, !negated, base, list),
        Expr::Any(path, inner) => {
            let base = [base, &path.0].concat();
            (!negated || list.covers(&base[..1])) && survives(inner, negated, &base, list)
        }
        Expr::Test(subject, test) => {
            // Projecting part of an object drops the array elements that lack that part. A value that satisfied a
            // test is still there, but an absence or a claim about every element may not be.
            let has_witness = !negated && !test.is_negative();
            [subject].into_iter().chain(test.operands()).enumerate().all(|(index, operand)| {
                let whole_object = |names: &[String]| names.first().is_some_and(|_| list.covers(&names[..1]));
                match operand {
                    Operand::Field(path) => {
                        let names = [base, &path.0].concat();
                        whole_object(&names) || (has_witness && list.covers(&names))
                    }
                    // Inside ANY, a test that reads no field may hold for an element that projection drops.
                    _ if index == 0 && !base.is_empty() && !whole_object(base) => false,
                    Operand::Topic | Operand::TopicLevel(_) => list.topic,
                    Operand::Time => list.time,
                    _ => true,
                }
            })
        }
    }
}
