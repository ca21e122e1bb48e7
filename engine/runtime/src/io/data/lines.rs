//! Text, line by line.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use encoding_rs::{Decoder, Encoding};

use super::field::Field;
use super::stream::Stream;
use super::{Found, LARGEST_RECORD, Request, Source, too_large};
use crate::base::{Error, ErrorKind, Result, ensure, list};
use crate::graph::Input;
use crate::io::kept::Column;
use crate::io::text;
use crate::tensor::{DType, Span};

const ADVICE: &str = "save the file as UTF-8, or set `encoding` (`--encoding`), \
                      which is windows-1252 for Excel's plain CSV in western languages";
const CHUNK: usize = 1 << 16;
/// A noncharacter, which Unicode sets aside for such a use.
const DAMAGE: &str = "\u{fdd0}";

/// Decodes a stream and splits it at LF, CRLF and CR.
pub(super) struct Lines {
    name: Arc<str>,
    stream: Stream,
    decoder: Decoder,
    bytes: Vec<u8>,
    decoded: String,
    /// The current line and those after it, each ending in LF.
    text: String,
    /// Where the current line is in `text`, with its LF.
    line: Range<usize>,
    /// The current line's number; 0 before the first.
    pub(super) number: u64,
    /// While set, `text` keeps every line, so that they can be read again.
    is_held: bool,
    follows_cr: bool,
    /// What comes after `text`, if not more of it.
    end: Option<Result<()>>,
    bytes_read: u64,
    text_made: u64,
    /// Whether a line that is not text is passed on, with [`DAMAGE`] in place of its bad bytes.
    pub(super) goes_on: bool,
    /// What is wrong with such lines, once there has been one.
    damage: Option<Error>,
}

impl Lines {
    pub(super) fn new(stream: Stream, request: &Request) -> Result<Self> {
        let label = request.options.encoding.as_deref().unwrap_or("utf-8");
        let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            Error::invalid(format_args!(
                "`{label}` is not a WHATWG encoding label, such as windows-1252, latin1 or shift_jis"
            ))
        })?;
        Ok(Self {
            name: request.name.clone(),
            stream,
            decoder: encoding.new_decoder(),
            bytes: vec![0; CHUNK],
            decoded: String::new(),
            text: String::new(),
            line: 0..0,
            number: 0,
            is_held: false,
            follows_cr: false,
            end: None,
            bytes_read: 0,
            text_made: 0,
            goes_on: request.extras.is_job,
            damage: None,
        })
    }

    /// Moves to the next line, if there is one.
    pub(super) fn advance(&mut self) -> Result<bool> {
        self.line.start = self.line.end;
        let mut searched = 0;
        loop {
            let rest = &self.text[self.line.start..];
            let found = rest[searched..].find('\n').map(|at| searched + at);
            searched = found.unwrap_or(rest.len());
            let blame = |error: Error| error.context(format_args!("line {}", self.number + 1));
            match &self.end {
                _ if searched > LARGEST_RECORD => return Err(blame(too_large("the line"))),
                _ if found.is_some() => break,
                Some(Err(error)) => return Err(blame(error.clone())),
                Some(Ok(())) if rest.is_empty() => return Ok(false),
                Some(Ok(())) => self.text.push('\n'),
                None => self.refill(),
            }
        }
        self.line.end += searched + 1;
        self.number += 1;
        Ok(true)
    }

    /// Moves to the next line that is not blank, if there is one.
    pub(super) fn advance_past_blanks(&mut self) -> Result<bool> {
        while self.advance()? {
            if !self.line().trim().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The current line without its end.
    pub(super) fn line(&self) -> &str {
        &self.text[self.line.start..self.line.end - 1]
    }

    /// Fails if a part of the lines so far has come from bytes that are not text.
    pub(super) fn check(&self, part: &str) -> Result<()> {
        self.damage.as_ref().filter(|_| part.contains(DAMAGE)).cloned().map_or(Ok(()), Err)
    }

    /// While the lines are held: the reason why the first is not text, or else `error`.
    pub(super) fn explain(&self, error: Error) -> Error {
        let first = self.check(self.text.lines().next().unwrap_or_default());
        first.map_or_else(|damage| damage.context("line 1"), |()| error)
    }

    pub(super) fn is_file(&self) -> bool {
        self.stream.size.is_some()
    }

    /// The current line with an LF.
    pub(super) fn ended_line(&self) -> &str {
        &self.text[self.line.clone()]
    }

    /// Before the first line: keeps all that are read, until they are released.
    pub(super) fn hold(&mut self) {
        self.is_held = true;
    }

    /// The bytes up to the end of the current line, while they are held.
    pub(super) fn held(&self) -> usize {
        self.line.end
    }

    /// Goes back to just after the first `count` of the lines that are held.
    pub(super) fn rewind(&mut self, count: u64) {
        let start = self.text.split_inclusive('\n').take(count as usize).map(str::len).sum();
        (self.line, self.number) = (start..start, count);
    }

    /// Goes back to just after the first `count` lines, for the last time.
    pub(super) fn release(&mut self, count: u64) {
        self.rewind(count);
        self.is_held = false;
    }

    /// The place of a record that starts on line `number` and ends on the current one.
    pub(super) fn span(&self, number: u64) -> Span {
        let ahead = (self.text.len() - self.line.end) as f64 / self.text_made.max(1) as f64;
        let read = self.bytes_read as f64 * (1.0 - ahead);
        let progress = self.stream.size.map(|size| (read / size as f64).clamp(0.0, 1.0) as f32);
        Span::new(self.name.clone(), Some(("line", number)), progress)
    }

    fn refill(&mut self) {
        if !self.is_held {
            self.text.drain(..self.line.start);
            self.line = 0..0;
        }
        let count = match self.stream.read(&mut self.bytes) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
            Err(error) => return self.end = Some(Err(Error::invalid(error))),
        };
        self.decoded.clear();
        let (mut bytes, is_last) = (&self.bytes[..count], count == 0);
        let result = loop {
            let (decoder, decoded) = (&mut self.decoder, &mut self.decoded);
            match text::decode_more(
                decoder,
                &mut bytes,
                is_last,
                decoded,
                (ADVICE, self.goes_on.then_some(DAMAGE)),
            ) {
                Err(error) if self.goes_on && error.kind() == ErrorKind::InvalidInput => {
                    self.damage.get_or_insert(error);
                    if bytes.is_empty() {
                        break Ok(());
                    }
                }
                result => break result,
            }
        };
        if is_last || result.is_err() {
            self.end = Some(result);
        }

        let before = self.text.len();
        for piece in self.decoded.split_inclusive('\r') {
            let piece = piece.strip_prefix('\n').filter(|_| self.follows_cr).unwrap_or(piece);
            let ended = piece.strip_suffix('\r');
            self.text.push_str(ended.unwrap_or(piece));
            self.text.extend(ended.map(|_| '\n'));
            self.follows_cr = ended.is_some();
        }
        self.bytes_read += count as u64;
        self.text_made += (self.text.len() - before) as u64;
    }
}

/// Some of the lines as a person would see them.
pub(super) fn shown(part: &str) -> String {
    part.replace(DAMAGE, "\u{fffd}")
}

/// Does that to the strings of a bad record. Their lengths stay the same.
pub(super) fn mend(fields: &mut [Field]) {
    for field in fields.iter_mut().filter(|field| field.dtype() == DType::String) {
        field.bytes = shown(&String::from_utf8_lossy(&field.bytes)).into();
    }
}

/// Each line as a string, blank ones included. Its number can be kept too.
pub(super) struct Text(Lines, Vec<Column>);

impl Text {
    /// Whether lines are all that the inputs need.
    pub(super) fn serves(inputs: &[Input]) -> bool {
        matches!(inputs, [input] if input.dtype() == DType::String)
    }

    pub(super) fn open(lines: Lines, request: &Request) -> Result<Self> {
        ensure!(
            Self::serves(&request.inputs),
            "lines of text serve a single string input, not {}",
            list(request.inputs.iter().map(|input| format!("{}: {input}", input.name())))
        );
        ensure!(request.options.columns.is_empty(), "lines of text have no columns to choose from");
        Field::new(&request.inputs[0]).fit(&[])?;
        let input = request.inputs[0].name();
        let column = |name: &String| match &**name {
            _ if name == input => Ok(Column::new(name, DType::String)),
            "line" => Ok(Column::new(name, DType::I64)),
            _ => Err(Error::invalid(format_args!(
                "of lines of text, `{input}` and the number `line` can be kept, but not `{name}`"
            ))),
        };
        Ok(Self(lines, request.extras.keep.iter().map(column).collect::<Result<_>>()?))
    }
}

impl Source for Text {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        if !self.0.advance()? {
            return Ok(None);
        }
        let (line, span) = (self.0.line(), self.0.span(self.0.number));
        let fault = self.0.check(line).map_err(|error| span.in_file(error));
        for field in fields {
            match field.dtype() {
                DType::String if fault.is_err() => continue,
                DType::String => field.push_string(line.as_bytes()),
                _ => field.push_integer(self.0.number.into())?,
            }
            field.fit(&[])?;
        }
        Ok(Some((span, fault)))
    }

    fn kept(&self) -> Option<&[Column]> {
        Some(&self.1)
    }

    fn text(&self) -> Option<String> {
        Some(shown(self.0.line()))
    }
}
