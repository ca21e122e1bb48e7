//! A folder of numbered Parquet files, each of which is whole or absent.
//!
//! A part's footer says which job it is of, and how far that had got. So there is no other file that
//! could disagree with the parts, or confuse a program that reads the folder.

use std::fs::{self, File, TryLockError};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Job;
use super::destination::Progress;
use super::fingerprint::Fingerprint;
use crate::api::Predictor;
use crate::base::{Error, Result, ensure};
use crate::io::data::DataSet;
use crate::io::kept::Kept;
use crate::io::output_file::{Named, Sink};
use crate::io::parquet::{ParquetFile, Writer};
use crate::io::tensors::TemporaryFile;
use crate::io::unavailable;

const KEY: &str = "opweave.job";
const VERSION: u32 = 1;
/// A part ends after a quarter of the run's time or rows so far, within these bounds. So a short job
/// loses little when it is killed, and a long one has few files.
const TIME: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
const LEAST_ROWS: u64 = 50_000;
const MOST_BYTES: usize = 256 << 20;
const ANEW: &str = "to start anew, delete the folder or name another";

#[derive(Deserialize, Serialize)]
struct Note {
    version: u32,
    job: Fingerprint,
    progress: Progress,
    /// Of each column's lists, the sizes that all rows so far have shared.
    sizes: Vec<Vec<Option<usize>>>,
}

pub(super) struct Parts {
    folder: PathBuf,
    /// The folder, which no other job can have meanwhile.
    lock: File,
    job: Fingerprint,
    /// After a failure, which may have left half a window, only the error remains.
    writer: Result<Writer>,
    number: usize,
    /// Those in the last part's note.
    sizes: Vec<Vec<Option<usize>>>,
    pub(super) may_resume: bool,
    /// Whether this run has saved rows, but not yet that the job is done.
    is_open: bool,
    /// For this run, and for this part.
    began: (Instant, Instant),
    rows: (u64, u64),
}

fn name(number: usize) -> String {
    format!("part-{number:06}.parquet")
}

/// The notes of the parts that are there.
fn notes(folder: &Path) -> Result<Vec<Note>> {
    let names = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
    let mut names: Vec<std::ffi::OsString> = names.map_err(Error::invalid)?;
    names.retain(|name| {
        name.as_encoded_bytes().ends_with(b".parquet") && !name.as_encoded_bytes().starts_with(b".")
    });
    names.sort();
    let read = |(number, found): (usize, &std::ffi::OsString)| {
        let foreign = || {
            Error::invalid(format_args!(
                "{} is no part of a job; name a new or empty folder",
                found.display()
            ))
        };
        let opened = File::open(folder.join(found)).and_then(|it| Ok((it.metadata()?.len(), it)));
        let file = opened
            .map_err(Error::invalid)
            .and_then(|(size, it)| ParquetFile::open((it.into(), size)));
        let file = file.map_err(|error| error.context(found.display()))?;
        let note = serde_json::from_str::<Note>(file.note(KEY).ok_or_else(foreign)?).ok();
        let note = note.filter(|note| note.version == VERSION);
        let note = note.ok_or_else(|| {
            Error::invalid(format_args!("{} is from a later opweave", found.display()))
        })?;
        ensure!(
            *found == *name(number),
            "{} is missing, so the rows after it must be done again; delete the later parts",
            name(number)
        );
        Ok(note)
    };
    names.iter().enumerate().map(read).collect()
}

impl Parts {
    pub(super) fn open(
        path: &Path,
        predictor: &Predictor,
        job: &Job,
        data: &mut DataSet,
    ) -> Result<(Self, Progress)> {
        let folder = path::absolute(path).map_err(Error::invalid)?;
        let lock = fs::create_dir_all(&folder)
            .and_then(|()| File::open(&folder))
            .map_err(Error::invalid)?;
        // Some network file systems have no locks.
        let is_taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_taken, "another job is writing there");
        let (notes, own) = (notes(&folder)?, Fingerprint::of(predictor, job, data)?);
        for note in &notes {
            own.check(&note.job).map_err(|error| error.with_advice(ANEW))?;
        }
        let progress = notes.last().map(|note| note.progress.clone()).unwrap_or_default();
        if !notes.is_empty() && !progress.is_done {
            if let Some(node) = predictor.ordered_node() {
                let why = format_args!(
                    "the job cannot go on, since node `{node}` has lost its ordered state; {ANEW}"
                );
                return Err(Error::invalid(why));
            }
            data.go_to(progress.next)?;
            predictor.skip_seeds((notes.len() as u64) << 40);
        }
        let mut writer = Writer::new(TemporaryFile::new(&folder.join(name(notes.len())))?);
        writer.declare(data.kept(), predictor.outputs());
        let sizes = notes.last().map(|note| note.sizes.clone()).unwrap_or_default();
        writer.earlier_sizes.clone_from(&sizes);
        let may_resume = predictor.ordered_node().is_none() && data.paths().all(|it| it.is_some());
        let (writer, number, began) = (Ok(writer), notes.len(), (Instant::now(), Instant::now()));
        Ok((
            Self {
                folder,
                lock,
                job: own,
                writer,
                number,
                sizes,
                may_resume,
                is_open: false,
                began,
                rows: (0, 0),
            },
            progress,
        ))
    }

    pub(super) fn append(&mut self, kept: &[Kept<'_>], batch: &[Named<'_>]) -> Result<()> {
        let rows = batch.first().map_or(0, |(_, tensor)| tensor.shape()[0] as u64);
        self.rows = (self.rows.0 + rows, self.rows.1 + rows);
        self.attempt(|writer| writer.append_beside(kept, batch))
    }

    /// Whether the part should end. One without rows does so only to say that the job is done.
    pub(super) fn is_due(&mut self, has_ended: bool, is_done: bool) -> bool {
        let (run, part) = self.began;
        let is_large = self.writer.as_mut().is_ok_and(|writer| writer.bytes() >= MOST_BYTES);
        self.is_open && is_done
            || self.rows.1 > 0
                && (has_ended
                    || is_large
                    || self.rows.1 >= LEAST_ROWS.max(self.rows.0 / 4)
                    || part.elapsed() >= (run.elapsed() / 4).clamp(TIME.0, TIME.1))
    }

    /// No part is ever saved after the rejects have failed to reach the disk.
    pub(super) fn save(&mut self, progress: &Progress, rejects: Result<()>) -> Result<()> {
        let earlier: Vec<_> = (0..self.number).map(|it| self.folder.join(name(it))).collect();
        let (job, next) = (self.job.clone(), self.folder.join(name(self.number + 1)));
        let mut sizes = std::mem::take(&mut self.sizes);
        self.attempt(|writer| {
            rejects?;
            if std::mem::replace(&mut sizes, writer.sizes()) != sizes {
                // Readers want one type throughout, so a list that has now varied is fixed in no part.
                earlier.iter().try_for_each(|part| writer.retype(part))?;
            }
            let note =
                Note { version: VERSION, job, progress: progress.clone(), sizes: sizes.clone() };
            let note = serde_json::to_string(&note).map_err(unavailable)?;
            writer.finish_part((KEY, note), TemporaryFile::new(&next)?)
        })?;
        (self.sizes, self.is_open) = (sizes, !progress.is_done);
        // So that no later part can outlast this one in a power cut.
        _ = self.lock.sync_all();
        (self.number, self.began.1, self.rows.1) = (self.number + 1, Instant::now(), 0);
        Ok(())
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Writer) -> Result<()>) -> Result<()> {
        let result = step(self.writer.as_mut().map_err(|error| error.clone())?);
        let result =
            result.map_err(|error| error.context(self.folder.join(name(self.number)).display()));
        result.inspect_err(|error| self.writer = Err(error.clone()))
    }
}
