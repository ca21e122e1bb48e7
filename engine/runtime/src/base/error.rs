//! The engine's error.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use opweave_scheduler::ErrorKind;
use serde::{Deserialize, Serialize};

/// The result of anything that the engine does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

const LATE: &str = "the run's deadline passed";
const STATES_DISAGREE: &str = "an earlier run was stopped between two nodes with ordered state, so \
                               their states disagree; clone the predictor to start them anew";
const STATE_LOST: &str = "its ordered state was lost when the plugin's worker process ended; clone \
                          the predictor to start it anew";

/// A root cause: its kind, the original message and, if it arose in a node, which one.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    /// The same, as an in-process operator that passes this error on knows it.
    plugin_kind: opweave_plugin::ErrorKind,
    message: String,
    origin: Option<Origin>,
    /// Where in a data set the tensors that caused it were read.
    data: Option<String>,
    /// Whether it only says that a source has no more data.
    is_end_of_data: bool,
    cause: Option<Arc<dyn Any + Send + Sync>>,
}

/// The node in which an error arose.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Origin {
    pub(crate) node: String,
    pub(crate) operator: String,
    pub(crate) plugin: Option<String>,
}

impl Error {
    /// An error of your own, for a [reader](crate::Reader)'s source or stage to return.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            plugin_kind: opweave_plugin::__private::error_kind(kind as i32),
            message: message.to_string(),
            origin: None,
            data: None,
            is_end_of_data: false,
            cause: None,
        }))
    }

    pub(crate) fn late() -> Self {
        Self::new(ErrorKind::Deadline, LATE)
    }

    /// Whether it is the engine's own word that a deadline passed, and not an operator's.
    pub(crate) fn is_late(&self) -> bool {
        self.kind() == ErrorKind::Deadline && self.message() == LATE
    }

    pub(crate) fn states_disagree() -> Self {
        Self::misuse(STATES_DISAGREE)
    }

    pub(crate) fn state_lost() -> Self {
        Self::new(ErrorKind::Crashed, STATE_LOST)
    }

    /// Whether it says that the predictor's ordered state is of no further use.
    pub(crate) fn has_lost_state(&self) -> bool {
        let said = (self.kind(), self.message());
        matches!(said, (ErrorKind::Misuse, STATES_DISAGREE) | (ErrorKind::Crashed, STATE_LOST))
    }

    /// For a call that has taken longer than `CUSTOM_OP_TIMEOUT_MS`.
    pub(crate) fn timed_out(timeout: Duration) -> Self {
        let why = format!("it ran past CUSTOM_OP_TIMEOUT_MS ({} ms)", timeout.as_millis());
        Self::new(ErrorKind::Deadline, why)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the run was cancelled")
    }

    pub(crate) fn end_of_data() -> Self {
        let mut error = Self::new(ErrorKind::Unavailable, "the source has no more data");
        error.0.is_end_of_data = true;
        error
    }

    pub(crate) fn is_end_of_data(&self) -> bool {
        self.0.is_end_of_data
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn misuse(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Misuse, message)
    }

    /// Puts where it happened, such as a file's name, in front of the message.
    #[cold]
    pub(crate) fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Puts what the user can do after the message.
    #[cfg(feature = "tensor-files")]
    pub(crate) fn with_advice(mut self, advice: &str) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// Names the node, unless the error already has one.
    #[cold]
    pub(crate) fn arising_in(mut self, origin: impl FnOnce() -> Origin) -> Self {
        self.0.origin.get_or_insert_with(origin);
        self
    }

    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.0.origin.as_ref()
    }

    /// Adds the exception of an operator in another language. Only a `String` leaves a worker.
    #[doc(hidden)]
    pub fn caused_by(mut self, cause: impl Any + Send + Sync) -> Self {
        self.0.cause = Some(Arc::new(cause));
        self
    }

    #[doc(hidden)]
    pub fn exception(&self) -> Option<&(dyn Any + Send + Sync)> {
        self.0.cause.as_deref()
    }

    /// Names the records that caused it.
    #[cold]
    pub(crate) fn for_data(mut self, place: impl fmt::Display) -> Self {
        self.0.data = Some(place.to_string());
        self
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, without the node and the records.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The name of the node in which it arose.
    pub fn node(&self) -> Option<&str> {
        Some(&self.0.origin.as_ref()?.node)
    }

    /// That node's operator, such as `MatMul` or `probe.Fail`.
    pub fn operator(&self) -> Option<&str> {
        Some(&self.0.origin.as_ref()?.operator)
    }

    /// That operator's plugin, unless it is built in.
    pub fn plugin(&self) -> Option<&str> {
        self.0.origin.as_ref()?.plugin.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(data) = &self.0.data {
            write!(f, "{data}: ")?;
        }
        if let Some(Origin { node, operator, plugin }) = &self.0.origin {
            let plugin = plugin.as_ref().map(|name| format!(", from plugin `{name}`"));
            write!(f, "node `{node}` ({operator}{}): ", plugin.unwrap_or_default())?;
        }
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.plugin_kind)
    }
}

impl From<Error> for opweave_scheduler::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<opweave_scheduler::Error> for Error {
    fn from(error: opweave_scheduler::Error) -> Self {
        let original = error.original();
        original.downcast_ref().cloned().unwrap_or_else(|| Self::new(error.kind(), original))
    }
}

/// Returns an invalid-input error with a formatted message unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::Error::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Lists names for a message: `` `a`, `b` ``, or `none`.
pub(crate) fn list<T: fmt::Display>(names: impl IntoIterator<Item = T>) -> String {
    const MOST: usize = 30;
    let mut names = names.into_iter();
    let mut shown: Vec<_> = names.by_ref().take(MOST).map(|name| format!("`{name}`")).collect();
    match names.count() {
        0 if shown.is_empty() => return "none".into(),
        0 => {}
        more => shown.push(format!("and {more} more")),
    }
    shown.join(", ")
}
