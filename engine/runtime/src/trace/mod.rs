//! Recording times: the trace of `OPWEAVE_PROFILE`, and the totals of a benchmark.
//!
//! A slice is kept in memory once it has ended, so recording never waits for a disk. The file is
//! written when the last of the engine goes, or on request.

mod chrome;
mod file;
mod meter;
mod recorder;

use std::path::Path;
use std::sync::Arc;

use opweave_scheduler::Observer;

use self::file::TraceFile;
pub(crate) use self::meter::{GpuWork, Label, Meter, Total};
use self::recorder::Recorder;
use crate::base::Result;
use crate::base::log_safely;

/// About 45 MB, and twice that while they are written.
const MOST_EVENTS: usize = 500_000;

/// An engine's trace and its file. Dropping it writes the one to the other.
pub(crate) struct Profile {
    recorder: Arc<Recorder>,
    file: TraceFile,
}

impl Profile {
    /// Makes an empty trace if there is no file yet, so that a bad path is known before anything runs.
    pub(crate) fn create(path: &Path) -> Result<Arc<Self>> {
        let (file, recorder) = (TraceFile::claim(path)?, Arc::new(Recorder::new(MOST_EVENTS)));
        file.write(&recorder)?;
        Ok(Arc::new(Self { recorder, file }))
    }

    /// Writes all that has been recorded so far.
    pub(crate) fn write(&self) -> Result<()> {
        self.file.write(&self.recorder)
    }

    pub(crate) fn observer(&self) -> Arc<dyn Observer> {
        self.recorder.clone()
    }

    pub(crate) fn meter(&self) -> Arc<Meter> {
        Arc::new(Meter::tracing(self.recorder.clone()))
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        if let Err(error) = self.write() {
            log_safely(|| tracing::error!("{error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;
    use std::{fs, process};

    use serde_json::{Value, json};

    use super::recorder::Track;
    use super::*;

    #[test]
    fn a_named_track_has_the_given_times_and_says_what_did_not_fit() {
        let (recorder, folder) = (Arc::new(Recorder::new(2)), tempfile::tempdir().unwrap());
        let (path, origin) = (folder.path().join("t.json"), recorder.log().origin);
        let profile = Profile { recorder, file: TraceFile::claim(&path).unwrap() };
        for at in 0..5 {
            let [start, end] = [0, 1500].map(|ns| origin + Duration::from_nanos(at * 2000 + ns));
            profile.recorder.slice(
                Track::Named("stream 0".into()),
                "copy".into(),
                None,
                start..end,
            );
        }
        drop(profile);
        let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        let [_, _, track, _, second, _, full] = &trace["traceEvents"].as_array().unwrap()[..]
        else {
            panic!("{trace}");
        };
        assert_eq!((&track["args"]["name"], &track["tid"]), (&json!("stream 0"), &second["tid"]));
        assert_eq!([&second["ts"], &second["dur"]], [2.0, 1.5]);
        assert_eq!(full["name"], "3 events were dropped");
    }

    #[test]
    fn profiles_that_live_at_once_get_files_of_their_own() {
        let folder = tempfile::tempdir().unwrap();
        let create = |_| Profile::create(&folder.path().join("t.json")).unwrap();
        drop([1, 2, 3].map(create));
        drop(create(4));
        let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name());
        let mut files: Vec<_> = files.map(|name| name.into_string().unwrap()).collect();
        files.sort();
        let id = process::id();
        assert_eq!(files, [format!("t.{id}-1.json"), format!("t.{id}.json"), "t.json".into()]);
    }
}
