//! The messages between a host and its worker. No type is recursive, so none can be nested deeply.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::description::Description;
use super::pack::{PackedAttr, PackedKnown, Value};
use crate::base::{Error, ErrorKind, Origin, Result};
use crate::operator::format::Format;
use crate::operator::options::Options;

/// A worker's first message. Raise the last number when another message changes.
pub(super) const GREETING: &str = concat!("opweave ", env!("CARGO_PKG_VERSION"), ", protocol 2");
/// The most bytes of a message, without the elements of its tensors.
const LONGEST: usize = 64 << 20;

/// From the host, over the socket.
#[derive(Deserialize, Serialize)]
pub(super) enum Order {
    Load(Setup),
    /// It comes with the lane's file.
    OpenLane,
    /// It may be repeated, and may name a call that is not there.
    Cancel(u64),
    Stop,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Setup {
    pub(super) format: Format,
    pub(super) path: Vec<u8>,
    /// The file to read in its place, if that may have changed.
    pub(super) copy: Option<Vec<u8>>,
    /// A script's content.
    pub(super) source: Vec<u8>,
    pub(super) options: Options,
    pub(super) cpu_threads: usize,
    pub(super) tensor_memory: usize,
    pub(super) idle_timeout: Duration,
}

/// From the worker, over the socket.
#[derive(Deserialize, Serialize)]
pub(super) enum Report {
    Loaded(Outcome<Description>),
    Log(u32, String),
    /// The end of a call that may finish later.
    Finished(u64, Outcome<Vec<Value>>),
}

/// From the host, in a lane.
#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    Infer(Node),
    /// With the kernel's number, and the budgets of parallel-for and of math libraries.
    Create(Node, u64, [usize; 2]),
    Run(Run),
    /// A kernel or an ordered state.
    Free(u64),
    /// The answers to [`Reply::Start`] and [`Reply::Wait`]. Other requests may come first, for the
    /// nested call itself.
    Started(Outcome<u64>),
    Ended(Outcome<Vec<Value>>),
}

/// From the worker, in a lane.
#[derive(Deserialize, Serialize)]
pub(super) enum Reply {
    Inferred(Vec<PackedKnown>),
    /// With a call's outputs, and then the inputs that it mutated.
    Done(Vec<Value>),
    Failed(Failure),
    /// The kernel has not been created in this process.
    NoKernel,
    /// The call's result comes as a [`Report`].
    Returned,
    Start(Nested),
    Wait(u64),
}

#[derive(Deserialize, Serialize)]
pub(super) struct Node {
    /// The operator's full name, and its first opset.
    pub(super) operator: (String, i64),
    pub(super) name: String,
    pub(super) opset: i64,
    pub(super) attrs: Vec<Option<PackedAttr>>,
    pub(super) inputs: Vec<Option<PackedKnown>>,
    pub(super) num_outputs: usize,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Run {
    pub(super) id: u64,
    pub(super) kernel: u64,
    pub(super) ordered_state: Option<u64>,
    pub(super) inputs: Vec<Input>,
    pub(super) seed: u64,
    pub(super) run_seed: u64,
    pub(super) time_left: Option<Duration>,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Input {
    Omitted,
    /// The one that the kernel was created with.
    Constant,
    Given(Value),
}

#[derive(Deserialize, Serialize)]
pub(super) struct Nested {
    pub(super) domain: String,
    pub(super) name: String,
    pub(super) opset: Option<i64>,
    pub(super) attrs: Vec<(String, PackedAttr)>,
    pub(super) inputs: Vec<Option<Value>>,
    pub(super) num_outputs: Option<usize>,
    /// Without their elements.
    pub(super) given: Vec<Option<Value>>,
}

pub(super) type Outcome<T> = Result<T, Failure>;

#[derive(Deserialize, Serialize)]
pub(super) enum Failure {
    EndOfData,
    /// With its cause, if that is text.
    Error(i32, String, Option<Origin>, Option<String>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.is_end_of_data() {
            true => Self::EndOfData,
            false => {
                let cause = error.exception().and_then(|cause| cause.downcast_ref()).cloned();
                Self::Error(
                    error.kind() as i32,
                    error.message().into(),
                    error.origin().cloned(),
                    cause,
                )
            }
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let Failure::Error(kind, message, origin, cause) = failure else {
            return Self::end_of_data();
        };
        let error = Self::new(ErrorKind::from_code(kind), message);
        let error = cause.into_iter().fold(error, Self::caused_by);
        origin.into_iter().fold(error, |error, origin| error.arising_in(|| origin))
    }
}

pub(super) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = postcard::to_extend(message, Vec::with_capacity(128)).map_err(Error::misuse)?;
    check_length(bytes.len()).map(|()| bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| garbled())
}

pub(super) fn check_length(bytes: usize) -> Result<()> {
    let too_long = || {
        Error::unsupported(format_args!(
            "a message between the engine and a worker takes {bytes} bytes beside its tensors' \
             elements, and the limit is {LONGEST}"
        ))
    };
    (bytes <= LONGEST).then_some(()).ok_or_else(too_long)
}

/// For what no working worker would send.
pub(super) fn garbled() -> Error {
    Error::new(
        ErrorKind::Crashed,
        "the plugin's worker process was killed, since it corrupted the memory that it shares",
    )
}
