//! Decimal marks and thousands separators.

use crate::base::{Error, Result, ensure};
use crate::io::data::{excerpt, value};
use crate::io::numbers::integer_range;
use crate::tensor::DType;

/// What may separate thousands, apart from the other mark.
const SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’'];

/// Reads the numbers of a table, which has one decimal mark.
pub(super) struct Marks {
    decimal: Option<char>,
    /// Whether the mark was given, or shown by a number that can be read in only one way.
    is_certain: bool,
    /// Whether `1.234` is a decimal when nothing shows the mark.
    trusts_points: bool,
    plain: String,
}

impl Marks {
    pub(super) fn new(decimal: Option<char>, trusts_points: bool) -> Self {
        Self { decimal, is_certain: decimal.is_some(), trusts_points, plain: String::new() }
    }

    /// Takes the mark from a cell that shows it, unless the other is in use.
    pub(super) fn learn(&mut self, text: &str) {
        if !self.is_certain
            && let Some(mark) = shown_by(text, &mut self.plain)
        {
            self.is_certain = *self.decimal.get_or_insert(mark) == mark;
        }
    }

    /// A number with a decimal point and no separators. What is no number is returned as it is.
    pub(super) fn plain<'a>(&'a mut self, text: &'a str, dtype: DType) -> Result<&'a str> {
        let has_points = self.is_certain && self.decimal == Some('.');
        let is_plain = |byte: u8| {
            byte.is_ascii_alphanumeric()
                || matches!(byte, b'-' | b'+')
                || byte == b'.' && has_points
        };
        if text.bytes().all(is_plain) {
            return Ok(text);
        }
        self.learn(text);
        if !self.is_certain && text.contains(['.', ',']) && respell(text, '.', &mut self.plain) {
            ensure!(
                self.trusts_points && integer_range(dtype).is_none() && !text.contains(','),
                "{} may have decimals or a thousands separator; \
                 set `decimal` (`--decimal`) to `.` or `,`",
                excerpt(text)
            );
            self.decimal = Some('.');
        }
        let mark = self.decimal.unwrap_or('.');
        if respell(text, mark, &mut self.plain) {
            Ok(&self.plain)
        } else if respell(text, other(mark), &mut self.plain) {
            let text = excerpt(text);
            Err(Error::invalid(format_args!(
                "{text} does not have this table's decimal mark, `{mark}`"
            )))
        } else {
            Ok(text)
        }
    }
}

/// Whether a cell is a number, a boolean, a list, a map or a missing value, and so not a name.
pub(super) fn is_value(text: &str) -> bool {
    let is_number = |mark| respell(text, mark, &mut String::new());
    let is_list = text.strip_prefix('[').is_some_and(|rest| !rest.starts_with(char::is_alphabetic));
    let is_list = is_list || text.starts_with("{\"");
    let is_word = value::is_missing(text) || value::boolean(text).is_some();
    !text.is_empty() && (is_number('.') || is_number(',') || is_list || is_word)
}

/// Whether a cell is a number only with a decimal comma.
pub(super) fn shows_comma(text: &str) -> bool {
    shown_by(text, &mut String::new()) == Some(',')
}

/// The only decimal mark with which `text` is a number.
fn shown_by(text: &str, scratch: &mut String) -> Option<char> {
    match ['.', ','].map(|mark| respell(text, mark, scratch)) {
        [true, false] => Some('.'),
        [false, true] => Some(','),
        _ => None,
    }
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

/// Whether `text` is a number with this decimal mark, which `plain` then holds.
fn respell(text: &str, mark: char, plain: &mut String) -> bool {
    plain.clear();
    let unsigned = text.strip_prefix(['-', '−']).inspect(|_| plain.push('-'));
    let unsigned = unsigned.or(text.strip_prefix('+')).unwrap_or(text);
    let (whole, fraction) =
        unsigned.split_once(mark).map_or((unsigned, None), |(a, b)| (a, Some(b)));
    let mut groups = whole.split(|c| c == other(mark) || SEPARATORS.contains(&c));
    let first = groups.next().unwrap_or_default();
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let may_lead = (1..=3).contains(&first.len()) && is_digits(first) && !first.starts_with('0');
    plain.push_str(first);
    for group in groups {
        if !(may_lead && group.len() == 3 && is_digits(group)) {
            return false;
        }
        plain.push_str(group);
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    plain.parse::<f64>().is_ok()
}
