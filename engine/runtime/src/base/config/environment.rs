//! Reading settings from environment variables.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use serde::Deserialize;

use super::table::{LIMITS, PATH, PROFILE, PYTHON, Row, TABLE, WORKER};
use super::{Config, EngineType, Isolation, LogLevel};
use crate::base::{Error, Result};

/// The server reads this itself, since a secret has no place in a `Config`, which is shown.
const TOKEN: &str = "OPWEAVE_TOKEN";

impl Config {
    /// Reads the environment. A bad value is an error, and a near miss of a name is logged.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    /// Changes a setting as its environment variable would, for front ends that go by name.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<()> {
        let Some(row) = TABLE.iter().find(|row| row.name == name) else {
            let advice = advice_on(name).unwrap_or_default();
            return Err(Error::invalid(format_args!("{name} is not a setting of opweave{advice}")));
        };
        let (value, mut changed) = (value.as_ref(), self.clone());
        if row.name == PATH {
            let paths = std::env::split_paths(value);
            changed.custom_op_path = paths.filter(|path| !path.as_os_str().is_empty()).collect();
        } else if row.name == PROFILE {
            changed.profile = (!value.is_empty()).then(|| value.into());
        } else if row.name == WORKER {
            changed.custom_op_worker = (!value.is_empty()).then(|| value.into());
        } else if row.name == PYTHON {
            changed.custom_op_python = (!value.is_empty()).then(|| value.into());
        } else if row.name == LIMITS {
            let text = value.to_string_lossy();
            let applied = parse_limits(&text).map(|limits| changed.custom_op_limits = limits);
            applied.filter(|()| (row.is_valid)(&changed)).ok_or_else(|| row.refuse(&text))?;
        } else {
            // One at a time, since envy's errors do not always name the variable.
            let text = value.to_string_lossy();
            let read = envy::from_iter([(name.to_owned(), text.trim().to_lowercase())]);
            let applied = read.ok().and_then(|read: Variables| read.apply(&mut changed));
            applied.filter(|()| (row.is_valid)(&changed)).ok_or_else(|| row.refuse(&text))?;
        }
        *self = changed;
        Ok(())
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut config = Self::default();
        for (name, value) in
            variables.filter(|(_, value)| !value.to_string_lossy().trim().is_empty())
        {
            let name = name.to_string_lossy();
            if let Some(row) = TABLE.iter().find(|row| row.name == name) {
                config.set(row.name, value)?;
                config.from_env.push((row.name, (row.show)(&config)));
            } else if let Some(advice) = advice_on(&name).filter(|_| name != TOKEN) {
                tracing::warn!("{name} is not a setting of opweave{advice}");
            }
        }
        Ok(config)
    }
}

/// The variables as envy reads them, from values that are trimmed and in lower case.
#[derive(Deserialize)]
struct Variables {
    custom_op_num_threads: Option<usize>,
    custom_op_idle_timeout_ms: Option<u64>,
    custom_op_timeout_ms: Option<u64>,
    custom_op_isolation: Option<String>,
    custom_op_memory_limit: Option<String>,
    opweave_engine_type: Option<String>,
    opweave_cpu_threads: Option<usize>,
    opweave_math_threads: Option<usize>,
    opweave_simd: Option<String>,
    opweave_device: Option<String>,
    opweave_max_pending: Option<usize>,
    opweave_memory_limit: Option<String>,
    opweave_gpu_memory_limit: Option<String>,
    opweave_stall_timeout_ms: Option<u64>,
    opweave_skip_passes: Option<Vec<String>>,
    opweave_log: Option<String>,
}

impl Variables {
    /// Returns `None` if a value is not understood.
    fn apply(self, config: &mut Config) -> Option<()> {
        fn set<T, U>(to: &mut U, from: Option<T>, read: impl Fn(T) -> Option<U>) -> Option<()> {
            from.map_or(Some(()), |from| read(from).map(|value| *to = value))
        }

        set(&mut config.custom_op_threads, self.custom_op_num_threads, Some)?;
        let timeout = self.custom_op_idle_timeout_ms.map(Duration::from_millis);
        set(&mut config.custom_op_idle_timeout, timeout, Some)?;
        let timeout = self.custom_op_timeout_ms.map(Duration::from_millis);
        set(&mut config.custom_op_timeout, timeout, Some)?;
        set(&mut config.custom_op_isolation, self.custom_op_isolation, |name| match &*name {
            "none" => Some(Isolation::None),
            "process" => Some(Isolation::Process),
            _ => None,
        })?;
        set(&mut config.custom_op_memory_limit, self.custom_op_memory_limit, |it| parse_size(&it))?;
        set(&mut config.engine_type, self.opweave_engine_type, |name| match &*name {
            "threaded" | "threadedengine" | "threadedengineperdevice" => Some(EngineType::Threaded),
            "naive" | "naiveengine" => Some(EngineType::Naive),
            _ => None,
        })?;
        set(&mut config.cpu_threads, self.opweave_cpu_threads, Some)?;
        config.math_threads = self.opweave_math_threads.or(config.math_threads);
        set(&mut config.simd, self.opweave_simd, Some)?;
        set(&mut config.device, self.opweave_device, |name| name.parse().ok())?;
        set(&mut config.max_pending, self.opweave_max_pending, Some)?;
        set(&mut config.memory_limit, self.opweave_memory_limit, |size| parse_size(&size))?;
        set(&mut config.gpu_memory_limit, self.opweave_gpu_memory_limit, |it| parse_size(&it))?;
        let timeout = self.opweave_stall_timeout_ms.map(Duration::from_millis);
        set(&mut config.stall_timeout, timeout, Some)?;
        set(&mut config.skip_passes, self.opweave_skip_passes, |names| {
            Some(names.iter().map(|name| name.trim().into()).collect())
        })?;
        set(&mut config.log, self.opweave_log, |name| {
            use LogLevel::*;
            let levels = [Off, Error, Warn, Info, Debug, Trace];
            levels.into_iter().find(|level| format!("{level:?}").to_lowercase() == name)
        })
    }
}

/// What to say about a variable that looks as if it were meant for us.
fn advice_on(name: &str) -> Option<String> {
    let name = name.to_uppercase();
    let bare = |name: &str| name.trim_start_matches("MXNET_").replace("OPWEAVE_", "");
    let is_prefixed = name.starts_with("OPWEAVE_") || name.starts_with("MXNET_");
    let is_near = |row: &&Row| {
        strsim::damerau_levenshtein(&name, row.name) <= 2
            || (is_prefixed && !bare(&name).is_empty() && bare(row.name).starts_with(&bare(&name)))
            || (is_prefixed && row.name.strip_prefix("CUSTOM_OP_") == Some(&bare(&name)))
            || (name.starts_with("CUSTOM_OP") && strsim::levenshtein(&name, row.name) <= 4)
    };
    let nearest =
        TABLE.iter().filter(is_near).min_by_key(|row| strsim::levenshtein(&name, row.name));
    match nearest {
        Some(row) => Some(format!("; did you mean {}?", row.name)),
        None if name != TOKEN && strsim::damerau_levenshtein(&name, TOKEN) <= 2 => {
            Some(format!("; did you mean {TOKEN}?"))
        }
        None => name.starts_with("OPWEAVE_").then(|| "; `opweave env` lists them".into()),
    }
}

fn parse_limits(text: &str) -> Option<Vec<(String, usize)>> {
    let limit = |item: &str| {
        let (name, most) = item.split_once('=')?;
        Some((name.trim().into(), most.trim().parse().ok()?))
    };
    text.split(',').filter(|item| !item.trim().is_empty()).map(limit).collect()
}

/// Reads a size in lower case: `k`, `m`, `g` and `t` are powers of 1000, or with `i` of 1024.
fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
    (unit != "i" && bytes >= 0.0).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;
    use std::path::PathBuf;

    use super::*;
    use crate::base::Device;
    use crate::base::config::table::THREADS;

    fn read(variables: &[(&str, &str)]) -> Result<Config> {
        Config::from_variables(variables.iter().map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn values_ignore_case_and_outer_spaces_but_paths_do_not() {
        let config = read(&[
            ("CUSTOM_OP_NUM_THREADS", " 4 "),
            ("OPWEAVE_ENGINE_TYPE", "NaiveEngine"),
            ("OPWEAVE_DEVICE", "CUDA:1"),
            ("OPWEAVE_CPU_THREADS", ""),
            ("CUSTOM_OP_PATH", "/My Ops ::b.so"),
            ("OPWEAVE_PROFILE", "My Trace.JSON "),
        ])
        .unwrap();
        assert_eq!((config.custom_op_threads, config.engine_type), (4, EngineType::Naive));
        assert_eq!(config.device, Device::Cuda(1));
        assert_eq!(config.cpu_threads, Config::default().cpu_threads);
        assert_eq!(config.custom_op_path, ["/My Ops ", "b.so"].map(PathBuf::from));
        assert_eq!(config.profile, Some("My Trace.JSON ".into()));
    }

    #[test]
    fn a_bad_value_is_named_with_what_is_allowed() {
        for value in ["0", "4097", "-1", "many", "1.5"] {
            let error = read(&[("CUSTOM_OP_NUM_THREADS", value)]).unwrap_err();
            assert_eq!(
                error.message(),
                format!("CUSTOM_OP_NUM_THREADS is {value:?}, but must be {THREADS}")
            );
        }
        for row in TABLE.iter().filter(|row| ![PATH, PROFILE, PYTHON, WORKER].contains(&row.name)) {
            assert!(read(&[(row.name, "?")]).unwrap_err().message().starts_with(row.name));
        }
        let config = Config { math_threads: Some(0), ..Config::default() };
        assert!(config.validate().unwrap_err().message().starts_with("OPWEAVE_MATH_THREADS"));
    }

    #[test]
    fn limits_are_names_with_numbers() {
        let config = read(&[(LIMITS, " lookup = 4, probe.Sleep=2,")]).unwrap();
        assert_eq!(config.custom_op_limits, [("lookup".into(), 4), ("probe.Sleep".into(), 2)]);
        for value in ["4", "a=0", "=1", "a=1,A=2", "a=1 b=2", "a:1", "a=-1", "a b=1"] {
            assert!(read(&[(LIMITS, value)]).unwrap_err().message().starts_with(LIMITS), "{value}");
        }
    }

    #[test]
    fn bytes_that_are_not_text_do_no_harm() {
        let odd = || OsString::from_vec(vec![b'a', 0xff]);
        let config = Config::from_variables([(odd(), odd()), (PATH.into(), odd())].into_iter());
        assert_eq!(config.unwrap().custom_op_path, [PathBuf::from(odd())]);
    }

    #[test]
    fn sizes_have_decimal_and_binary_units() {
        let sizes = ["2gib", "2gi", "2g", "1.5 kb", "100", "7i", "2x", "-1", "g"].map(parse_size);
        let good = [2 << 30, 2 << 30, 2_000_000_000, 1500, 100].map(Some);
        assert_eq!((&sizes[..5], &sizes[5..]), (&good[..], &[None; 4][..]));
    }

    #[test]
    fn near_misses_name_our_setting() {
        for (miss, ours) in [
            ("MXNET_CUSTOM_OP_NUM_THREADS", "CUSTOM_OP_NUM_THREADS"),
            ("OPWEAVE_CUSTOM_OP_NUM_THREADS", "CUSTOM_OP_NUM_THREADS"),
            ("custom_op_num_thread", "CUSTOM_OP_NUM_THREADS"),
            ("CUSTOM_OP_THREADS", "CUSTOM_OP_NUM_THREADS"),
            ("OPWEAVE_ENGINE", "OPWEAVE_ENGINE_TYPE"),
            ("MXNET_ENGINE_TYPE", "OPWEAVE_ENGINE_TYPE"),
        ] {
            assert_eq!(advice_on(miss), Some(format!("; did you mean {ours}?")));
        }
        assert_eq!(["PATH", "DEVICE", "OMP_NUM_THREADS"].map(advice_on), [None, None, None]);
    }

    #[test]
    fn each_value_knows_its_source() {
        let mut config = read(&[("CUSTOM_OP_NUM_THREADS", "16"), ("OPWEAVE_LOG", "info")]).unwrap();
        config.log = LogLevel::Off;
        let sources: Vec<_> = config.settings().iter().map(|setting| setting.source).collect();
        assert_eq!(
            [sources[0], sources[1], sources[sources.len() - 2]],
            ["environment", "default", "code"]
        );
    }
}
