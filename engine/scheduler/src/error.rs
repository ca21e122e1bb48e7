//! The error of an operation or a wait.

use std::any::Any;
use std::error::Error as StdError;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, mem};

use crate::Name;

/// The result of a body, a push or a wait.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error. The numbers are those of the C interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input, a file or a setting is wrong; trying again will not help.
    InvalidInput = 1,
    /// The request is valid, but not implemented.
    Unsupported = 2,
    /// Something that the work needs, such as a server or a file, cannot be had.
    Unavailable = 3,
    /// Time ran out.
    Deadline = 4,
    /// The work was cancelled.
    Cancelled = 5,
    /// There is too much work at the moment.
    Overloaded = 6,
    /// Memory ran out.
    OutOfMemory = 7,
    /// A device failed.
    Device = 8,
    /// Code panicked.
    Panic = 9,
    /// Code broke a rule of the interface.
    Misuse = 10,
    /// The worker process of an isolated plugin crashed, exited or was killed.
    Crashed = 11,
}

impl ErrorKind {
    /// The kind with this number. An unknown one is taken for a bug, and so for a panic.
    #[doc(hidden)]
    pub fn from_code(code: i32) -> Self {
        use ErrorKind::*;
        let known = [
            InvalidInput,
            Unsupported,
            Unavailable,
            Deadline,
            Cancelled,
            Overloaded,
            OutOfMemory,
            Device,
            Misuse,
            Crashed,
        ];
        known.into_iter().find(|&kind| kind as i32 == code).unwrap_or(Panic)
    }
}

/// A root cause: its kind, the original error, and the operation that it came from.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    original: Arc<dyn StdError + Send + Sync>,
    operation: Option<Name>,
    /// For a scope's wait: the further root causes, and how many operations did not succeed.
    others: Vec<Error>,
    failed: u64,
}

impl Error {
    /// Makes an error from a message or from any other error.
    #[cold]
    pub fn new(kind: ErrorKind, original: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let original = original.into().into();
        Self(Box::new(Details { kind, original, operation: None, others: vec![], failed: 1 }))
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the operation in which it first arose.
    pub fn operation(&self) -> Option<&str> {
        self.0.operation.as_ref().map(Name::as_str)
    }

    /// What was passed to [`Error::new`].
    pub fn original(&self) -> &(dyn StdError + Send + Sync + 'static) {
        &*self.0.original
    }

    /// This root cause and, if it comes from waiting for a scope, the others: at most 100, in
    /// push order.
    pub fn causes(&self) -> impl Iterator<Item = &Error> {
        [self].into_iter().chain(&self.0.others)
    }

    /// If it comes from waiting for a scope, how many operations failed or were skipped; else 1.
    pub fn failed_operations(&self) -> u64 {
        self.0.failed
    }

    pub(crate) fn misuse(message: &str) -> Self {
        Self::new(ErrorKind::Misuse, message)
    }

    /// Names the operation, unless the error already has a deeper one.
    pub(crate) fn arising_in(mut self, operation: &Name) -> Self {
        self.0.operation.get_or_insert_with(|| operation.clone());
        self
    }

    pub(crate) fn with_others(mut self, others: Vec<Error>, failed: u64) -> Self {
        (self.0.others, self.0.failed) = (others, failed);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, cause) in self.causes().enumerate() {
            f.write_str(if index == 0 { "" } else { "; " })?;
            if let Some(operation) = cause.operation() {
                write!(f, "operation `{operation}`: ")?;
            }
            write!(f, "{}", cause.original())?;
        }
        match self.0.failed {
            0 | 1 => Ok(()),
            failed => write!(f, " ({failed} operations failed or were skipped)"),
        }
    }
}

impl StdError for Error {}

/// Runs somebody else's code, and returns its panic as an error.
#[inline]
pub(crate) fn catch<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|payload| Err(from_panic(payload)))
}

#[cold]
fn from_panic(payload: Box<dyn Any + Send>) -> Error {
    let message = payload.downcast_ref::<&str>().copied();
    let message = message.or(payload.downcast_ref::<String>().map(String::as_str));
    let message = format!("panicked: {}", message.unwrap_or("(no message)"));
    // The payload's destructor may panic too.
    mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
    Error::new(ErrorKind::Panic, message)
}

/// Runs somebody else's code that has nobody to report to, and logs its panic.
#[inline]
pub(crate) fn contain(what: &str, code: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(code)) {
        let error = from_panic(payload);
        let _ = panic::catch_unwind(AssertUnwindSafe(|| tracing::error!("{what} {error}")));
    }
}
