//! Loading a plugin library: finding whether the engine has it, and calling its entry point.

use std::env::consts::DLL_EXTENSION;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::host::Loading;
use super::library::{Code, Fingerprint, LibraryFile};
use super::options::{self, Options};
use super::{Instance, Operator, Registry, elf};
use crate::base::{Error, Result, ensure, log_safely};

/// A library that one engine has loaded.
#[derive(Clone)]
pub(super) struct Loaded {
    content: Fingerprint,
    code: Code,
    options: Options,
    /// For a replaceable one: its path, with links unresolved, so that they may be pointed elsewhere.
    replaced_through: Option<PathBuf>,
    instance: Arc<Instance>,
}

/// A copy of a library, beside it so that `$ORIGIN` means the same. Dropping it removes the file.
pub(crate) struct HiddenCopy(PathBuf);

impl HiddenCopy {
    fn write(original: &Path, bytes: &[u8]) -> Result<Self> {
        let mut name = OsString::from(".");
        name.push(original.file_name().unwrap_or_default());
        name.push(format!(".{:016x}", RandomState::new().hash_one(std::process::id())));
        let path = original.with_file_name(name);
        let cannot = |error| Error::invalid(error).context("cannot write a copy beside it");
        let mut file = fs::File::create_new(&path).map_err(cannot)?;
        let copy = Self(path);
        file.write_all(bytes).map_err(cannot)?;
        Ok(copy)
    }
}

impl Drop for HiddenCopy {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

/// The libraries that an entry of `CUSTOM_OP_PATH` stands for.
pub(crate) fn libraries(entry: &Path) -> Result<Vec<PathBuf>> {
    if !entry.is_dir() {
        return Ok(vec![entry.into()]);
    }
    let list = || fs::read_dir(entry)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = list().map_err(|error| Error::invalid(error).context(entry.display()))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == DLL_EXTENSION));
    paths.sort();
    Ok(paths)
}

/// Returns the given options whose values must not be stored.
///
/// # Safety
/// The library must keep the rules of the ABI and, unless it is replaceable, not be overwritten in
/// place.
pub(crate) unsafe fn load(
    registry: &Registry,
    path: &Path,
    given: &[(&str, &str)],
    is_replaceable: bool,
) -> Result<Vec<String>> {
    // SAFETY: the caller's promise.
    let loaded = options::resolve(given)
        .and_then(|options| unsafe { load_with(registry, path, options, is_replaceable) });
    let instance = loaded
        .map_err(|error| error.context(format_args!("cannot load plugin {}", path.display())))?;
    let declared = instance.secret_options.get().map_or(&[][..], Vec::as_slice);
    let secrets =
        given.iter().filter(|(name, value)| options::reveals_secret(name, value, declared));
    Ok(secrets.map(|&(name, _)| name.into()).collect())
}

/// # Safety
/// As for `load`.
unsafe fn load_with(
    registry: &Registry,
    path: &Path,
    options: Options,
    is_replaceable: bool,
) -> Result<Arc<Instance>> {
    let replaced_through = is_replaceable.then(|| path::absolute(path)).transpose();
    let replaced_through = replaced_through.map_err(Error::invalid)?;
    // Before the file is read, so that of two replacements the later content stays.
    let mut libraries = registry.libraries.lock();
    let file = LibraryFile::read(path)?;
    elf::check(&file.bytes)?;
    let content = file.fingerprint();

    let is_replaced = |old: &Loaded| is_replaceable && old.replaced_through == replaced_through;
    let replaced = libraries.iter().position(is_replaced);
    let same = libraries.iter().find(|loaded| loaded.content == content);
    match same.filter(|same| replaced.is_none() || is_replaced(same)) {
        Some(same) if is_replaceable && !is_replaced(same) => {
            let other =
                same.replaced_through.as_ref().map(|path| format!("from {}", path.display()));
            let how = other.as_deref().unwrap_or("and not as replaceable");
            return Err(Error::invalid(format_args!("it is already loaded, {how}")));
        }
        // No options: such as a plugin that was given some, and is on `CUSTOM_OP_PATH` too.
        Some(same) if same.options == options || options.is_empty() && !is_replaceable => {
            return Ok(same.instance.clone());
        }
        Some(same) => {
            ensure!(is_replaced(same), "it is already loaded with other options");
        }
        None => {}
    }

    let copy = is_replaceable.then(|| HiddenCopy::write(&file.path, &file.bytes)).transpose()?;
    // SAFETY: the caller's promise. Nothing writes to the copy.
    let code = unsafe { file.map(copy.as_ref().map(|copy| &*copy.0), content)? };
    // SAFETY: as above.
    let (instance, operators) = unsafe { start(code, &options)? };
    _ = copy.map(|copy| instance.copy.set(copy));
    registry.add(instance.clone(), operators, replaced.map(|at| &libraries[at].instance))?;
    libraries.push(Loaded { content, code, options, replaced_through, instance: instance.clone() });
    replaced.map(|at| libraries.remove(at));
    Ok(instance)
}

/// Sets up in `registry` each library of the engine that this process was forked from, with the code
/// that is mapped, whatever has become of its file. One that fails is left out.
pub(crate) fn inherit(registry: &Registry, parent: &Registry) {
    for old in parent.libraries.lock().iter() {
        // SAFETY: whoever loaded it into the parent has vouched for it.
        let added = unsafe { start(old.code, &old.options) }.and_then(|(instance, operators)| {
            registry.add(instance.clone(), operators, None).map(|()| instance)
        });
        match added {
            Ok(instance) => registry.libraries.lock().push(Loaded { instance, ..old.clone() }),
            Err(error) => log_safely(|| {
                let name = old.instance.session.name.as_deref().unwrap_or_default();
                tracing::warn!("cannot load plugin `{name}` after a fork: {error}");
            }),
        }
    }
}

/// Calls a library's entry point.
///
/// # Safety
/// As for `load`.
unsafe fn start(code: Code, options: &Options) -> Result<(Arc<Instance>, Vec<Operator>)> {
    let options: Vec<_> = options.iter().map(|(name, value)| (&**name, &**value)).collect();
    // SAFETY: the caller's promise.
    let (instance, mut operators) =
        unsafe { Loading::run(&options, false, |host, loader| (code.init)(host, loader))? };
    operators.iter_mut().for_each(|operator| operator.math = code.math);
    Ok((instance, operators))
}
