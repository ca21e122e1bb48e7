//! Where a file is: on this machine, or in a repository of the hub.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::hub;
use crate::base::{Error, Result, ensure};

const SCHEME: &str = "hf://";
const DEFAULT_REVISION: &str = "main";

/// The path of a file on this machine. One named `hf://OWNER/REPO[@REVISION]/FILE` is downloaded
/// unless it is cached. Use it for the files that come with a model, such as its tokenizer.
///
/// ```no_run
/// let path = opweave::fetch("hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")?;
/// # Ok::<(), opweave::Error>(())
/// ```
pub fn fetch(path: impl AsRef<Path>) -> Result<PathBuf> {
    let location = Location::parse(path.as_ref())?;
    let path = location.fetch().map_err(location.blame())?;
    open_regular(&path).map_err(location.blame())?;
    Ok(path)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Location {
    Local(PathBuf),
    Hub(HubFile),
}

impl Location {
    pub(super) fn parse(path: &Path) -> Result<Self> {
        match path.to_str().and_then(|path| path.strip_prefix(SCHEME)) {
            Some(name) => {
                HubFile::parse(name).map(Self::Hub).map_err(|error| error.context(path.display()))
            }
            None => Ok(Self::Local(path.into())),
        }
    }

    /// The file that this one means by `path`. A file from the hub cannot reach local files.
    pub(super) fn sibling(&self, path: &str) -> Result<Self> {
        match self {
            _ if path.starts_with(SCHEME) => Self::parse(path.as_ref()),
            Self::Local(file) => Ok(Self::Local(folder_of(file).join(path))),
            Self::Hub(file) => file.sibling(path).map(Self::Hub),
        }
    }

    /// The same for every way of spelling a file's folder. The file itself may be a link, as in
    /// the hub's cache: its siblings are beside the link.
    pub(super) fn identity(&self) -> Self {
        if let Self::Local(file) = self
            && let Some(name) = file.file_name()
            && let Ok(folder) = folder_of(file).join(".").canonicalize()
        {
            return Self::Local(folder.join(name));
        }
        self.clone()
    }

    /// The extension in lower case; empty if there is none.
    pub(super) fn extension(&self) -> String {
        let path = match self {
            Self::Local(path) => path,
            Self::Hub(file) => Path::new(&file.path),
        };
        path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
    }

    /// The path on this machine, after a download if one is needed.
    pub(super) fn fetch(&self) -> Result<PathBuf> {
        match self {
            Self::Local(path) => Ok(path.clone()),
            Self::Hub(file) => hub::fetch(file),
        }
    }

    /// The content of a regular file, and its path on this machine.
    pub(super) fn read(&self) -> Result<(Vec<u8>, PathBuf)> {
        let (mut content, path) = (Vec::new(), self.fetch()?);
        open_regular(&path)?.read_to_end(&mut content).map_err(Error::invalid)?;
        Ok((content, path))
    }

    /// The path of a file that must be in or below this one's folder, after a download if one is
    /// needed. `fetched` is this one's own path.
    pub(super) fn fetch_beside(&self, fetched: &Path, relative: &str) -> Result<PathBuf> {
        let outside = "it must be a relative path that stays in the model's folder";
        let relative = relative.trim_start_matches("./");
        ensure!(leads_down(relative), "{outside}");
        if let Self::Hub(file) = self {
            // From the same commit, even if the branch has moved since this file was cached.
            let snapshot = fetched.ancestors().nth(file.path.split('/').count());
            let commit = snapshot.and_then(Path::file_name).unwrap_or_default();
            let revision = commit.to_string_lossy().into();
            return hub::fetch(&HubFile { revision, ..file.sibling(relative)? });
        }
        let folder = folder_of(fetched).join(".").canonicalize().map_err(Error::invalid)?;
        let path = folder.join(relative).canonicalize().map_err(Error::invalid)?;
        let is_inside = path.starts_with(&folder) || is_blob_of(&folder, &path);
        ensure!(is_inside, "{outside}, but a link leads out of that");
        Ok(path)
    }

    /// Puts this file's name in front of an error.
    pub(super) fn blame(&self) -> impl Fn(Error) -> Error + Copy {
        move |error| error.context(self)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Hub(file) => file.fmt(f),
        }
    }
}

/// Opens a file, unless it is a pipe or a device, which might never end.
pub(super) fn open_regular(path: &Path) -> Result<File> {
    ensure!(fs::metadata(path).map_err(Error::invalid)?.is_file(), "not a regular file");
    File::open(path).map_err(Error::invalid)
}

/// Whether `folder` is in a snapshot of the hub's cache, and `path` a blob of the same repository, or
/// one that the cache's repositories share.
fn is_blob_of(folder: &Path, path: &Path) -> bool {
    let snapshots = folder.ancestors().filter(|folder| folder.ends_with("snapshots"));
    snapshots.map(folder_of).any(|repository| {
        let name = repository.file_name().unwrap_or_default().to_string_lossy();
        let is_in = |owner: &Path| path.starts_with(owner.join("blobs"));
        name.starts_with("models--") && (is_in(repository) || is_in(folder_of(repository)))
    })
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// A file in a model repository. Each field is a relative path that never leads upwards.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct HubFile {
    /// `OWNER/REPO`.
    pub(super) repository: String,
    pub(super) revision: String,
    pub(super) path: String,
}

impl HubFile {
    /// Reads `OWNER/REPO[@REVISION]/FILE`.
    pub(super) fn parse(name: &str) -> Result<Self> {
        let name = name.strip_prefix("models/").unwrap_or(name);
        let [owner, repo, path] = name.splitn(3, '/').collect::<Vec<_>>()[..] else {
            return Err(Error::invalid("expected hf://OWNER/REPO[@REVISION]/FILE"));
        };
        if matches!(owner, "datasets" | "spaces") {
            return Err(Error::unsupported("only model repositories are supported"));
        }
        let (repo, revision) = repo.split_once('@').unwrap_or((repo, DEFAULT_REVISION));
        for name in [owner, repo] {
            // The cache joins the two with `--`.
            let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            ensure!(
                plain && !name.contains("--") && leads_down(name),
                "`{name}` cannot be the name of an owner or a repository"
            );
        }
        let revision = revision.replace("%2F", "/").replace("%2f", "/");
        ensure!(leads_down(&revision), "`{revision}` cannot be a revision");
        ensure!(leads_down(path), "`{path}` cannot be a file in a repository");
        Ok(Self { repository: format!("{owner}/{repo}"), revision, path: path.into() })
    }

    fn sibling(&self, relative: &str) -> Result<Self> {
        let outside = || Error::invalid(format_args!("`{relative}` is outside the repository"));
        let mut parts: Vec<_> = self.path.split('/').collect();
        parts.pop();
        for part in relative.split('/') {
            match part {
                "." => {}
                ".." => _ = parts.pop().ok_or_else(outside)?,
                _ => parts.push(part),
            }
        }
        let path = parts.join("/");
        leads_down(&path).then(|| Self { path, ..self.clone() }).ok_or_else(outside)
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.repository)?;
        if self.revision != DEFAULT_REVISION {
            write!(f, "@{}", self.revision.replace('/', "%2F"))?;
        }
        write!(f, "/{}", self.path)
    }
}

fn leads_down(path: &str) -> bool {
    !path.contains(|c: char| c == '\\' || c.is_control())
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    fn parse(path: &str) -> Result<Location> {
        Location::parse(path.as_ref())
    }

    #[test]
    fn a_hub_path_has_a_repository_a_revision_and_a_file() {
        let file = HubFile::parse("me/model@refs%2Fpr%2F1/onnx/a@b.onnx").unwrap();
        assert_eq!(
            [&file.repository, &file.revision, &file.path],
            ["me/model", "refs/pr/1", "onnx/a@b.onnx"]
        );
        assert_eq!(file.to_string(), "hf://me/model@refs%2Fpr%2F1/onnx/a@b.onnx");
        assert_eq!(HubFile::parse("me/model/a").unwrap().revision, "main");
        assert_eq!(parse("hf://models/me/model/a").unwrap(), parse("hf://me/model/a").unwrap());
    }

    #[test]
    fn external_data_may_be_any_blob_of_the_cache_but_no_other_file() {
        let root = tempfile::tempdir().unwrap();
        let snapshot = root.path().join("hub/models--me--model/snapshots/commit");
        fs::create_dir_all(&snapshot).unwrap();
        let model = snapshot.join("model.onnx");
        for (name, target, is_allowed) in [
            ("own", "hub/models--me--model/blobs/abc", true),
            ("shared", "hub/blobs/ab/abc", true),
            ("other", "hub/models--you--model/blobs/abc", false),
            ("token", "token", false),
        ] {
            let target = root.path().join(target);
            fs::create_dir_all(folder_of(&target)).and_then(|()| fs::write(&target, "")).unwrap();
            std::os::unix::fs::symlink(target, snapshot.join(name)).unwrap();
            let found = Location::Local(model.clone()).fetch_beside(&model, name);
            assert_eq!(found.is_ok(), is_allowed, "{name}");
        }
    }

    #[test]
    fn no_name_leads_out_of_the_cache() {
        assert_refused(parse("hf://me/model"), "hf://me/model: expected hf://OWNER/REPO");
        for name in ["../m/a", "o/../a", "o/m/../a", "o/m//a", "o/m/", "o/m@..%2Fx/a", "o/m@/a"] {
            assert_refused(parse(&format!("hf://{name}")), "cannot be");
        }
    }

    #[test]
    fn siblings_stay_in_their_repository() {
        let pipeline = parse("hf://me/model@v1/sub/pipeline.toml").unwrap();
        let sibling = |path| pipeline.sibling(path).map(|location| location.to_string());
        assert_eq!(sibling("./a.onnx").unwrap(), "hf://me/model@v1/sub/a.onnx");
        assert_eq!(sibling("../a.onnx").unwrap(), "hf://me/model@v1/a.onnx");
        assert_eq!(sibling("hf://you/other/a").unwrap(), "hf://you/other/a");
        assert_refused(sibling("../../a"), "outside the repository");
        assert_refused(sibling("/home/me/notes.txt"), "outside the repository");
    }
}
