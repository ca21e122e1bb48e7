//! One call of a kernel, and the calls that it makes in turn.
//!
//! Services may come from any thread, so all that changes is behind one lock, which is never held
//! while the plugin's code runs. A frame whose completion never comes is leaked, in case it does.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use opweave_abi as abi;

use super::kernel::{Kernel, Spec, port_at};
use super::loading::Registry;
use super::memory::{Memory, Tensor};
use super::services::to_result;
use crate::{DType, Error, ErrorKind, Result, ensure};

/// How long a completion may take without a deadline, and how long beyond one.
const PATIENCE: Duration = Duration::from_secs(10);
const GRACE: Duration = Duration::from_secs(1);
const MAX_DEPTH: usize = 256;

/// What a call passes on to those that it makes.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) registry: Registry,
    pub(super) deadline: Option<Instant>,
    /// How many runs its node has had before.
    pub(super) number: u64,
    pub(super) seed: u64,
    pub(super) depth: usize,
}

impl Run {
    pub(super) fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

/// What a call handle points at.
pub(super) struct Frame {
    pub(super) kernel: Arc<Kernel>,
    pub(super) run: Run,
    inputs: Vec<Option<Tensor>>,
    /// The tensors that a calling operator wants outputs written into.
    given: Vec<Option<Tensor>>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    outputs: BTreeMap<usize, Tensor>,
    /// Value `n` is at `n - 1`.
    pub(super) values: Vec<Option<Tensor>>,
    pub(super) scratch: Vec<Memory>,
    /// Ticket `n` is at `n`, until it is waited for.
    pub(super) tickets: Vec<Option<Result<Vec<Tensor>>>>,
    pub(super) listeners: Vec<Listener>,
    pub(super) at_end_of_data: bool,
    pub(super) is_deferred: bool,
    pub(super) completion: Option<Sender<Result<()>>>,
    /// The failure of a cancellation callback.
    failure: Option<Error>,
    /// The kernel's thread, until it returns.
    thread: Option<ThreadId>,
}

/// A cancellation callback and its context.
pub(super) struct Listener(pub(super) Notify, pub(super) *mut c_void);

pub(super) type Notify = unsafe extern "C" fn(*mut c_void, u32) -> *mut abi::Status;

// SAFETY: the ABI lets it be called on any thread.
unsafe impl Send for Listener {}

/// Runs a kernel to its end. Returns its outputs and mutated inputs, or `None` at the end of data.
pub(super) fn call(
    kernel: &Arc<Kernel>,
    run: Run,
    inputs: Vec<Option<Tensor>>,
    given: Vec<Option<Tensor>>,
) -> Result<Option<Vec<Tensor>>> {
    let describe = |(position, input): (usize, &Option<Tensor>)| {
        let raw = input.as_ref().map_or(abi::Tensor::ABSENT, Tensor::to_abi);
        let data = if kernel.sees_data(position) { raw.data } else { ptr::null_mut() };
        abi::Tensor { data, ..raw }
    };
    let raw_inputs: Vec<_> = inputs.iter().enumerate().map(describe).collect();
    let args = Rc::new(abi::RunArgs {
        size: size_of::<abi::RunArgs>() as u64,
        instance: kernel.instance,
        state: kernel.take_state()?,
        inputs: raw_inputs.as_ptr(),
        num_inputs: raw_inputs.len() as u64,
        num_outputs: kernel.spec.num_outputs as u64,
    });
    let frame =
        Arc::new(Frame { kernel: kernel.clone(), run, inputs, given, state: Mutex::default() });
    let Some(result) = frame.invoke(&args) else {
        mem::forget((frame, args, raw_inputs));
        return Err(Error::new(ErrorKind::Deadline, "its completion was never finished"));
    };
    kernel.keep_state(args.state);
    frame.notify(false);
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Panic) {
        kernel.free_state();
    }
    result.and_then(|()| frame.collect())
}

impl Kernel {
    fn sees_data(&self, input: usize) -> bool {
        !self.released.contains(&input)
            && !port_at(&self.spec.operator.inputs, input).has(abi::PORT_SHAPE_ONLY)
    }

    fn mutates(&self, input: usize) -> bool {
        port_at(&self.spec.operator.inputs, input).has(abi::PORT_MUTATED)
    }
}

impl Frame {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the kernel, cancels it at its deadline, and waits for its completion, if that comes.
    fn invoke(&self, args: &abi::RunArgs) -> Option<Result<()>> {
        let (completion, completed) = mpsc::channel();
        let thread = Some(thread::current().id());
        *self.state() = State { completion: Some(completion), thread, ..State::default() };
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            if let Some(time) = self.run.time_left() {
                scope.spawn(move || {
                    if ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout) {
                        self.notify(true);
                    }
                });
            }
            let (raw, call) = (&self.kernel.raw, ptr::from_ref(self).cast_mut().cast());
            // SAFETY: the kernel's own context, with a handle and arguments that outlive the call.
            let result =
                unsafe { raw.run.map_or(Ok(()), |run| to_result(run(raw.context, call, args))) };
            let mut state = self.state();
            state.thread = None;
            let unwaited = state.tickets.drain(..).flatten().map(|ticket| ticket.map(drop));
            let result = unwaited.fold(result, Result::and);
            if !state.is_deferred {
                return Some(result);
            }
            drop(state);
            let patience = self.run.time_left().map_or(PATIENCE, |time| time.saturating_add(GRACE));
            completed.recv_timeout(patience).ok().map(|completion| result.and(completion))
        })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.run.time_left().is_some_and(|time| time.is_zero())
    }

    /// Calls the cancellation callbacks that have not been called yet.
    pub(super) fn notify(&self, is_cancelled: bool) {
        let listeners = mem::take(&mut self.state().listeners);
        for Listener(notify, context) in listeners {
            // SAFETY: this is its one call.
            if let Err(error) = unsafe { to_result(notify(context, is_cancelled.into())) } {
                self.state().failure.get_or_insert(error);
            }
        }
    }

    fn collect(&self) -> Result<Option<Vec<Tensor>>> {
        let (mut state, kernel) = (self.state(), &self.kernel);
        state.failure.take().map_or(Ok(()), Err)?;
        if state.at_end_of_data {
            let why = "only an operator with ordered state can signal the end of its data";
            let is_source = kernel.raw.state == abi::STATE_ORDERED;
            return if is_source { Ok(None) } else { Err(Error::misuse(why)) };
        }
        let outputs = (0..kernel.spec.num_outputs).map(|index| {
            let name = &port_at(&kernel.spec.operator.outputs, index).name;
            let unset = || Error::misuse(format_args!("it did not set output `{name}`"));
            let output = state.outputs.remove(&index).ok_or_else(unset)?;
            output.check_offsets().map(|()| output)
        });
        let mutated = self.inputs.iter().enumerate().filter(|&(index, _)| kernel.mutates(index));
        let mutated = mutated.filter_map(|(_, input)| input.clone().map(Ok));
        outputs.chain(mutated).collect::<Result<_>>().map(Some)
    }

    pub(super) fn check_thread(&self) -> Result<()> {
        let why = "this service works only on the kernel's thread, until it returns";
        let is_own = self.state().thread == Some(thread::current().id());
        if is_own { Ok(()) } else { Err(Error::misuse(why)) }
    }

    pub(super) fn input(&self, index: usize) -> Result<&Tensor> {
        let input = self.inputs.get(index).and_then(Option::as_ref);
        let gone = || Error::misuse(format_args!("input {index} is missing or released"));
        input.filter(|_| self.kernel.sees_data(index)).ok_or_else(gone)
    }

    pub(super) fn value(&self, value: abi::Value) -> Result<Tensor> {
        let found = self.state().values.get((value as usize).wrapping_sub(1)).cloned().flatten();
        found.ok_or_else(|| Error::misuse(format_args!("value {value} does not exist")))
    }

    pub(super) fn add_value(&self, tensor: Tensor) -> abi::Value {
        let values = &mut self.state().values;
        values.push(Some(tensor));
        values.len() as u64
    }

    /// Sets an output, and returns where its elements are.
    pub(super) fn set_output(&self, index: usize, mut tensor: Tensor) -> Result<*mut c_void> {
        if index >= self.kernel.spec.num_outputs {
            return Err(Error::misuse(format_args!("it has no output {index}")));
        }
        let (port, mut state) = (port_at(&self.kernel.spec.operator.outputs, index), self.state());
        port.check("output", tensor.dtype, tensor.shape.len()).map_err(Error::misuse)?;
        if state.outputs.contains_key(&index) {
            return Err(Error::misuse(format_args!("output `{}` is set twice", port.name)));
        }
        if let Some(Some(given)) = self.given.get(index) {
            let [found, wanted] = [&tensor, given].map(|it| format!("{} {:?}", it.dtype, it.shape));
            ensure!(
                found == wanted,
                "output {index} is {found}, but was to be written into {wanted}"
            );
            // SAFETY: it is a part of a buffer, which holds no strings and which nothing else uses.
            unsafe { tensor.copy_into(given) };
            tensor = given.clone();
        }
        Ok(state.outputs.entry(index).or_insert(tensor).address())
    }

    /// Makes an input an output, or returns null.
    pub(super) fn reuse(&self, index: usize, input: usize) -> Result<*mut c_void> {
        let Spec { operator, num_outputs, .. } = &self.kernel.spec;
        let is_allowed = index >= *num_outputs // which `set_output` refuses
            || port_at(&operator.outputs, index).hints & abi::PORT_HINT_REUSES_INPUT != 0;
        let is_free = |tensor: &&Tensor| {
            tensor.is_unshared() && tensor.dtype != DType::String && !self.kernel.mutates(input)
        };
        let tensor = self.input(input).ok().filter(is_free).filter(|_| is_allowed);
        tensor.map_or(Ok(ptr::null_mut()), |tensor| self.set_output(index, tensor.clone()))
    }

    /// Runs another operator to its end, and returns the ticket for its result.
    pub(super) fn nest(
        &self,
        spec: Spec,
        inputs: Vec<Option<Tensor>>,
        given: Vec<Option<Tensor>>,
    ) -> Result<u64> {
        self.check_thread()?;
        let (caller, callee) = (&self.kernel.spec.operator, &spec.operator);
        if caller.never_blocks() && (!callee.never_blocks() || callee.finishes_later()) {
            let why = format!("it promised never to block, so it cannot call {}", callee.name);
            return Err(Error::misuse(why));
        }
        if self.run.depth >= MAX_DEPTH {
            return Err(Error::unsupported(format!("calls are nested more than {MAX_DEPTH} deep")));
        }
        let mutates = callee.inputs.iter().any(|port| port.has(abi::PORT_MUTATED));
        ensure!(!mutates, "an operator that mutates an input cannot be called from another");
        spec.infer(&inputs)?;
        let (kernel, ticket) = (spec.create(&inputs)?, self.state().tickets.len() as u64);
        let seed = super::services::mix((self.run.seed, ticket));
        let run = Run { seed, depth: self.run.depth + 1, ..self.run.clone() };
        // A thread for each level, since a test's stack is smaller than the engine's.
        let result =
            thread::scope(|scope| scope.spawn(move || call(&kernel, run, inputs, given)).join());
        let unclean = |_| Err(Error::new(ErrorKind::Panic, "it failed while cleaning up"));
        let ended = || Error::misuse("the data of the operator that it calls has ended");
        let result = result.unwrap_or_else(unclean).and_then(|outputs| outputs.ok_or_else(ended));
        self.state().tickets.push(Some(result));
        Ok(ticket)
    }
}
