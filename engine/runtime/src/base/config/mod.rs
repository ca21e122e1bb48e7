//! Settings: their types, defaults and limits.

mod environment;
mod memory;
mod table;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) use self::memory::usable_memory;
#[cfg(test)]
pub(crate) use self::table::PASSES;
pub(crate) use self::table::show_size;
use self::table::{Row, SIMD, TABLE};
use crate::base::{Error, Result};

pub(crate) const MOST_THREADS: usize = 4096;

/// How an engine runs. Start from [`Config::from_env`] and change what the code should decide.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// `CUSTOM_OP_NUM_THREADS`: the most threads in the custom-op pool.
    pub custom_op_threads: usize,
    /// `CUSTOM_OP_IDLE_TIMEOUT_MS`: when an idle one retires.
    pub custom_op_idle_timeout: Duration,
    /// `CUSTOM_OP_PATH`: the files and folders for [`Engine::load_custom_op_path`](crate::Engine::load_custom_op_path).
    pub custom_op_path: Vec<PathBuf>,
    /// `CUSTOM_OP_TIMEOUT_MS`: the longest that one call of a plugin's operator may take. Zero is no
    /// limit.
    pub custom_op_timeout: Duration,
    /// `CUSTOM_OP_LIMITS`: the most concurrent calls of a plugin's operator, or of a whole domain.
    pub custom_op_limits: Vec<(String, usize)>,
    /// `CUSTOM_OP_ISOLATION`: where a plugin library runs, unless its loading says.
    pub custom_op_isolation: Isolation,
    /// `CUSTOM_OP_MEMORY_LIMIT`: the most bytes that a worker process may use. Zero is no limit.
    pub custom_op_memory_limit: usize,
    /// `CUSTOM_OP_WORKER`: the program for worker processes. `None` is this one if it has called
    /// [`serve_if_worker`](crate::serve_if_worker), and otherwise the `opweave` command on the `PATH`.
    pub custom_op_worker: Option<PathBuf>,
    /// `CUSTOM_OP_PYTHON`: the interpreter for worker processes that need Python. `None` is this
    /// process's own if it is one, and otherwise `python3` on the `PATH`.
    pub custom_op_python: Option<PathBuf>,
    /// `OPWEAVE_ENGINE_TYPE`: whether operators run on the pools or on the caller's stack.
    pub engine_type: EngineType,
    /// `OPWEAVE_CPU_THREADS`: the most threads in the compute pool.
    pub cpu_threads: usize,
    /// `OPWEAVE_MATH_THREADS`: the default thread budget of one operation; `None` is `cpu_threads`.
    pub math_threads: Option<usize>,
    /// `OPWEAVE_SIMD`: the widest instructions that built-in operators use in this process. It is
    /// `auto`, `avx512`, `avx2`, `neon` or `scalar`.
    pub simd: String,
    /// `OPWEAVE_DEVICE`: where operators run if they have a kernel for it.
    pub device: Device,
    /// `OPWEAVE_MAX_PENDING`: how many pending operations make a new run wait.
    pub max_pending: usize,
    /// `OPWEAVE_MEMORY_LIMIT`: the most bytes of tensor memory on the host, with weights and caches.
    pub memory_limit: usize,
    /// `OPWEAVE_GPU_MEMORY_LIMIT`: the same for each GPU. Zero is all that it has.
    pub gpu_memory_limit: usize,
    /// `OPWEAVE_STALL_TIMEOUT_MS`: when a running operator makes the engine log what it is doing.
    /// Zero turns that off.
    pub stall_timeout: Duration,
    /// `OPWEAVE_SKIP_PASSES`: the optimisations to leave out of new predictors, or `all`.
    pub skip_passes: Vec<String>,
    /// `OPWEAVE_LOG`: the log level of the front ends. The library logs through `tracing`.
    pub log: LogLevel,
    /// `OPWEAVE_PROFILE`: the file for a trace that Perfetto opens. It is written when the engine is
    /// dropped, and by [`Engine::write_profile`](crate::Engine::write_profile).
    pub profile: Option<PathBuf>,
    /// The name and the shown value of each setting that the environment gave.
    from_env: Vec<(&'static str, String)>,
}

/// Whether operators run on the pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineType {
    /// On the two pools.
    Threaded,
    /// One by one on the caller's stack, for debugging.
    Naive,
}

/// Where a plugin library's code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// In this process.
    None,
    /// In a worker process, which is started again if it crashes.
    Process,
}

/// Where operators run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// On the host.
    Cpu,
    /// On the CUDA device with this number. It needs the Cargo feature `cuda`.
    Cuda(u16),
}

/// How much a front end logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

/// One setting, as `opweave env` shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// Its value in effect.
    pub value: String,
    /// Where that came from: `default`, `environment` or `code`.
    pub source: &'static str,
    /// What it means.
    pub meaning: &'static str,
}

impl Default for Config {
    /// The defaults, whatever the environment says.
    fn default() -> Self {
        let pools = opweave_scheduler::Options::default();
        Self {
            custom_op_threads: pools.custom_op_threads,
            custom_op_idle_timeout: pools.idle_timeout,
            custom_op_path: vec![],
            custom_op_timeout: Duration::ZERO,
            custom_op_limits: vec![],
            custom_op_isolation: Isolation::None,
            custom_op_memory_limit: 0,
            custom_op_worker: None,
            custom_op_python: None,
            engine_type: EngineType::Threaded,
            cpu_threads: pools.cpu_threads.min(MOST_THREADS),
            math_threads: None,
            simd: "auto".into(),
            device: Device::Cpu,
            max_pending: pools.max_pending,
            memory_limit: ((usable_memory() / 4 * 3) >> 20).max(1) << 20,
            gpu_memory_limit: 0,
            stall_timeout: pools.stall_timeout.unwrap_or_default(),
            skip_passes: vec![],
            log: LogLevel::Warn,
            profile: None,
            from_env: vec![],
        }
    }
}

impl Config {
    /// Each setting, its value and where that came from.
    pub fn settings(&self) -> Vec<Setting> {
        // The default budget follows the pool's size.
        let default = Self { math_threads: Some(self.cpu_threads), ..Self::default() };
        let setting = |row: &Row| {
            let value = (row.show)(self);
            let source = match self.from_env.iter().find(|(name, _)| *name == row.name) {
                Some((_, given)) if *given == value => "environment",
                None if (row.show)(&default) == value => "default",
                _ => "code",
            };
            Setting { name: row.name, value, source, meaning: row.meaning }
        };
        TABLE.iter().map(setting).collect()
    }

    /// Keeps the built-in operators to the instructions that it allows.
    pub(crate) fn limit_simd(&self) -> Result<()> {
        let limited =
            if self.simd == "auto" { Ok(()) } else { opweave_ops::limit_simd(&self.simd) };
        limited
            .map_err(|error| Error::invalid(format_args!("{SIMD} is {:?}, but {error}", self.simd)))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let invalid = TABLE.iter().find(|row| !(row.is_valid)(self));
        invalid.map_or(Ok(()), |row| Err(row.refuse((row.show)(self))))
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Reads `cpu`, `cuda` or `cuda:N`.
    fn from_str(name: &str) -> Result<Self> {
        let device = match name.trim().to_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => {
                other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda)
            }
        };
        let allowed = "the device must be cpu, cuda or cuda:N";
        device.ok_or_else(|| Error::invalid(format_args!("{allowed}, not {name:?}")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}
