//! The layout of the cache, for one file:
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG               the content
//! models--OWNER--REPO/snapshots/COMMIT/FILE    a relative link to the blob
//! models--OWNER--REPO/refs/REVISION            the commit of a branch or tag
//! .locks/models--OWNER--REPO/ETAG.lock         held while the blob is downloaded
//! ```
//!
//! The first three appear atomically and in that order, so a reader takes no lock.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::client::Remote;
use crate::base::{Error, Result, ensure};
use crate::io::location::HubFile;
use crate::io::{atomic, unavailable};

pub(super) struct Cache<'a> {
    file: &'a HubFile,
    repository: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    pub(super) fn new(root: &Path, file: &'a HubFile) -> Self {
        let name = format!("models--{}", file.repository.replace('/', "--"));
        Self { file, repository: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Whether the revision is a commit, which never changes.
    pub(super) fn is_pinned(&self) -> bool {
        is_commit(&self.file.revision)
    }

    /// The revision's commit when it was last seen, and the file of that commit.
    pub(super) fn find(&self) -> Option<(String, PathBuf)> {
        let commit = match &self.file.revision {
            commit if is_commit(commit) => commit.clone(),
            _ => fs::read_to_string(self.reference()).ok()?.trim().into(),
        };
        let path =
            is_commit(&commit).then(|| self.snapshot(&commit)).filter(|path| path.is_file())?;
        Some((commit, path))
    }

    /// Adds the file, calling `download` unless its content is here already.
    pub(super) fn store(
        &self,
        remote: &Remote,
        download: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<PathBuf> {
        let Remote { commit, etag, size, .. } = remote;
        let plain = !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(plain, "the server's ETag, {etag:?}, cannot name a file");
        ensure!(is_commit(commit), "the server's commit, {commit:?}, is not a hash");

        let blobs = self.repository.join("blobs");
        fs::create_dir_all(&blobs).map_err(self.unwritable())?;
        let lock = self.lock(etag);
        let blob = blobs.join(etag);
        if !fs::metadata(&blob).is_ok_and(|blob| size.is_none_or(|size| blob.len() == size)) {
            let prefix = format!("{etag}.");
            if lock.is_ok() {
                remove_abandoned(&blobs, &prefix);
            }
            atomic::write(&blob, &prefix, |file| download(file))?;
        }

        let snapshot = self.snapshot(commit);
        self.link(&snapshot, etag).map_err(self.unwritable())?;
        if self.file.revision != *commit {
            let reference = self.reference();
            create_folder_of(&reference).map_err(self.unwritable())?;
            let write = |file: &mut dyn Write| file.write_all(commit.as_bytes());
            atomic::write(&reference, ".", |file| write(file).map_err(self.unwritable()))?;
        }
        Ok(snapshot)
    }

    /// The lock only saves downloading twice, so work goes on where there are no locks.
    fn lock(&self, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{etag}.lock"));
        let file = File::options().append(true).create(true).open(path)?;
        if file.try_lock().is_err() {
            tracing::info!(target: "opweave::hub", "waiting for another download of {}", self.file);
            file.lock()?;
        }
        Ok(file)
    }

    fn link(&self, snapshot: &Path, etag: &str) -> io::Result<()> {
        let up = "../".repeat(1 + self.file.path.split('/').count());
        let link = |path: &Path| symlink(format!("{up}blobs/{etag}"), path);
        let temporary = tempfile::Builder::new().make_in(create_folder_of(snapshot)?, link)?;
        Ok(temporary.persist(snapshot)?)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.repository.join("snapshots").join(commit).join(&self.file.path)
    }

    fn reference(&self) -> PathBuf {
        self.repository.join("refs").join(&self.file.revision)
    }

    fn unwritable(&self) -> impl Fn(io::Error) -> Error {
        let folder = self.repository.display();
        move |cause| unavailable(format_args!("cannot write in {folder} (see HF_HOME): {cause}"))
    }
}

fn is_commit(name: &str) -> bool {
    name.len() == 40 && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn create_folder_of(file: &Path) -> io::Result<&Path> {
    let folder = file.parent().unwrap_or(file);
    fs::create_dir_all(folder).map(|()| folder)
}

/// Frees what downloads of one blob left when they were killed. Failing to only costs space.
fn remove_abandoned(blobs: &Path, prefix: &str) {
    for entry in fs::read_dir(blobs).into_iter().flatten().flatten() {
        let abandoned = |name: &str| name.starts_with(prefix) && name.ends_with(atomic::INCOMPLETE);
        if entry.file_name().to_str().is_some_and(abandoned) {
            _ = fs::remove_file(entry.path());
        }
    }
}
