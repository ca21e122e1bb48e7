//! One operator calling another.
//!
//! A caller that may block pushes the call into its body's child scope, so several overlap, and
//! waiting for one needs no free thread. A caller that never blocks runs the call at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use opweave_abi as abi;
use opweave_scheduler::{Context, Var};

use super::frame::{CallTensor, Caller, Frame, Inputs, Outputs, derive_seed};
use super::kernel::Kernel;
use super::node::NodeSpec;
use super::{States, raw, serve};
use crate::base::{Error, Result, ensure};
use crate::operator::attrs;
use crate::tensor::{DType, Tensor};

/// How many calls that never block may be inline in one another.
const MAX_INLINE_DEPTH: usize = 256;

/// A call that has been started.
pub(super) enum Ticket {
    Ended(Result<Outputs>),
    Pushed(Var<Outputs>),
}

impl Ticket {
    pub(super) fn wait(self) -> Result<Outputs> {
        match self {
            Self::Ended(result) => result,
            Self::Pushed(outputs) => Ok(outputs.get().wait()?),
        }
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
    /// Kept out of line, so that its locals are not on the stack at each level of nesting.
    ///
    /// # Safety
    /// `request` must be as the ABI says.
    #[inline(never)]
    unsafe fn prepare(frame: &Frame<'_>, request: *const abi::Request) -> Result<Box<Self>> {
        // SAFETY: the caller's promise covers every pointer in the request.
        let (request, domain, name, named, inputs, given) = unsafe {
            let request = raw::sized(request)?;
            let named = attrs::named_from_abi(abi::slice(request.attrs, request.num_attrs))?;
            let inputs = abi::slice(request.inputs, request.num_inputs);
            let given = abi::slice(request.outputs, request.num_outputs);
            (request, raw::text(request.domain), raw::text(request.name), named, inputs, given)
        };
        let found =
            frame.predictor.find(&domain, &name, Some(request.opset).filter(|&opset| opset != 0));
        let (operator, opset) =
            found.map_err(|error| error.context("it calls an unknown operator"))?;

        let state = frame.state.lock();
        let held = |&value| (value != 0).then(|| state.value(value).cloned()).transpose();
        let inputs = inputs.iter().map(|value| held(value)?.map(CallTensor::seal).transpose());
        let inputs = inputs.collect::<Result<Inputs>>()?;
        let given = given.iter().map(|value| held(value)?.map(writable).transpose());
        let given = given.collect::<Result<_>>()?;
        drop(state);

        let (name, num_outputs) = (frame.kernel.name.clone(), request.num_outputs as usize);
        let mut spec = NodeSpec { name, operator, opset, attrs: vec![], num_outputs };
        let mut bind = || {
            spec.attrs = attrs::resolve(&spec.operator.info.attrs, &named)?;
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
        let op = if self.kernel.operator.info.never_blocks { op } else { op.blocking() };
        let stream = frame.stream;
        op.push_owned(move |context, mut result| {
            let token = context.finish_later();
            let caller = Caller::new(&predictor, run, Some(context));
            let caller =
                Caller { states: self.states.as_ref(), seed, stream, given: &self.given, ..caller };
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
        let context = frame.context()?;
        // SAFETY: the ABI.
        let nested = unsafe { Nested::prepare(frame, request)? };
        *ticket = frame.calls_started.fetch_add(1, Relaxed) + 1;
        let seed = derive_seed(frame.seed, *ticket);
        if nested.kernel.operator.finishes_later {
            frame.make_room_for(*ticket);
        }
        let started = match context.filter(|_| !frame.kernel.operator.info.never_blocks) {
            Some(context) => nested.push(frame, context, seed)?,
            None => nested.run_inline(frame, context, seed)?,
        };
        frame.state.lock().tickets.insert(*ticket, started);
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
        frame.context()?;
        let mut state = frame.state.lock();
        let started = state.tickets.remove(&ticket);
        if let Ok(at) = state.deferrable.binary_search(&ticket) {
            state.deferrable.remove(at);
        }
        drop(state);
        let started =
            started.ok_or_else(|| Error::misuse(format_args!("ticket {ticket} is not open")))?;
        for (position, tensor) in started.wait()?.into_iter().enumerate() {
            let value = frame.state.lock().add_value(CallTensor { tensor, room: None });
            // SAFETY: by the ABI there is room for as many outputs as the request asked for.
            unsafe { outputs.add(position).write(value) };
        }
        Ok(())
    })
}

impl Frame<'_> {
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
