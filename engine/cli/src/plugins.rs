//! `--plugin`: loading a library, or building a Cargo package and loading that.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::{ArgAction, ArgMatches, FromArgMatches};
use opweave::{Config, Engine, LoadOptions};
use serde_json::Value;

use crate::Failure;

#[derive(clap::Args)]
#[group(skip)]
struct Flags {
    /// Loads a plugin: a library, a Python file, or the folder of a Cargo package, which is built first
    #[arg(long = "plugin", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Gives the --plugin before it an option, such as an endpoint
    #[arg(long = "option", value_name = "NAME=VALUE", value_parser = option)]
    options: Vec<(String, String)>,
    /// Runs the --plugin before it in a worker process, so that a crash fails only its own run
    #[arg(long, action = ArgAction::Append, num_args = 0, default_missing_value = "true")]
    isolate: Vec<bool>,
}

pub(crate) fn option(argument: &str) -> Result<(String, String), &'static str> {
    let parts = argument.split_once('=').filter(|(name, _)| !name.is_empty());
    parts.map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

/// Each plugin with its options. Which belong to which depends on the order of the flags.
pub(crate) struct Plugins(Vec<(PathBuf, LoadOptions)>);

impl FromArgMatches for Plugins {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Flags { paths, options, .. } = Flags::from_arg_matches(matches)?;
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let owner = |flag: &str, place: usize, advice: &str| {
            places("paths").filter(|&path| path < place).count().checked_sub(1).ok_or_else(|| {
                let why = format!("{flag} must come after the --plugin that it is for{advice}");
                clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, why)
            })
        };
        let mut plugins: Vec<_> =
            paths.into_iter().map(|it| (it, LoadOptions::default())).collect();
        for (option, place) in options.into_iter().zip(places("options")) {
            plugins[owner("--option", place, "")?].1.options.push(option);
        }
        for place in places("isolate") {
            let advice = "; CUSTOM_OP_ISOLATION=process isolates every plugin";
            plugins[owner("--isolate", place, advice)?].1.isolated = Some(true);
        }
        Ok(Self(plugins))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|plugins| *self = plugins)
    }
}

impl clap::Args for Plugins {
    fn augment_args(command: clap::Command) -> clap::Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Flags::augment_args_for_update(command)
    }
}

impl Plugins {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.0.iter().map(|(path, _)| path)
    }

    /// Has each loaded from a copy, so that its file may change and be loaded again.
    #[cfg(feature = "serve")]
    pub(crate) fn make_replaceable(&mut self) {
        for (path, how) in &mut self.0 {
            // In a folder that is read-only, it cannot change, and no copy can be made.
            let folder = std::path::absolute(path).unwrap_or_default().with_file_name("");
            how.replaceable = rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok();
        }
    }

    /// The value that each option has for its plugin.
    #[cfg(feature = "serve")]
    pub(crate) fn option_values(&self) -> impl Iterator<Item = String> {
        let given = self.0.iter().flat_map(|(_, how)| &how.options).map(|(_, value)| value);
        given.flat_map(|value| value.strip_prefix("env:").map_or(Ok(value.clone()), env::var))
    }

    /// An engine with these plugins and those of `CUSTOM_OP_PATH`.
    pub(crate) fn engine(&self, config: Config) -> Result<Engine, Failure> {
        let engine = Engine::new(config)?;
        for (path, how) in &self.0 {
            load(&engine, &library(path)?, how)?;
        }
        // SAFETY: whoever runs the command vouches for the plugins that they name.
        unsafe { engine.load_custom_op_path()? };
        Ok(engine)
    }
}

pub(crate) fn load(engine: &Engine, library: &Path, how: &LoadOptions) -> opweave::Result<()> {
    // SAFETY: whoever runs the command vouches for the plugins that they name.
    unsafe { engine.load_plugin_as(library, how) }
}

/// The library that a path stands for, which is built if the path is a folder.
pub(crate) fn library(path: &Path) -> Result<PathBuf, Failure> {
    let cannot =
        |why| Failure::usage(format_args!("cannot build plugin {}: {why}", path.display()));
    if path.is_dir() { build(path).map_err(cannot) } else { Ok(path.into()) }
}

/// Builds a package with optimisation, and returns its library.
fn build(folder: &Path) -> Result<PathBuf, String> {
    let manifest = folder.join("Cargo.toml").canonicalize();
    let manifest = manifest
        .map_err(|_| "the folder has no Cargo.toml; name the library itself, or a Python file")?;
    let is_ours = |item: &&Value| {
        item["manifest_path"].as_str().is_some_and(|path| manifest == Path::new(path))
    };

    let metadata = cargo("metadata --no-deps --format-version=1", &manifest)?;
    let packages =
        metadata.iter().flat_map(|metadata| items(&metadata["packages"])).filter(is_ours);
    let mut kinds = packages
        .flat_map(|package| items(&package["targets"]))
        .flat_map(|target| items(&target["kind"]));
    if !kinds.any(|kind| kind == "cdylib") {
        return Err("it is not a package with crate-type = [\"cdylib\"] under [lib]".into());
    }

    let messages =
        cargo("build --release --lib --message-format=json-render-diagnostics", &manifest)?;
    let files = messages.iter().filter(is_ours).flat_map(|message| items(&message["filenames"]));
    let library =
        files.filter_map(Value::as_str).find(|file| file.ends_with(env::consts::DLL_SUFFIX));
    library.map(PathBuf::from).ok_or_else(|| "cargo built no shared library".into())
}

/// Runs cargo, and returns the lines of JSON that it prints.
fn cargo(arguments: &str, manifest: &Path) -> Result<Vec<Value>, String> {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments.split(' ')).arg("--manifest-path").arg(manifest);
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("cannot run cargo: {error}"))?;
    if !output.status.success() {
        return Err("cargo failed, as shown above".into());
    }
    let lines = output.stdout.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
