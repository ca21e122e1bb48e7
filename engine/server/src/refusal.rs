//! Why a request gets no result, in the terms of both protocols.

use std::fmt;

use hyper::StatusCode;
use opweave::{Error, ErrorKind};

/// A message may quote the request, which may be huge.
const MOST_CHARACTERS: usize = 2000;

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl fmt::Display) -> Self {
        let mut message = message.to_string();
        if let Some((end, _)) = message.char_indices().nth(MOST_CHARACTERS) {
            message = format!("{}…", &message[..end]);
        }
        Self { status, message }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn too_large(what: impl fmt::Display, most: usize) -> Self {
        let message = format!("{what} is over the limit of {most} bytes, which --max-body sets");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    /// Puts what it concerns in front of the message.
    pub(crate) fn context(self, place: impl fmt::Display) -> Self {
        Self::new(self.status, format_args!("{place}: {}", self.message))
    }

    pub(crate) fn grpc_code(&self) -> u16 {
        match self.status.as_u16() {
            400 => 3,
            401 => 16,
            403 => 7,
            404 => 5,
            405 | 415 | 501 => 12,
            408 | 504 => 4,
            413 | 429 => 8,
            503 => 14,
            _ => 13,
        }
    }
}

pub(crate) fn status(error: &Error) -> StatusCode {
    use ErrorKind::*;
    match error.kind() {
        InvalidInput | Unsupported => StatusCode::BAD_REQUEST,
        // That status promises that nothing has run.
        Overloaded if error.node().is_none() => StatusCode::TOO_MANY_REQUESTS,
        Deadline => StatusCode::GATEWAY_TIMEOUT,
        Overloaded | Unavailable | OutOfMemory | Device | Cancelled => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// Not for the error of a run, which may quote a plugin's option.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(status(&error), error)
    }
}

/// Returns a refusal of a bad request, with a formatted message, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::refusal::Refusal::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;
