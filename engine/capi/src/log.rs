//! Passing the log to a C function.
//!
//! The library has its own copy of `log`, so the logger here hears this library alone, and
//! never takes the place of one in a Rust program that loads it. It is not an engine's, since
//! settings and graph files are read without one.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use log::{Level, LevelFilter, Log, Metadata, Record};
use opweave_abi as abi;
use runtime::{Config, LogLevel};

use crate::OpweaveError;
use crate::boundary::{Data, c_string, guard, misuse};

/// Receives a message, which may have several lines, with one of the `OPWEAVE_LOG_` levels. Several
/// threads may be in it at once. It must not use an engine.
pub type OpweaveLog =
    Option<unsafe extern "C" fn(data: *mut c_void, level: u32, message: *const c_char)>;

struct Sink {
    callback: unsafe extern "C" fn(*mut c_void, u32, *const c_char),
    data: Data,
    /// The environment's level, for when there is no engine.
    level: LogLevel,
}

/// Read throughout a call, so that replacing it waits for those under way.
static SINK: RwLock<Option<Sink>> = RwLock::new(None);
/// How many engines have each level, in the order of `LogLevel`.
static ENGINES: [AtomicUsize; LEVELS] = [const { AtomicUsize::new(0) }; LEVELS];
const LEVELS: usize = LogLevel::Trace as usize + 1;

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// One engine's `OPWEAVE_LOG`, which counts until this is dropped.
pub(crate) struct Wanted(LogLevel);

impl Wanted {
    pub(crate) fn new(level: LogLevel) -> Self {
        ENGINES[level as usize].fetch_add(1, Relaxed);
        Self(level)
    }
}

impl Drop for Wanted {
    fn drop(&mut self) {
        ENGINES[self.0 as usize].fetch_sub(1, Relaxed);
    }
}

/// Sends the whole library's log to `callback`, or with null nowhere, as at first. Call it before
/// anything else, to hear of misspelt settings too. When it returns, the earlier callback has ended.
///
/// The level is the most detailed `OPWEAVE_LOG` among the engines that exist, and without any, that
/// of the environment at this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_log_set(
    callback: OpweaveLog,
    data: *mut c_void,
) -> *mut OpweaveError {
    guard(|| {
        if IS_IN_CALLBACK.get() {
            return Err(misuse("the log callback cannot replace itself"));
        }
        let mut config = Config::default();
        // A bad value is reported when the settings are read.
        _ = config.set("OPWEAVE_LOG", std::env::var_os("OPWEAVE_LOG").unwrap_or_default());
        // This fails only if an earlier call did it.
        _ = log::set_logger(&Forwarder);
        log::set_max_level(LevelFilter::Trace);
        *SINK.write().unwrap_or_else(PoisonError::into_inner) =
            callback.map(|callback| Sink { callback, data: Data(data), level: config.log });
        Ok(())
    })
}

struct Forwarder;

impl Log for Forwarder {
    fn log(&self, record: &Record<'_>) {
        if IS_IN_CALLBACK.get() || !self.enabled(record.metadata()) {
            return;
        }
        let sink = SINK.read().unwrap_or_else(PoisonError::into_inner);
        let Some(Sink { callback, data, level }) = &*sink else { return };
        let (needed, code) = match record.level() {
            Level::Error => (LogLevel::Error, abi::LOG_ERROR),
            Level::Warn => (LogLevel::Warn, abi::LOG_WARN),
            Level::Info => (LogLevel::Info, abi::LOG_INFO),
            Level::Debug => (LogLevel::Debug, abi::LOG_DEBUG),
            Level::Trace => (LogLevel::Trace, abi::LOG_DEBUG),
        };
        let wanted = ENGINES.iter().rposition(|engines| engines.load(Relaxed) > 0);
        if needed as usize <= wanted.unwrap_or(*level as usize) {
            let message = record.args().to_string();
            IS_IN_CALLBACK.set(true);
            // SAFETY: the contract.
            unsafe { callback(data.get(), code, c_string(&message).as_ptr()) };
            IS_IN_CALLBACK.set(false);
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("opweave")
    }

    fn flush(&self) {}
}
