//! CSV and TSV, as programs, spreadsheets and people save them.

mod head;
mod marks;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::head::Head;
use self::marks::{Marks, shows_comma};
use self::rows::{Row, Splitter};
use super::columns::Columns;
use super::field::Field;
use super::lines::{self, Lines};
use super::nested::Entries;
use super::{Found, Request, Source, excerpt, json, value};
use crate::base::{Error, Result, ensure};
use crate::io::kept::Column;
use crate::tensor::DType;

/// The usual ones. Of two that split a table equally well, the earlier is less likely in a cell.
pub(super) const DELIMITERS: [char; 4] = ['\t', ';', '|', ','];

pub(super) struct Table {
    lines: Lines,
    splitter: Splitter,
    row: Row,
    cells: Cells,
    /// Kept until it has been warned of an empty row.
    request: Option<Request>,
    kept: Vec<Column>,
    /// In a table of one column: the empty lines before `row`, while that is still to be given.
    gap: Option<Range<u64>>,
}

/// What to make of a row's cells.
struct Cells {
    /// Empty strings without a header.
    names: Vec<String>,
    /// The columns that fill each input.
    bound: Vec<Vec<usize>>,
    kept: Vec<usize>,
    marks: Marks,
    /// Whether spaces around a string only set it off from the delimiters, as in the header.
    is_padded: bool,
}

impl Table {
    pub(super) fn open(mut lines: Lines, is_tsv: bool, request: &Request) -> Result<Self> {
        lines.hold();
        let head = Head::read(&mut lines, is_tsv, request).map_err(|error| lines.explain(error))?;
        let head =
            head.ok_or_else(|| Error::invalid("the table is empty, without even a header"))?;
        let names = head.names();
        let columns = Columns { kind: "column", names: &names };
        let bound = lines.check(&names.concat()).and_then(|()| columns.bind(request));
        let bound =
            bound.map_err(|error| error.context(format_args!("line {}", head.lines_above + 1)))?;

        // A column that is not read may hold anything, so it casts doubt but does not set the mark.
        let has_commas = head.rows.iter().flat_map(Row::trimmed).any(shows_comma);
        let mut marks = Marks::new(request.options.decimal, head.delimiter != ';' && !has_commas);
        let mut fields = request.fields();
        for (field, columns) in
            fields.iter().zip(&bound).filter(|(field, _)| field.dtype() != DType::String)
        {
            for row in head.rows.iter().filter(|_| columns.len() > 1 || !field.takes_lists()) {
                columns.iter().filter_map(|&at| row.get(at)).for_each(|cell| marks.learn(cell));
            }
        }
        let pads = |header: &Row| {
            header.used() > 1 && (1..header.used()).all(|at| header.cell(at).starts_with(' '))
        };
        let is_padded = head.header.as_ref().is_some_and(pads);
        let mut cells = Cells { kept: columns.kept(request)?, names, bound, marks, is_padded };
        if let Some(first) = head.rows.first().filter(|_| !request.extras.is_job) {
            cells.fill(first, &mut fields)?;
        }

        let (mut splitter, mut row) = (Splitter::new(head.delimiter, is_tsv), Row::default());
        lines.release(head.lines_above);
        if head.header.is_some() {
            splitter.read(&mut lines, &mut row)?;
        }
        let (kept, request) = (request.kept_texts(), Some(request.clone()));
        Ok(Self { lines, splitter, row, cells, request, kept, gap: None })
    }
}

impl Source for Table {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        if self.gap.is_none() {
            let next = self.lines.number + 1;
            if !self.splitter.read(&mut self.lines, &mut self.row)? {
                return Ok(None);
            }
            if self.cells.names.len() == 1 {
                self.gap = Some(next..self.row.line);
            } else if let Some(request) = self.request.take_if(|_| self.row.line > next) {
                request.warn(format_args!(
                    "line {next}: this empty row and any others are left out, \
                     so the records after it do not line up with the file's rows"
                ));
            }
        }
        if let Some(line) = self.gap.as_mut().and_then(Range::next) {
            let fault = Error::invalid(format_args!(
                "line {line} is empty, which in a table of one column may be a missing value; \
                 delete the line, or write NaN for a float, or \"\" for a string"
            ));
            return Ok(Some((self.lines.span(line), Err(fault))));
        }
        self.gap = None;
        let span = self.lines.span(self.row.line);
        self.cells.keep(&self.row, fields);
        let fault = self.lines.check(self.row.text()).map_err(|error| span.in_file(error));
        if fault.is_err() {
            lines::mend(&mut fields[self.cells.bound.len()..]);
        }
        let fault = fault.and_then(|()| self.row.fault.take().map_or(Ok(()), Err));
        Ok(Some((span, fault.and_then(|()| self.cells.fill(&self.row, fields)))))
    }

    fn kept(&self) -> Option<&[Column]> {
        Some(&self.kept)
    }

    /// A row of several lines is not held as it was written.
    fn text(&self) -> Option<String> {
        let is_at_hand = self.gap.is_none() && self.row.line == self.lines.number;
        is_at_hand.then(|| lines::shown(self.lines.line()))
    }
}

impl Cells {
    fn fill(&mut self, row: &Row, fields: &mut [Field]) -> Result<()> {
        let in_line = |error: Error| error.context(format_args!("line {}", row.line));
        self.check(row).map_err(in_line)?;
        for (field, columns) in fields.iter_mut().zip(&self.bound) {
            let dtype = field.map().map(|map| map.values.dtype()).unwrap_or(field.dtype());
            for &at in columns {
                let keeps_spaces = dtype == DType::String && (!self.is_padded || row.is_quoted(at));
                let cell = if keeps_spaces { row.cell(at) } else { row.cell(at).trim() };
                let pushed = match (field.map(), columns.len()) {
                    (Some(map), 1) if map.is_whole(&self.names[at], cell) => map.push_object(cell),
                    (Some(map), _) => push_entry(map, &self.names[at], cell, &mut self.marks),
                    (None, 1) => push_whole(field, cell, &mut self.marks),
                    (None, _) => push_element(field, cell, &mut self.marks),
                };
                pushed.map_err(|error| {
                    in_line(match &self.names[at][..] {
                        "" => error.context(format_args!("column {}", at + 1)),
                        name => error.context(format_args!("column `{name}`")),
                    })
                })?;
            }
            if columns.len() > 1 && field.map().is_none() {
                field.fit_columns(columns.len()).map_err(in_line)?;
            }
        }
        Ok(())
    }

    /// Fills the last fields, as far as the row has their cells.
    fn keep(&self, row: &Row, fields: &mut [Field]) {
        let kept = fields[self.bound.len()..].iter_mut().zip(&self.kept);
        for (field, &at) in kept.filter(|it| *it.1 < row.len()) {
            let is_padded = self.is_padded && !row.is_quoted(at);
            let cell = if is_padded { row.cell(at).trim() } else { row.cell(at) };
            field.set_text(cell.as_bytes());
        }
    }

    fn check(&self, row: &Row) -> Result<()> {
        let (width, cells) = (self.names.len(), row.len());
        ensure!(
            !row.cell(0).starts_with('\u{feff}'),
            "a byte order mark shows that another file starts here; remove it, and any header"
        );
        ensure!(cells >= width, "the row has only {cells} of the table's {width} cells");
        ensure!(
            cells == width || row.used() <= width,
            "the row has {} cells, but the table has {width}; \
             put quotes around a cell that contains the delimiter",
            row.used()
        );
        ensure!(
            width == 1 || !row.trimmed().take(width).eq(self.names.iter().map(String::as_str)),
            "the header is repeated here; remove it"
        );
        Ok(())
    }
}

/// Fills a field from one cell, which may hold a list.
fn push_whole(field: &mut Field, cell: &str, marks: &mut Marks) -> Result<()> {
    let (is_text, takes_lists) = (field.dtype() == DType::String, field.takes_lists());
    if cell.trim_start().starts_with('[') && (takes_lists || !is_text) {
        let shape = json::push(field, cell)?;
        return field.fit(&shape);
    }
    ensure!(
        is_text || !takes_lists || !cell.contains([',', ' ']),
        "{} may be one number or several; write a list in brackets, as in [1, 2.5]",
        excerpt(cell)
    );
    push_element(field, cell, marks)?;
    field.fit(&[])
}

/// Adds a cell to a map, under its column's name, unless it is empty.
fn push_entry(map: &mut Entries, name: &str, cell: &str, marks: &mut Marks) -> Result<()> {
    if cell.is_empty() {
        return Ok(());
    }
    ensure!(
        !name.is_empty(),
        "a map takes its keys from the header, which has no name here; \
         if the first row is the header, set `header` (`--header`) to true"
    );
    map.push_key(name)?;
    push_element(&mut map.values, cell, marks)
}

fn push_element(field: &mut Field, cell: &str, marks: &mut Marks) -> Result<()> {
    let text =
        if field.dtype() == DType::String { cell } else { marks.plain(cell, field.dtype())? };
    value::push(field, text)
}
