//! What a table's first rows say about its delimiter, its header and where it starts.

use std::cmp::Reverse;

use super::DELIMITERS;
use super::rows::{NO_DELIMITER, Row};
use super::sample::{SET_HEADER, Sample, wants_more};
use crate::base::Result;
use crate::io::data::columns::{count_named, is_map};
use crate::io::data::lines::{Lines, Text};
use crate::io::data::{Request, excerpt};

pub(super) struct Head {
    pub(super) delimiter: char,
    pub(super) header: Option<Row>,
    /// The first rows of data.
    pub(super) rows: Vec<Row>,
    /// The number of lines before the header, or before the data if there is none.
    pub(super) lines_above: u64,
}

impl Head {
    /// Reads lines that are held. `None` if they are all blank.
    pub(super) fn read(lines: &mut Lines, is_tsv: bool, request: &Request) -> Result<Option<Self>> {
        let (declared, skipped) = declaration(lines)?;
        let given = request.options.delimiter.or(declared);
        let delimiters = match given {
            Some(delimiter) => vec![delimiter],
            None => candidates(lines, request),
        };
        let mut samples: Vec<_> =
            delimiters.into_iter().map(|d| Sample::take(lines, skipped, d, is_tsv)).collect();
        samples.sort_by_key(|sample| Reverse(sample.regularity()));

        let named = samples.iter().enumerate().filter_map(|(index, sample)| {
            let (rank, start) = sample.header_by_names(request)?;
            Some((Reverse(rank), index, start))
        });
        let (mut sample, start, has_header) = match named.min() {
            Some((_, index, start)) => (samples.swap_remove(index), start, true),
            None => {
                if let [first, second, ..] = &samples[..]
                    && !(is_tsv && first.delimiter == '\t')
                {
                    first.check_better_than(second)?;
                }
                let sample = samples.swap_remove(0);
                if sample.rows.is_empty() {
                    return sample.failure.map_or(Ok(None), Err);
                }
                let (start, has_header) = sample.start_by_cells(request)?;
                (sample, start, has_header)
            }
        };

        warn_of_guesses(&sample.rows[..start], has_header.then(|| &sample.rows[start]), request);
        let lines_above = sample.rows[start].line - 1;
        sample.rows.drain(..start);
        if sample.rows[0].len() == 1 && sample.has_one_column(request) {
            sample = Sample::take(lines, lines_above, NO_DELIMITER, is_tsv);
        }
        sample.failure.map_or(Ok(()), Err)?;
        let header = (has_header && !sample.rows.is_empty()).then(|| sample.rows.remove(0));
        Ok(Some(Self { delimiter: sample.delimiter, header, rows: sample.rows, lines_above }))
    }

    /// A name for each column, which is empty if there is none. A delimiter that ends every row
    /// makes no column.
    pub(super) fn names(&self) -> Vec<String> {
        let Some(first) = self.header.iter().chain(&self.rows).next() else { return vec![] };
        // NumPy starts a header with `# `.
        let skipped =
            usize::from(self.header.is_some() && self.delimiter == ' ' && first.cell(0) == "#");
        let width = self.rows.iter().map(Row::used).fold(first.used() - skipped, usize::max);
        let name = |at| self.header.as_ref().and_then(|header| header.get(at + skipped));
        (0..width.min(first.len() - skipped))
            .map(|at| name(at).unwrap_or_default().into())
            .collect()
    }
}

/// Tells of the rows that are not records, unless a name or an option says so.
fn warn_of_guesses(titles: &[Row], header: Option<&Row>, request: &Request) {
    if let (Some(first), Some(last)) = (titles.first(), titles.last()) {
        let (from, to) = (first.line, last.line);
        let lines =
            if from == to { format!("line {from}") } else { format!("lines {from} to {to}") };
        let text = excerpt(first.trimmed().find(|cell| !cell.is_empty()).unwrap_or_default());
        request.warn(format_args!("{lines}: left out as a title above the table: {text}"));
    }
    if let Some(header) = header
        && request.options.header.is_none()
        && !request.inputs.iter().any(is_map)
        && count_named(header.trimmed(), request) == 0
    {
        request.warn(format_args!(
            "line {}: this row ({}) names no input, but is taken as the header; {SET_HEADER}",
            header.line,
            header.excerpt()
        ));
    }
}

/// The delimiter in Excel's `sep=` line, and the number of lines that this takes.
fn declaration(lines: &mut Lines) -> Result<(Option<char>, u64)> {
    let line = if lines.advance()? { lines.line().trim_matches('"') } else { "" };
    Ok(match line.as_bytes().split_at_checked(4) {
        Some((key, [delimiter, rest @ ..]))
            if key.eq_ignore_ascii_case(b"sep=")
                && delimiter.is_ascii()
                && rest.iter().all(|byte| byte == delimiter) =>
        {
            (Some(char::from(*delimiter)), 1)
        }
        _ => (None, 0),
    })
}

/// The usual delimiters that the first lines contain; at least one.
fn candidates(lines: &mut Lines, request: &Request) -> Vec<char> {
    let (mut seen, mut has_quotes, mut has_spaced_numbers) =
        ([false; DELIMITERS.len()], false, false);
    lines.rewind(0);
    let mut count = 0;
    while wants_more(count, lines) && lines.advance().unwrap_or(false) {
        let line = lines.line().trim_matches(' ');
        seen.iter_mut().zip(DELIMITERS).for_each(|(seen, c)| *seen |= line.contains(c));
        has_quotes |= line.contains('"');
        has_spaced_numbers |= line.contains(' ')
            && line.split(' ').all(|word| word.is_empty() || word.parse::<f64>().is_ok());
        count += usize::from(!line.is_empty());
    }
    let may_separate = |c: char| Some(c) != request.options.decimal || has_quotes;
    let found: Vec<_> = DELIMITERS
        .into_iter()
        .zip(seen)
        .filter(|&(c, seen)| seen && may_separate(c))
        .map(|(c, _)| c)
        .collect();
    match found[..] {
        [] if has_spaced_numbers && !Text::serves(&request.inputs) => vec![' '],
        [] => vec![NO_DELIMITER],
        _ => found,
    }
}
