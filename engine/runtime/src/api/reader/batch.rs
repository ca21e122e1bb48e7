//! The batch stage.

use std::borrow::Borrow;
use std::sync::Arc;

use super::{Feed, Stage};
use crate::base::{Error, Result, ensure, list};
use crate::tensor::{DType, Tensor, Tensors};

pub(super) struct Batch {
    before: Box<dyn Stage>,
    size: usize,
    keeps_short: bool,
    /// Those of the next batch. The list is kept for its capacity.
    records: Vec<Tensors>,
    records_read: u64,
    has_ended: bool,
}

impl Batch {
    pub(super) fn new(before: Box<dyn Stage>, size: usize, keeps_short: bool) -> Self {
        Self { before, size, keeps_short, records: vec![], records_read: 0, has_ended: false }
    }

    fn add(&mut self, mut record: Tensors) -> Result<()> {
        self.records_read += 1;
        if let Some(first) = self.records.first() {
            align(&mut record, first).map_err(|error| match record.span {
                Some(_) => record.blame(error),
                None => error.context(format_args!("record {}", self.records_read)),
            })?;
        }
        self.records.push(record);
        Ok(())
    }
}

/// Makes a batch of one or more records, which have the same names, types and shapes.
pub(crate) fn stack(records: &[impl Borrow<Tensors>], feed: Feed<'_>) -> Result<Tensors> {
    let (first, last) = (records[0].borrow(), records[records.len() - 1].borrow());
    let stack = |(column, (name, _)): (usize, &(Arc<str>, _))| {
        let memory = |bytes| match feed.buffers {
            Some(buffers) => buffers.lend(column, bytes),
            None => feed.pool.storage(bytes),
        };
        let rows = records.iter().map(|record| &record.borrow().entries[column].1);
        let joined = match &first.entries[column].1 {
            it if it.dtype() == DType::Sequence => {
                Tensor::sequence(rows.flat_map(Tensor::items).flatten().collect())?
            }
            it if it.dtype().is_container() => {
                ensure!(records.len() == 1, "`{name}` is {it}, which needs batches of one");
                it.clone()
            }
            _ => Tensor::stack(rows, memory)?,
        };
        Ok((name.clone(), joined))
    };
    let entries = first.entries.iter().enumerate().map(stack).collect::<Result<_>>()?;
    let span = first.span.as_ref().zip(last.span.as_ref()).map(|(first, last)| first.to(last));
    Ok(Tensors { entries, span })
}

impl Stage for Batch {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        while !self.has_ended && self.records.len() < self.size {
            match feed.pull(&mut *self.before)? {
                Some(record) => self.add(record)?,
                None => self.has_ended = true,
            }
        }
        let is_wanted = self.keeps_short || self.records.len() == self.size;
        let batch = (is_wanted && !self.records.is_empty()).then(|| stack(&self.records, feed));
        self.records.clear();
        batch.transpose()
    }

    fn restart(&mut self, pass: u64) -> Result<()> {
        self.records.clear();
        (self.records_read, self.has_ended) = (0, false);
        self.before.restart(pass)
    }
}

/// Puts a record's tensors in the order of those of `first`, whose types and shapes they must have.
fn align(record: &mut Tensors, first: &Tensors) -> Result<()> {
    let other_names = |record: &Tensors| {
        let [has, wanted] = [record, first].map(|record| list(record.iter().map(|(name, _)| name)));
        Error::invalid(format_args!("it has {has}, but the first record of its batch has {wanted}"))
    };
    if record.entries.len() != first.entries.len() {
        return Err(other_names(record));
    }
    for (column, (name, wanted)) in first.entries.iter().enumerate() {
        let found = record.entries[column..].iter().position(|(other, _)| other == name);
        let found = column + found.ok_or_else(|| other_names(record))?;
        record.entries.swap(column, found);
        let tensor = &record.entries[column].1;
        let fits = tensor.shape() == wanted.shape() || wanted.dtype().is_container();
        ensure!(
            tensor.dtype() == wanted.dtype() && fits,
            "`{name}` is {tensor}, but {wanted} in the first record of its batch; \
             records of different shapes need batches of one"
        );
    }
    Ok(())
}
