//! Writing rows, a row group at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use parquet::basic::{Compression, LogicalType, Repetition};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{SchemaDescriptor, Type};

use super::ParquetFile;
use super::arrow::{self, Field, Kind};
use super::buffer::Buffer;
use super::types::primitive;
use crate::base::{Error, Result, ensure, list};
use crate::graph::{Dim, ValueInfo};
use crate::io::kept::{Column, Kept};
use crate::io::output_file::{Named, Sink, shared_rows};
use crate::io::tensors::{TemporaryFile, blame};
use crate::io::unavailable;
use crate::tensor::DType;

/// About the most memory that the rows of a group take.
const GROUP_BYTES: usize = 8 << 20;

pub(in crate::io) struct Writer {
    temporary: TemporaryFile,
    /// From the first row group on. The lock only makes it `Sync`.
    file: Mutex<Option<SerializedFileWriter<File>>>,
    declared: (Vec<Column>, Vec<ValueInfo>),
    /// Empty before the first batch.
    buffers: Vec<Buffer>,
    rows: usize,
    /// The [sizes](Self::sizes) of the files that this one continues.
    pub(in crate::io) earlier_sizes: Vec<Vec<Option<usize>>>,
}

impl Writer {
    pub(in crate::io) fn new(temporary: TemporaryFile) -> Self {
        let (file, declared, buffers) = Default::default();
        Self { temporary, file, declared, buffers, rows: 0, earlier_sizes: vec![] }
    }

    pub(in crate::io) fn bytes(&mut self) -> usize {
        self.file.get_mut().as_ref().map_or(0, SerializedFileWriter::bytes_written)
    }

    /// For each column, the sizes that all of its lists have had.
    pub(in crate::io) fn sizes(&self) -> Vec<Vec<Option<usize>>> {
        self.buffers.iter().map(|buffer| buffer.sizes().into()).collect()
    }

    fn arrow_schema(&self) -> String {
        arrow::schema(&self.buffers.iter().map(Buffer::field).collect::<Vec<_>>())
    }

    /// Gives an earlier file of these columns today's Arrow schema. That changes a few bytes in place.
    pub(in crate::io) fn retype(&self, path: &Path) -> Result<()> {
        let file =
            Arc::new(File::options().read(true).write(true).open(path).map_err(unavailable)?);
        let size = file.metadata().map_err(unavailable)?.len();
        let (footer, new) = (ParquetFile::open((file.clone(), size))?, self.arrow_schema());
        let old = footer.note(arrow::KEY).unwrap_or_default().as_bytes();
        // Only other notes and a few bytes for each column follow it.
        let mut tail = vec![0; size.min(2 * old.len() as u64 + (64 << 10)) as usize];
        let start = size - tail.len() as u64;
        file.read_exact_at(&mut tail, start).map_err(unavailable)?;
        let found = tail.windows(new.len()).rposition(|it| it == old);
        let found = found
            .ok_or_else(|| Error::invalid(format_args!("{} has other columns", path.display())))?;
        file.write_all_at(new.as_bytes(), start + found as u64)
            .and_then(|()| file.sync_data())
            .map_err(unavailable)
    }

    /// Makes the file appear with a note in its footer, and goes on with the same columns in `next`.
    pub(in crate::io) fn finish_part(
        &mut self,
        note: (&str, String),
        next: TemporaryFile,
    ) -> Result<()> {
        self.close(Some(KeyValue::new(note.0.into(), note.1)))?;
        std::mem::replace(&mut self.temporary, next).publish()
    }

    fn close(&mut self, note: Option<KeyValue>) -> Result<()> {
        self.flush().map_err(unavailable)?;
        let Some(mut file) = self.file.get_mut().take() else { return Ok(()) };
        // Only now is it known which lists have one size throughout.
        file.append_key_value_metadata(KeyValue::new(arrow::KEY.into(), self.arrow_schema()));
        note.into_iter().for_each(|note| file.append_key_value_metadata(note));
        file.close().map(drop).map_err(unavailable)
    }

    fn flush(&mut self) -> Result<(), ParquetError> {
        let file = match self.file.get_mut() {
            Some(file) => file,
            none => none.insert(begin(self.temporary.file.get_ref().try_clone()?, &self.buffers)?),
        };
        if std::mem::take(&mut self.rows) > 0 {
            let mut group = file.next_row_group()?;
            self.buffers.iter_mut().try_for_each(|buffer| buffer.write(&mut group))?;
            group.close()?;
        }
        Ok(())
    }

    /// The sizes of an output's rows that depend on the batch, as those with a name do.
    fn varying(&self, name: &str) -> Vec<bool> {
        let shape =
            self.declared.1.iter().find(|it| it.name == name).and_then(|it| it.shape.as_ref());
        shape.into_iter().flatten().skip(1).map(|dim| matches!(dim, Dim::Named(_))).collect()
    }
}

fn begin(file: File, buffers: &[Buffer]) -> Result<SerializedFileWriter<File>, ParquetError> {
    let fields = buffers.iter().map(|it| node(&it.field())).collect::<Result<_, _>>()?;
    let schema = Arc::new(Type::group_type_builder("schema").with_fields(fields).build()?);
    // Statistics for each page would stay in memory until the footer.
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    for column in SchemaDescriptor::new(schema.clone()).columns() {
        // Vectors seldom repeat a number.
        let repeats = column.max_rep_level() == 0;
        properties = properties.set_column_dictionary_enabled(column.path().clone(), repeats);
    }
    SerializedFileWriter::new(file, schema, properties.build().into())
}

fn node(Field { name, is_nullable, kind }: &Field) -> Result<Arc<Type>, ParquetError> {
    let repetition = if *is_nullable { Repetition::OPTIONAL } else { Repetition::REQUIRED };
    let group = |name, repetition, logical, fields| {
        let group = Type::group_type_builder(name).with_repetition(repetition);
        group.with_logical_type(logical).with_fields(fields).build().map(Arc::new)
    };
    match kind {
        Kind::Element(dtype, meaning) => {
            primitive(name, (*dtype, *meaning), repetition).map(Arc::new)
        }
        Kind::List(_, item) => {
            let entries = group("list", Repetition::REPEATED, None, vec![node(item)?])?;
            group(name, repetition, Some(LogicalType::List), vec![entries])
        }
        Kind::Map(entries) => group(name, repetition, Some(LogicalType::Map), vec![node(entries)?]),
        // The entries of a map.
        Kind::Struct(members) => group(
            name,
            Repetition::REPEATED,
            None,
            members.iter().map(node).collect::<Result<_, _>>()?,
        ),
    }
}

impl Sink for Writer {
    fn declare(&mut self, kept: &[Column], outputs: &[ValueInfo]) {
        self.declared = (kept.into(), outputs.into());
    }

    fn append(&mut self, batch: &[Named<'_>]) -> Result<()> {
        self.append_beside(&[], batch)
    }

    fn append_beside(&mut self, kept: &[Kept<'_>], batch: &[Named<'_>]) -> Result<()> {
        let rows = shared_rows(batch);
        let is_untyped = |it: &Named<'_>| it.1.dtype() == DType::Sequence;
        if rows == Some(0) && batch.iter().any(is_untyped) {
            return Ok(());
        } else if self.buffers.is_empty() {
            self.buffers.extend(kept.iter().map(|kept| Buffer::kept(kept.column)));
            for &(name, tensor) in batch {
                let buffer = Buffer::output(name, tensor, rows.is_some(), &self.varying(name));
                self.buffers.push(buffer.map_err(blame(name))?);
            }
            let earlier = self.buffers.iter_mut().zip(&self.earlier_sizes);
            earlier.for_each(|(buffer, sizes)| buffer.meet(sizes.iter().copied()));
        }
        let (own, outputs) = self.buffers.split_at_mut(kept.len());
        let find = |output: &Buffer| batch.iter().find(|(name, _)| *name == output.name());
        ensure!(
            batch.len() == outputs.len() && outputs.iter().all(|output| find(output).is_some()),
            "this batch has {}, but the first has {}; write .jsonl, where batches may differ",
            list(batch.iter().map(|(name, _)| name)),
            list(outputs.iter().map(Buffer::name))
        );
        for (buffer, kept) in own.iter_mut().zip(kept) {
            let pushed = kept.values.iter().try_for_each(|value| buffer.push(value, false));
            pushed.map_err(blame(&kept.column.name))?;
        }
        for buffer in outputs {
            let Some(&(name, tensor)) = find(buffer) else { continue };
            buffer.push(tensor, rows.is_some()).map_err(blame(name))?;
        }
        self.rows += rows.unwrap_or(1);
        if self.buffers.iter().map(Buffer::bytes).sum::<usize>() >= GROUP_BYTES {
            self.flush().map_err(unavailable)?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        if self.buffers.is_empty() {
            // Without rows it has the columns whose types are known.
            let column = |it: &ValueInfo| {
                let size = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
                let shape = it.shape.as_ref()?.iter().skip(1).map(size).collect();
                let dtype = it.dtype.filter(|it| Buffer::holds(*it))?;
                Some(Column { shape, ..Column::new(&it.name, dtype) })
            };
            let all =
                self.declared.0.iter().cloned().chain(self.declared.1.iter().filter_map(column));
            self.buffers = all.map(|column| Buffer::kept(&column)).collect();
        }
        self.close(None)?;
        self.temporary.publish()
    }
}
