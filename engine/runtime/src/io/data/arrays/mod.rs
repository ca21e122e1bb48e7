//! The rows of the arrays in `.npy`, `.npz` and `.safetensors` files.

mod array;
mod fortran;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive};

use self::array::Array;
use super::columns::Columns;
use super::field::Field;
use super::stream::{Stream, Tail};
use super::{Found, Request, Source};
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::io::kept::Column;
use crate::io::tensors::npy::Layout;
use crate::io::tensors::{blame, npz, safetensors};
use crate::tensor::Span;

pub(super) fn npy(stream: Stream, request: &Request) -> Result<Rows> {
    ensure!(
        request.inputs.len() == 1,
        "a .npy file holds one array, but the inputs are {}; save them together as .npz",
        list(request.inputs.iter().map(Input::name))
    );
    let has_names = !request.options.columns.is_empty() || !request.extras.keep.is_empty();
    ensure!(!has_names, "a .npy file has no columns to choose from");
    let array = match stream.size {
        Some(_) => {
            let (file, size) = stream.into_file()?;
            let mut tail = Tail { file, position: 0 };
            let (layout, start) = Layout::read(&mut tail)?;
            layout.check_size(size.saturating_sub(start))?;
            Array::in_file(layout, tail)?
        }
        None => Array::in_stream(stream, None)?,
    };
    array.check(&mut Field::new(&request.inputs[0]), 1)?;
    Ok(Rows {
        name: request.name.clone(),
        count: array.rows(),
        arrays: vec![vec![(None, array)]],
        kept: vec![],
        done: 0,
    })
}

pub(super) fn npz(stream: Stream, request: &Request) -> Result<Rows> {
    let (file, _) = stream.into_file()?;
    let mut archive = ZipArchive::new(BufReader::new(&*file)).map_err(npz::damaged)?;
    Rows::open(&npz::names(&archive)?, request, |index| {
        let entry = archive.by_index_raw(index).map_err(npz::damaged)?;
        let position = entry.data_start().ok_or_else(|| npz::damaged("an array is missing"))?;
        let stored =
            Tail { file: Arc::<File>::clone(&file), position }.take(entry.compressed_size());
        let bytes: Box<dyn Read + Send> = match entry.compression() {
            _ if entry.encrypted() => return Err(Error::unsupported("it is encrypted")),
            CompressionMethod::Stored => Box::new(stored),
            CompressionMethod::Deflated => Box::new(DeflateDecoder::new(stored)),
            _ => {
                return Err(Error::unsupported(
                    "it is compressed in a way that NumPy does not use",
                ));
            }
        };
        // The stated size only bounds the reading. One more byte would fail the checksum.
        let bytes = CrcReader::new(bytes.take(entry.size().saturating_add(1)));
        Array::in_stream(Checked { bytes, sum: entry.crc32() }, Some(entry.size()))
    })
}

pub(super) fn safetensors(stream: Stream, request: &Request) -> Result<Rows> {
    let (file, size) = stream.into_file()?;
    let header = safetensors::Header::read(Tail { file: file.clone(), position: 0 }, size)?;
    Rows::open(&header.names, request, |index| {
        let (dtype, shape, position) = header.entry(index)?;
        Array::in_file(Layout::plain(dtype, shape), Tail { file: file.clone(), position })
    })
}

/// Bytes whose end is an error unless they have this checksum.
struct Checked<R> {
    bytes: CrcReader<R>,
    sum: u32,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.bytes.read(buffer)? {
            0 if !buffer.is_empty() && self.bytes.crc().sum() != self.sum => {
                Err(io::Error::other("the checksum is wrong, so the file is damaged"))
            }
            count => Ok(count),
        }
    }
}

/// Arrays of one length, read side by side.
pub(super) struct Rows {
    name: Arc<str>,
    kept: Vec<Column>,
    /// Those that fill each field, with their names if they have any.
    arrays: Vec<Vec<(Option<String>, Array)>>,
    count: usize,
    done: usize,
}

impl Rows {
    fn open(
        names: &[String],
        request: &Request,
        mut open: impl FnMut(usize) -> Result<Array>,
    ) -> Result<Self> {
        let columns = Columns { kind: "array", names };
        let mut bound = columns.bind(request)?;
        bound.extend(columns.kept(request)?.into_iter().map(|at| vec![at]));
        let (mut arrays, mut first) = (Vec::<Vec<_>>::new(), None);
        for (number, positions) in bound.iter().enumerate() {
            let open = |&at: &usize| {
                let name = &names[at];
                let array = open(at).map_err(blame(name))?;
                if let Some(input) = request.inputs.get(number) {
                    array.check(&mut Field::new(input), positions.len()).map_err(blame(name))?;
                }
                let (rows, (other, count)) =
                    (array.rows(), *first.get_or_insert((name, array.rows())));
                ensure!(rows == count, "`{name}` has {rows} rows, but `{other}` has {count}");
                Ok((Some(name.clone()), array))
            };
            arrays.push(positions.iter().map(open).collect::<Result<_>>()?);
        }
        let kept = arrays[request.inputs.len()..].iter().zip(&request.extras.keep);
        let kept = kept.map(|(own, name)| own[0].1.column(name)).collect();
        Ok(Self {
            name: request.name.clone(),
            kept,
            arrays,
            count: first.map_or(0, |(_, n)| n),
            done: 0,
        })
    }
}

impl Source for Rows {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        let named = |name: &Option<String>, error| match name {
            Some(name) => blame(name)(error),
            None => error,
        };
        if self.done == self.count {
            for (name, array) in self.arrays.iter_mut().flatten() {
                array.finish().map_err(|error| named(name, error))?;
            }
            return Ok(None);
        }
        self.done += 1;
        let progress = (self.done as f64 / self.count as f64) as f32;
        let span = Span::new(self.name.clone(), Some(("row", self.done as u64)), Some(progress));
        let mut fault = Ok(());
        for (field, arrays) in fields.iter_mut().zip(&mut self.arrays) {
            let columns = arrays.len();
            for (name, array) in arrays {
                let blame = |error| span.in_file(named(name, error));
                let read = array.read_row(field).map_err(blame)?;
                fault = fault.and(read.and_then(|()| array.fit(field, columns)).map_err(blame));
            }
        }
        Ok(Some((span, fault)))
    }

    fn kept(&self) -> Option<&[Column]> {
        Some(&self.kept)
    }
}
