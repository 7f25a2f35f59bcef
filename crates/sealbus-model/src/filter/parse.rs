//! Text to expression. `sqlparser` does the grammar; this file narrows SQL to the filter language.

use sqlparser::ast::{self, BinaryOperator, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator};
use sqlparser::tokenizer::Location;

use super::comparison::Comparison;
use super::expr::{Expr, LikeToken, Operand, Test};
use super::sql::{SqlText, start_of};
use super::time::TimeLiteral;
use super::value::Number;
use crate::limits::{MAX_FILTER_DEPTH, MAX_PATTERN_CHARS};
use crate::path::is_reserved;
use crate::{FilterError, Path, TopicFilter};

/// A lookup of whether a mesh indexes a subject as a number (`true`) or as text (`false`). It gives `None` for a
/// subject that is not indexed.
pub(crate) type IndexedTypes<'a> = &'a dyn Fn(&Operand) -> Option<bool>;

/// Reads a filter that someone has just written. With `indexed`, it refuses a literal whose type is not its subject's.
pub(super) fn parse(text: &str, indexed: Option<IndexedTypes<'_>>) -> Result<Expr, FilterError> {
    Translator { text: SqlText(text), is_new: true, indexed }.translate()
}

/// Reads a filter that has been accepted before. Its literals are not checked again, so that stored filters always
/// open.
pub(super) fn parse_stored(text: &str) -> Result<Expr, FilterError> {
    Translator { text: SqlText(text), is_new: false, indexed: None }.translate()
}

/// A translator from `sqlparser`'s syntax tree to an [`Expr`].
#[derive(Clone, Copy)]
struct Translator<'a> {
    text: SqlText<'a>,
    /// Whether the filter has just been written, so that doubtful literals are refused.
    is_new: bool,
    indexed: Option<IndexedTypes<'a>>,
}

/// The kind of test that a literal is in, which decides how the literal is read.
#[derive(Clone, Copy, PartialEq)]
enum LiteralContext {
    Plain,
    /// In `<`, `<=`, `>`, `>=` or `BETWEEN`.
    Ordered,
    /// Compared with `$time`.
    Instant,
}

impl LiteralContext {
    fn beside(other: &ast::Expr, is_ordered: bool) -> Self {
        match (is_time(other), is_ordered) {
            (true, _) => Self::Instant,
            (false, true) => Self::Ordered,
            (false, false) => Self::Plain,
        }
    }
}

impl Translator<'_> {
    fn translate(&self) -> Result<Expr, FilterError> {
        self.condition(&self.text.parse()?, 0)
    }

    fn condition(&self, tree: &ast::Expr, depth: usize) -> Result<Expr, FilterError> {
        if depth > MAX_FILTER_DEPTH {
            return Err(self.text.too_deep(start_of(tree)));
        }
        match tree {
            ast::Expr::Nested(inner) => self.condition(inner, depth),
            ast::Expr::BinaryOp { op: op @ BinaryOperator::And, .. } => self.terms(tree, op, depth).map(Expr::And),
            ast::Expr::BinaryOp { op: op @ BinaryOperator::Or, .. } => self.terms(tree, op, depth).map(Expr::Or),
            ast::Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                Ok(Expr::Not(self.condition(expr, depth + 1)?.into()))
            }
            ast::Expr::Function(call) => self.function(call, start_of(tree), depth),
            _ => self.test(tree),
        }
    }

    /// Flattens a chain of one operator with a loop, since a long chain is a deep tree.
    fn terms(&self, tree: &ast::Expr, joiner: &BinaryOperator, depth: usize) -> Result<Vec<Expr>, FilterError> {
        let (mut terms, mut pending) = (Vec::new(), vec![tree]);
        while let Some(next) = pending.pop() {
            match next {
                ast::Expr::Nested(inner) => pending.push(inner),
                ast::Expr::BinaryOp { left, op, right } if op == joiner => pending.extend([&**right, &**left]),
                term => terms.push(self.condition(term, depth + 1)?),
            }
        }
        Ok(terms)
    }

    fn function(&self, call: &ast::Function, at: Location, depth: usize) -> Result<Expr, FilterError> {
        use {FunctionArg::Unnamed, FunctionArgExpr::Expr as Argument};
        let arguments = match (&call.parameters, &call.args) {
            (FunctionArguments::None, FunctionArguments::List(list)) => list.args.as_slice(),
            _ => &[],
        };
        match (call.name.to_string().to_ascii_uppercase().as_str(), arguments) {
            ("ANY", [Unnamed(Argument(array)), Unnamed(Argument(condition))])
                if let Operand::Field(path) = self.operand(array, LiteralContext::Plain)? =>
            {
                Ok(Expr::Any(path, Self { indexed: None, ..*self }.condition(condition, depth + 1)?.into()))
            }
            ("TOPIC", [Unnamed(Argument(pattern))])
                if let Operand::Text(text) = self.operand(pattern, LiteralContext::Plain)? =>
            {
                let parsed = text.parse::<TopicFilter>();
                let parsed = parsed.map_err(|error| self.text.error(start_of(pattern), error.to_string()))?;
                Ok(Expr::Test(Operand::Topic, Test::Topic(parsed)))
            }
            ("TOPIC", _) if let Some(parts) = self.topic_parts(arguments) => {
                Ok(Expr::Test(Operand::Topic, Test::TopicTemplate(parts)))
            }
            _ => Err(self.text.error(at, "the only functions are ANY(field, condition) and TOPIC('a/+/#')")),
        }
    }

    /// The arguments of `TOPIC('a', $member, '#')`. `None` unless they make a topic filter once they are filled in.
    fn topic_parts(&self, arguments: &[FunctionArg]) -> Option<Vec<Operand>> {
        let part = |argument: &FunctionArg| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(tree)) => self.operand(tree, LiteralContext::Plain).ok(),
            _ => None,
        };
        let parts: Vec<Operand> = arguments.iter().map(part).collect::<Option<_>>()?;
        let levels = parts.iter().map(|part| match part {
            Operand::Text(text) => Some(text.as_str()),
            other => matches!(other, Operand::Member(_)).then_some("member"),
        });
        levels.collect::<Option<Vec<_>>>()?.join("/").parse::<TopicFilter>().ok()?;
        (!parts.iter().all(Operand::is_literal)).then_some(parts)
    }

    fn test(&self, tree: &ast::Expr) -> Result<Expr, FilterError> {
        let (subject, is_ordered, test) = match tree {
            ast::Expr::BinaryOp { left, op, right } => {
                let comparison = match op {
                    BinaryOperator::Eq => Comparison::Eq,
                    BinaryOperator::NotEq => Comparison::Ne,
                    BinaryOperator::Lt => Comparison::Lt,
                    BinaryOperator::LtEq => Comparison::Le,
                    BinaryOperator::Gt => Comparison::Gt,
                    BinaryOperator::GtEq => Comparison::Ge,
                    _ => return Err(self.text.error(start_of(tree), "expected a comparison")),
                };
                let subject = self.compared(left, right, !comparison.is_equality())?;
                let other = self.compared(right, left, !comparison.is_equality())?;
                return Ok(Expr::Test(subject, Test::Compare(comparison, other)));
            }
            ast::Expr::Between { expr, negated, low, high } => {
                let (low, high) = (self.compared(low, expr, true)?, self.compared(high, expr, true)?);
                (&**expr, true, Test::Between { negated: *negated, low, high })
            }
            ast::Expr::In { expr, target: ast::InTarget::List(list), negated, global: false } => {
                let list = list.iter().map(|item| self.compared(item, expr, false)).collect::<Result<_, _>>()?;
                (&**expr, false, Test::In { negated: *negated, list })
            }
            ast::Expr::Like { negated, any: false, expr, pattern, escape_char } => {
                let tokens = self.pattern(pattern, escape_char.as_deref())?;
                self.compared(pattern, expr, false)?;
                (&**expr, false, Test::Like { negated: *negated, pattern: tokens })
            }
            ast::Expr::IsNull(expr) => (&**expr, false, Test::Null { negated: false }),
            ast::Expr::IsNotNull(expr) => (&**expr, false, Test::Null { negated: true }),
            bare => match self.operand(bare, LiteralContext::Plain) {
                Ok(Operand::Field(_) | Operand::Bool(_)) => {
                    self.require_indexed_type(&Operand::Bool(true), bare, start_of(bare))?;
                    (bare, false, Test::Compare(Comparison::Eq, Operand::Bool(true)))
                }
                _ => return Err(self.text.error(start_of(bare), "expected a condition, such as field = 'value'")),
            },
        };
        Ok(Expr::Test(
            self.operand(subject, if is_ordered { LiteralContext::Ordered } else { LiteralContext::Plain })?,
            test,
        ))
    }

    /// Reads an operand that is compared with `other`.
    fn compared(&self, tree: &ast::Expr, other: &ast::Expr, is_ordered: bool) -> Result<Operand, FilterError> {
        let operand = self.operand(tree, LiteralContext::beside(other, is_ordered))?;
        self.require_indexed_type(&operand, other, start_of(tree)).map(|()| operand)
    }

    fn require_indexed_type(&self, literal: &Operand, subject: &ast::Expr, at: Location) -> Result<(), FilterError> {
        let Some(is_indexed_as_number) = self.indexed else { return Ok(()) };
        let subject = self.operand(subject, LiteralContext::Plain)?;
        let wanted = match (is_indexed_as_number(&subject), literal) {
            (Some(true), Operand::Text(_) | Operand::TimeText(_) | Operand::Bool(_)) => "a number, without quotes",
            (Some(false), Operand::Number(_) | Operand::Bool(_)) => "text, in single quotes",
            _ => return Ok(()),
        };
        Err(self.text.error(at, format!("the stream's index compares {subject} only with {wanted}")))
    }

    fn operand(&self, tree: &ast::Expr, context: LiteralContext) -> Result<Operand, FilterError> {
        let fail = |cause: &str| self.text.error(start_of(tree), cause);
        let field = |names: &[ast::Ident]| match names.iter().find(|name| !is_field_name(name)) {
            Some(name) => Err(self.text.error(name.span.start, format!("expected a field or a value, found: {name}"))),
            None => Ok(Operand::Field(Path(names.iter().map(|name| name.value.clone()).collect()))),
        };
        match tree {
            ast::Expr::Nested(inner) => self.operand(inner, context),
            _ if is_time(tree) => Ok(Operand::Time),
            ast::Expr::Identifier(name) if name.quote_style.is_none() && name.value == "$topic" => Ok(Operand::Topic),
            ast::Expr::Identifier(name) if name.quote_style.is_none() && name.value.starts_with("$topic.") => {
                Operand::topic_level(&name.value)
                    .ok_or_else(|| fail("a topic's levels are $topic.1, $topic.2 and so on"))
            }
            ast::Expr::Identifier(name) if name.quote_style.is_none() && name.value.starts_with("$member") => {
                let member = Operand::member(&name.value).ok_or_else(|| fail("expected $member, or $member.KEY"))?;
                (context != LiteralContext::Instant)
                    .then_some(member)
                    .ok_or_else(|| fail("$member is text, and no time"))
            }
            ast::Expr::Identifier(name) => field(std::slice::from_ref(name)),
            ast::Expr::CompoundIdentifier(names) => field(names),
            ast::Expr::Value(literal) => match &literal.value {
                ast::Value::Null => Ok(Operand::Null),
                ast::Value::Boolean(value) => Ok(Operand::Bool(*value)),
                ast::Value::Number(text, _) | ast::Value::SingleQuotedString(text)
                    if context == LiteralContext::Instant =>
                {
                    text.parse().map(Operand::Instant).map_err(|error| fail(&format!("{error}")))
                }
                ast::Value::Number(text, _) if self.is_new && is_out_of_range(text) => {
                    Err(fail("the number is out of range"))
                }
                ast::Value::Number(text, _) if Number::parse(text).is_some() => Ok(Operand::Number(text.clone())),
                ast::Value::SingleQuotedString(text)
                    if context == LiteralContext::Ordered && TimeLiteral::looks_like_date(text) =>
                {
                    match TimeLiteral::parse(text) {
                        Some(time) => Ok(Operand::TimeText(time.into())),
                        None if self.is_new => {
                            Err(fail("this is no valid date or time; write one as 2024-01-31 or 2024-01-31T12:00:00Z"))
                        }
                        None => Ok(Operand::Text(text.clone())),
                    }
                }
                ast::Value::SingleQuotedString(text) => Ok(Operand::Text(text.clone())),
                _ => Err(fail("expected a field or a value")),
            },
            _ => Err(fail("expected a field or a value")),
        }
    }

    fn pattern(&self, tree: &ast::Expr, escape: Option<&ast::Expr>) -> Result<Vec<LikeToken>, FilterError> {
        let fail = |cause: &str| self.text.error(start_of(tree), cause);
        let Operand::Text(text) = self.operand(tree, LiteralContext::Plain)? else {
            return Err(fail("LIKE takes a pattern in single quotes"));
        };
        let escape = match escape.map(|escape| self.operand(escape, LiteralContext::Plain)).transpose()? {
            None => None,
            Some(Operand::Text(text)) if text.chars().count() == 1 => text.chars().next(),
            Some(_) => return Err(fail("ESCAPE takes one character in single quotes")),
        };
        let (mut tokens, mut chars) = (Vec::new(), text.chars());
        while let Some(next) = chars.next() {
            tokens.push(match next {
                _ if Some(next) == escape => {
                    LikeToken::Literal(chars.next().ok_or_else(|| fail("the pattern ends in its escape"))?)
                }
                '%' => LikeToken::AnyString,
                '_' => LikeToken::AnyChar,
                _ => LikeToken::Literal(next),
            });
        }
        if tokens.len() > MAX_PATTERN_CHARS {
            return Err(fail(&format!("the pattern is longer than the limit of {MAX_PATTERN_CHARS} characters")));
        }
        Ok(tokens)
    }
}

/// Whether a number literal would be read as another number: infinity, zero, or a whole number that has lost digits.
fn is_out_of_range(text: &str) -> bool {
    let Some(Number::Real(real)) = Number::parse(text) else { return false };
    let digits = text.split(['e', 'E']).next().unwrap_or_default();
    real.is_infinite()
        || (real == 0.0 && digits.contains(|digit| ('1'..='9').contains(&digit)))
        || !text.contains(['.', 'e', 'E'])
}

fn is_field_name(name: &ast::Ident) -> bool {
    match name.quote_style {
        Some(quote) => quote == '"',
        None => !is_reserved(&name.value) && !name.value.starts_with('$'),
    }
}

fn is_time(tree: &ast::Expr) -> bool {
    match tree {
        ast::Expr::Nested(inner) => is_time(inner),
        ast::Expr::Identifier(name) => name.quote_style.is_none() && name.value == "$time",
        _ => false,
    }
}
