//! Bulk jobs: every record of a data set through a graph, and into a file.
//!
//! A thread reads records into *windows*, and forms each window's batches. The calling thread runs
//! those, puts their rows back in order, and writes each window whole. So a job can stop, and go on
//! later, between any two windows.

mod destination;
#[cfg(feature = "parquet")]
mod fingerprint;
mod outcome;
#[cfg(feature = "parquet")]
mod parts;
mod rejects;
mod window;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use self::destination::Destination;
use self::outcome::Outcome;
use self::window::{Batching, Window, Windows};
use super::DataOptions;
use super::data::{DataSet, Extras};
use crate::api::{Predictor, Reader};
use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::tensor::{Tensor, Tensors};

/// What [`Predictor::run_job`] reads and writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// The files or folders, in order, as for [`Reader::open_all`].
    pub data: Vec<PathBuf>,
    /// How to read them. They feed every input that is not among `inputs`, and an optional one if it
    /// has columns here.
    pub data_options: DataOptions,
    /// What every batch gets whole, such as a query.
    pub inputs: Tensors,
    /// The columns that are copied to the output, before the graph's outputs.
    pub keep: Vec<String>,
    /// An [`OutputFile`](super::OutputFile), or a folder for numbered Parquet parts, in which the same
    /// job goes on from where it has stopped. A new folder's path must end in `/`.
    pub output: Option<PathBuf>,
    /// A file for bad records, as JSON Lines. Without it, the first one stops the job.
    pub rejects: Option<PathBuf>,
    /// The most records in a batch: by default 32, or the size that the graph fixes.
    pub batch: Option<usize>,
    /// How many batches run at once. The default is 1.
    pub clones: Option<usize>,
    /// What else tells this graph from others, where its files are gone.
    #[doc(hidden)]
    pub identity: String,
}

/// A job's counts of records. They include what earlier runs have left in its folder.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct JobReport {
    /// Those whose rows are in the output.
    pub written: u64,
    /// Those in the rejects.
    pub rejected: u64,
    /// How many of both were done by earlier runs.
    pub resumed: u64,
}

/// What a job has just done.
pub enum JobEvent<'a> {
    /// It has run this batch.
    Ran(&'a Tensors),
    /// It has no output, or it would have written these rows.
    Rows(Tensors),
    /// It has got so far, and through this share of the data.
    Counted(&'a JobReport, Option<f32>),
}

impl Predictor {
    /// Runs the graph on every record of a data set, and writes the results in the records' order.
    ///
    /// ```no_run
    /// use opweave::{Job, Predictor, Result};
    ///
    /// fn embed(predictor: &Predictor) -> Result<()> {
    ///     let mut job = Job::default();
    ///     (job.data, job.keep) = (vec!["catalogue.parquet".into()], vec!["id".into()]);
    ///     (job.output, job.rejects) = (Some("embeddings/".into()), Some("rejects.jsonl".into()));
    ///     println!("{} records were bad", predictor.run_job(&job)?.rejected);
    ///     Ok(())
    /// }
    /// ```
    pub fn run_job(&self, job: &Job) -> Result<JobReport> {
        self.start_job(job)?.run(&mut |_| Ok(()))
    }

    /// Checks a job, and opens its files.
    #[doc(hidden)]
    pub fn start_job<'j>(&'j self, job: &'j Job) -> Result<StartedJob<'j>> {
        let clones = job.clones.unwrap_or(1);
        self.check_clones(clones)?;
        destination::check(self, job)?;
        let (mut data, batching) = self.open_data(job)?;
        let destination = Destination::open(self, job, &mut data)?;
        let (batches, windows) = self.read(data, job, &batching);
        let batches = given(batches.prefetch(), job);
        Ok(StartedJob { predictor: self, job, clones, batching, batches, windows, destination })
    }

    /// The batches of a job's first windows, once there are so many. They are not run.
    #[doc(hidden)]
    pub fn sample_job(&self, job: &Job, enough: usize) -> Result<Vec<Tensors>> {
        let (data, batching) = self.open_data(job)?;
        // A prefetcher would copy them to a GPU once, and so spare each run its upload.
        let (batches, windows) = self.read(data, job, &batching);
        let (mut batches, mut all) = (given(batches, job), vec![]);
        while let Some(first) = (all.len() < enough).then(|| batches.next()).flatten() {
            let (first, window) = (first?, next_window(&windows)?);
            let own = [Ok(first)].into_iter().chain(&mut batches).take(window.batches.len());
            all.extend(own.collect::<Result<Vec<_>>>()?);
            let mut faults = window.records.iter().filter(|_| job.rejects.is_none());
            faults.try_for_each(|it| {
                it.inputs.as_ref().map(drop).map_err(|why| outcome::stop(it, why))
            })?;
            window.end.clone().map_or(Ok(()), Err)?;
        }
        // A window's batches go from short texts to long ones, and a benchmark may end after a few.
        let mut all: Vec<_> = all.into_iter().enumerate().collect();
        all.sort_by_key(
            |(at, _)| if batching.sorts_texts.load(Relaxed) { at.reverse_bits() } else { 0 },
        );
        Ok(all.into_iter().map(|(_, batch)| batch).collect())
    }

    fn open_data(&self, job: &Job) -> Result<(DataSet, Arc<Batching>)> {
        for (name, value) in job.inputs.iter() {
            let input = self.input(name)?;
            ensure!(input.takes(value), "input `{name}` must be {input}, not {value}");
        }
        for (at, name) in job.keep.iter().enumerate() {
            ensure!(!job.keep[..at].contains(name), "`{name}` is kept twice");
            let is_taken = self.outputs().iter().any(|output| output.name == *name);
            ensure!(
                !is_taken,
                "`{name}` cannot be kept, since the graph has an output of that name"
            );
        }
        let mut options = job.data_options.clone();
        let is_fed = |input: &&Input| job.inputs.get(input.name()).is_none();
        let is_mapped = |input: &Input| options.columns.iter().any(|it| it.0 == input.name());
        let (mut optional, mut fed): (Vec<_>, Vec<_>) =
            self.inputs().iter().filter(is_fed).cloned().partition(Input::is_optional);
        optional.extend(self.optional_inputs().iter().filter(is_fed).cloned());
        let (mapped, unmapped): (Vec<_>, Vec<_>) = optional.into_iter().partition(is_mapped);
        fed.extend(mapped);
        let advice = if unmapped.is_empty() { "" } else { "; an optional one needs --column" };
        ensure!(!fed.is_empty(), "the graph has no input left for --data to feed{advice}");
        options.unfed_inputs = unmapped.iter().map(|input| input.name().into()).collect();

        let is_one_format = job.data.iter().all(|it| it.extension() == job.data[0].extension());
        let (keep, keeps_json) = (job.keep.clone(), destination::is_json(job) && is_one_format);
        let extras = Extras { keep, keeps_json, is_job: true, is_patient: job.rejects.is_some() };
        let data = DataSet::open(&job.data, &fed, &options, extras)?;
        Ok((data, Arc::new(Batching::new(self, &fed, job.batch)?)))
    }

    fn read(
        &self,
        data: DataSet,
        job: &Job,
        batching: &Arc<Batching>,
    ) -> (Reader, Receiver<Arc<Window>>) {
        let (sender, windows) = mpsc::channel();
        let stage = Windows::new(data, batching.clone(), job.rejects.is_some(), sender);
        (Reader::over(self.engine(), Box::new(stage)), windows)
    }
}

fn given(batches: Reader, job: &Job) -> Reader {
    let inputs = job.inputs.clone();
    batches.map(move |batch| Ok(complete(batch, &inputs)))
}

/// An empty batch only stands for a window that has none.
fn complete(mut batch: Tensors, inputs: &Tensors) -> Tensors {
    if !batch.entries.is_empty() {
        batch.entries.extend(inputs.entries.iter().cloned());
    }
    batch
}

/// A window is sent before its first batch.
fn next_window(windows: &Receiver<Arc<Window>>) -> Result<Arc<Window>> {
    windows.try_recv().map_err(|_| Error::misuse("a batch has come without its window"))
}

/// A job whose files are open.
pub struct StartedJob<'j> {
    predictor: &'j Predictor,
    job: &'j Job,
    clones: usize,
    batching: Arc<Batching>,
    batches: Reader,
    windows: Receiver<Arc<Window>>,
    destination: Destination,
}

type Watch<'w> = &'w mut dyn FnMut(JobEvent<'_>) -> Result<()>;

impl StartedJob<'_> {
    /// An error of `watch` stops it.
    pub fn run(mut self, watch: Watch<'_>) -> Result<JobReport> {
        let ended = if self.destination.is_done() { Ok(()) } else { self.run_windows(watch) };
        self.destination.finish(ended)
    }

    fn run_windows(&mut self, watch: Watch<'_>) -> Result<()> {
        let Self { predictor, job, batching, destination, .. } = self;
        let mut results = predictor.outcomes(&mut self.batches, self.clones);
        while let Some(first) = results.next() {
            if let (Tensors { entries, .. }, Err(error)) = &first
                && entries.is_empty()
            {
                return Err(error.clone());
            }
            let window = next_window(&self.windows)?;
            let mut outcome = Outcome::new(predictor, job, batching, &window);
            let mut own = window.batches.iter().zip([first].into_iter().chain(&mut results));
            while let Some((members, (batch, result))) =
                (!outcome.has_stopped()).then(|| own.next()).flatten()
            {
                outcome.add(members, result);
                watch(JobEvent::Ran(&batch))?;
            }
            outcome.undo_sorting_if_it_shows();
            destination.write(outcome, watch)?;
        }
        Ok(())
    }
}

/// The bytes of some tensors.
fn size<'t>(tensors: impl IntoIterator<Item = &'t Tensor>) -> usize {
    let own = |it: &Tensor| match it.dtype().is_container() {
        true => size(&it.all_parts()),
        false => it.raw().map_or(0, <[u8]>::len),
    };
    tensors.into_iter().map(own).sum()
}
