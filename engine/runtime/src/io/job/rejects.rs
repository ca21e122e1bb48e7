//! The file of bad records.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh64::Xxh64;

use crate::base::{Error, Result, ensure};
use crate::io::data::{LARGEST_COPY, Record};
use crate::io::kept::{Column, Meaning};
use crate::io::tensors::TemporaryFile;
use crate::io::tensors::jsonl::{put, put_key, put_member};
use crate::io::unavailable;
use crate::tensor::Tensor;

/// A file's size, and a hash of its content.
pub(super) type Extent = (u64, u64);

pub(super) struct Rejects {
    path: PathBuf,
    file: File,
    /// For a job whose output appears only at the end.
    temporary: Option<TemporaryFile>,
    size: u64,
    hash: Xxh64,
    /// The first record that this run has set aside.
    pub(super) first: Option<String>,
}

impl Rejects {
    /// One that appears when it is finished.
    pub(super) fn create(path: &Path) -> Result<Self> {
        let temporary = TemporaryFile::new(path).map_err(|it| it.context(path.display()))?;
        let file = temporary.file.get_ref().try_clone().map_err(unavailable)?;
        Ok(Self {
            path: path.into(),
            file,
            temporary: Some(temporary),
            size: 0,
            hash: Xxh64::new(0),
            first: None,
        })
    }

    /// One that is written in place, after what a job had there when it last saved its progress.
    pub(super) fn resume(path: &Path, (size, expected): Extent) -> Result<Self> {
        let open = || {
            TemporaryFile::new(path)?; // for its checks
            let mut options = File::options();
            let options = options.read(true).write(true).create(size == 0);
            let advice = "it lacks the records that this job has set aside so far; name the same file as before";
            let mut file =
                options.open(path).map_err(|it| Error::invalid(format_args!("{advice} ({it})")))?;
            let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            ensure!(!is_taken, "another job is writing there");
            let hash = hash_of((&file).take(size))?;
            ensure!(size == 0 || hash.digest() == expected, "{advice}");
            file.set_len(size)
                .and_then(|()| file.seek(std::io::SeekFrom::End(0)))
                .map_err(unavailable)?;
            Ok(Self { path: path.into(), file, temporary: None, size, hash, first: None })
        };
        open().map_err(|error: Error| error.context(path.display()))
    }

    pub(super) fn extent(&self) -> Extent {
        (self.size, self.hash.digest())
    }

    pub(super) fn add<'r>(
        &mut self,
        bad: impl Iterator<Item = (&'r Record, &'r Error)>,
        kept: &[Column],
    ) -> Result<()> {
        let mut lines = vec![];
        for (record, fault) in bad {
            let cause = describe(&mut lines, record, fault, kept)?;
            self.first.get_or_insert_with(|| format!("{}: {cause}", record.span));
        }
        self.file.write_all(&lines).map_err(|it| unavailable(it).context(self.path.display()))?;
        self.hash.update(&lines);
        self.size += lines.len() as u64;
        Ok(())
    }

    /// Puts what it has on the disk.
    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|it| unavailable(it).context(self.path.display()))
    }

    pub(super) fn finish(self) -> Result<()> {
        self.sync()?;
        self.temporary
            .map_or(Ok(()), TemporaryFile::publish)
            .map_err(|it| it.context(self.path.display()))
    }
}

pub(super) fn hash_of(mut bytes: impl Read) -> Result<Xxh64> {
    let (mut hash, mut buffer) = (Xxh64::new(0), vec![0; 1 << 16]);
    while let count @ 1.. = bytes.read(&mut buffer).map_err(unavailable)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash)
}

/// Adds a record's line, and returns the cause.
fn describe(
    lines: &mut Vec<u8>,
    record: &Record,
    fault: &Error,
    kept: &[Column],
) -> Result<String> {
    let ((file, part), mut cause) = (record.span.place(), fault.to_string());
    lines.push(b'{');
    put_member(lines, "file", &file)?;
    if let Some((unit, number)) = part {
        put_member(lines, unit, &number)?;
        cause = cause.strip_prefix(&format!("{unit} {number}: ")).unwrap_or(&cause).into();
    }
    let values = kept.iter().zip(&record.kept).map(|(it, value)| (&*it.name, value, it.meaning));
    put_object(lines, "kept", values);
    put_member(lines, "error", &cause)?;
    if let Some(text) = &record.text {
        put_member(lines, "text", text)?;
    }
    let inputs = record.inputs.iter().flat_map(|it| it.iter()).filter(|_| part.is_some());
    put_object(lines, "inputs", inputs.map(|(name, value)| (name, value, Meaning::Plain)));
    lines.extend(b"}\n");
    Ok(cause)
}

/// It leaves out values that are large or that JSON cannot hold, and an object without any.
fn put_object<'v>(
    line: &mut Vec<u8>,
    name: &str,
    values: impl Iterator<Item = (&'v str, &'v Tensor, Meaning)>,
) {
    let mut object = vec![b'{'];
    for (name, value, meaning) in values.filter(|it| super::size([it.1]) <= LARGEST_COPY) {
        let before = object.len();
        put(&mut object, name, value, meaning).unwrap_or_else(|_| object.truncate(before));
    }
    if object.len() > 1 {
        put_key(line, name);
        line.extend(object);
        line.push(b'}');
    }
}
