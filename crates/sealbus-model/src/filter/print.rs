//! Expression to text: the canonical form in which a filter is stored and sent.

use std::fmt::{self, Display, Formatter};

use super::comparison::Comparison;
use super::expr::{Expr, LikeToken, Operand, Test};

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let grouped = |term: &Self| match (self, term) {
            (Self::And(_) | Self::Not(_), Self::Or(_)) | (Self::Not(_), Self::And(_)) => format!("({term})"),
            _ => term.to_string(),
        };
        match self {
            Self::And(terms) => f.write_str(&terms.iter().map(grouped).collect::<Vec<_>>().join(" AND ")),
            Self::Or(terms) => f.write_str(&terms.iter().map(grouped).collect::<Vec<_>>().join(" OR ")),
            Self::Not(inner) => write!(f, "NOT {}", grouped(inner)),
            Self::Any(path, inner) => write!(f, "ANY({path}, {inner})"),
            Self::Test(_, test @ (Test::Topic(_) | Test::TopicTemplate(_))) => test.fmt(f),
            Self::Test(subject, test) => write!(f, "{subject} {test}"),
        }
    }
}

impl Display for Test {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        match self {
            Self::Compare(comparison, other) => {
                let symbol = match comparison {
                    Comparison::Eq => "=",
                    Comparison::Ne => "<>",
                    Comparison::Lt => "<",
                    Comparison::Le => "<=",
                    Comparison::Gt => ">",
                    Comparison::Ge => ">=",
                };
                write!(f, "{symbol} {other}")
            }
            Self::Between { negated, low, high } => write!(f, "{}BETWEEN {low} AND {high}", not(negated)),
            Self::In { negated, list } => {
                write!(f, "{}IN ({})", not(negated), list.iter().map(Operand::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Like { negated, pattern } => write!(f, "{}LIKE {}", not(negated), print_pattern(pattern)),
            Self::Null { negated } => write!(f, "IS {}NULL", not(negated)),
            Self::Topic(pattern) => write!(f, "TOPIC({})", Operand::Text(pattern.to_string())),
            Self::TopicTemplate(parts) => {
                write!(f, "TOPIC({})", parts.iter().map(Operand::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

fn print_pattern(pattern: &[LikeToken]) -> String {
    let escaped = pattern.iter().any(|token| matches!(token, LikeToken::Literal('%' | '_')));
    let mut text = String::new();
    for token in pattern {
        match token {
            LikeToken::AnyString => text.push('%'),
            LikeToken::AnyChar => text.push('_'),
            LikeToken::Literal(special @ ('%' | '_' | '!')) if escaped => text.extend(['!', *special]),
            LikeToken::Literal(plain) => text.push(*plain),
        }
    }
    format!("{}{}", Operand::Text(text), if escaped { " ESCAPE '!'" } else { "" })
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(path) => path.fmt(f),
            Self::Topic => f.write_str("$topic"),
            Self::TopicLevel(level) => write!(f, "$topic.{level}"),
            Self::Time => f.write_str("$time"),
            Self::Member(None) => f.write_str("$member"),
            Self::Member(Some(key)) => write!(f, "$member.{key}"),
            Self::Null => f.write_str("NULL"),
            Self::Bool(value) => f.write_str(if *value { "TRUE" } else { "FALSE" }),
            Self::Number(text) => f.write_str(text),
            Self::Text(text) => write!(f, "'{}'", text.replace('\'', "''")),
            Self::Instant(time) => write!(f, "'{time}'"),
            Self::TimeText(time) => write!(f, "'{}'", time.text.replace('\'', "''")),
        }
    }
}
