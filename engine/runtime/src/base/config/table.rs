//! The one table of settings, behind their checks, `opweave env` and docs/settings.md.

use std::collections::HashSet;
use std::fmt;

use super::{Config, MOST_THREADS};
use crate::base::Error;

/// The planner's passes, in its order.
pub(crate) const PASSES: [&str; 16] = [
    "fold",
    "sizes",
    "half",
    "expand",
    "quantised",
    "layer-norm",
    "gelu",
    "rotary",
    "attention",
    "batch-norm",
    "epilogue",
    "layout",
    "winograd",
    "elementwise",
    "gather",
    "replay",
];

fn is_pass(name: &str) -> bool {
    name == "all" || PASSES.contains(&name)
}

pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) meaning: &'static str,
    /// What the manual adds, in Markdown.
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual's table"))]
    note: &'static str,
    /// How the manual puts a default that depends on the machine.
    #[cfg_attr(not(test), expect(dead_code, reason = "as above"))]
    varying_default: Option<&'static str>,
    allowed: &'static str,
    pub(super) is_valid: fn(&Config) -> bool,
    pub(super) show: fn(&Config) -> String,
}

pub(super) const THREADS: &str = "a whole number from 1 to 4096";
pub(super) const PATH: &str = "CUSTOM_OP_PATH";
pub(super) const LIMITS: &str = "CUSTOM_OP_LIMITS";
pub(super) const WORKER: &str = "CUSTOM_OP_WORKER";
pub(super) const PYTHON: &str = "CUSTOM_OP_PYTHON";
pub(super) const SIMD: &str = "OPWEAVE_SIMD";
pub(super) const PROFILE: &str = "OPWEAVE_PROFILE";

/// What a row has unless it says otherwise.
const PLAIN: Row = Row {
    name: "",
    meaning: "",
    note: "",
    varying_default: None,
    allowed: "",
    is_valid: |_| true,
    show: |_| String::new(),
};

pub(super) const TABLE: &[Row] = &[
    Row {
        name: "CUSTOM_OP_NUM_THREADS",
        meaning: "Most threads in the custom-op pool",
        note: "They start when operators need them",
        allowed: THREADS,
        is_valid: |config| (1..=MOST_THREADS).contains(&config.custom_op_threads),
        show: |config| config.custom_op_threads.to_string(),
        ..PLAIN
    },
    Row {
        name: "CUSTOM_OP_IDLE_TIMEOUT_MS",
        meaning: "When an idle thread of that pool retires, and an idle cache shrinks",
        allowed: "a whole number of milliseconds",
        show: |config| config.custom_op_idle_timeout.as_millis().to_string(),
        ..PLAIN
    },
    Row {
        name: PATH,
        meaning: "Plugin files and folders to load",
        note: "A folder's `.so` files must all be plugins, and a `.py` file must be named itself. The front ends load them; a Rust program calls `Engine::load_custom_op_path`",
        allowed: "paths, separated as in PATH",
        show: |config| {
            let paths = config.custom_op_path.iter().map(|path| path.display().to_string());
            paths.collect::<Vec<_>>().join(":")
        },
        ..PLAIN
    },
    Row {
        name: "CUSTOM_OP_TIMEOUT_MS",
        meaning: "Longest call of a plugin's operator; 0 is no limit",
        note: "See [time-outs](isolation.md#time-outs)",
        allowed: "a whole number of milliseconds",
        show: |config| config.custom_op_timeout.as_millis().to_string(),
        ..PLAIN
    },
    Row {
        name: LIMITS,
        meaning: "Most concurrent calls of an operator or a domain",
        note: "See [limits](isolation.md#limits-on-concurrent-calls)",
        allowed: "different names, each with a number from 1 up, as in lookup=4,probe.Sleep=2",
        is_valid: |config| {
            let (limits, mut seen) = (&config.custom_op_limits, HashSet::new());
            let is_name = |name: &str| !name.is_empty() && !name.contains(char::is_whitespace);
            limits
                .iter()
                .all(|(name, most)| *most > 0 && is_name(name) && seen.insert(name.to_lowercase()))
        },
        show: |config| {
            let limits =
                config.custom_op_limits.iter().map(|(name, most)| format!("{name}={most}"));
            limits.collect::<Vec<_>>().join(",")
        },
        ..PLAIN
    },
    Row {
        name: "CUSTOM_OP_ISOLATION",
        meaning: "process runs each plugin in a worker process",
        note: "See [isolation](isolation.md)",
        allowed: "none or process",
        show: |config| format!("{:?}", config.custom_op_isolation).to_lowercase(),
        ..PLAIN
    },
    Row {
        name: "CUSTOM_OP_MEMORY_LIMIT",
        meaning: "Most memory of a worker process; 0 is no limit",
        note: "See [memory](isolation.md#memory)",
        allowed: "0 or a size of at least 16MiB, such as 2GiB, 2Gi or 2G",
        is_valid: |config| !(1..16 << 20).contains(&config.custom_op_memory_limit),
        show: |config| show_size(config.custom_op_memory_limit),
        ..PLAIN
    },
    Row {
        name: WORKER,
        meaning: "Program for worker processes",
        note: "See [the worker program](isolation.md#the-worker-program)",
        varying_default: Some("this program, or `opweave`"),
        allowed: "a path",
        show: |config| config.custom_op_worker.iter().map(|it| it.display().to_string()).collect(),
        ..PLAIN
    },
    Row {
        name: PYTHON,
        meaning: "Interpreter for worker processes that need Python",
        note: "It must have the opweave package. See [operators in Python](python-operators.md#worker-processes)",
        varying_default: Some("this one, or `python3`"),
        allowed: "a path",
        show: |config| config.custom_op_python.iter().map(|it| it.display().to_string()).collect(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_ENGINE_TYPE",
        meaning: "naive runs everything on the caller's stack",
        note: "See [naive mode](#naive-mode). MXNet's `NaiveEngine`, `ThreadedEngine` and `ThreadedEnginePerDevice` are accepted",
        allowed: "threaded or naive",
        show: |config| format!("{:?}", config.engine_type).to_lowercase(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_CPU_THREADS",
        meaning: "Most threads in the compute pool",
        note: "The default respects affinity and a container's quota",
        varying_default: Some("usable cores"),
        allowed: THREADS,
        is_valid: |config| (1..=MOST_THREADS).contains(&config.cpu_threads),
        show: |config| config.cpu_threads.to_string(),
    },
    Row {
        name: "OPWEAVE_MATH_THREADS",
        meaning: "Threads that one operator may keep busy",
        note: "If set, [OpenMP and MKL](predictors.md#math-threads) in plugins get as many",
        varying_default: Some("the compute pool's size"),
        allowed: THREADS,
        is_valid: |config| (1..=MOST_THREADS).contains(&config.math_threads.unwrap_or(1)),
        show: |config| config.math_threads.unwrap_or(config.cpu_threads).to_string(),
    },
    Row {
        name: SIMD,
        meaning: "Widest instructions for built-in operators",
        note: "It holds for the whole process. See [instruction sets](operators.md#instruction-sets)",
        allowed: "auto or scalar, or avx512 or avx2 on x86-64, or neon on AArch64",
        is_valid: |config| {
            config.simd == "auto" || opweave_ops::SIMD_NAMES.contains(&&*config.simd)
        },
        show: |config| config.simd.clone(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_DEVICE",
        meaning: "Where operators run if they can",
        note: "See [CUDA](cuda.md)",
        allowed: "cpu, cuda or cuda:N",
        show: |config| config.device.to_string(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_MAX_PENDING",
        meaning: "Pending operations that make a new run wait",
        allowed: "a whole number from 1 up",
        is_valid: |config| config.max_pending > 0,
        show: |config| config.max_pending.to_string(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_MEMORY_LIMIT",
        meaning: "Most tensor memory on the host, with weights and caches",
        note: "Past it an operator fails and the process lives. `GiB` and `Gi` are powers of 1024, `G` of 1000",
        varying_default: Some("75% of the machine's or container's"),
        allowed: "a size above 0, such as 2GiB, 2Gi, 2G or a number of bytes",
        is_valid: |config| config.memory_limit > 0,
        show: |config| show_size(config.memory_limit),
    },
    Row {
        name: "OPWEAVE_GPU_MEMORY_LIMIT",
        meaning: "The same for each GPU; 0 is all that it has",
        note: "See [GPU memory](cuda.md#memory)",
        allowed: "0 or a size, such as 2GiB, 2Gi, 2G or a number of bytes",
        show: |config| show_size(config.gpu_memory_limit),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_STALL_TIMEOUT_MS",
        meaning: "When a running operator is reported; 0 is never",
        note: "The engine logs [what it is doing](scheduler.md#stalls), once",
        allowed: "a whole number of milliseconds",
        show: |config| config.stall_timeout.as_millis().to_string(),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_SKIP_PASSES",
        meaning: "Optimisations of the graph to leave out",
        note: "See [optimisations](operators.md#optimisations)",
        allowed: "all, or some of fold, sizes, half, expand, quantised, layer-norm, gelu, rotary, attention, batch-norm, epilogue, layout, winograd, elementwise, gather and replay, with commas between",
        is_valid: |config| config.skip_passes.iter().all(|name| is_pass(name)),
        show: |config| config.skip_passes.join(","),
        ..PLAIN
    },
    Row {
        name: "OPWEAVE_LOG",
        meaning: "Log level of the front ends",
        note: "The library logs through `tracing`",
        allowed: "off, error, warn, info, debug or trace",
        show: |config| format!("{:?}", config.log).to_lowercase(),
        ..PLAIN
    },
    Row {
        name: PROFILE,
        meaning: "File for a trace that Perfetto opens",
        note: "See [tuning](tuning.md#traces)",
        allowed: "a path",
        show: |config| config.profile.iter().map(|path| path.display().to_string()).collect(),
        ..PLAIN
    },
];

pub(crate) fn show_size(bytes: usize) -> String {
    match bytes > 0 && bytes.is_multiple_of(1 << 20) {
        true => format!("{}MiB", bytes >> 20),
        false => bytes.to_string(),
    }
}

impl Row {
    pub(super) fn refuse(&self, value: impl fmt::Debug) -> Error {
        Error::invalid(format_args!("{} is {value:?}, but must be {}", self.name, self.allowed))
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;

    fn markdown(row: &Row) -> String {
        let Row { name, meaning, note, allowed, .. } = row;
        let default = match (row.varying_default, (row.show)(&Config::default())) {
            (Some(words), _) => words.into(),
            (None, value) if value.is_empty() => "none".into(),
            (None, value) => format!("`{value}`"),
        };
        let stop = if note.is_empty() { "" } else { ". " };
        format!("| `{name}` | {default} | {allowed} | {meaning}{stop}{note} |\n")
    }

    #[test]
    fn the_manual_has_this_table() {
        const HEAD: &str = "| Variable | Default | Values | Meaning |\n|---|---|---|---|\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
        let page = fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once(HEAD).unwrap();
        let after = rest.split_once("\n\n").unwrap().1;
        let rows: String = TABLE.iter().map(markdown).collect();
        let expected = format!("{before}{HEAD}{rows}\n{after}");
        if env::var_os("UPDATE").is_some() {
            return fs::write(path, expected).unwrap();
        }
        assert!(page == expected, "run `UPDATE=1 cargo test -p opweave --lib manual`:\n{rows}");
    }
}
