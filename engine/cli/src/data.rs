//! `opweave run --data`: streaming a data set through a graph.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use opweave::{
    DType, DataOptions, Dim, Engine, Error, ErrorKind, Input, OutputFile, Predictor, Reader,
    Tensor, Tensors,
};

use crate::progress::Progress;
use crate::run::name_and_value;
use crate::summary::Preview;
use crate::{Failure, run};

const DEFAULT_BATCH: usize = 32;

#[derive(clap::Args)]
#[group(id = "streaming")]
#[command(next_help_heading = "Data sets")]
pub(crate) struct Arguments {
    /// Streams records through the graph from lines of text, .csv, .tsv, .jsonl, .npy, .npz,
    /// .safetensors or a folder of files; - is standard input. Each batch also gets every --input
    #[arg(long, value_name = "PATH")]
    pub(crate) data: Option<PathBuf>,
    /// Records in a batch [default: 32, or the size that the graph fixes]
    #[arg(long, value_name = "N", requires = "data", value_parser = count)]
    batch: Option<NonZero<usize>>,
    /// How many batches run at once [default: 1]
    #[arg(long, value_name = "N", requires = "data", value_parser = count)]
    clones: Option<NonZero<usize>>,
    /// Feeds an input from a column or key of another name, or from several: x=a,b,c
    #[arg(long = "column", value_name = "INPUT=COLUMN", requires = "data")]
    #[arg(value_parser = name_and_value::<String>)]
    columns: Vec<(String, String)>,
    /// The data's format, such as csv or jsonl, where its name does not tell
    #[arg(long, requires = "data")]
    format: Option<String>,
    /// What separates a table's cells, such as ';' or tab, where that is ambiguous
    #[arg(long, value_name = "CHARACTER", requires = "data", value_parser = character)]
    delimiter: Option<char>,
    /// A table's decimal mark, '.' or ',', where that is ambiguous
    #[arg(long, value_name = "CHARACTER", requires = "data", value_parser = character)]
    decimal: Option<char>,
    /// Whether a table's first row names its columns, where that is ambiguous
    #[arg(long, requires = "data")]
    header: Option<bool>,
    /// The encoding of text that is not UTF-8, such as windows-1252 for Excel's plain CSV
    #[arg(long, value_name = "LABEL", requires = "data")]
    encoding: Option<String>,
}

fn character(text: &str) -> Result<char, &'static str> {
    match text {
        "tab" | "\\t" => Ok('\t'),
        _ => text.parse().map_err(|_| "expected one character, or tab"),
    }
}

fn count(text: &str) -> Result<NonZero<usize>, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number, at least 1")
}

impl Arguments {
    /// The data feeds each input that is not among those `given`; an optional one, if it has a column.
    pub(crate) fn open(
        &self,
        path: &Path,
        (engine, predictor): (&Engine, &Predictor),
        given: Vec<(String, Tensor)>,
        prefetches: bool,
    ) -> Result<Reader, Failure> {
        let is_fed = |input: &&Input| given.iter().all(|(name, _)| name != input.name());
        let is_mapped = |input: &Input| self.columns.iter().any(|(name, _)| name == input.name());
        let (mut optional, mut fed): (Vec<_>, Vec<_>) =
            predictor.inputs().iter().filter(is_fed).cloned().partition(Input::is_optional);
        optional.extend(predictor.optional_inputs().iter().filter(is_fed).cloned());
        let (mapped, unmapped): (Vec<_>, Vec<_>) = optional.into_iter().partition(is_mapped);
        fed.extend(mapped);
        if fed.is_empty() {
            let advice = if unmapped.is_empty() { "" } else { "; an optional one needs --column" };
            let why = format_args!("the graph has no input left for --data to feed{advice}");
            return Err(Failure::usage(why));
        }
        let mut options = DataOptions::default();
        (options.columns, options.format) = (self.columns.clone(), self.format.clone());
        (options.delimiter, options.decimal, options.header) =
            (self.delimiter, self.decimal, self.header);
        options.encoding = self.encoding.clone();
        options.unfed_inputs = unmapped.iter().map(|input| input.name().into()).collect();
        let batches = Reader::open(engine, path, &fed, &options)?.batch(self.batch_size(&fed)?);
        let batches = if prefetches { batches.prefetch() } else { batches };
        Ok(batches.map(move |mut batch| {
            if let Some((input, size)) = fixed_batch(&fed) {
                check_is_full(&batch, input, size)?;
            }
            given.iter().for_each(|(name, tensor)| batch.insert(name, tensor.clone()));
            Ok(batch)
        }))
    }

    pub(crate) fn clones(&self) -> usize {
        self.clones.map_or(1, NonZero::get)
    }

    /// Returns the number of records, and what to print.
    pub(crate) fn run(
        &self,
        predictor: &Predictor,
        batches: impl Iterator<Item = opweave::Result<Tensors>>,
        mut output: Option<OutputFile>,
    ) -> Result<(usize, String), Failure> {
        let (progress, mut preview, mut records) = (Progress::start(), Preview::default(), 0);
        for result in predictor.stream(batches, self.clones())? {
            let (batch, outputs) = result.map_err(run::failure)?;
            let outputs = in_rows(outputs)?;
            records += count_records(&batch, &outputs)?;
            match &mut output {
                Some(file) => file.append(&outputs).map_err(Failure::run)?,
                None => preview.add(outputs),
            }
            progress.show(records, batch.progress());
        }
        output.map_or(Ok(()), OutputFile::finish).map_err(Failure::run)?;
        Ok((records, preview.text()))
    }

    fn batch_size(&self, inputs: &[Input]) -> Result<usize, Failure> {
        match (self.batch.map(NonZero::get), fixed_batch(inputs)) {
            (Some(asked), Some((input, size))) if asked != size => Err(Failure::usage(format!(
                "input `{}` is {input}, so --batch must be {size}, not {asked}",
                input.name()
            ))),
            (asked, fixed) => Ok(asked.or(fixed.map(|(_, size)| size)).unwrap_or(DEFAULT_BATCH)),
        }
    }
}

/// An input that fixes the size of a batch, and that size. A map is one record.
fn fixed_batch(inputs: &[Input]) -> Option<(&Input, usize)> {
    let fixed = inputs.iter().find_map(|input| match input.shape()?.first()? {
        &Dim::Fixed(size) => Some((input, size)),
        _ => None,
    });
    inputs.iter().find(|input| input.dtype() == DType::Map).map(|map| (map, 1)).or(fixed)
}

fn check_is_full(batch: &Tensors, input: &Input, size: usize) -> opweave::Result<()> {
    let (name, found) = (input.name(), records_in(batch));
    let why = format_args!(
        "the last batch has {found} of the {size} records that input `{name}` ({input}) fixes; \
         pad the data, or give the graph a named batch size"
    );
    if found == size { Ok(()) } else { Err(Error::new(ErrorKind::InvalidInput, why)) }
}

pub(crate) fn records_in(batch: &Tensors) -> usize {
    batch.iter().next().and_then(|(_, tensor)| rows(tensor)).unwrap_or(0)
}

/// A map is one row.
fn rows(tensor: &Tensor) -> Option<usize> {
    match tensor.dtype() {
        DType::Map => Some(1),
        _ => tensor.shape().first().copied(),
    }
}

/// Makes a row of each output that is a map.
fn in_rows(mut outputs: Tensors) -> opweave::Result<Tensors> {
    let maps = outputs.iter().filter(|(_, it)| it.dtype() == DType::Map);
    for (name, value) in maps.map(|(name, it)| (name.to_owned(), it.clone())).collect::<Vec<_>>() {
        outputs.insert(&name, Tensor::sequence(vec![value])?);
    }
    Ok(outputs)
}

/// The size of a batch. Each output must have as many rows, or they would not match the records.
fn count_records(batch: &Tensors, outputs: &Tensors) -> Result<usize, Failure> {
    let records = records_in(batch);
    match outputs.iter().find(|(_, tensor)| rows(tensor) != Some(records)) {
        None => Ok(records),
        Some((name, tensor)) => Err(Failure::usage(format_args!(
            "output `{name}` is {tensor} for a batch of {records}, but --data needs a row for \
             each record; --input runs the graph once on all the data"
        ))),
    }
}
