//! Lines as rows of cells.

use csv_core::{ReadFieldResult, ReaderBuilder};

use crate::base::{Error, Result};
use crate::io::data::lines::Lines;
use crate::io::data::{LARGEST_RECORD, excerpt, too_large};

/// The delimiter of a table with one column. No text contains it.
pub(super) const NO_DELIMITER: char = '\0';

#[derive(Default)]
pub(super) struct Row {
    /// The line on which it starts.
    pub(super) line: u64,
    text: String,
    /// Where each cell ends in `text`, and whether it was quoted.
    ends: Vec<(usize, bool)>,
    /// What is wrong with its quotes, for lines that [go on](Lines::goes_on).
    pub(super) fault: Option<Error>,
}

impl Row {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn cell(&self, at: usize) -> &str {
        &self.text[at.checked_sub(1).map_or(0, |before| self.ends[before].0)..self.ends[at].0]
    }

    /// A cell without the spaces around it, if the row has that many.
    pub(super) fn get(&self, at: usize) -> Option<&str> {
        (at < self.len()).then(|| self.cell(at).trim())
    }

    pub(super) fn is_quoted(&self, at: usize) -> bool {
        self.ends[at].1
    }

    /// The cells without the spaces around them.
    pub(super) fn trimmed(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator {
        (0..self.len()).map(|at| self.cell(at).trim())
    }

    /// The number of cells up to the last that holds something.
    pub(super) fn used(&self) -> usize {
        self.trimmed().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    /// The number of cells that hold something.
    pub(super) fn filled(&self) -> usize {
        self.trimmed().filter(|cell| !cell.is_empty()).count()
    }

    /// The cells end to end.
    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// The first cells, for a message.
    pub(super) fn excerpt(&self) -> String {
        self.trimmed().take(8).map(excerpt).collect::<Vec<_>>().join(", ")
    }
}

pub(super) struct Splitter {
    pub(super) delimiter: char,
    /// Whether a quote may be only a part of the text, even where a later line has another.
    is_tsv: bool,
    parser: csv_core::Reader,
    /// The quoted cell that is being read.
    cell: Vec<u8>,
}

impl Splitter {
    /// Takes an ASCII character.
    pub(super) fn new(delimiter: char, is_tsv: bool) -> Self {
        Self {
            delimiter,
            is_tsv,
            parser: ReaderBuilder::new().delimiter(delimiter as u8).build(),
            cell: vec![],
        }
    }

    /// Reads the next row that is not blank, if there is one. In a sole column, `""` is a value.
    pub(super) fn read(&mut self, lines: &mut Lines, row: &mut Row) -> Result<bool> {
        while lines.advance()? {
            self.split(lines, row)?;
            if !row.text.trim().is_empty() || self.delimiter == NO_DELIMITER && row.is_quoted(0) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn split(&mut self, lines: &mut Lines, row: &mut Row) -> Result<()> {
        row.line = lines.number;
        row.fault = None;
        row.text.clear();
        row.ends.clear();
        let mut at = 0;
        while at <= lines.line().len() {
            let spaces = lines.line()[at..].bytes().take_while(|&byte| byte == b' ').count();
            if self.delimiter == ' ' {
                at += spaces; // which line up columns
            }
            let quote = if self.delimiter == ' ' { at } else { at + spaces };
            let opens = lines.line()[quote..].starts_with('"');
            let after_quotes = if opens { self.unquote(lines, quote, row)? } else { None };
            at = after_quotes.unwrap_or_else(|| {
                let rest = &lines.line()[at..];
                let length = rest
                    .bytes()
                    .position(|byte| byte == self.delimiter as u8)
                    .unwrap_or(rest.len());
                row.text.push_str(&rest[..length]);
                at + length + 1
            });
            row.ends.push((row.text.len(), after_quotes.is_some()));
        }
        Ok(())
    }

    /// Adds the cell whose quote opens `at`, and returns where the next starts in the line that is
    /// then current. `None` if the quote is only a part of the text, as TSV files often have it.
    fn unquote(
        &mut self,
        lines: &mut Lines,
        mut at: usize,
        row: &mut Row,
    ) -> Result<Option<usize>> {
        let (first_line, column) = (lines.number, row.len() + 1);
        let blame =
            |error: Error| error.context(format_args!("line {first_line}: column {column}"));
        let stray = |cause: &str| {
            blame(Error::invalid(format_args!(
                "{cause}; put the whole cell in quotes, and write each quote inside it twice"
            )))
        };
        self.parser.reset();
        self.cell.clear();
        let (mut consumed, mut buffer) = (0, [0; 256]);
        loop {
            if at > lines.line().len() {
                at = 0;
                if !lines.advance()? {
                    return Err(stray("the quote is never closed"));
                }
            }
            let rest = &lines.ended_line().as_bytes()[at..];
            let (result, read, written) = self.parser.read_field(rest, &mut buffer);
            self.cell.extend_from_slice(&buffer[..written]);
            (at, consumed) = (at + read, consumed + read);
            if matches!(result, ReadFieldResult::Field { .. }) {
                break;
            }
            if row.text.len() + consumed > LARGEST_RECORD {
                return Err(blame(too_large("the quote is never closed, or the row")));
            }
        }

        // The parser takes any quotes, so one that is left open would swallow rows unnoticed. Right
        // ones are the two around the cell, and a second for each inside it.
        let before_delimiter = &lines.line()[..at - 1];
        let closed = before_delimiter.trim_end_matches(' ');
        let inside = self.cell.iter().filter(|&&byte| byte == b'"').count();
        if closed.ends_with('"') && consumed == self.cell.len() + inside + 3 {
            let cell = &self.cell[..self.cell.len() - (before_delimiter.len() - closed.len())];
            let may_be_rows = self.delimiter == NO_DELIMITER || cell.contains(&b'\t');
            if self.is_tsv && lines.number > first_line && may_be_rows {
                return Err(stray(&format!(
                    "the quotes from here to line {} would join rows (if they hold one cell, \
                     set `format` or `--format` to `csv`)",
                    lines.number
                )));
            }
            row.text.push_str(str::from_utf8(cell).map_err(Error::invalid)?);
            return Ok(Some(at));
        }
        match self.delimiter {
            _ if lines.number > first_line => {
                Err(stray(&format!("the quote is left open until line {}", lines.number)))
            }
            '\t' | NO_DELIMITER => Ok(None),
            _ => {
                let error = row.fault.insert(stray("there is text after the closing quote"));
                if lines.goes_on { Ok(None) } else { Err(error.clone()) }
            }
        }
    }
}
