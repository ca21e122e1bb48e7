//! A request for inference in either protocol, from its body to that of its response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::StatusCode;
use opweave::{Error, RunOptions, Tensor};
use tokio::task;

use crate::body::Charge;
use crate::deployment::Model;
use crate::refusal::{self, Refusal, Result, ensure};
use crate::service::Service;
use crate::values::{self, Header, MOST_AXES};

/// Larger requests and responses are converted on another thread, so that others need not wait.
const SMALL_BYTES: usize = 32 << 10;

/// What a client asks for.
#[derive(Default)]
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) inputs: Vec<(String, Tensor)>,
    /// Each one's name, and whether it is wanted in the raw layout.
    pub(crate) outputs: Vec<(String, bool)>,
    pub(crate) timeout: Option<Duration>,
}

/// What a request says of an input, before its elements are read.
pub(crate) struct Claim<'r> {
    pub(crate) name: &'r str,
    pub(crate) datatype: &'r str,
    pub(crate) shape: &'r [i64],
    pub(crate) encoded_bytes: usize,
}

impl Job {
    pub(crate) fn add_input(
        &mut self,
        (model, most): (&Model, usize),
        Claim { name, datatype, shape, encoded_bytes }: Claim<'_>,
        read: impl FnOnce(&Header) -> Result<Tensor>,
    ) -> Result<()> {
        let input = model.predictor().input(name)?;
        ensure!(self.inputs.iter().all(|it| it.0 != name), "input `{name}` is given twice");
        ensure!(shape.len() <= MOST_AXES, "input `{name}` has more than {MOST_AXES} axes");
        let header = Header::new(datatype, shape, [encoded_bytes, most]);
        let tensor = header.and_then(|header| read(&header));
        let tensor = tensor.map_err(|refusal| refusal.context(format_args!("input `{name}`")))?;
        if tensor.len().saturating_mul(input.dtype().size()) > most {
            return Err(Refusal::too_large(format_args!("input `{name}`, as {input},"), most));
        }
        self.inputs.push((name.into(), input.convert(tensor)?));
        Ok(())
    }

    pub(crate) fn add_output(&mut self, model: &Model, name: &str, is_raw: bool) -> Result<()> {
        let known = || model.predictor().outputs().iter().map(|it| &it.name);
        ensure!(
            known().any(|it| it == name),
            "the graph has no output `{name}`; it has {:?}",
            known().collect::<Vec<_>>()
        );
        ensure!(self.outputs.iter().all(|it| it.0 != name), "output `{name}` is asked for twice");
        self.outputs.push((name.into(), is_raw));
        Ok(())
    }

    /// A request that names no output gets all.
    pub(crate) fn complete(mut self, model: &Model, is_raw: bool) -> Self {
        if self.outputs.is_empty() {
            self.outputs
                .extend(model.predictor().outputs().iter().map(|it| (it.name.clone(), is_raw)));
        }
        self
    }

    /// Zero is none.
    pub(crate) fn limit_time(&mut self, timeout: Duration) {
        self.timeout =
            self.timeout.into_iter().chain(Some(timeout).filter(|it| !it.is_zero())).min();
    }
}

/// The refusal of a parameter of Triton's, which ignoring would give a wrong answer for.
pub(crate) fn unsupported(parameter: &str) -> Refusal {
    Refusal::invalid(format_args!("the parameter `{parameter}` is not supported"))
}

/// What a response holds.
pub(crate) struct Answer {
    pub(crate) model: Arc<Model>,
    pub(crate) id: String,
    /// With whether each is wanted in the raw layout. They have types that the protocol has.
    pub(crate) outputs: Vec<(String, bool, Tensor)>,
}

/// Runs quick work here, and other work on a thread that may block.
pub(crate) async fn convert<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes <= SMALL_BYTES {
        return work();
    }
    let converted = task::spawn_blocking(work).await;
    converted.map_err(|panic| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, panic))?
}

/// `decode` reads a body of so many bytes. `encode` gives a body, and whatever else the response needs.
pub(crate) async fn run<T: Send + 'static>(
    service: &Service,
    model: Arc<Model>,
    (bytes, mut charge): (usize, Charge),
    decode: impl FnOnce(&Model) -> Result<Job> + Send + 'static,
    encode: fn(Answer) -> Result<(Vec<u8>, T)>,
) -> Result<(Bytes, T)> {
    let (since, own) = (Instant::now(), model.clone());
    let mut tally = model.counters.begin();
    let answer = async {
        // The charge goes along, since the work goes on if the client leaves.
        let decode = move || {
            let job = decode(&own)?;
            charge.grow_to(job.inputs.iter().map(|it| values::size(&it.1)).sum())?;
            Ok((job, charge))
        };
        let (Job { id, inputs, outputs: wanted, timeout }, mut charge) =
            convert(bytes, decode).await?;
        let mut options = RunOptions::default();
        options.deadline =
            Some(since + timeout.unwrap_or(Duration::MAX).min(service.options.timeout));
        options.or_refuse = true;
        // The first run with an optional input plans the graph again.
        let optional = model.predictor().optional_inputs();
        let may_plan = optional.iter().any(|it| inputs.iter().any(|(name, _)| name == it.name()));
        let start = || model.batcher.run_async(inputs, &options);
        let run = if may_plan { task::block_in_place(start) } else { start() };
        let all = run.await.map_err(|it| blame(&model, &it))?;

        let bytes = wanted.iter().map(|(name, _)| values::size(&all[name])).sum();
        if bytes > service.budget.most {
            let why = format_args!(
                "the response is over the {} bytes that all may take, which a larger --max-body raises",
                service.budget.most
            );
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        let status = StatusCode::SERVICE_UNAVAILABLE;
        charge
            .grow_to(bytes)
            .map_err(|it| Refusal { status, ..it.context("the response has no room") })?;
        let model = model.clone();
        let encode = move || {
            let carry = |(name, is_raw): (String, _)| {
                values::carried(&all[&name]).map(|it| (name, is_raw, it))
            };
            let outputs = wanted.into_iter().map(carry);
            let (body, rest) =
                encode(Answer { model, id, outputs: outputs.collect::<Result<_>>()? })?;
            Ok((charge.cover(body), rest))
        };
        convert(bytes, encode).await
    };
    let answer = answer.await;
    tally.status =
        answer.as_ref().map_or_else(|refusal| refusal.status, |_| StatusCode::OK).as_u16();
    answer
}

fn blame(model: &Model, error: &Error) -> Refusal {
    let message = match error.node() {
        Some(_) => model.secrets.hide(&error.to_string()),
        None => error.to_string(),
    };
    let message = message.replace("clone the predictor", "send the server SIGHUP");
    let refusal = Refusal::new(refusal::status(error), message);
    // Debug's form keeps a client's text on one line.
    match refusal.status.as_u16() {
        500..504 => tracing::warn!("model {:?}: {:?}", model.name, refusal.message),
        _ => tracing::debug!("model {:?}: {:?}", model.name, refusal.message),
    }
    refusal
}
