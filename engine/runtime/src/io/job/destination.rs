//! Where a job's rows and its bad records go.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
#[cfg(feature = "parquet")]
use super::parts::Parts;
use super::rejects::{Extent, Rejects};
use super::{Job, JobEvent, JobReport, Watch};
use crate::api::Predictor;
use crate::base::{Error, ErrorKind, Result, ensure};
use crate::io::OutputFile;
use crate::io::data::{DataSet, Position};
use crate::io::kept::{Column, Kept};
use crate::io::tensors::jsonl;
use crate::tensor::{Tensor, Tensors};

/// How far a job has got. A folder's parts store this, so its fields cannot change.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Progress {
    pub(super) next: Position,
    pub(super) written: u64,
    pub(super) rejected: u64,
    pub(super) rejects: Extent,
    pub(super) is_done: bool,
}

enum Output {
    None,
    File(OutputFile),
    #[cfg(feature = "parquet")]
    Folder(Box<Parts>),
}

pub(super) struct Destination {
    output: Output,
    rejects: Option<Rejects>,
    kept: Vec<Column>,
    progress: Progress,
    resumed: u64,
}

fn has_extension(path: &Path, any_of: &[&str]) -> bool {
    path.extension().is_some_and(|own| any_of.iter().any(|it| own.eq_ignore_ascii_case(it)))
}

fn is_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn is_folder(path: &Path) -> bool {
    !is_stream(path) && (path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.is_dir())
}

pub(super) fn is_json(job: &Job) -> bool {
    job.output
        .as_ref()
        .is_some_and(|it| is_stream(it) || !is_folder(it) && has_extension(it, &["jsonl"]))
}

/// Refuses files that would replace the data or each other.
pub(super) fn check(predictor: &Predictor, job: &Job) -> Result<()> {
    let place = |it: &Path| {
        let beside =
            || Some(path::absolute(it).ok()?.parent()?.canonicalize().ok()?.join(it.file_name()?));
        it.canonicalize().ok().or_else(beside).or_else(|| path::absolute(it).ok())
    };
    let written = [("output", &job.output), ("rejects", &job.rejects)];
    let written =
        written.map(|(what, it)| (what, it.as_deref().filter(|it| !is_stream(it)).and_then(place)));
    for (what, own) in written.iter().filter_map(|(what, own)| Some((what, own.as_ref()?))) {
        let is_read =
            |data: &&path::PathBuf| data.canonicalize().is_ok_and(|it| own.starts_with(it));
        if let Some(data) = job.data.iter().find(is_read) {
            let why = format_args!(
                "{} is read by this job, so the {what} cannot go there",
                data.display()
            );
            return Err(Error::invalid(why));
        }
    }
    let identity =
        |it: &Path| fs::metadata(it).ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let data = job.data.iter().map(|it| if is_stream(it) { Path::new("/dev/stdin") } else { it });
    for source in data.chain(predictor.origin().files.iter().map(|it| &*it.0)) {
        for (what, own) in &written {
            let is_same =
                own.as_deref().and_then(identity).is_some_and(|it| Some(it) == identity(source));
            ensure!(
                !is_same,
                "{} is read by this job, so the {what} cannot go there",
                source.display()
            );
        }
    }
    let Some(rejects) = &job.rejects else { return Ok(()) };
    let is_other = is_stream(rejects) || has_extension(rejects, &["csv", "tsv", "parquet", "npz"]);
    ensure!(!is_other, "the rejects are a file of JSON Lines; name it like rejects.jsonl");
    ensure!(written[0].1 != written[1].1, "the output and the rejects cannot be the same file");
    let is_inside = written[0]
        .1
        .as_ref()
        .zip(written[1].1.as_ref())
        .is_some_and(|(it, own)| own.starts_with(it));
    ensure!(
        !is_inside,
        "the rejects cannot go into the folder of parts, which could then not be read as a table"
    );
    Ok(())
}

impl Destination {
    /// It moves `data` past what an earlier run has done.
    pub(super) fn open(predictor: &Predictor, job: &Job, data: &mut DataSet) -> Result<Self> {
        let kept = data.kept().to_vec();
        let (output, progress) = match job.output.as_deref() {
            None => (Output::None, Progress::default()),
            #[cfg(not(feature = "parquet"))]
            Some(path) if is_folder(path) => return Err(crate::io::without_parquet()),
            #[cfg(feature = "parquet")]
            Some(path) if is_folder(path) => {
                let opened = Parts::open(path, predictor, job, data);
                let (parts, progress) = opened.map_err(|error| error.context(path.display()))?;
                (Output::Folder(parts.into()), progress)
            }
            Some(path) => {
                let mut file = OutputFile::create(path)?;
                file.attempt(|sink| {
                    sink.declare(&kept, predictor.outputs());
                    Ok(())
                })?;
                (Output::File(file), Progress::default())
            }
        };
        let is_live = job.output.as_ref().is_some_and(|it| is_stream(it) || is_folder(it));
        let open = |path| {
            if is_live { Rejects::resume(path, progress.rejects) } else { Rejects::create(path) }
        };
        let rejects = job.rejects.as_deref().filter(|_| !progress.is_done).map(open).transpose()?;
        Ok(Self { output, rejects, kept, resumed: progress.written + progress.rejected, progress })
    }

    pub(super) fn is_done(&self) -> bool {
        self.progress.is_done
    }

    fn report(&self) -> JobReport {
        let Progress { written, rejected, .. } = self.progress;
        JobReport { written, rejected, resumed: self.resumed }
    }

    /// Writes a window's records, up to the one that stops the job, if any does.
    pub(super) fn write(&mut self, outcome: Outcome<'_>, watch: Watch<'_>) -> Result<()> {
        let (count, stop) = outcome.settled();
        let (records, runs) = (&outcome.window.records[..count], outcome.rows(0..count)?);
        // The rejects go first. If the rows then fail, no part is saved, and they are cut off again.
        if let Some(rejects) = &mut self.rejects {
            let bad =
                records.iter().enumerate().filter_map(|(at, it)| Some((it, outcome.fault(at)?)));
            rejects.add(bad, &self.kept)?;
        }
        let mut written = 0;
        for (positions, outputs) in runs {
            let values = |(at, column)| Kept {
                column,
                values: positions.iter().map(|&it| &records[it].kept[at]).collect(),
            };
            let kept: Vec<_> = self.kept.iter().enumerate().map(values).collect();
            let named: Vec<_> = outputs.iter().collect();
            let appended = match &mut self.output {
                Output::None => watch(JobEvent::Rows(shown(&kept, &outputs)?)),
                Output::File(file) => file.attempt(|sink| sink.append_beside(&kept, &named)),
                #[cfg(feature = "parquet")]
                Output::Folder(parts) => parts.append(&kept, &named),
            };
            let span = records[positions[0]].span.to(&records[positions[positions.len() - 1]].span);
            appended.map_err(|error| unwritten(error).for_data(span))?;
            written += positions.len() as u64;
        }
        let progress = &mut self.progress;
        progress.next = records.last().map_or(progress.next, |last| last.next);
        (progress.written, progress.rejected) =
            (progress.written + written, progress.rejected + count as u64 - written);
        progress.rejects = self.rejects.as_ref().map_or(progress.rejects, Rejects::extent);
        progress.is_done = outcome.window.is_last && stop.is_none();
        self.save(false)?;
        watch(JobEvent::Counted(&self.report(), records.last().and_then(|it| it.span.progress)))?;
        stop.map_or(Ok(()), Err)
    }

    /// Ends a folder's part, if it is time to or the job has ended. Returns whether the job can resume.
    #[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
    fn save(&mut self, has_ended: bool) -> Result<bool> {
        #[cfg(feature = "parquet")]
        if let Output::Folder(parts) = &mut self.output {
            if parts.is_due(has_ended, self.progress.is_done) {
                let synced = self.rejects.as_ref().map_or(Ok(()), Rejects::sync);
                parts.save(&self.progress, synced).map_err(unwritten)?;
            }
            return Ok(parts.may_resume);
        }
        Ok(false)
    }

    pub(super) fn finish(mut self, ended: Result<()>) -> Result<JobReport> {
        let (saved, report) = (self.save(true), self.report());
        if let Err(error) = ended {
            let advice = "the rows so far are saved, and the job can go on from there with the same data and graph";
            let is_saved = saved.is_ok_and(|it| it) && report.written > 0;
            return Err(if is_saved { error.with_advice(advice) } else { error });
        }
        saved?;
        let first = self.rejects.as_mut().and_then(|rejects| rejects.first.take());
        self.rejects.map_or(Ok(()), Rejects::finish)?;
        if let Some(first) = first.filter(|_| report.written == 0) {
            return Err(Error::invalid(format_args!("every record is bad; the first is {first}")));
        }
        if let Output::File(file) = self.output {
            file.finish().map_err(unwritten)?;
        }
        Ok(report)
    }
}

/// What a format cannot hold is no fault of the data's.
fn unwritten(error: Error) -> Error {
    let is_refusal = matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported);
    if is_refusal { Error::misuse(error) } else { error }
}

/// Rows for a person to read, in which kept values are text.
fn shown(kept: &[Kept<'_>], outputs: &Tensors) -> Result<Tensors> {
    let column = |Kept { column, values }: &Kept<'_>| {
        let text = |value: &&Tensor| {
            let mut member = vec![b'{'];
            jsonl::put(&mut member, "", value, column.meaning)?;
            let json = &member[r#"{"":"#.len()..];
            Ok(serde_json::from_slice(json)
                .unwrap_or_else(|_| String::from_utf8_lossy(json).into_owned()))
        };
        let texts = values.iter().map(text).collect::<Result<Vec<String>>>()?;
        Ok((column.name.clone(), Tensor::from_strings(&[texts.len()], &texts)?))
    };
    let entries = kept.iter().map(column).chain(outputs.entries.iter().cloned().map(Ok));
    Ok(Tensors { entries: entries.collect::<Result<_>>()?, span: None })
}
