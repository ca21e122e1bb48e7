//! Telling whether a job is the one that has begun a folder.
//!
//! Folders store these hashes, so what goes into them cannot change. It leaves out what changes no
//! row: the batch's size, the clones, the device, the rejects, and where the files are.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Job;
use super::rejects::hash_of;
use crate::api::Predictor;
use crate::base::{Error, Result, ensure};
use crate::graph::{Digest, version};
use crate::io::DataOptions;
use crate::io::data::{DataSet, walk};

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Fingerprint {
    graph: u64,
    plugins: u64,
    /// `None` if some of it comes from a pipe.
    data: Option<u64>,
    options: u64,
}

/// Of a file's content. For a folder, of its files' names, sizes and times, since reading each of
/// those twice would take long.
fn content(path: &Path) -> Result<u64> {
    if !path.is_dir() {
        let file =
            File::open(path).map_err(|error| Error::invalid(error).context(path.display()))?;
        return Ok(hash_of(file)?.digest());
    }
    let mut digest = Digest::default();
    for name in walk(path)?.0 {
        let seen =
            fs::metadata(path.join(&name)).ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec()));
        digest.add(name.as_os_str().as_encoded_bytes()).add(json!(seen).to_string());
    }
    Ok(digest.finish())
}

impl Fingerprint {
    pub(super) fn of(predictor: &Predictor, job: &Job, data: &DataSet) -> Result<Self> {
        let [mut graph, mut plugins, mut files, mut options] = [(); 4].map(|()| Digest::default());
        let origin = predictor.origin();
        graph.add(origin.built.to_le_bytes()).add(&job.identity);
        for (file, loaded) in
            origin.files.iter().filter(|it| job.identity.is_empty() || it.0.exists())
        {
            let why = "has changed since the graph was loaded; load it again";
            ensure!(version(file) == *loaded, "{} {why}", file.display());
            graph.add(content(file)?.to_le_bytes());
        }
        predictor.outputs().iter().for_each(|output| _ = graph.add(&output.name));
        predictor.plugin_digests().into_iter().for_each(|it| _ = plugins.add(it.to_le_bytes()));
        for path in data.paths().flatten() {
            files.add(content(path)?.to_le_bytes());
        }
        data.extensions().for_each(|extension| _ = files.add(extension));
        let DataOptions { columns, format, delimiter, decimal, header, encoding, .. } =
            &job.data_options;
        let mut columns = columns.clone();
        columns.sort();
        options.add(
            json!([columns, format, delimiter, decimal, header, encoding, job.keep]).to_string(),
        );
        let mut inputs: Vec<_> = job.inputs.iter().collect();
        inputs.sort_by_key(|input| input.0);
        inputs.into_iter().for_each(|(name, value)| options.add(name).add_tensor(value));
        let data = data.paths().all(|path| path.is_some()).then(|| files.finish());
        Ok(Self {
            graph: graph.finish(),
            plugins: plugins.finish(),
            data,
            options: options.finish(),
        })
    }

    pub(super) fn check(&self, earlier: &Self) -> Result<()> {
        let why = "it has parts already, and a job that reads a pipe cannot go on";
        ensure!(self.data.is_some() && earlier.data.is_some(), "{why}");
        for (is_same, what) in [
            (self.graph == earlier.graph, "another graph"),
            (self.plugins == earlier.plugins, "other plugins, or other options for them"),
            (self.data == earlier.data, "other data"),
            (self.options == earlier.options, "other columns, inputs or options for reading"),
        ] {
            ensure!(is_same, "its parts were made with {what}");
        }
        Ok(())
    }
}
