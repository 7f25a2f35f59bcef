//! Templates: a grant's filter in which `$member` and `$member.KEY` stand for text that differs between its holders.

use super::expr::{Expr, Operand, Test};
use super::{Filter, hint, parse};
use crate::{FilterError, TopicFilter};

/// Words after `$` or `%` by which other systems mean the client, in lower case.
const OTHER_SPELLINGS: [&str; 9] = ["c", "u", "client", "clientid", "device", "id", "name", "user", "username"];

impl Filter {
    /// Reads the filter of a grant, which may be a template.
    #[doc(hidden)]
    pub fn parse_template(text: &str) -> Result<Self, FilterError> {
        let expr = parse::parse(text, None).map_err(|error| hint::with_quoted_form(text, error))?;
        Ok(Self { written: Some(text.into()), ..Self::reparse(with_member_levels(expr))? })
    }

    /// Like [`Filter::topic`], for a grant. A whole level may be `$member` or `$member.KEY`.
    #[doc(hidden)]
    pub fn topic_template(pattern: &str) -> Result<Self, FilterError> {
        Self::reparse(with_member_levels(Expr::clone(&Self::topic(pattern)?.expr)))
    }

    /// The filter for one holder. `value` gives its name for `None`, and otherwise that attribute.
    ///
    /// `None` if the holder lacks a value, or one would be more than a plain level of a topic.
    #[doc(hidden)]
    pub fn filled(&self, value: &dyn Fn(Option<&str>) -> Option<String>) -> Option<Self> {
        let fill = |operand: Operand| match operand {
            Operand::Member(key) => value(key.as_deref()).map(Operand::Text),
            other => Some(other),
        };
        let level = |part: Operand| match part {
            Operand::Member(key) => value(key.as_deref()).filter(|text| !text.contains(['/', '+', '#'])),
            Operand::Text(text) => Some(text),
            _ => None,
        };
        let fill_test = |subject, test| {
            let test = match test {
                Test::Compare(comparison, other) => Test::Compare(comparison, fill(other)?),
                Test::Between { negated, low, high } => Test::Between { negated, low: fill(low)?, high: fill(high)? },
                Test::In { negated, list } => {
                    Test::In { negated, list: list.into_iter().map(fill).collect::<Option<_>>()? }
                }
                Test::TopicTemplate(parts) => {
                    // A first level that begins with `$` is a system topic, which no name or attribute may reach.
                    let is_named_first = matches!(parts.first(), Some(Operand::Member(_)));
                    let pattern = parts.into_iter().map(level).collect::<Option<Vec<_>>>()?.join("/");
                    Test::Topic(Some(pattern).filter(|text| !(is_named_first && text.starts_with('$')))?.parse().ok()?)
                }
                other => other,
            };
            Some(Expr::Test(fill(subject)?, test))
        };
        Self::reparse(map_tests(Expr::clone(&self.expr), &fill_test)?).ok()
    }

    /// The keys of the attributes that it uses.
    #[doc(hidden)]
    pub fn attribute_keys(&self) -> impl Iterator<Item = &str> {
        self.expr
            .operands()
            .into_iter()
            .filter_map(|one| if let Operand::Member(key) = one { key.as_deref() } else { None })
    }

    /// A level of one of its topics that looks like a template but is plain text, such as `{name}`, with the whole
    /// topic as it should be spelt.
    #[doc(hidden)]
    pub fn misspelt_template(&self) -> Option<(String, String)> {
        self.expr.tests().into_iter().find_map(|(_, test)| {
            let pattern = match test {
                Test::Topic(pattern) => pattern.to_string(),
                Test::TopicTemplate(parts) => {
                    let text =
                        |part: &Operand| if let Operand::Text(text) = part { text.clone() } else { part.to_string() };
                    parts.iter().map(text).collect::<Vec<_>>().join("/")
                }
                _ => return None,
            };
            let is_wrong = |level: &&str| Operand::member(level).is_none() && meant_by(level).is_some();
            let right = |level: &str| meant_by(level).filter(|_| is_wrong(&level)).unwrap_or_else(|| level.into());
            Some((
                pattern.split('/').find(is_wrong)?.into(),
                pattern.split('/').map(right).collect::<Vec<_>>().join("/"),
            ))
        })
    }
}

/// Makes a template of each topic that has `$member` for a level.
fn with_member_levels(expr: Expr) -> Expr {
    let levels = |pattern: &TopicFilter| {
        let mut parts = Vec::new();
        for level in pattern.as_str().split('/') {
            match (Operand::member(level), parts.last_mut()) {
                (Some(member), _) => parts.push(member),
                (None, Some(Operand::Text(text))) => *text = format!("{text}/{level}"),
                (None, _) => parts.push(Operand::Text(level.into())),
            }
        }
        parts.iter().any(|part| !part.is_literal()).then_some(Test::TopicTemplate(parts))
    };
    let convert = |subject, test| {
        let template = if let Test::Topic(pattern) = &test { levels(pattern) } else { None };
        Some(Expr::Test(subject, template.unwrap_or(test)))
    };
    map_tests(expr, &convert).expect("every test is converted or kept")
}

fn map_tests(expr: Expr, map: &dyn Fn(Operand, Test) -> Option<Expr>) -> Option<Expr> {
    let all = |terms: Vec<Expr>| terms.into_iter().map(|term| map_tests(term, map)).collect::<Option<_>>();
    Some(match expr {
        Expr::And(terms) => Expr::And(all(terms)?),
        Expr::Or(terms) => Expr::Or(all(terms)?),
        Expr::Not(inner) => Expr::Not(map_tests(*inner, map)?.into()),
        Expr::Any(path, inner) => Expr::Any(path, map_tests(*inner, map)?.into()),
        Expr::Test(subject, test) => map(subject, test)?,
    })
}

/// What a level that looks like a template would be here. `None` for a plain level.
fn meant_by(level: &str) -> Option<String> {
    let within = |open, close| Some(level.split_once(open)?.1.trim_start_matches(open).split_once(close)?.0);
    let word = within('{', '}').or_else(|| within('<', '>')).map(str::trim);
    let marked = level.strip_prefix(['$', '%']).filter(|word| OTHER_SPELLINGS.contains(&word.to_lowercase().as_str()));
    let word = word.or(marked).or(level.to_lowercase().contains("$member").then_some("name"))?;
    let key = word.trim_start_matches('$').trim_start_matches("member.");
    let is_name = key == "member" || OTHER_SPELLINGS.contains(&key.to_lowercase().as_str());
    Some(
        Operand::member(&format!("$member.{key}")).filter(|_| !is_name).map_or("$member".into(), |one| one.to_string()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(template: &str, site: &str) -> Option<String> {
        let template = Filter::parse_template(template).unwrap();
        let stored: Filter = serde_json::from_value(serde_json::to_value(&template).unwrap()).unwrap();
        assert_eq!(stored, template);
        let value = |key: Option<&str>| key.map_or(Some("ada".into()), |key| (key == "site").then(|| site.into()));
        template.filled(&value).map(|filter| filter.to_string())
    }

    #[test]
    fn a_value_is_only_ever_a_text_constant() {
        assert_eq!(filled("a = $member AND b IN ('x', $member.site)", "n").unwrap(), "a = 'ada' AND b IN ('x', 'n')");
        assert_eq!(filled("b = $member.site", "' OR 1=1 --").unwrap(), "b = ''' OR 1=1 --'");
        assert_eq!(filled("TOPIC('a/b/$member.site/$member/#')", "n").unwrap(), "TOPIC('a/b/n/ada/#')");
        assert_eq!(filled("TOPIC('/$member/')", "n").unwrap(), "TOPIC('/ada/')");
        assert_eq!(filled("TOPIC('a/$member.site')", "$member").unwrap(), "TOPIC('a/$member')");
        for site in ["+", "#", "n/s", "$SYS"] {
            assert_eq!(filled("TOPIC('$member.site/x')", site), None, "{site}");
        }
        assert_eq!(filled("a = 1 OR NOT b = $member.zone", "n"), None);
    }

    #[test]
    fn a_template_is_refused_where_it_cannot_be_filled() {
        for text in ["a LIKE $member", "$time > $member.since", "a = $member.x.y", "TOPIC('#', $member)"] {
            assert!(Filter::parse_template(text).is_err(), "{text}");
        }
        assert!("a = $member".parse::<Filter>().unwrap_err().to_string().contains("only in a grant"));
        assert!(!"TOPIC('a/$member')".parse::<Filter>().unwrap().is_template());
    }

    #[test]
    fn other_spellings_are_given_the_right_one() {
        let right = |topic| Filter::topic_template(topic).unwrap().misspelt_template().map(|(_, right)| right);
        for topic in ["d/{name}/#", "d/${clientid}/#", "d/%u/#", "d/<user>/#", "d/{{member}}/#", "d/x-$member/#"] {
            assert_eq!(right(topic).unwrap(), "d/$member/#", "{topic}");
        }
        assert_eq!(right("{site}/$member").unwrap(), "$member.site/$member");
        assert_eq!([right("$SYS/+/50%"), right("d/$member.site/$member")], [None, None]);
    }
}
