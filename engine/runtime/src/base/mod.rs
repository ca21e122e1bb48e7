//! What every layer uses: errors, settings, limits and timers.

pub(crate) mod config;
mod error;
mod reaper;
mod timer;

use std::panic::{self, AssertUnwindSafe};

pub use self::config::{Config, Device, EngineType, Isolation, LogLevel, Setting};
pub use self::error::{Error, ErrorKind, Result};
pub(crate) use self::error::{Origin, ensure, list};
pub(crate) use self::reaper::{Reaper, Shrink};
pub(crate) use self::timer::{Alarm, Timer};

/// Logs from inside a plugin's callback, where the embedder's subscriber must not unwind.
pub(crate) fn log_safely(log: impl FnOnce()) {
    let _ = panic::catch_unwind(AssertUnwindSafe(log));
}
