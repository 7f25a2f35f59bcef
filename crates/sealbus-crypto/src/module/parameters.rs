//! A module's parameters, as in `deadband:field=temp:by=0.5`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use sealbus_model::check_label;

const MAX_BYTES: usize = 1024;

/// The named values that configure a module. A value holds no control character, and a comma or a colon only between
/// double quotes.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Refuses any parameter that is not among `known`.
    pub(crate) fn allow_only(&self, known: &[&str]) -> Result<(), String> {
        match self.0.keys().find(|name| !known.contains(&name.as_str())) {
            Some(_) if known.is_empty() => Err("it takes no parameters".into()),
            Some(name) => Err(format!("it has no parameter {name}, only {}", known.join(" and "))),
            None => Ok(()),
        }
    }

    pub(crate) fn split_outside_quotes(text: &str, separator: char) -> impl Iterator<Item = &str> {
        let mut is_quoted = false;
        text.split(move |next| {
            is_quoted ^= next == '"';
            next == separator && !is_quoted
        })
    }
}

impl FromStr for Parameters {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES || text.contains(char::is_control) || text.matches('"').count() % 2 == 1 {
            return Err(format!("parameters are at most {MAX_BYTES} bytes, on one line, with every quote closed"));
        }
        let mut parameters = BTreeMap::new();
        for pair in Self::split_outside_quotes(text, ':').filter(|_| !text.is_empty()) {
            let (name, value) = (pair.split_once('=').map(|(name, value)| (name.trim(), value.trim())))
                .filter(|(name, _)| check_label("parameter", name).is_ok())
                .filter(|(_, value)| Self::split_outside_quotes(value, ',').count() == 1)
                .ok_or_else(|| format!("write each parameter as NAME=VALUE, not {pair:?}"))?;
            if parameters.insert(name.to_owned(), value.to_owned()).is_some() {
                return Err(format!("the parameter {name} is given twice"));
            }
        }
        Ok(Self(parameters))
    }
}

impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(":"))
    }
}

sealbus_model::serde_as_text!(Parameters);
