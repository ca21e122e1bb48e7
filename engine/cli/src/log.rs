//! Prints the engine's log to standard error.

use std::fmt;
use std::io::{self, Write as _};
use std::sync::{Mutex, PoisonError, RwLock};

use log::{Level, LevelFilter, Log, Metadata, Record};
use opweave::{Config, LogLevel};

use crate::progress;
use crate::summary::printable;

/// `None` until the settings have been read.
static LEVEL: RwLock<Option<LogLevel>> = RwLock::new(None);

fn shown_level() -> Option<LogLevel> {
    *LEVEL.read().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the one before.
fn set_level(level: Option<LogLevel>) -> Option<LogLevel> {
    std::mem::replace(&mut LEVEL.write().unwrap_or_else(PoisonError::into_inner), level)
}

pub(crate) fn at_level<T>(level: LogLevel, work: impl FnOnce() -> T) -> T {
    let (before, result) = (set_level(Some(level)), work());
    set_level(before);
    result
}

/// Prints one line, whether or not anyone still listens.
pub(crate) fn line(text: fmt::Arguments<'_>) {
    let lines: Vec<_> = text.to_string().lines().map(printable).collect();
    progress::make_way(|| _ = writeln!(io::stderr(), "{}", lines.join("\n")));
}

/// Whether the user wants to hear of progress, downloads and times.
pub(crate) fn shows_notices() -> bool {
    shown_level() >= Some(LogLevel::Warn)
}

/// Starts the log at the level that `read` finds. What `read` logs itself is held back until then.
pub(crate) fn while_reading(
    read: impl FnOnce() -> opweave::Result<Config>,
) -> opweave::Result<Config> {
    static PRINTER: Printer = Printer { held: Mutex::new(Vec::new()) };
    let printer = &PRINTER;
    _ = log::set_logger(printer);
    log::set_max_level(LevelFilter::Trace);
    let config = read();
    set_level(Some(config.as_ref().map_or(LogLevel::Warn, |config| config.log)));
    let held = std::mem::take(&mut *printer.held.lock().unwrap_or_else(PoisonError::into_inner));
    held.into_iter().for_each(|(level, message)| printer.print(level, message));
    config
}

struct Printer {
    held: Mutex<Vec<(Level, String)>>,
}

fn describe(level: Level) -> (LogLevel, &'static str) {
    match level {
        Level::Error => (LogLevel::Error, "error"),
        Level::Warn => (LogLevel::Warn, "warning"),
        Level::Info => (LogLevel::Info, "info"),
        Level::Debug => (LogLevel::Debug, "debug"),
        Level::Trace => (LogLevel::Trace, "trace"),
    }
}

impl Printer {
    fn print(&self, level: Level, message: String) {
        let (needed, label) = describe(level);
        match shown_level() {
            Some(shown) if needed <= shown => line(format_args!("{label}: {message}")),
            Some(_) => {}
            None => self.held.lock().unwrap_or_else(PoisonError::into_inner).push((level, message)),
        }
    }
}

impl Log for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Other libraries' records can quote a request, with its token.
        metadata.target().starts_with("opweave")
            && (is_notice(metadata)
                || shown_level().is_none_or(|shown| describe(metadata.level()).0 <= shown))
    }

    fn log(&self, record: &Record<'_>) {
        if is_notice(record.metadata()) && shows_notices() {
            line(*record.args());
        } else if self.enabled(record.metadata()) {
            self.print(record.level(), record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// Whether it deserves a line at the default level, as a download or a server's reload does.
fn is_notice(metadata: &Metadata<'_>) -> bool {
    ["opweave::hub", "opweave::notice"].contains(&metadata.target())
        && metadata.level() == Level::Info
}
