//! The files below a folder, as byte strings.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::columns::Columns;
use super::field::Field;
use super::{Found, LARGEST_RECORD, Request, Source, too_large};
use crate::base::{Error, Result, ensure, list};
use crate::io::kept::{Column, Meaning};
use crate::io::tensors::holds_records;
use crate::tensor::{DType, Span};

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Content,
    Name,
}

pub(super) struct Folder {
    root: PathBuf,
    /// The root as the user wrote it.
    shown: PathBuf,
    /// Paths from the root, in order.
    files: Vec<PathBuf>,
    done: usize,
    /// What each input takes, and then each kept column.
    keys: Vec<Key>,
    kept: Vec<Column>,
}

impl Folder {
    pub(super) fn open(root: &Path, request: &Request) -> Result<Self> {
        ensure!(
            request.options.format.is_none() && request.options.encoding.is_none(),
            "a folder has no format or encoding; its files are byte strings"
        );
        let mut keys = bind(request)?;
        let (files, left_out) = walk(root)?;
        refuse_data_sets(&files, &keys, request)?;
        if !left_out.is_empty() {
            let names = list(left_out.iter().map(|path| path.display()));
            request.warn(format_args!("left out as hidden, special or links to folders: {names}"));
        }
        let mut kept = request.kept_texts();
        for (column, at) in kept.iter_mut().zip(with_keys(|it| it.kept(request))?) {
            column.meaning = [Meaning::Binary, Meaning::Plain][at];
            keys.push([Key::Content, Key::Name][at]);
        }
        Ok(Self { root: root.into(), shown: (*request.name).into(), files, done: 0, keys, kept })
    }
}

fn with_keys<T>(work: impl FnOnce(Columns<'_>) -> T) -> T {
    work(Columns { kind: "key", names: &["content".into(), "name".into()] })
}

/// An input takes the key of its name. If none takes the content that way, one other does.
fn bind(request: &Request) -> Result<Vec<Key>> {
    let mut keys = Vec::new();
    for input in &request.inputs {
        let name = input.name();
        ensure!(
            input.dtype() == DType::String,
            "a folder gives strings, but input `{name}` is {input}"
        );
        Field::new(input).fit(&[])?;
        keys.push(match with_keys(|it| it.chosen(input, request))?.as_deref() {
            None => None,
            Some(&[at]) => Some([Key::Content, Key::Name][at]),
            Some(_) => return Err(Error::invalid(format_args!("`{name}` can take only one key"))),
        });
    }
    let others: Vec<_> =
        request.inputs.iter().zip(&keys).filter(|(_, key)| key.is_none()).collect();
    ensure!(
        others.len() + usize::from(keys.contains(&Some(Key::Content))) <= 1 || others.is_empty(),
        "a folder has the keys `content` and `name`; map {} to them",
        list(others.iter().map(|(input, _)| input.name()))
    );
    Ok(keys.into_iter().map(|key| key.unwrap_or(Key::Content)).collect())
}

/// Whoever feeds an input from a folder of data sets may well mean their rows.
fn refuse_data_sets(files: &[PathBuf], keys: &[Key], request: &Request) -> Result<()> {
    let is_chosen = |name: &str| {
        name.eq_ignore_ascii_case("content")
            || request.options.columns.iter().any(|it| it.0 == name)
    };
    let is_data_set = |file: &&PathBuf| {
        let extension = file.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        holds_records(&extension) || extension == "parquet"
    };
    let mut inputs = request.inputs.iter().map(|input| input.name()).zip(keys);
    let guessed = inputs.find(|&(name, key)| *key == Key::Content && !is_chosen(name));
    match guessed.zip(files.iter().find(is_data_set)) {
        None => Ok(()),
        Some(((name, _), file)) => Err(Error::invalid(format_args!(
            "`{}` may be one record or many: for its rows, name the files themselves; for each \
             whole file, set `--column {name}=content`",
            file.display()
        ))),
    }
}

/// The files below `root`, and what is left out.
pub(in crate::io) fn walk(root: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut left_out, mut folders) = (vec![], vec![], vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).map_err(failed(&folder))? {
            let entry = entry.map_err(failed(&folder))?;
            let (name, kind) = (entry.file_name(), entry.file_type().map_err(failed(&folder))?);
            let path = folder.join(&name);
            if name.as_bytes().starts_with(b".") || name == "Thumbs.db" || name == "desktop.ini" {
                left_out.push(path);
            } else if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file() || fs::metadata(entry.path()).map_err(failed(&path))?.is_file()
            {
                files.push(path);
            } else {
                left_out.push(path);
            }
        }
    }
    files.sort_unstable();
    left_out.sort_unstable();
    Ok((files, left_out))
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match path.as_os_str().is_empty() {
        true => Error::invalid(error),
        false => Error::invalid(error).context(path.display()),
    }
}

impl Source for Folder {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        let Some(name) = self.files.get(self.done) else { return Ok(None) };
        let mut fault = Ok(());
        for (field, key) in fields.iter_mut().zip(&self.keys) {
            match key {
                Key::Name => field.bytes.extend_from_slice(name.as_os_str().as_bytes()),
                Key::Content => fault = fault.and(read(&self.root.join(name), &mut field.bytes)),
            }
            field.end_string();
            field.fit(&[])?;
        }
        if name.to_str().is_none() && self.kept.iter().any(|it| it.meaning == Meaning::Plain) {
            fault = Err(Error::invalid("its name is not UTF-8, so it cannot be kept"));
        }
        self.done += 1;
        let progress = (self.done as f64 / self.files.len() as f64) as f32;
        let file = self.shown.join(name).to_string_lossy().into();
        Ok(Some((Span::new(file, None, Some(progress)), fault)))
    }

    fn kept(&self) -> Option<&[Column]> {
        Some(&self.kept)
    }

    fn skip(&mut self, most: u64) -> u64 {
        self.done = self.files.len().min(most as usize);
        self.done as u64
    }
}

fn read(path: &Path, bytes: &mut Vec<u8>) -> Result<()> {
    let (file, most) = (File::open(path).map_err(Error::invalid)?, LARGEST_RECORD as u64);
    let fits = file.metadata().map_err(Error::invalid)?.len() <= most
        && file.take(most + 1).read_to_end(bytes).map_err(Error::invalid)? <= LARGEST_RECORD;
    if fits { Ok(()) } else { Err(too_large("the file")) }
}
