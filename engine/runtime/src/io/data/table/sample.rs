//! Finding the header among a table's first rows.
//!
//! The header is the row that names the most inputs, of those that are fuller than all above them.
//! Failing that, the table starts where the rows take their usual width, and has a header if words
//! stand above numbers there.

use std::cmp::Reverse;
use std::num::NonZero;

use super::marks::is_value;
use super::rows::{Row, Splitter};
use crate::base::{Error, Result, ensure};
use crate::io::data::Request;
use crate::io::data::columns::count_named;
use crate::io::data::lines::Lines;
use crate::tensor::DType;

/// A sample ends after this many rows, or after this many bytes once it has a few.
const SAMPLE: (usize, usize) = (100, 1 << 20);
/// How a user says what a first row is.
pub(super) const SET_HEADER: &str = "set `header` (`--header`) to true or false";

pub(super) fn wants_more(rows: usize, lines: &Lines) -> bool {
    rows < SAMPLE.0 && (rows < 3 || lines.held() < SAMPLE.1)
}

/// The first rows, as one delimiter splits them.
pub(super) struct Sample {
    pub(super) delimiter: char,
    pub(super) rows: Vec<Row>,
    /// The commonest number of cells, or the largest of those.
    width: usize,
    /// What ended it early, which may only mean that the delimiter is wrong.
    pub(super) failure: Option<Error>,
}

impl Sample {
    pub(super) fn take(lines: &mut Lines, skipped: u64, delimiter: char, is_tsv: bool) -> Self {
        lines.rewind(skipped);
        let (mut splitter, mut rows, mut failure) =
            (Splitter::new(delimiter, is_tsv), Vec::new(), None);
        while wants_more(rows.len(), lines) {
            let mut row = Row::default();
            match splitter.read(lines, &mut row) {
                Ok(true) => rows.push(row),
                end => {
                    failure = end.err();
                    break;
                }
            }
        }
        let rank = |&width: &usize| (rows.iter().filter(|row| row.len() == width).count(), width);
        let width = rows.iter().map(Row::len).max_by_key(rank).unwrap_or(0);
        Self { delimiter, rows, width, failure }
    }

    /// How many rows it splits into the usual number of cells.
    pub(super) fn regularity(&self) -> usize {
        self.rows.iter().filter(|row| row.len() == self.width && self.width > 1).count()
    }

    /// Refuses a tie, unless the other delimiter is only a part of this one's numbers and lists.
    pub(super) fn check_better_than(&self, other: &Self) -> Result<()> {
        let explains =
            |row: &Row| row.trimmed().all(|cell| !cell.contains(other.delimiter) || is_value(cell));
        ensure!(
            self.regularity() > other.regularity()
                || self.width <= 1
                || self.rows.iter().all(explains),
            "the cells may be separated by {:?} or by {:?}; set `delimiter` (`--delimiter`)",
            self.delimiter,
            other.delimiter
        );
        Ok(())
    }

    /// The row that is most surely a header by its names, after a measure of that.
    pub(super) fn header_by_names(&self, request: &Request) -> Option<((usize, bool), usize)> {
        let rank = |(at, row): (usize, &Row)| {
            let named = NonZero::new(count_named(row.trimmed(), request))?.get();
            // By `used`, a header that leaves its index nameless is as full as its rows.
            let is_title = |above: &Row| above.filled() < row.filled() && above.used() < row.used();
            self.rows[..at].iter().all(is_title).then_some(((named, row.filled() > 1), at))
        };
        let rows = self.rows.iter().enumerate().filter(|_| request.options.header != Some(false));
        rows.filter_map(rank).min_by_key(|&(rank, at)| (Reverse(rank), at))
    }

    /// The table's first row, and whether that is a header.
    pub(super) fn start_by_cells(&self, request: &Request) -> Result<(usize, bool)> {
        let has_values = |row: &Row| row.trimmed().any(is_value);
        let wants_text = request.inputs.iter().all(|input| input.dtype() == DType::String);
        let is_title = |pair: &[Row]| match (self.width, &pair[0]) {
            (_, row) if has_values(row) || request.options.header == Some(false) => false,
            (1, _) => !wants_text && !has_values(&pair[1]) && self.rows.iter().any(has_values),
            (width, row) => row.used() == 1 || row.len() < width && row.used() < pair[1].used(),
        };
        let start = self.rows.windows(2).take_while(|&pair| is_title(pair)).count();
        let (first, below) = (&self.rows[start], &self.rows[start + 1..]);

        let may_be_header =
            |row: &&Row| !has_values(row) && count_named(row.trimmed(), request) > 0;
        if request.options.header.is_none()
            && !may_be_header(&first)
            && let Some(row) = below.iter().find(may_be_header)
        {
            return Err(Error::invalid(format_args!(
                "line {}: this row ({}) names an input, but line {} is as full; if this is the \
                 header, remove what is above it, or else {SET_HEADER} for that line",
                row.line,
                row.excerpt(),
                first.line
            )));
        }

        let is_numeric = |at: usize| {
            let cells = below.iter().filter_map(|row| row.get(at)).filter(|cell| !cell.is_empty());
            cells.map(|cell| if is_value(cell) { 1 } else { -1 }).sum::<i32>() > 0
        };
        let is_label =
            |(at, cell): (usize, &str)| !cell.is_empty() && !is_value(cell) && is_numeric(at);
        let has_labels = first.trimmed().enumerate().any(is_label)
            || below.is_empty() && !wants_text && !has_values(first);
        // pandas names columns 0, 1, 2 by default, after a nameless index.
        let has_index = first.cell(0).is_empty();
        let numbers = first.trimmed().take(first.used()).skip(has_index.into());
        let is_integer = |row: &Row| row.len() == 1 && row.cell(0).trim().parse::<i128>().is_ok();
        let is_count = (first.used() > 1 || first.len() == 1 && !below.iter().all(is_integer))
            && numbers.enumerate().all(|(at, cell)| cell == at.to_string());

        let inferred = match (has_labels, has_values(first)) {
            _ if is_count => has_index.then_some(true),
            _ if wants_text && self.width == 1 => None,
            (true, false) => Some(true),
            (false, true) => Some(false),
            _ => None,
        };
        let has_header = request.options.header.or(inferred).ok_or_else(|| {
            Error::invalid(format_args!(
                "line {}: this row ({}) names no input, and may be a header or data; {SET_HEADER}",
                first.line,
                first.excerpt()
            ))
        });
        Ok((start, has_header.map_err(|error| self.failure.clone().unwrap_or(error))?))
    }

    /// After a first row of one cell: whether delimiters further down belong to the values. In text
    /// that they split evenly, they may not.
    pub(super) fn has_one_column(&self, request: &Request) -> bool {
        let below = &self.rows[1..];
        let wants_text = request.inputs.iter().any(|input| input.dtype() == DType::String);
        match below {
            _ if below.iter().all(|row| row.len() == 1) => true,
            _ if Some(self.delimiter) == request.options.delimiter => false,
            [first, _, ..] => !wants_text || below.iter().any(|row| row.len() != first.len()),
            _ => !wants_text,
        }
    }
}
