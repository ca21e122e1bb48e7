//! The file of a trace.
//!
//! Child processes inherit `OPWEAVE_PROFILE`, and one process can have several engines. So an engine
//! locks its file, and one that finds it locked takes a name beside it.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process;

use parking_lot::Mutex;

use super::chrome;
use super::recorder::Recorder;
use crate::base::{Error, ErrorKind, Result};

pub(super) struct TraceFile {
    path: PathBuf,
    /// A forked child shares the open file and its lock, and must leave both alone.
    process: u32,
    state: Mutex<State>,
}

struct State {
    file: File,
    /// How many events had been recorded or dropped at the last attempt to write, if that worked.
    written: Option<usize>,
}

impl TraceFile {
    pub(super) fn claim(wanted: &Path) -> Result<Self> {
        let (mut path, mut attempt) = (wanted.to_owned(), 0);
        let file = loop {
            match open(&path).map_err(|error| failure(ErrorKind::InvalidInput, &path, error))? {
                Some(file) => break file,
                None => (path, attempt) = (beside(wanted, attempt), attempt + 1),
            }
        };
        if attempt > 0 {
            let (wanted, path) = (wanted.display(), path.display());
            tracing::warn!("another engine is writing {wanted}, so this profile goes to {path}");
        }
        // An earlier trace stays until there is something to replace it with.
        let written = file.metadata().is_ok_and(|found| found.len() > 0).then_some(0);
        Ok(Self { path, process: process::id(), state: Mutex::new(State { file, written }) })
    }

    /// Replaces the content, unless nothing is new.
    pub(super) fn write(&self, recorder: &Recorder) -> Result<()> {
        if self.process != process::id() {
            return Ok(());
        }
        let mut state = self.state.lock();
        let log = recorder.log();
        let count = Some(log.events.len() + log.dropped);
        if state.written.take() != count {
            let replace = |mut file: &File| {
                file.rewind().and_then(|()| file.set_len(0))?;
                let mut writer = BufWriter::with_capacity(1 << 16, file);
                chrome::write(&log, &mut writer).and_then(|()| writer.flush())
            };
            replace(&state.file)
                .map_err(|error| failure(ErrorKind::Unavailable, &self.path, error))?;
        }
        state.written = count;
        Ok(())
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        // Closing would not unlock it while a forked child lives.
        if self.process == process::id() {
            _ = self.state.get_mut().file.unlock();
        }
    }
}

/// `None` if another engine has it. A file system without locks cannot tell.
fn open(path: &Path) -> io::Result<Option<File>> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return Ok(None);
    }
    // A slip of the hand must not cost weights, a tokenizer or a plugin.
    let mut start = Vec::new();
    (&file).take(chrome::START.len() as u64).read_to_end(&mut start)?;
    if !chrome::START.as_bytes().starts_with(&start) {
        return Err(io::Error::other("it exists, and is not a trace"));
    }
    Ok(Some(file))
}

/// `trace.json` gives `trace.PID.json`, then `trace.PID-1.json`.
fn beside(path: &Path, attempt: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{}", process::id()));
    if attempt > 0 {
        name.push(format!("-{attempt}"));
    }
    if let Some(extension) = path.extension() {
        name.extend([".".as_ref(), extension]);
    }
    path.with_file_name(name)
}

fn failure(kind: ErrorKind, path: &Path, error: io::Error) -> Error {
    Error::new(kind, format_args!("cannot write the profile {}: {error}", path.display()))
}
