//! Loading a plugin library: finding whether the engine has it, and calling its entry point.

use std::env::consts::DLL_EXTENSION;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::format::{Code, Format, SCRIPT_LOADER};
use super::library::{Fingerprint, LibraryFile};
use super::options::{self, Options};
use super::{Instance, Operator, Registry, Resources, isolation};
use crate::base::{Config, Error, Isolation, Result, ensure, log_safely};
use crate::graph::Digest;

/// How a plugin library is loaded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The plugin's own options, as for [`load_plugin_with`](crate::Engine::load_plugin_with).
    pub options: Vec<(String, String)>,
    /// Whether it runs in a worker process. `None` leaves that to `CUSTOM_OP_ISOLATION`.
    pub isolated: Option<bool>,
    /// Whether it is [replaceable](crate::Engine::load_replaceable_plugin).
    pub replaceable: bool,
}

/// Where a library's code runs.
#[derive(Clone)]
enum Place {
    Here(Code),
    Worker(Arc<LibraryFile>, Format),
}

/// A library that one engine has loaded.
#[derive(Clone)]
pub(super) struct Loaded {
    content: Fingerprint,
    place: Place,
    options: Options,
    /// For a replaceable one: its path, with links unresolved, so that they may be pointed elsewhere.
    replaced_through: Option<PathBuf>,
    pub(super) instance: Arc<Instance>,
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
    resources: &Resources,
    config: &Config,
    path: &Path,
    how: &LoadOptions,
) -> Result<Vec<String>> {
    let given: Vec<_> = how.options.iter().map(|(name, value)| (&**name, &**value)).collect();
    // SAFETY: the caller's promise.
    let loaded = options::resolve(&given)
        .and_then(|options| unsafe { load_with(resources, config, path, options, how) });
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
    resources: &Resources,
    config: &Config,
    path: &Path,
    options: Options,
    &LoadOptions { isolated, replaceable: is_replaceable, .. }: &LoadOptions,
) -> Result<Arc<Instance>> {
    let registry = &resources.registry;
    let replaced_through = is_replaceable.then(|| path::absolute(path)).transpose();
    let replaced_through = replaced_through.map_err(Error::invalid)?;
    // Before the file is read, so that of two replacements the later content stays.
    let mut libraries = registry.libraries.lock();
    let file = LibraryFile::read(path)?;
    let (format, content) = (file.format()?, file.fingerprint());

    let is_replaced = |old: &Loaded| is_replaceable && old.replaced_through == replaced_through;
    let replaced = libraries.iter().position(is_replaced);
    let same = libraries.iter().find(|loaded| loaded.content == content);
    let stays = |same: &Loaded| isolated.is_none_or(|isolated| isolated == same.is_isolated());
    match same.filter(|same| replaced.is_none() || is_replaced(same)) {
        Some(same) if is_replaceable && !is_replaced(same) => {
            let other =
                same.replaced_through.as_ref().map(|path| format!("from {}", path.display()));
            let how = other.as_deref().unwrap_or("and not as replaceable");
            return Err(Error::invalid(format_args!("it is already loaded, {how}")));
        }
        Some(same) if !stays(same) => {
            let how = if same.is_isolated() { "isolated" } else { "without isolation" };
            ensure!(is_replaced(same), "it is already loaded, {how}");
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

    let isolated = isolated.or(replaced.map(|at| libraries[at].is_isolated()));
    let by_default = config.custom_op_isolation == Isolation::Process
        || (format == Format::Script && SCRIPT_LOADER.get().is_none());
    let (place, copy) = if isolated.unwrap_or(by_default) {
        (Place::Worker(Arc::new(file), format), None)
    } else {
        // SAFETY: the caller's promise.
        let (code, copy) = unsafe { file.code(format, content, is_replaceable)? };
        (Place::Here(code), copy)
    };
    // SAFETY: as above.
    let (instance, operators) =
        unsafe { place.start(resources, config, &options, is_replaceable)? };
    _ = copy.map(|copy| instance.copy.set(copy));
    _ = instance.digest.set(digest(content, &options, &instance));
    registry.add(instance.clone(), operators, replaced.map(|at| &libraries[at].instance))?;
    libraries.push(Loaded {
        content,
        place,
        options,
        replaced_through,
        instance: instance.clone(),
    });
    replaced.map(|at| libraries.remove(at));
    Ok(instance)
}

fn digest(content: Fingerprint, options: &Options, instance: &Instance) -> u64 {
    let declared = instance.secret_options.get().map_or(&[][..], Vec::as_slice);
    let mut digest = Digest::default();
    for (name, value) in options.iter().filter(|it| !options::reveals_secret(it.0, it.1, declared))
    {
        digest.add(name).add(value);
    }
    digest.add(content.1.to_le_bytes()).finish()
}

/// Sets up in a new engine each library of the engine that this process was forked from, with the code
/// that is mapped, whatever has become of its file. One that fails is left out.
pub(crate) fn inherit(resources: &Resources, config: &Config, parent: &Registry) {
    let registry = &resources.registry;
    for old in parent.libraries.lock().iter() {
        let is_replaceable = old.replaced_through.is_some();
        // SAFETY: whoever loaded it into the parent has vouched for it.
        let started = unsafe { old.place.start(resources, config, &old.options, is_replaceable) };
        let added = started.and_then(|(instance, operators)| {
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

impl Loaded {
    fn is_isolated(&self) -> bool {
        matches!(self.place, Place::Worker(..))
    }
}

impl Place {
    /// # Safety
    /// As for `load`.
    unsafe fn start(
        &self,
        resources: &Resources,
        config: &Config,
        options: &Options,
        is_replaceable: bool,
    ) -> Result<(Arc<Instance>, Vec<Operator>)> {
        match self {
            // SAFETY: the caller's promise.
            Self::Here(code) => unsafe { code.start(options) },
            Self::Worker(file, format) => {
                isolation::load(resources, config, file, *format, options, is_replaceable)
            }
        }
    }
}
