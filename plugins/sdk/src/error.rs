//! The error that an operator returns.

use std::{fmt, io};

use opweave_abi as abi;

/// The result of an operator's callback.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum ErrorKind {
    /// The input, an attribute or an option is wrong; trying again will not help.
    InvalidInput = abi::ERROR_INVALID_INPUT,
    /// The request is valid, but not implemented.
    Unsupported = abi::ERROR_UNSUPPORTED,
    /// Something that the work needs, such as a server or a file, cannot be had.
    Unavailable = abi::ERROR_UNAVAILABLE,
    /// Time ran out.
    Deadline = abi::ERROR_DEADLINE,
    /// The work was cancelled.
    Cancelled = abi::ERROR_CANCELLED,
    /// There is too much work at the moment.
    Overloaded = abi::ERROR_OVERLOADED,
    /// Memory ran out.
    OutOfMemory = abi::ERROR_OUT_OF_MEMORY,
    /// A device failed.
    Device = abi::ERROR_DEVICE,
    /// Code panicked.
    Panic = abi::ERROR_PANIC,
    /// Code broke a rule of the interface.
    Misuse = abi::ERROR_MISUSE,
    /// The worker process of an isolated plugin crashed, exited or was killed.
    Crashed = abi::ERROR_CRASHED,
}

impl ErrorKind {
    pub(crate) fn from_code(code: i32) -> Self {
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

/// A kind can be the `source` of another error, which `?` then converts to that kind.
impl std::error::Error for ErrorKind {}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a failure of kind {self:?}")
    }
}

/// A kind and a message. The engine adds the node, the operator and the plugin.
///
/// `?` converts any standard error: I/O errors become [`ErrorKind::Unavailable`] or
/// [`ErrorKind::Deadline`], the engine's own keep their kind, and all others become [`ErrorKind::InvalidInput`].
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Makes an error of any kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Says that an input or attribute is wrong.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Says that a valid request is not implemented.
    pub fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn misuse(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Misuse, message)
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error + 'static> From<E> for Error {
    fn from(error: E) -> Self {
        let error: &(dyn std::error::Error + 'static) = &error;
        let kind = match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::TimedOut) => ErrorKind::Deadline,
            Some(_) => ErrorKind::Unavailable,
            None => *error
                .source()
                .and_then(|kind| kind.downcast_ref())
                .unwrap_or(&ErrorKind::InvalidInput),
        };
        Self::new(kind, error)
    }
}

/// Returns an invalid-input error with a formatted message unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format_args!($($message)+)));
        }
    };
}
