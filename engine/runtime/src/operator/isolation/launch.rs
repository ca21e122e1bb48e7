//! What it takes to start a plugin's worker, the first time and after each crash.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, process};

use super::wire::Setup;
use crate::base::{Config, Error, ErrorKind, Reaper, Result};
use crate::operator::Resources;
use crate::operator::format::{Format, SCRIPT_LOADER};
use crate::operator::library::{HiddenCopy, LibraryFile};
use crate::operator::options::Options;
use crate::tensor::memory::Pool;

/// The last argument of a worker.
const FLAG: &str = "--opweave-worker";
/// How long a plugin gets for what is no call, such as loading or freeing, however short a call's
/// time-out is.
pub(super) const SETUP_TIME: Duration = Duration::from_secs(60);
/// Like `-m opweave`, which would also import modules from the current folder.
const PYTHON_WORKER: &str = "import runpy, sys; sys.path = [*filter(None, sys.path)]; \
                             runpy.run_module('opweave', run_name='__main__')";

static DEFAULT_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Names the program and the first arguments for workers, unless `CUSTOM_OP_WORKER` names another.
pub fn set_default_worker(command: Vec<OsString>) {
    _ = DEFAULT_COMMAND.set(command);
}

/// A name that still finds the running code once its file has been replaced, unless it stands for a
/// tool that runs this program, as under Valgrind.
pub(super) fn this_program() -> PathBuf {
    let link = PathBuf::from("/proc/self/exe");
    let inode = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let is_other = |program: &PathBuf| inode(program).is_some_and(|it| Some(it) != inode(&link));
    env::current_exe().ok().filter(is_other).unwrap_or(link)
}

pub(crate) fn is_worker() -> bool {
    env::args_os().skip(1).next_back().is_some_and(|last| last == FLAG)
}

fn command(config: &Config, format: Format) -> Vec<OsString> {
    let own = DEFAULT_COMMAND.get().cloned();
    if !format.needs_python() {
        let named = config.custom_op_worker.clone().map(|program| vec![program.into()]);
        return named.or(own).unwrap_or(vec!["opweave".into()]);
    }
    let named = config.custom_op_python.clone();
    own.filter(|_| named.is_none() && SCRIPT_LOADER.get().is_some()).unwrap_or_else(|| {
        vec![named.unwrap_or("python3".into()).into(), "-c".into(), PYTHON_WORKER.into()]
    })
}

pub(super) struct Launch {
    command: Vec<OsString>,
    /// The host's when the plugin was loaded, so that a restart changes nothing for the plugin.
    environment: Vec<(OsString, OsString)>,
    folder: Option<PathBuf>,
    file: Arc<LibraryFile>,
    is_replaceable: bool,
    setup: Setup,
    /// How many serve calls side by side. One interpreter keeps only one core busy.
    pub(super) most_workers: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) memory_limit: Option<usize>,
    pub(super) pool: Arc<Pool>,
    pub(super) reaper: Reaper,
    pub(super) restarts: Arc<AtomicU64>,
    host: u32,
}

impl Launch {
    pub(super) fn new(
        resources: &Resources,
        config: &Config,
        file: &Arc<LibraryFile>,
        format: Format,
        options: &Options,
        is_replaceable: bool,
    ) -> Result<Self> {
        if is_worker() {
            // Otherwise a program that names itself and forgets that call would start itself for ever.
            return Err(Error::misuse(
                "this program was started as a worker process, so it must first call serve_if_worker",
            ));
        }
        let memory_limit = Some(config.custom_op_memory_limit).filter(|&bytes| bytes > 0);
        let setup = Setup {
            format,
            path: file.path.as_os_str().as_bytes().into(),
            copy: None,
            source: if format == Format::Script { file.bytes.clone() } else { vec![] },
            options: options.clone(),
            cpu_threads: config.cpu_threads,
            tensor_memory: config.memory_limit,
            idle_timeout: config.custom_op_idle_timeout,
        };
        Ok(Self {
            command: command(config, format),
            environment: env::vars_os().collect(),
            folder: env::current_dir().ok(),
            file: file.clone(),
            is_replaceable,
            setup,
            most_workers: match format == Format::Script && !resources.is_naive {
                true => config.cpu_threads.min(config.custom_op_threads),
                false => 1,
            },
            timeout: resources.call_timeout,
            memory_limit,
            pool: resources.host.clone(),
            reaper: resources.reaper.clone(),
            restarts: resources.worker_restarts.clone(),
            host: process::id(),
        })
    }

    /// Whether this process was forked from the one whose workers these are.
    pub(super) fn is_inherited(&self) -> bool {
        self.host != process::id()
    }

    pub(super) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(super) fn setup_time(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.max(SETUP_TIME))
    }

    /// What to tell a new worker. Every worker gets the code that was first read, so if the file may
    /// have changed, there is a copy that must be kept until the worker has mapped it.
    pub(super) fn setup(&self) -> Result<(Setup, Option<HiddenCopy>)> {
        let needs_copy = self.is_replaceable || self.file.check_is_unchanged().is_err();
        let copy =
            (needs_copy && !self.is_script()).then(|| HiddenCopy::write(&self.file)).transpose()?;
        let path = copy.as_ref().map(|copy| copy.0.as_os_str().as_bytes().into());
        Ok((Setup { copy: path, ..self.setup.clone() }, copy))
    }

    fn is_script(&self) -> bool {
        self.setup.format == Format::Script
    }

    /// Follows the worker's mapping of the file.
    pub(super) fn check_mapped(&self, copy: Option<HiddenCopy>) -> Result<()> {
        if copy.is_some() || self.is_script() { Ok(()) } else { self.file.check_is_unchanged() }
    }

    /// The system signals the worker when the calling thread ends. It has a process group of its own,
    /// so that Ctrl-C reaches only the host.
    pub(super) fn spawn(&self, socket: UnixStream) -> Result<Child> {
        let mut command = Command::new(self.command.first().cloned().unwrap_or_default());
        command.args(self.command.iter().skip(1)).arg(FLAG);
        command.env_clear().envs(self.environment.iter().cloned());
        if let Some(folder) = self.folder.as_ref().filter(|folder| folder.is_dir()) {
            command.current_dir(folder);
        }
        let spawned = command.stdin(OwnedFd::from(socket)).process_group(0).spawn();
        spawned.map_err(|error| self.blame_program(format_args!("cannot be started: {error}")))
    }

    pub(super) fn blame_program(&self, what: std::fmt::Arguments<'_>) -> Error {
        let program = self.command.first().map(|it| it.to_string_lossy()).unwrap_or_default();
        let advice = match self.setup.format.needs_python() {
            true => {
                "install this version's opweave package for it, or name an interpreter that has \
                 that in CUSTOM_OP_PYTHON"
            }
            false => {
                "install this version's opweave command, name it in CUSTOM_OP_WORKER, or call \
                 serve_if_worker (in C, opweave_serve_if_worker) at the start of your program"
            }
        };
        Error::new(
            ErrorKind::Unavailable,
            format_args!("the worker program `{program}` {what}; {advice}"),
        )
    }
}
