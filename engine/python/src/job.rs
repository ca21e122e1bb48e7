//! `Predictor.run_job`.

use std::path::PathBuf;
use std::sync::Arc;

use opweave::{Error, ErrorKind, Job, Predictor, Tensors};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::wait;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Arguments {
    data: Vec<PathBuf>,
    output: PathBuf,
    keep: Vec<String>,
    rejects: Option<PathBuf>,
    batch: Option<usize>,
    clones: usize,
    columns: Vec<(String, String)>,
    format: Option<String>,
    encoding: Option<String>,
    delimiter: Option<char>,
    decimal: Option<char>,
    header: Option<bool>,
    identity: String,
}

/// Returns the records that are written, that are rejected, and that earlier runs have done.
pub(crate) fn run(
    py: Python<'_>,
    predictor: Predictor,
    given: Arguments,
    inputs: Tensors,
) -> PyResult<(u64, u64, u64)> {
    #[cfg(feature = "parquet")]
    opweave::hide_caught_panics();
    let mut job = Job::default();
    (job.data, job.output, job.inputs) = (given.data, Some(given.output), inputs);
    (job.keep, job.rejects, job.identity) = (given.keep, given.rejects, given.identity);
    (job.batch, job.clones) = (given.batch, Some(given.clones));
    let options = &mut job.data_options;
    (options.columns, options.format, options.encoding) =
        (given.columns, given.format, given.encoding);
    (options.delimiter, options.decimal, options.header) =
        (given.delimiter, given.decimal, given.header);

    // If the wait is interrupted, the job stops after its batch, and saves what it has.
    let waiting = Arc::new(());
    let caller = Arc::downgrade(&waiting);
    let work = move || {
        let left = || Error::new(ErrorKind::Cancelled, "the job was interrupted");
        predictor.start_job(&job)?.run(&mut |_| caller.upgrade().map(drop).ok_or_else(left))
    };
    let report = wait::for_job_to_stop(py, work, Some(move || drop(waiting)))?.or_raise(py)?;
    Ok((report.written, report.rejected, report.resumed))
}
