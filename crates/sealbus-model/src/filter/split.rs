//! Taking the tests of a stream's partition fields out of a filter.

use super::comparison::Comparison;
use super::expr::{Expr, Operand, Test};
use crate::{Prefix, TopicFilter};

/// The prefixes that an event must have to pass `expr`, each with what it must pass besides. There may be more than
/// `limit` only if no fewer would do.
pub(crate) fn split(expr: &Expr, fields: &[Operand], limit: usize) -> Vec<(Prefix, Option<Expr>)> {
    let (mut rest, mut prefixes) = (conjuncts(expr), vec![Prefix::default()]);
    for field in fields {
        let fits = |(_, (values, _)): &(usize, Listed)| prefixes.len() * values.len() <= limit;
        let found = rest.iter().enumerate().filter_map(|(at, term)| Some((at, listed(term, field)?))).find(fits);
        let Some((at, (values, left))) = found else { break };
        prefixes = prefixes.iter().flat_map(|prefix| values.iter().map(|value| prefix.child(value))).collect();
        rest.splice(at..=at, left);
    }
    match expr {
        Expr::Or(terms) if prefixes == [Prefix::default()] => {
            let each: Vec<_> = terms.iter().flat_map(|term| split(term, fields, limit)).collect();
            let is_split = each.iter().all(|(prefix, _)| !prefix.is_empty());
            if is_split { each } else { vec![(Prefix::default(), Some(expr.clone()))] }
        }
        _ => {
            let rest = if rest.len() > 1 { Some(Expr::And(rest)) } else { rest.pop() };
            prefixes.into_iter().map(|prefix| (prefix, rest.clone())).collect()
        }
    }
}

/// Whether all events that pass `expr` have one and the same value of `field`.
pub(crate) fn fixes(expr: &Expr, field: &Operand) -> bool {
    let is_template = |term: &Expr| match term {
        Expr::Test(subject, Test::Compare(Comparison::Eq, other)) => [(subject, other), (other, subject)]
            .iter()
            .any(|pair| matches!(pair, (own, Operand::Member(_)) if *own == field)),
        Expr::Test(_, Test::TopicTemplate(parts)) => {
            let text = |part: &Operand| if let Operand::Text(text) = part { text.clone() } else { "member".into() };
            let pattern = parts.iter().map(text).collect::<Vec<_>>().join("/").parse();
            pattern.is_ok_and(|pattern| in_topic(&pattern, field).is_some())
        }
        _ => false,
    };
    conjuncts(expr).iter().any(|term| is_template(term) || listed(term, field).is_some_and(|(all, _)| all.len() == 1))
}

/// The values of a field that a test allows, and what else the test asks.
type Listed = (Vec<String>, Option<Expr>);

fn conjuncts(expr: &Expr) -> Vec<Expr> {
    if let Expr::And(terms) = expr { terms.iter().flat_map(conjuncts).collect() } else { vec![expr.clone()] }
}

/// `None` unless the expression lists the values of `field`.
fn listed(expr: &Expr, field: &Operand) -> Option<Listed> {
    let values = |list: &[Operand]| Some((list.iter().map(value).collect::<Option<_>>()?, None));
    match expr {
        Expr::Test(subject, Test::Compare(Comparison::Eq, other)) => match (subject, other) {
            (own, literal) | (literal, own) if own == field => values(std::slice::from_ref(literal)),
            (Operand::Topic, Operand::Text(topic)) if !topic.contains(['+', '#']) => {
                in_topic(&topic.parse().ok()?, field)
            }
            _ => None,
        },
        Expr::Test(subject, Test::In { negated: false, list }) if subject == field => values(list),
        Expr::Test(_, Test::Topic(pattern)) => in_topic(pattern, field),
        Expr::Or(terms) => {
            let each: Vec<Listed> = terms.iter().map(|term| listed(term, field)).collect::<Option<_>>()?;
            let left = each.first()?.1.clone();
            let is_alike = each.iter().all(|(_, other)| *other == left);
            is_alike.then(|| (each.into_iter().flat_map(|(values, _)| values).collect(), left))
        }
        _ => None,
    }
}

/// The value that a topic filter gives `$topic.N`, and the same filter with `+` for that level.
fn in_topic(pattern: &TopicFilter, field: &Operand) -> Option<Listed> {
    let Operand::TopicLevel(level) = *field else { return None };
    let value = pattern.literal_level(level).filter(|value| !value.is_empty())?;
    let mut levels: Vec<&str> = pattern.as_str().split('/').collect();
    // A first `+` matches no level that begins with `$`.
    if level > 1 || !value.starts_with('$') {
        levels[usize::from(level) - 1] = "+";
    }
    Some((vec![value.into()], Some(Expr::Test(Operand::Topic, Test::Topic(levels.join("/").parse().ok()?)))))
}

/// A literal as a partition's value.
fn value(literal: &Operand) -> Option<String> {
    match literal {
        Operand::Text(text) => Some(text.clone()),
        Operand::Number(digits) => digits.parse::<i128>().ok().map(|integer| integer.to_string()),
        _ => None,
    }
}
