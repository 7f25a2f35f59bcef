//! Text to expression. `sqlparser` does the grammar; this file narrows SQL to the filter language.

use sqlparser::ast::{self, BinaryOperator, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator};
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Whitespace, Word};

use super::time::TimeLiteral;
use super::value::Number;
use super::{Comparison, Expr, FilterError, Glyph, Operand, Test};
use crate::limits::{MAX_FILTER_BYTES, MAX_FILTER_DEPTH, MAX_PATTERN_CHARS};
use crate::mesh::Schema;
use crate::{Path, TopicFilter};

const RESERVED: [&str; 11] = ["AND", "OR", "NOT", "BETWEEN", "IN", "LIKE", "ESCAPE", "IS", "NULL", "TRUE", "FALSE"];

/// Whether a field of this name needs quotes. SQL's other keywords (`date`, `value`, `user`) are ordinary names.
pub(crate) fn is_reserved(name: &str) -> bool {
    RESERVED.iter().any(|word| word.eq_ignore_ascii_case(name))
}

/// Reads a filter that someone has just written, perhaps for a mesh with this index.
pub(super) fn parse(text: &str, schema: Option<&Schema>) -> Result<Expr, FilterError> {
    read(Source { text, is_new: true, schema })
}

/// Reads a filter that has been accepted before. Its literals are not judged again, so that it always opens.
pub(super) fn parse_stored(text: &str) -> Result<Expr, FilterError> {
    read(Source { text, is_new: false, schema: None })
}

fn read(source: Source<'_>) -> Result<Expr, FilterError> {
    if source.text.len() > MAX_FILTER_BYTES {
        return Err(FilterError::new(1, "the filter is longer than the limit of 8 KiB"));
    }
    let tokens = source.tokens()?;
    let parser = Parser::new(&FilterDialect).with_recursion_limit(4 * MAX_FILTER_DEPTH + 8);
    let mut parser = parser.with_tokens_with_locations(tokens);
    let tree = parser.parse_expr().map_err(|error| source.parser_error(&error))?;
    let next = parser.peek_token();
    if next.token != Token::EOF {
        return Err(source.error(next.span.start, format!("expected AND, OR or the end, found: {}", next.token)));
    }
    source.condition(&tree, 0)
}

#[derive(Debug)]
struct FilterDialect;

impl Dialect for FilterDialect {
    fn is_delimited_identifier_start(&self, ch: char) -> bool {
        ch == '"'
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        ch.is_alphabetic() || ch == '_'
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        ch.is_alphanumeric() || ch == '_'
    }
}

#[derive(Clone, Copy)]
struct Source<'a> {
    text: &'a str,
    is_new: bool,
    schema: Option<&'a Schema>,
}

/// What a literal stands next to, which decides how it is read.
#[derive(Clone, Copy, PartialEq)]
enum Setting {
    Plain,
    /// In `<`, `<=`, `>`, `>=` or `BETWEEN`.
    Ordered,
    /// Compared with `$time`.
    Instant,
}

impl Setting {
    fn beside(other: &ast::Expr, is_ordered: bool) -> Self {
        match (is_time(other), is_ordered) {
            (true, _) => Self::Instant,
            (false, true) => Self::Ordered,
            (false, false) => Self::Plain,
        }
    }
}

impl Source<'_> {
    /// Only the tokens of the filter language, so that the parser cannot wander into the rest of SQL.
    fn tokens(&self) -> Result<Vec<TokenWithSpan>, FilterError> {
        let all = Tokenizer::new(&FilterDialect, self.text)
            .tokenize_with_location()
            .map_err(|error| self.error(error.location, error.message))?;
        let mut rest = all
            .into_iter()
            .filter(|next| {
                !matches!(next.token, Token::Whitespace(Whitespace::Space | Whitespace::Tab | Whitespace::Newline))
            })
            .peekable();
        let (mut tokens, mut depth) = (Vec::new(), 0_usize);
        while let Some(TokenWithSpan { token, span }) = rest.next() {
            let plain_word = |value, quote_style| Token::Word(Word { value, quote_style, keyword: Keyword::NoKeyword });
            let is_not = |token: &Token| matches!(token, Token::Word(word) if word.keyword == Keyword::NOT);
            let negations = tokens.iter().rev().take_while(|last: &&TokenWithSpan| is_not(&last.token)).count();
            let token = match token {
                _ if negations > MAX_FILTER_DEPTH => return Err(self.too_deep(span.start)),
                Token::Word(word) if word.quote_style.is_none() && is_reserved(&word.value) => Token::Word(word),
                Token::Word(word) => plain_word(word.value, word.quote_style),
                Token::Placeholder(name) if name == "$topic" || name == "$time" => plain_word(name, None),
                Token::Minus => match rest.next().map(|next| next.token) {
                    Some(Token::Number(digits, false)) => Token::Number(format!("-{digits}"), false),
                    _ => return Err(self.error(span.start, "filters have no arithmetic")),
                },
                Token::LParen if depth == MAX_FILTER_DEPTH => return Err(self.too_deep(span.start)),
                Token::LParen | Token::RParen => {
                    depth = if token == Token::LParen { depth + 1 } else { depth.saturating_sub(1) };
                    token
                }
                Token::DoubleEq => Token::Eq,
                Token::Number(_, false) | Token::SingleQuotedString(_) | Token::Comma | Token::Period => token,
                Token::Eq | Token::Neq | Token::Lt | Token::LtEq | Token::Gt | Token::GtEq => token,
                other => return Err(self.error(span.start, format!("{other} is not part of the filter language"))),
            };
            tokens.push(TokenWithSpan { token, span });
        }
        Ok(tokens)
    }

    fn condition(&self, tree: &ast::Expr, depth: usize) -> Result<Expr, FilterError> {
        if depth > MAX_FILTER_DEPTH {
            return Err(self.too_deep(start_of(tree)));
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
                if let Operand::Field(path) = self.operand(array, Setting::Plain)? =>
            {
                Ok(Expr::Any(path, Self { schema: None, ..*self }.condition(condition, depth + 1)?.into()))
            }
            ("TOPIC", [Unnamed(Argument(pattern))])
                if let Operand::Text(text) = self.operand(pattern, Setting::Plain)? =>
            {
                let parsed = text.parse::<TopicFilter>();
                let parsed = parsed.map_err(|error| self.error(start_of(pattern), error.to_string()))?;
                Ok(Expr::Test(Operand::Topic, Test::Topic(parsed)))
            }
            _ => Err(self.error(at, "the only functions are ANY(field, condition) and TOPIC('a/+/#')")),
        }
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
                    _ => return Err(self.error(start_of(tree), "expected a comparison")),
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
                let glyphs = self.pattern(pattern, escape_char.as_deref())?;
                self.compared(pattern, expr, false)?;
                (&**expr, false, Test::Like { negated: *negated, pattern: glyphs })
            }
            ast::Expr::IsNull(expr) => (&**expr, false, Test::Null { negated: false }),
            ast::Expr::IsNotNull(expr) => (&**expr, false, Test::Null { negated: true }),
            bare => match self.operand(bare, Setting::Plain) {
                Ok(Operand::Field(_) | Operand::Bool(_)) => {
                    self.require_indexed_type(&Operand::Bool(true), bare, start_of(bare))?;
                    (bare, false, Test::Compare(Comparison::Eq, Operand::Bool(true)))
                }
                _ => return Err(self.error(start_of(bare), "expected a condition, such as field = 'value'")),
            },
        };
        Ok(Expr::Test(self.operand(subject, if is_ordered { Setting::Ordered } else { Setting::Plain })?, test))
    }

    /// An operand that is compared with `other`.
    fn compared(&self, tree: &ast::Expr, other: &ast::Expr, is_ordered: bool) -> Result<Operand, FilterError> {
        let operand = self.operand(tree, Setting::beside(other, is_ordered))?;
        self.require_indexed_type(&operand, other, start_of(tree)).map(|()| operand)
    }

    fn require_indexed_type(&self, literal: &Operand, subject: &ast::Expr, at: Location) -> Result<(), FilterError> {
        let Some(schema) = self.schema else { return Ok(()) };
        let subject = self.operand(subject, Setting::Plain)?;
        let wanted = match (super::cells::is_indexed_as_number(schema, &subject), literal) {
            (Some(true), Operand::Text(_) | Operand::TimeText(_) | Operand::Bool(_)) => "a number, without quotes",
            (Some(false), Operand::Number(_) | Operand::Bool(_)) => "text, in single quotes",
            _ => return Ok(()),
        };
        Err(self.error(at, format!("the stream's index compares {subject} only with {wanted}")))
    }

    fn operand(&self, tree: &ast::Expr, setting: Setting) -> Result<Operand, FilterError> {
        let fail = |cause: &str| self.error(start_of(tree), cause);
        let field = |names: &[ast::Ident]| match names.iter().find(|name| !is_field_name(name)) {
            Some(name) => Err(self.error(name.span.start, format!("expected a field or a value, found: {name}"))),
            None => Ok(Operand::Field(Path(names.iter().map(|name| name.value.clone()).collect()))),
        };
        match tree {
            ast::Expr::Nested(inner) => self.operand(inner, setting),
            _ if is_time(tree) => Ok(Operand::Time),
            ast::Expr::Identifier(name) if name.quote_style.is_none() && name.value == "$topic" => Ok(Operand::Topic),
            ast::Expr::Identifier(name) => field(std::slice::from_ref(name)),
            ast::Expr::CompoundIdentifier(names) => field(names),
            ast::Expr::Value(literal) => match &literal.value {
                ast::Value::Null => Ok(Operand::Null),
                ast::Value::Boolean(value) => Ok(Operand::Bool(*value)),
                ast::Value::Number(text, _) | ast::Value::SingleQuotedString(text) if setting == Setting::Instant => {
                    text.parse().map(Operand::Instant).map_err(|error| fail(&format!("{error}")))
                }
                ast::Value::Number(text, _) if self.is_new && is_out_of_range(text) => {
                    Err(fail("the number is out of range"))
                }
                ast::Value::Number(text, _) if Number::parse(text).is_some() => Ok(Operand::Number(text.clone())),
                ast::Value::SingleQuotedString(text) if setting == Setting::Ordered && TimeLiteral::is_meant(text) => {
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

    fn pattern(&self, tree: &ast::Expr, escape: Option<&ast::Expr>) -> Result<Vec<Glyph>, FilterError> {
        let fail = |cause: &str| self.error(start_of(tree), cause);
        let Operand::Text(text) = self.operand(tree, Setting::Plain)? else {
            return Err(fail("LIKE takes a pattern in single quotes"));
        };
        let escape = match escape.map(|escape| self.operand(escape, Setting::Plain)).transpose()? {
            None => None,
            Some(Operand::Text(text)) if text.chars().count() == 1 => text.chars().next(),
            Some(_) => return Err(fail("ESCAPE takes one character in single quotes")),
        };
        let (mut glyphs, mut chars) = (Vec::new(), text.chars());
        while let Some(next) = chars.next() {
            glyphs.push(match next {
                _ if Some(next) == escape => {
                    Glyph::Exactly(chars.next().ok_or_else(|| fail("the pattern ends in its escape"))?)
                }
                '%' => Glyph::AnyRun,
                '_' => Glyph::AnyOne,
                _ => Glyph::Exactly(next),
            });
        }
        if glyphs.len() > MAX_PATTERN_CHARS {
            return Err(fail(&format!("the pattern is longer than the limit of {MAX_PATTERN_CHARS} characters")));
        }
        Ok(glyphs)
    }

    /// The parser gives its position only in its message, and none at the end of the text.
    fn parser_error(&self, error: &ParserError) -> FilterError {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return self.too_deep(Location::new(1, 1));
        };
        let located = message.rsplit_once(" at Line: ").and_then(|(cause, position)| {
            let (line, column) = position.split_once(", Column: ")?;
            Some((cause, Location::new(line.parse().ok()?, column.parse().ok()?)))
        });
        let (cause, at) = located.unwrap_or((message, Location::empty()));
        self.error(at, cause.replace("Expected:", "expected").replace("found: EOF", "but the filter ends here"))
    }

    fn too_deep(&self, at: Location) -> FilterError {
        self.error(at, format!("the filter is nested deeper than the limit of {MAX_FILTER_DEPTH} levels"))
    }

    fn error(&self, at: Location, cause: impl Into<String>) -> FilterError {
        let column = match at.line {
            0 => self.text.chars().count() + 1,
            line => {
                let earlier = self.text.split_inclusive('\n').take(line as usize - 1);
                earlier.map(|line| line.chars().count()).sum::<usize>() + at.column as usize
            }
        };
        FilterError::new(column, cause)
    }
}

/// Whether it would be read as another number: infinity, zero, or a whole number that has lost digits.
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

/// Not `Spanned::span`, which recurses once for each link of a chain such as `a = b = c`.
fn start_of(mut tree: &ast::Expr) -> Location {
    use ast::Expr as E;
    loop {
        tree = match tree {
            E::BinaryOp { left: first, .. } | E::CompoundFieldAccess { root: first, .. } => first,
            E::UnaryOp { expr, .. } | E::Between { expr, .. } | E::In { expr, .. } | E::Like { expr, .. } => expr,
            E::Nested(inner) | E::IsNull(inner) | E::IsNotNull(inner) => inner,
            E::IsTrue(inner) | E::IsFalse(inner) | E::IsNotTrue(inner) | E::IsNotFalse(inner) => inner,
            E::Identifier(name) => return name.span.start,
            E::CompoundIdentifier(names) if !names.is_empty() => return names[0].span.start,
            E::Value(value) => return value.span.start,
            E::Function(call) => return ast::Spanned::span(&call.name).start,
            _ => return Location::new(1, 1),
        }
    }
}
