//! The list of `invite --from`: names with their roles, or a table whose header also names attributes.

use sealbus_authority::PolicyError;
use sealbus_formats::{bom, split_csv_line};
use sealbus_model::{Attributes, is_attribute_key};

use crate::failure::{Exit, Failure};

const DELIMITERS: [char; 3] = [',', ';', '\t'];

/// One member of a list.
pub(super) struct Row {
    pub(super) name: String,
    pub(super) roles: Vec<String>,
    pub(super) attributes: Attributes,
}

/// The header of a list that has attributes. Each cell then counts by its place, and may hold any text.
struct Columns {
    delimiter: u8,
    /// For each column after the names, the key of its attribute, or `None` if it has roles.
    keys: Vec<Option<String>>,
}

/// The rows of a list, or its faults, each with the number of its line.
pub(super) fn rows(text: &str) -> Vec<Result<(usize, Row), (usize, Failure)>> {
    let (mut header, mut columns, mut has_rows) = (None, None::<Columns>, false);
    let mut read = |line: &str| {
        // Files that were joined together have their header again.
        if line.trim_start_matches([' ', '"']).starts_with('#') || header.as_deref() == Some(line) {
            return Ok(None);
        } else if let Some(columns) = &columns {
            return columns.row(line);
        }
        let words = words_of(&without_comment(line))?;
        match words.split_first() {
            Some((first, rest)) if !has_rows && is_header(first, rest) => {
                (header, columns) = (Some(line.to_owned()), Columns::of(line, &words)?);
                Ok(None)
            }
            Some((name, rest))
                if has_key(rest) || (name.eq_ignore_ascii_case("name") && rest.iter().any(|word| is_roles(word))) =>
            {
                Err(bad("this is a header, and is not the first line").help("remove the lines above it"))
            }
            Some((name, roles)) => {
                has_rows = true;
                Ok(Some(Row { name: name.clone(), roles: roles.into(), attributes: Attributes::new() }))
            }
            None => Ok(None),
        }
    };
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\r', '\n']).map(bom::trim));
    lines.filter_map(|(at, line)| Some(read(line).transpose()?.map(|row| (at, row)).map_err(|why| (at, why)))).collect()
}

impl Columns {
    /// Checks a header. `None` if it names no attribute.
    fn of(line: &str, words: &[String]) -> Result<Option<Self>, Failure> {
        if is_roles(&words[0]) || key_in(&words[0]).is_some() {
            let what = if is_roles(&words[0]) { "roles" } else { "an attribute" };
            return Err(
                bad(format!("the first column has {what}, and not names")).help("put the column of names first")
            );
        }
        if let Some(other) = words[1..].iter().find(|word| !is_roles(word) && key_in(word).is_none()) {
            return Err(bad(format!("the column {other} is neither roles nor an attribute"))
                .help(format!("head it role or attr.{other}, or remove it")));
        }
        if let Some(other) = words.iter().find(|word| key_in(word).is_some() && !word.starts_with("attr.")) {
            return Err(bad(format!("the heading {other} has had its case changed, and the case of a key counts"))
                .help("write attr. in lower case, and then the key as grants have it"));
        }
        if !has_key(words) {
            return Ok(None);
        }
        let delimiter = line.chars().find(|next| DELIMITERS.contains(next));
        let delimiter =
            delimiter.ok_or_else(|| bad("attributes need commas, semicolons or tabs between columns"))? as u8;
        let mut keys = Vec::new();
        for heading in cells_of(line, delimiter)?.iter().skip(1) {
            match key_in(heading.trim()).map(String::from) {
                Some(key) if !is_attribute_key(&key) => return Err(PolicyError::BadAttributeKey(key).into()),
                key @ Some(_) if keys.contains(&key) => return Err(bad(format!("two columns are headed {heading}"))),
                None if heading.trim().is_empty() => break,
                key => keys.push(key),
            }
        }
        Ok(Some(Self { delimiter, keys }))
    }

    /// Reads one line. `None` if it is blank.
    fn row(&self, line: &str) -> Result<Option<Row>, Failure> {
        let cells = cells_of(line, self.delimiter)?;
        let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty()) else { return Ok(None) };
        if last > self.keys.len() {
            return Err(bad("it has a cell under no heading").help("put quotes around a cell that holds the delimiter"));
        }
        let mut row = Row { name: cells[0].trim().into(), roles: Vec::new(), attributes: Attributes::new() };
        for (key, cell) in self.keys.iter().zip(&cells[1..]).filter(|(_, cell)| !cell.trim().is_empty()) {
            match key {
                Some(key) => _ = row.attributes.insert(key.clone(), cell.trim().into()),
                None => row.roles.extend(words_of(cell)?),
            }
        }
        Ok(Some(row))
    }
}

/// The line up to its first `#`. A spreadsheet may have put that inside quotes, which are then closed.
fn without_comment(line: &str) -> String {
    match line.split_once('#') {
        Some((before, _)) if before.matches('"').count() % 2 == 1 => format!("{before}\""),
        Some((before, _)) => before.into(),
        None => line.into(),
    }
}

/// The name and the roles on one line, which is a row of CSV. One cell may list several roles.
///
/// Spaces part words only where nothing else does, so that a name with a space in it is refused and not split.
fn words_of(line: &str) -> Result<Vec<String>, Failure> {
    let delimiters: &[char] = if line.contains(DELIMITERS) { &DELIMITERS } else { &[' '] };
    let cells = cells_of(&line.replace(delimiters, ","), b',')?;
    let words = cells.iter().flat_map(|cell| cell.split(',')).map(|word| word.trim_matches([' ', '"']));
    Ok(words.filter(|word| !word.is_empty()).map(String::from).collect())
}

fn cells_of(line: &str, delimiter: u8) -> Result<Vec<String>, Failure> {
    split_csv_line(line, delimiter).map_err(|cause| bad(cause).help("close the quote, or remove it"))
}

/// Whether a line names the columns, or is Excel's `sep=` line, which names the delimiter.
fn is_header(first: &str, rest: &[String]) -> bool {
    let is_heading =
        |word: &str| ["role", "roles"].iter().any(|one| word.eq_ignore_ascii_case(one)) || key_in(word).is_some();
    let has_heading = !rest.is_empty() && (is_heading(first) || rest.iter().any(|word| is_heading(word)));
    has_heading || ["name", "sep="].iter().any(|heading| first.eq_ignore_ascii_case(heading))
}

/// Whether a column has roles, as those headed `role`, `Roles` and `role 2` do.
fn is_roles(heading: &str) -> bool {
    heading.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("role"))
}

fn has_key(words: &[String]) -> bool {
    words.iter().any(|word| key_in(word).is_some())
}

/// What follows `attr.` in a heading.
fn key_in(heading: &str) -> Option<&str> {
    heading.split_at_checked(5).filter(|(start, _)| start.eq_ignore_ascii_case("attr.")).map(|(_, key)| key)
}

fn bad(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::BadInput, cause)
}
