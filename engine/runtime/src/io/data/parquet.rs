//! The rows of a Parquet file.

use std::sync::Arc;

use super::columns::{Columns, is_map};
use super::field::Field;
use super::stream::Stream;
use super::{Found, LARGEST_RECORD, Request, Source, elements, too_large, value};
use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::io::kept::{Column, Meaning};
use crate::io::parquet::{Cell, Cursor, Leaf, ParquetFile};
use crate::tensor::{DType, Span};

pub(super) struct Rows {
    name: Arc<str>,
    file: ParquetFile,
    /// The columns that fill each field, and where each is in the current row group.
    bound: Vec<Vec<(Leaf, Option<Cursor>)>>,
    kept: Vec<Column>,
    /// The next row group, and the rows that are left of the one before it.
    group: (usize, u64),
    done: u64,
}

impl Rows {
    pub(super) fn open(stream: Stream, request: &Request) -> Result<Self> {
        ensure!(request.options.encoding.is_none(), "Parquet takes no encoding; it is UTF-8");
        let file = ParquetFile::open(stream.into_file()?)?;
        let leaves = file.leaves();
        let names: Vec<_> = leaves.iter().map(|leaf| leaf.name.clone()).collect();
        let columns = Columns { kind: "column", names: &names };
        let mut bound = columns.bind(request)?;
        for (input, positions) in request.inputs.iter().zip(&bound) {
            for leaf in positions.iter().map(|&at| &leaves[at]) {
                check(leaf, input, positions.len()).map_err(leaf.blame())?;
            }
        }
        let mut kept = vec![];
        for (name, at) in request.extras.keep.iter().zip(columns.kept(request)?) {
            let column = leaves[at].column().map_err(leaves[at].blame())?;
            let any = Column { meaning: Meaning::Binary, ..Column::new(name, DType::None) };
            let is_untyped = leaves[at].is_only_nulls() && column.shape.is_empty();
            kept.push(if is_untyped {
                any
            } else {
                Column { name: name.as_str().into(), ..column }
            });
            bound.push(vec![at]);
        }
        let own = |all: Vec<usize>| all.into_iter().map(|at| (leaves[at].clone(), None)).collect();
        let bound = bound.into_iter().map(own).collect();
        Ok(Self { name: request.name.clone(), file, bound, kept, group: (0, 0), done: 0 })
    }
}

/// Whether a column suits an input that is filled from so many.
fn check(leaf: &Leaf, input: &Input, columns: usize) -> Result<()> {
    let column = leaf.column()?;
    let wanted = input.item_types().get(1).filter(|_| is_map(input)).copied();
    let wanted = wanted.unwrap_or(input.dtype());
    let suits = match column.meaning {
        _ if leaf.is_only_nulls() => true,
        Meaning::Plain => (column.dtype == DType::String) == (wanted == DType::String),
        Meaning::Decimal { .. } => true,
        _ => wanted == DType::String,
    };
    ensure!(suits, "it holds {column}, but input `{}` takes {wanted}", input.name());
    let is_shared = columns > 1 || is_map(input);
    ensure!(
        !is_shared || column.shape.is_empty(),
        "columns that share an input must have one value in each row, not a list"
    );
    Ok(())
}

fn push(field: &mut Field, cell: &Cell<'_>, meaning: Meaning) -> Result<()> {
    ensure!(cell.bytes() <= LARGEST_RECORD, "{}", too_large("the value"));
    match meaning {
        Meaning::Plain | Meaning::Binary | Meaning::Json if cell.dtype == DType::String => {
            cell.strings.iter().for_each(|string| field.push_string(string));
            Ok(())
        }
        Meaning::Plain => elements::push(field, cell.dtype, cell.numbers),
        _ => {
            let texts = meaning.spell(&cell.tensor()?)?;
            texts.strings()?.try_for_each(|text| value::push(field, &String::from_utf8_lossy(text)))
        }
    }
}

/// `None` is a null.
fn fill(field: &mut Field, cell: Option<Cell<'_>>, leaf: &Leaf, columns: usize) -> Result<()> {
    let meaning = leaf.meaning();
    match (field.map(), cell) {
        (Some(_), None) => Ok(()),
        (Some(map), Some(cell)) => {
            map.push_key(&leaf.name)?;
            push(&mut map.values, &cell, meaning)
        }
        (None, None) => Err(Error::invalid("the value is missing (null); fill it in")),
        (None, Some(cell)) => {
            push(field, &cell, meaning)?;
            if columns == 1 { field.fit(&cell.shape) } else { field.fit_columns(columns) }
        }
    }
}

impl Source for Rows {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        while self.group.1 == 0 {
            let Some(rows) = self.file.rows_in(self.group.0) else { return Ok(None) };
            for (leaf, cursor) in self.bound.iter_mut().flatten().filter(|_| rows > 0) {
                *cursor = Some(self.file.cursor(self.group.0, leaf).map_err(leaf.blame())?);
            }
            self.group = (self.group.0 + 1, rows);
        }
        (self.group.1, self.done) = (self.group.1 - 1, self.done + 1);
        let progress = (self.done as f64 / self.file.rows() as f64) as f32;
        let span = Span::new(self.name.clone(), Some(("row", self.done)), Some(progress));
        let (inputs, mut fault) = (self.bound.len() - self.kept.len(), Ok(()));
        for (number, (field, own)) in fields.iter_mut().zip(&mut self.bound).enumerate() {
            let columns = own.len();
            for (leaf, cursor) in own {
                let Some(cursor) = cursor else { continue };
                let blame = |error| span.in_file(leaf.blame()(error));
                let filled = cursor.next().map_err(blame)?.and_then(|cell| match cell {
                    cell if number < inputs => fill(field, cell, leaf, columns),
                    Some(_) if leaf.is_only_nulls() && leaf.is_single() => Ok(()),
                    Some(cell) => {
                        push(field, &cell, Meaning::Plain).and_then(|()| field.fit(&cell.shape))
                    }
                    None => Ok(()),
                });
                fault = fault.and(filled.map_err(blame));
            }
        }
        Ok(Some((span, fault)))
    }

    fn kept(&self) -> Option<&[Column]> {
        Some(&self.kept)
    }

    fn skip(&mut self, most: u64) -> u64 {
        while let Some(rows) = self.file.rows_in(self.group.0).filter(|it| self.done + it <= most) {
            (self.group.0, self.done) = (self.group.0 + 1, self.done + rows);
        }
        self.done
    }
}
