//! Text to `sqlparser`'s syntax tree, and its errors and positions to ours.

use sqlparser::ast;
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Whitespace, Word};

use crate::FilterError;
use crate::limits::{MAX_FILTER_BYTES, MAX_FILTER_DEPTH};
use crate::path::is_reserved;

/// The text of a filter, to be parsed and to give errors their columns.
#[derive(Clone, Copy)]
pub(super) struct SqlText<'a>(pub(super) &'a str);

impl SqlText<'_> {
    /// Parses the whole text as one SQL expression, within the limits on size and nesting.
    pub(super) fn parse(&self) -> Result<ast::Expr, FilterError> {
        if self.0.len() > MAX_FILTER_BYTES {
            return Err(FilterError::new(1, "the filter is longer than the limit of 8 KiB"));
        }
        let tokens = self.tokens()?;
        let parser = Parser::new(&FilterDialect).with_recursion_limit(4 * MAX_FILTER_DEPTH + 8);
        let mut parser = parser.with_tokens_with_locations(tokens);
        let tree = parser.parse_expr().map_err(|error| self.parser_error(&error))?;
        let next = parser.peek_token();
        if next.token != Token::EOF {
            return Err(self.error(next.span.start, format!("expected AND, OR or the end, found: {}", next.token)));
        }
        Ok(tree)
    }

    /// Splits the text into tokens. Any that is not in the filter language is refused, so that the parser cannot reach
    /// the rest of SQL.
    fn tokens(&self) -> Result<Vec<TokenWithSpan>, FilterError> {
        let all = Tokenizer::new(&FilterDialect, self.0)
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
                Token::Placeholder(name) if name == "$topic" => {
                    // The tokenizer takes the `.2` of `$topic.2` for a number.
                    let is_level = |token: &Token| matches!(token, Token::Number(text, _) if text.starts_with('.'));
                    let level = rest.next_if(|next| next.span.start == span.end && is_level(&next.token));
                    plain_word(level.map_or(name, |level| format!("$topic{}", level.token)), None)
                }
                Token::Placeholder(name) if name == "$time" => plain_word(name, None),
                Token::Placeholder(name) if name == "$member" => {
                    let key = rest.next_if(|next| next.token == Token::Period).map(|_| rest.next());
                    plain_word(
                        key.map_or(name, |key| format!("$member.{}", key.map_or(Token::EOF, |key| key.token))),
                        None,
                    )
                }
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

    /// Converts an error of the parser, which gives its position only in its message, and none at the end of the text.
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

    pub(super) fn too_deep(&self, at: Location) -> FilterError {
        self.error(at, format!("the filter is nested deeper than the limit of {MAX_FILTER_DEPTH} levels"))
    }

    /// An error at a position that `sqlparser` gave. Line 0 stands for the end of the text.
    pub(super) fn error(&self, at: Location, cause: impl Into<String>) -> FilterError {
        let column = match at.line {
            0 => self.0.chars().count() + 1,
            line => {
                let earlier = self.0.split_inclusive('\n').take(line as usize - 1);
                earlier.map(|line| line.chars().count()).sum::<usize>() + at.column as usize
            }
        };
        FilterError::new(column, cause)
    }
}

/// The SQL dialect of filters: names in any alphabet, quoted with double quotes.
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

/// Where an expression begins. This avoids `Spanned::span`, which recurses once for each link of a chain such as `a = b
/// = c`.
pub(super) fn start_of(mut tree: &ast::Expr) -> Location {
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
