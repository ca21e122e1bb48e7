//! JSON, read straight into fields.
//!
//! serde_json decodes only the escapes in strings. It would refuse the `NaN` and `Infinity` that
//! Python writes, and pass `3.0` or a long id through a float.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::SmallVec;

use super::field::Field;
use super::{excerpt, value};
use crate::base::{Error, Result, ensure};
use crate::tensor::{DType, check_rank};

/// How deep a value may nest that is passed over.
const DEEPEST: usize = 128;
const RAGGED: &str = "the lists differ in length or depth; pad them to one shape";

/// Where an object's key is, with its quotes, and where its value is.
pub(super) type Member = (Range<usize>, Range<usize>);

/// Lists the members of the object that is all of `text`.
pub(super) fn members(text: &str, members: &mut Vec<Member>) -> Result<()> {
    members.clear();
    let mut json = Json { text, at: 0 };
    json.expect(b'{', "an object")?;
    json.items(b'}', |json| json.member(0).map(|member| members.push(member)))?;
    json.end()
}

/// The items of the list that is all of `text`.
pub(super) fn list(text: &str) -> Result<Vec<&str>> {
    let (mut json, mut items) = (Json { text, at: 0 }, Vec::new());
    json.expect(b'[', "a list")?;
    json.items(b']', |json| json.skip(0).map(|item| items.push(&text[item])))?;
    json.end().map(|()| items)
}

/// The content of a string that is given with its quotes.
pub(super) fn unquote(string: &str) -> Result<Cow<'_, str>> {
    if !string.contains('\\') {
        return Ok(string[1..string.len() - 1].into());
    }
    let bad =
        |_| Error::invalid(format_args!("{} has an escape that is not valid", excerpt(string)));
    serde_json::from_str(string).map(Cow::Owned).map_err(bad)
}

/// Adds the elements of a value or of nested lists, and returns their shape.
pub(super) fn push(field: &mut Field, text: &str) -> Result<SmallVec<[usize; 8]>> {
    let (mut json, mut nesting) = (Json { text, at: 0 }, Nesting::default());
    json.elements(field, &mut nesting, 0)?;
    json.end()?;
    Ok(nesting.sizes.into_iter().flatten().collect())
}

#[derive(Default)]
struct Nesting {
    /// For each depth, the length of the first list that ended there.
    sizes: SmallVec<[Option<usize>; 8]>,
    has_rank: bool,
}

struct Json<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Json<'a> {
    fn elements(&mut self, field: &mut Field, nesting: &mut Nesting, depth: usize) -> Result<()> {
        if !self.eat(b'[') {
            ensure!(depth == nesting.sizes.len(), "{RAGGED}");
            nesting.has_rank = true;
            return self.element(field);
        }
        if depth == nesting.sizes.len() {
            ensure!(!nesting.has_rank, "{RAGGED}");
            check_rank(depth + 1)?;
            nesting.sizes.push(None);
        }
        let count = self.items(b']', |json| json.elements(field, nesting, depth + 1))?;
        nesting.has_rank = true;
        ensure!(*nesting.sizes[depth].get_or_insert(count) == count, "{RAGGED}");
        Ok(())
    }

    fn element(&mut self, field: &mut Field) -> Result<()> {
        match self.peek() {
            Some(b'"') => value::push(field, &unquote(self.string()?)?),
            Some(b'{') => Err(Error::invalid("an object cannot be an element")),
            _ => {
                let word = self.word()?;
                ensure!(field.dtype() != DType::String, "{} is not a string", excerpt(word));
                value::push(field, word)
            }
        }
    }

    fn member(&mut self, depth: usize) -> Result<Member> {
        if self.peek() != Some(b'"') {
            return Err(self.unexpected("a key in double quotes"));
        }
        let key = self.skip(depth)?;
        self.expect(b':', "`:`")?;
        Ok((key, self.skip(depth)?))
    }

    /// Passes over a value, and returns where it is.
    fn skip(&mut self, depth: usize) -> Result<Range<usize>> {
        ensure!(depth < DEEPEST, "a value is nested more than {DEEPEST} deep");
        let (first, start) = (self.peek(), self.at);
        if self.eat(b'[') {
            self.items(b']', |json| json.skip(depth + 1).map(drop))?;
        } else if self.eat(b'{') {
            self.items(b'}', |json| json.member(depth + 1).map(drop))?;
        } else if first == Some(b'"') {
            self.string()?;
        } else {
            self.word()?;
        }
        Ok(start..self.at)
    }

    /// Reads and counts the rest of a list or an object.
    fn items(&mut self, end: u8, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<usize> {
        let mut count = 0;
        while !self.eat(end) {
            if count > 0 {
                self.expect(b',', if end == b']' { "`,` or `]`" } else { "`,` or `}`" })?;
            }
            item(self)?;
            count += 1;
        }
        Ok(count)
    }

    /// The string that starts here, with its quotes.
    fn string(&mut self) -> Result<&'a str> {
        let rest = &self.text[self.at..];
        let is_escaped =
            |at| rest[..at].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
        let end = rest.match_indices('"').skip(1).find(|&(at, _)| !is_escaped(at));
        let (end, _) =
            end.ok_or_else(|| Error::invalid("not valid JSON: a string is never closed"))?;
        self.at += end + 1;
        Ok(&rest[..=end])
    }

    /// A number, or a word such as `true`.
    fn word(&mut self) -> Result<&'a str> {
        let rest = &self.text[self.at..];
        let is_part =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
        let length = rest.bytes().take_while(is_part).count();
        self.at += length;
        if length == 0 { Err(self.unexpected("a value")) } else { Ok(&rest[..length]) }
    }

    fn end(&mut self) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.unexpected("nothing more")))
    }

    fn expect(&mut self, byte: u8, expected: &str) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.unexpected(expected)) }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        let rest = self.text.as_bytes()[self.at..].trim_ascii_start();
        self.at = self.text.len() - rest.len();
        rest.first().copied()
    }

    fn unexpected(&self, expected: &str) -> Error {
        let (before, rest) = self.text.split_at(self.at);
        let found = if rest.is_empty() { "the end".into() } else { excerpt(rest) };
        let place = before.chars().count() + 1;
        Error::invalid(format_args!(
            "not valid JSON: expected {expected} at character {place}, but found {found}"
        ))
    }
}
