//! Choosing a file's format.

use super::columns::count_named;
use super::lines::{Lines, Text};
use super::objects::Objects;
use super::stream::Stream;
use super::table::{DELIMITERS, Table};
use super::{Request, Source, arrays, excerpt, json};
use crate::base::{Error, Result, ensure, list};
use crate::io::{DataOptions, tensors};

const FORMATS: [&str; 8] = ["txt", "csv", "tsv", "jsonl", "parquet", "npy", "npz", "safetensors"];

pub(super) fn open(
    mut stream: Stream,
    extension: &str,
    request: &Request,
) -> Result<Box<dyn Source>> {
    let DataOptions { format, delimiter, decimal, header, columns, .. } = &request.options;
    let named = match format {
        Some(format) => Some(known(format).ok_or_else(|| {
            Error::invalid(format_args!("`{format}` is not a format; there are {}", list(FORMATS)))
        })?),
        None => by_extension(extension)?,
    };
    let has_table_options = delimiter.is_some() || decimal.is_some() || header.is_some();
    let named = match named {
        None => match stream.start()? {
            // A page or the footer follows, and starts with a number.
            [b'P', b'A', b'R', b'1', 0x15, ..] => Some("parquet"),
            start => tensors::recognise(start).or(has_table_options.then_some("tsv")),
        },
        // What spreadsheets and NumPy save as .txt is a table.
        Some("txt")
            if format.is_none()
                && (has_table_options || !columns.is_empty() || !Text::serves(&request.inputs)) =>
        {
            Some("tsv")
        }
        named => named,
    };
    ensure!(
        !has_table_options || matches!(named, Some("csv" | "tsv")),
        "a delimiter, a decimal mark and a header are options for CSV and TSV only"
    );
    Ok(match named {
        #[cfg(feature = "parquet")]
        Some("parquet") => Box::new(super::parquet::Rows::open(stream, request)?),
        #[cfg(not(feature = "parquet"))]
        Some("parquet") => return Err(crate::io::without_parquet()),
        Some("npy") => Box::new(arrays::npy(stream, request)?),
        Some("npz") => Box::new(arrays::npz(stream, request)?),
        Some("safetensors") => Box::new(arrays::safetensors(stream, request)?),
        _ => {
            let mut lines = Lines::new(stream, request)?;
            let chosen = match named {
                Some(named) if named != "txt" || format.is_some() => named,
                _ => by_first_line(&mut lines, named.is_some(), request)?,
            };
            match chosen {
                "txt" => Box::new(Text::open(lines, request)?),
                "jsonl" => Box::new(Objects::open(lines, request)?),
                table => Box::new(Table::open(lines, table == "tsv", request)?),
            }
        }
    })
}

fn known(name: &str) -> Option<&'static str> {
    match name.trim_start_matches('.').to_ascii_lowercase().as_str() {
        "text" | "lines" => Some("txt"),
        "tab" => Some("tsv"),
        "pq" | "parq" => Some("parquet"),
        "json" | "ndjson" => Some("jsonl"),
        name => FORMATS.into_iter().find(|&format| format == name),
    }
}

fn by_extension(extension: &str) -> Result<Option<&'static str>> {
    let advice = match extension {
        "xlsx" | "xls" | "ods" | "arrow" => "save it as Parquet, CSV or JSON Lines",
        "gz" | "bz2" | "xz" | "zst" | "zip" | "tar" => "unpack it, to the disk or into a pipe",
        _ => return Ok(known(extension)),
    };
    Err(Error::unsupported(format_args!(".{extension} files cannot be read; {advice}")))
}

/// The format of text that has no telling name, or only `.txt`.
fn by_first_line(lines: &mut Lines, is_txt: bool, request: &Request) -> Result<&'static str> {
    lines.hold();
    let line = if lines.advance_past_blanks()? { lines.line().trim() } else { "" };
    let is_header = count_named(line.split(DELIMITERS), request) > 0;
    let format = if !is_txt && json::members(line, &mut vec![]).is_ok() {
        "jsonl"
    } else if Text::serves(&request.inputs) && request.options.columns.is_empty() {
        let (number, shown) = (lines.number, excerpt(line));
        ensure!(
            !is_header,
            "line {number}: {shown} may be text or a table's header; \
             set `format` (`--format`) to `txt`, `csv` or `tsv`"
        );
        if looks_structured(line) {
            request.warn(format_args!(
                "line {number}: {shown} looks like a table or JSON, but each line is taken as text; \
                 set `format` (`--format`) to `txt`, `csv`, `tsv` or `jsonl`"
            ));
        }
        "txt"
    } else {
        ensure!(
            is_header,
            "the format is not certain; set `format` (`--format`) to one of {}",
            list(FORMATS)
        );
        "tsv"
    };
    lines.release(0);
    Ok(format)
}

/// Whether a line starts like JSON, or has a delimiter where prose has none: inside a word.
fn looks_structured(line: &str) -> bool {
    let opens_json = |rest: &str| rest.is_empty() || rest.starts_with(['[', '{', '"']);
    let joins_cells = |word: &str| {
        word.trim_matches(|c: char| !c.is_alphanumeric()).contains(DELIMITERS)
            && (word == line || word.contains(char::is_alphabetic))
    };
    line.strip_prefix(['[', '{']).map(str::trim_start).is_some_and(opens_json)
        || line.contains('\t')
        || line.split(' ').any(joins_cells)
}
