//! Finding the header and the delimiter, below any title.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::number::is_number;
use super::preamble::Preamble;
use super::split::split_row;
use crate::read::input::PushbackReader;
use crate::read::lines::TextLines;
use crate::read::options::ReadOptions;

/// The delimiters that are tried. A tie goes to the later one.
const DELIMITERS: [u8; 4] = *b"|,;\t";
/// The most lines in which the header is looked for.
pub(super) const MAX_LINES: usize = 20;

/// The features of one line that tell a header from a title or a row of data.
struct LineShape {
    /// The line's position among those that were read.
    index: usize,
    delimiter: u8,
    /// The number of cells.
    width: usize,
    /// The number of cells that are not empty.
    filled: usize,
    has_number: bool,
    /// Whether the line is a note, such as `Station:,Oslo` or `# Exported, by night`.
    is_comment: bool,
    /// Whether at least half of its cells are empty ones at its end, as in `Report,,,`.
    is_padded_title: bool,
    is_one_word: bool,
    follows_blank: bool,
}

/// The delimiter that was chosen for the header, and any doubts about the choice of line and delimiter.
pub(super) struct HeaderGuess {
    pub(super) delimiter: u8,
    /// Whether the header has another delimiter in it too.
    pub(super) has_other_delimiter: bool,
    /// Why it may be the wrong line. `None` if nothing suggests that.
    pub(super) warning: Option<&'static str>,
}

/// Skips any title, and leaves the header as the next line of the input.
pub(super) fn find(
    lines: &mut TextLines,
    input: &mut PushbackReader,
    options: &ReadOptions,
) -> io::Result<HeaderGuess> {
    let (mut line, mut first_number) = (Vec::new(), lines.number());
    let is_above = |number| options.header_line.is_some_and(|header| number < header);
    while lines.append(input, &mut line)? && (is_above(first_number) || line.trim_ascii().is_empty()) {
        line.clear();
        first_number = lines.number();
    }
    let (mut read, mut shapes) = (vec![line], Vec::new());
    let mut may_be_title = false;
    let header = loop {
        let (index, line) = (read.len() - 1, &read[read.len() - 1]);
        let Some(shape) = LineShape::of(line, index, delimiter_of(line, options), shapes.last()) else { break None };
        if shape.filled > 0 {
            let fits = |last: &&LineShape| match last.width {
                1 => shape.width == 1,
                width => LineShape::of(line, index, last.delimiter, None).is_some_and(|it| it.width == width),
            };
            if let Some(last) =
                shapes.last().filter(fits).filter(|last| last.can_be_header(&shapes[..shapes.len() - 1]))
            {
                may_be_title = shape.follows_blank && !shape.has_number;
                break Some(last.index);
            }
            if !shapes.is_empty() && shape.has_number && !shape.is_comment && !shape.follows_blank {
                break None;
            }
            shapes.push(shape);
        }
        let mut next = Vec::new();
        if options.header_line.is_some() || read.len() == MAX_LINES || !lines.append(input, &mut next)? {
            break None;
        }
        read.push(next);
    };
    let first = shapes.first().map_or(0, |shape| shape.index);
    let header = header.unwrap_or(first);
    lines.unread(input, &join(&read[header..]), first_number + header as u64);
    let warning = match header > first {
        true => Some("and the lines above it are skipped as a title"),
        false => may_be_title.then_some("but an empty line follows it, as one would a title"),
    };
    let has_other_delimiter =
        options.delimiter.is_none() && scores(&read[header]).iter().filter(|score| **score > 0).count() > 1;
    Ok(HeaderGuess { delimiter: delimiter_of(&read[header], options), has_other_delimiter, warning })
}

/// Joins lines, to be read again. Reading dropped the line feed of each CRLF, so those are restored, except the last
/// line's, which is still in the input.
fn join(lines: &[Vec<u8>]) -> Vec<u8> {
    let ending = |index: usize| if index + 1 < lines.len() && lines[index].ends_with(b"\r") { "\n" } else { "" };
    (0..lines.len()).flat_map(|index| [&lines[index][..], ending(index).as_bytes()]).collect::<Vec<_>>().concat()
}

impl LineShape {
    /// Examines a line. `None` if it is not a whole row.
    fn of(line: &[u8], index: usize, delimiter: u8, above: Option<&Self>) -> Option<Self> {
        let (mut text, mut spans) = (String::from_utf8_lossy(line).into_owned().into_bytes(), Vec::new());
        split_row(&mut text, delimiter, &mut spans, |_| Ok(false)).ok()?.ok()?;
        let text = String::from_utf8(text).ok()?;
        let cells: Vec<_> = spans.iter().map(|cell| cell.text(&text)).collect();
        let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
        let used = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        Some(Self {
            index,
            delimiter,
            width: cells.len(),
            filled,
            has_number: cells.iter().any(|cell| is_number(cell)),
            is_comment: cells[0].ends_with(':') || cells[0].starts_with("# "),
            is_padded_title: 2 * used <= cells.len(),
            is_one_word: cells.len() == 1 && !cells[0].contains(' '),
            follows_blank: above.is_some_and(|above| above.index + 1 < index),
        })
    }

    /// Whether this line can be the header below the lines `above`, given that the next row is as wide as it is.
    fn can_be_header(&self, above: &[Self]) -> bool {
        if above.is_empty() {
            return if self.width == 1 { self.is_one_word } else { !self.is_comment && !self.is_padded_title };
        }
        let is_title = |line: &Self| {
            line.is_comment || 2 * line.filled <= self.filled || (self.follows_blank && line.filled < self.filled)
        };
        let is_full =
            self.filled > 1 || (self.width == 2 && !self.is_padded_title && above.iter().all(|line| line.filled == 1));
        is_full && !self.is_comment && !self.is_padded_title && (self.filled == 1 || above.iter().all(is_title))
    }
}

/// Why a row with these cells may not be a header. `None` if it looks like one.
pub(super) fn warning_for(names: &[&str]) -> Option<&'static str> {
    match names.iter().filter(|name| name.is_empty()).count() {
        _ if names.iter().any(|name| is_number(name)) => Some("but it has numbers, as a row of data would"),
        unnamed => (2 * unnamed > names.len()).then_some("but most of its cells are empty"),
    }
}

/// Whether a first line is more likely of CSV than of prose or a log. It is if it is a preamble, or has several cells,
/// none a number, and no space after a comma.
pub(crate) fn looks_like_csv(line: &[u8]) -> bool {
    if Preamble::of(line).is_some() {
        return true;
    }
    let line = line.trim_ascii();
    let (text, delimiter) = (String::from_utf8_lossy(line), char::from(delimiter_of(line, &ReadOptions::default())));
    let cells: Vec<&str> = text.split(delimiter).collect();
    cells.len() > 1
        && cells
            .iter()
            .all(|cell| !is_number(cell) && !cell.starts_with(|first: char| first == ' ' || first.is_ascii_digit()))
}

fn delimiter_of(line: &[u8], options: &ReadOptions) -> u8 {
    let preferred = (options.prefers_tabs && line.contains(&b'\t')).then_some(b'\t');
    let best = DELIMITERS.into_iter().zip(scores(line)).filter(|(_, score)| *score > 0).max_by_key(|(_, score)| *score);
    options.delimiter.or(preferred).or(best.map(|(delimiter, _)| delimiter)).unwrap_or(b',')
}

/// How often each delimiter comes outside quotes. Semicolons and tabs get one more, since each cell between them may
/// well have a comma. A tab after a comma or a semicolon is only padding.
fn scores(line: &[u8]) -> [usize; DELIMITERS.len()] {
    let unquoted = || line.split(|byte| *byte == b'"').step_by(2);
    DELIMITERS.map(|delimiter| {
        let pairs = unquoted().flat_map(|part| [&0].into_iter().chain(part).zip(part));
        let count =
            pairs.filter(|(last, next)| **next == delimiter && (delimiter != b'\t' || !b",;".contains(last))).count();
        count + usize::from(count > 0 && b";\t".contains(&delimiter))
    })
}

/// Makes the names distinct, since an event cannot have two fields of one name. A name that comes again gets `_2`, `_3`
/// and so on.
pub(super) fn distinct(names: &[&str]) -> Vec<String> {
    let mut taken: BTreeSet<String> = names.iter().map(|name| (*name).to_owned()).collect();
    let mut next_suffix = BTreeMap::new();
    let name_for = |name: &&str| {
        let Some(suffix) = next_suffix.insert((*name).to_owned(), 2) else { return (*name).to_owned() };
        let free = (suffix..).find(|suffix| taken.insert(format!("{name}_{suffix}"))).unwrap_or(suffix);
        next_suffix.insert((*name).to_owned(), free + 1);
        format!("{name}_{free}")
    };
    names.iter().map(name_for).collect()
}
