//! `opweave run --data`: streaming a data set through a graph.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use opweave::{DType, Job, JobEvent, JobReport, Predictor, Tensor, Tensors};

use crate::progress::Progress;
use crate::run::name_and_value;
use crate::summary::Preview;
use crate::{Failure, run};

#[derive(clap::Args)]
#[group(id = "streaming")]
#[command(next_help_heading = "Data sets")]
pub(crate) struct Arguments {
    /// Streams records through the graph from lines of text, .csv, .tsv, .jsonl, .parquet, .npy, .npz,
    /// .safetensors or a folder of files, in order; - is standard input. Each batch also gets every --input
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    /// Copies columns, such as an id, to the output
    #[arg(long, value_name = "COLUMN", requires = "data", value_delimiter = ',')]
    keep: Vec<String>,
    /// Writes bad records to this .jsonl file, with their place and cause, and goes on
    #[arg(long, value_name = "FILE", requires = "data")]
    pub(crate) rejects: Option<PathBuf>,
    /// The most records in a batch [default: 32, or the size that the graph fixes]
    #[arg(long, value_name = "N", requires = "data", value_parser = count)]
    batch: Option<NonZero<usize>>,
    /// How many batches run at once [default: 1]
    #[arg(long, value_name = "N", requires = "data", value_parser = count)]
    pub(crate) clones: Option<NonZero<usize>>,
    /// Feeds an input from a column or key of another name, or from several: x=a,b,c. For a nested key: x=a.b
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

pub(crate) fn count(text: &str) -> Result<NonZero<usize>, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number, at least 1")
}

impl Arguments {
    /// The files. A graph that is named right after them is not one of them.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.data.iter().filter(|path| Some(*path) != self.graph())
    }

    pub(crate) fn graph(&self) -> Option<&PathBuf> {
        let is_graph = |path: &&PathBuf| {
            path.extension().is_some_and(|it| {
                ["toml", "onnx"].iter().any(|known| it.eq_ignore_ascii_case(known))
            })
        };
        self.data.iter().skip(1).next_back().filter(is_graph)
    }

    /// `None` without a data set.
    pub(crate) fn job(&self, given: &[(String, Tensor)], output: Option<&Path>) -> Option<Job> {
        self.data.first()?;
        let mut job = Job::default();
        let options = &mut job.data_options;
        (options.columns, options.format) = (self.columns.clone(), self.format.clone());
        (options.delimiter, options.decimal, options.header) =
            (self.delimiter, self.decimal, self.header);
        options.encoding = self.encoding.clone();
        (job.data, job.inputs) = (self.files().cloned().collect(), given.iter().cloned().collect());
        (job.keep, job.rejects) =
            (self.keep.iter().map(|it| it.trim().into()).collect(), self.rejects.clone());
        (job.batch, job.clones) = (self.batch.map(NonZero::get), self.clones.map(NonZero::get));
        job.output = output.map(PathBuf::from);
        Some(job)
    }
}

/// Returns the counts, and what to print. There are none if the reader of standard output has left.
pub(crate) fn run(
    predictor: &Predictor,
    job: &Job,
    mut ran: impl FnMut(&Tensors),
) -> Result<Option<(JobReport, String)>, Failure> {
    let (started, progress, mut preview) =
        (predictor.start_job(job)?, Progress::start(), Preview::default());
    let report = started.run(&mut |event| {
        match event {
            JobEvent::Ran(batch) => ran(batch),
            JobEvent::Rows(rows) => preview.add(rows),
            JobEvent::Counted(report, share) => progress.show(report, share),
        }
        Ok(())
    });
    match report {
        Err(error) if run::is_unread(&error) => Ok(None),
        report => Ok(Some((report.map_err(run::failure)?, preview.text()))),
    }
}

/// Such as `ran 20 records`, and what else there is to say after the time.
pub(crate) fn summary(
    &JobReport { written, rejected, resumed, .. }: &JobReport,
    job: &Job,
) -> [String; 2] {
    let own = written + rejected - resumed;
    let rest = match &job.rejects {
        Some(file) => format!("; {written} written and {rejected} rejected, to {}", file.display()),
        None if rejected > 0 => format!("; {written} written and {rejected} rejected"),
        None => String::new(),
    };
    let earlier =
        if resumed > 0 { format!(", after {resumed} in earlier runs") } else { String::new() };
    [format!("ran {own} record{}", if own == 1 { "" } else { "s" }), earlier + &rest]
}

/// The size of a batch. A map is one record.
pub(crate) fn records_in(batch: &Tensors) -> usize {
    let rows = |(_, it): (_, &Tensor)| {
        if it.dtype() == DType::Map { Some(1) } else { it.shape().first().copied() }
    };
    batch.iter().next().and_then(rows).unwrap_or(0)
}
