//! One operator calling another.
//!
//! A caller that may block pushes the call into its body's child scope, so several overlap, and
//! waiting for one needs no free thread. A caller that never blocks runs the call at once. A caller in
//! a worker process has the host do either.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use opweave_abi as abi;
use opweave_scheduler::{Context, Var};

use super::frame::{CallTensor, Caller, Frame, Inputs, Outputs, derive_seed};
use super::kernel::Kernel;
use super::node::NodeSpec;
use super::remote::overwrite;
use super::{Remote, States, raw, serve};
use crate::base::{Error, Result, ensure};
use crate::graph::Attr;
use crate::operator::attrs;
use crate::tensor::{DType, Tensor};

/// How many calls that never block may be inline in one another.
const MAX_INLINE_DEPTH: usize = 256;

/// A call that has been started.
pub(super) enum Ticket {
    Ended(Result<Outputs>),
    Pushed(Var<Outputs>),
    /// With the host's ticket, and the tensors that were given for its outputs.
    Remote(Arc<dyn Remote>, u64, Vec<Option<Tensor>>),
}

impl Ticket {
    pub(super) fn wait(self) -> Result<Outputs> {
        match self {
            Self::Ended(result) => result,
            Self::Pushed(outputs) => Ok(outputs.get().wait()?),
            Self::Remote(remote, ticket, given) => {
                let mut outputs = remote.wait(ticket)?;
                for (output, given) in outputs.iter_mut().zip(given) {
                    if let Some(given) = given {
                        // SAFETY: by the ABI only the nested call uses a given tensor.
                        unsafe { overwrite(&given, output)? };
                        *output = given;
                    }
                }
                Ok(outputs)
            }
        }
    }
}

/// What an operator asks of another.
pub(crate) struct Request {
    pub(crate) domain: String,
    pub(crate) name: String,
    pub(crate) opset: Option<i64>,
    pub(crate) attrs: BTreeMap<String, Attr>,
    pub(crate) inputs: Inputs,
    /// `None` asks for those that are not optional.
    pub(crate) num_outputs: Option<usize>,
    /// The tensors to write outputs into, which nothing else uses meanwhile. It may be empty.
    pub(crate) given: Vec<Option<Tensor>>,
}

impl Request {
    /// This and `prepare` are kept out of line, so that their locals are not on the stack at each
    /// level of nesting.
    ///
    /// # Safety
    /// `request` must be as the ABI says.
    #[inline(never)]
    unsafe fn read(frame: &Frame<'_>, request: *const abi::Request) -> Result<Box<Self>> {
        // SAFETY: the caller's promise covers every pointer in the request.
        let (request, domain, name, attrs, inputs, given) = unsafe {
            let request = raw::sized(request)?;
            let named = attrs::named_from_abi(abi::slice(request.attrs, request.num_attrs))?;
            let inputs = abi::slice(request.inputs, request.num_inputs);
            let given = abi::slice(request.outputs, request.num_outputs);
            (request, raw::text(request.domain), raw::text(request.name), named, inputs, given)
        };
        let state = frame.state.lock();
        let held = |&value| (value != 0).then(|| state.value(value).cloned()).transpose();
        let inputs = inputs.iter().map(|value| held(value)?.map(CallTensor::seal).transpose());
        let inputs = inputs.collect::<Result<Inputs>>()?;
        let given = given.iter().map(|value| held(value)?.map(writable).transpose());
        let given = given.collect::<Result<_>>()?;
        let (opset, num_outputs) =
            (Some(request.opset).filter(|&opset| opset != 0), Some(request.num_outputs as usize));
        Ok(Box::new(Self { domain, name, opset, attrs, inputs, num_outputs, given }))
    }
}

/// A request, checked and with its kernel created.
struct Nested {
    kernel: Arc<Kernel>,
    states: Option<Arc<States>>,
    inputs: Inputs,
    given: Vec<Option<Tensor>>,
}

impl Nested {
    #[inline(never)]
    fn prepare(frame: &Frame<'_>, request: Box<Request>) -> Result<Box<Self>> {
        let Request { domain, name, opset, attrs: named, inputs, num_outputs, given } = *request;
        let found = frame.predictor.find(&domain, &name, opset);
        let (operator, opset) =
            found.map_err(|error| error.context("it calls an unknown operator"))?;
        let name = frame.kernel.name.clone();
        let num_outputs = num_outputs.unwrap_or_else(|| operator.info.usual_outputs());
        let mut spec = NodeSpec { name, operator, opset, attrs: vec![], num_outputs };
        let mut bind = || {
            spec.attrs = attrs::resolve(&spec.operator.info, &named)?;
            spec.operator.check_arity(&inputs, num_outputs)?;
            let mutates = spec.operator.info.inputs.iter().any(|port| port.has(abi::PORT_MUTATED));
            ensure!(!mutates, "an operator that mutates an input cannot be called from another");
            Ok(())
        };
        bind().map_err(|error| spec.blame(error))?;
        let (kernel, states) = frame.predictor.callee(spec, &inputs)?;
        Ok(Box::new(Self { kernel, states, inputs, given }))
    }

    fn run_inline(
        self,
        frame: &Frame<'_>,
        context: Option<&Context<'_>>,
        seed: u64,
    ) -> Result<Ticket> {
        let operator = &self.kernel.operator;
        if !operator.info.never_blocks || operator.finishes_later {
            let why = format!("it promised never to block, so it cannot call {}", operator.info);
            return Err(Error::misuse(why));
        }
        if frame.inline_depth >= MAX_INLINE_DEPTH {
            return Err(Error::unsupported(format!(
                "calls are nested more than {MAX_INLINE_DEPTH} deep"
            )));
        }
        let (states, inline_depth) = (self.states.as_ref(), frame.inline_depth + 1);
        let caller = Caller::new(&frame.predictor, frame.run, context);
        let caller = Caller {
            states,
            seed,
            stream: frame.stream,
            inline_depth,
            given: &self.given,
            stopper: frame.stopper.as_ref(),
            ..caller
        };
        Ok(Ticket::Ended(self.kernel.call(self.inputs, caller)))
    }

    fn push(
        self: Box<Self>,
        frame: &Frame<'_>,
        context: &Context<'_>,
        seed: u64,
    ) -> Result<Ticket> {
        let (predictor, run) = (Arc::clone(&frame.predictor), frame.run);
        let result = context.scope().var(Outputs::new());
        let op =
            context.scope().op(self.kernel.name.clone(), result.write()).priority(run.priority);
        let op = if self.kernel.may_block() { op.blocking_in(self.kernel.group) } else { op };
        let (stream, stopper) = (frame.stream, frame.stopper.clone());
        op.push_owned(move |context, mut result| {
            let token = context.finish_later();
            let caller = Caller::new(&predictor, run, Some(context));
            let (states, stopper) = (self.states.as_ref(), stopper.as_ref());
            let caller = Caller { states, seed, stream, given: &self.given, stopper, ..caller };
            self.kernel.call_then(self.inputs, caller, move |outputs| {
                token.finish(outputs.map(|outputs| *result = outputs).map_err(Into::into));
            });
            Ok(())
        })?;
        Ok(Ticket::Pushed(result))
    }
}

fn writable(held: CallTensor) -> Result<Tensor> {
    let is_writable = held.room.is_some() && held.tensor.dtype() != DType::String;
    ensure!(is_writable, "an output can be written only into a new value that holds no strings");
    Ok(held.tensor)
}

pub(super) unsafe extern "C" fn call_start(
    call: *mut abi::Call,
    request: *const abi::Request,
    ticket: *mut u64,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    let (frame, ticket) = unsafe { (Frame::of(call), &mut *ticket) };
    frame.serve_nested(|| {
        frame.context()?;
        frame.leave_recordings()?;
        // SAFETY: the ABI.
        *ticket = frame.start_nested(unsafe { Request::read(frame, request)? })?;
        Ok(())
    })
}

pub(super) unsafe extern "C" fn call_wait(
    call: *mut abi::Call,
    ticket: u64,
    outputs: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    let frame = unsafe { Frame::of(call) };
    frame.serve_nested(|| {
        for (position, tensor) in frame.wait_for_nested(ticket)?.into_iter().enumerate() {
            let value = frame.state.lock().add_value(CallTensor { tensor, room: None });
            // SAFETY: by the ABI there is room for as many outputs as the request asked for.
            unsafe { outputs.add(position).write(value) };
        }
        Ok(())
    })
}

impl Frame<'_> {
    /// Returns the call's ticket.
    pub(crate) fn start_nested(&self, request: Box<Request>) -> Result<u64> {
        let context = self.context()?;
        if let Some(remote) = &self.remote {
            let ticket = remote.start(&request)?;
            self.calls_started.fetch_add(1, Relaxed);
            let started = Ticket::Remote(remote.clone(), ticket, request.given);
            self.state.lock().tickets.insert(ticket, started);
            return Ok(ticket);
        }
        let nested = Nested::prepare(self, request)?;
        let ticket = self.calls_started.fetch_add(1, Relaxed) + 1;
        let seed = derive_seed(self.seed, ticket);
        if nested.kernel.operator.finishes_later {
            self.make_room_for(ticket);
        }
        let started = match context.filter(|_| !self.kernel.operator.info.never_blocks) {
            Some(context) => nested.push(self, context, seed)?,
            None => nested.run_inline(self, context, seed)?,
        };
        self.state.lock().tickets.insert(ticket, started);
        Ok(ticket)
    }

    pub(crate) fn wait_for_nested(&self, ticket: u64) -> Result<Outputs> {
        self.context()?;
        let mut state = self.state.lock();
        let started = state.tickets.remove(&ticket);
        if let Ok(at) = state.deferrable.binary_search(&ticket) {
            state.deferrable.remove(at);
        }
        drop(state);
        started.ok_or_else(|| Error::misuse(format_args!("ticket {ticket} is not open")))?.wait()
    }

    /// Keeps this call's pending calls that finish later within `OPWEAVE_MAX_PENDING`, by waiting for
    /// the oldest. They hold no thread, so no pool bounds them.
    fn make_room_for(&self, ticket: u64) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.deferrable.push_back(ticket);
        let limit = self.predictor.resources.max_pending;
        if state.deferrable.len() <= limit {
            return;
        }
        let oldest = state.deferrable.pop_front();
        if let Some((oldest, started)) = oldest.and_then(|it| state.tickets.remove_entry(&it)) {
            drop(guard);
            let ended = Ticket::Ended(started.wait());
            self.state.lock().tickets.insert(oldest, ended);
        }
    }

    fn serve_nested(&self, service: impl FnOnce() -> Result<()>) -> *mut abi::Status {
        serve(|| {
            service().inspect_err(|error| self.state.lock().nested_failure = Some(error.clone()))
        })
    }
}
