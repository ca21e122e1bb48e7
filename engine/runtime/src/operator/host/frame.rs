//! One call of a kernel, from checking its inputs to checking its outputs.
//!
//! 1. A frame does not move between `invoke` and `finish`, since the kernel's arguments point into it.
//!    It can then serve the next call of the same body, which saves making and moving one for each.
//! 2. Services may come from any thread, so all that changes is behind one lock, which is never held
//!    while a plugin's code runs.
//! 3. The scheduler's context is used only on the kernel's own thread, until `run` returns.
//! 4. A frame that can be deferred lives on the heap, and finishes when its last reference goes.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use opweave_abi as abi;
use opweave_scheduler::Context;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::call::Later;
use super::kernel::Kernel;
use super::nested::Ticket;
use super::services::Listener;
use super::states::{BorrowedState, States};
use super::timeout::Due;
use super::{PredictorSettings, Remote, RunSettings, Stopper, to_result};
use crate::base::{Error, ErrorKind, Result};
use crate::device::Tape;
use crate::tensor::memory::Storage;
use crate::tensor::{DType, Spare, Tensor, check_offsets};

pub(crate) type Inputs = SmallVec<[Option<Tensor>; 4]>;
/// A call's outputs, followed by the inputs that it mutated.
pub(crate) type Outputs = SmallVec<[Tensor; 1]>;

pub(crate) type RawInputs = SmallVec<[abi::Tensor; 5]>;

/// Who calls a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub(crate) predictor: &'a Arc<PredictorSettings>,
    pub(crate) run: RunSettings,
    /// `None` while folding constants.
    pub(crate) context: Option<&'a Context<'a>>,
    pub(crate) states: Option<&'a Arc<States>>,
    pub(crate) seed: u64,
    /// The compute stream of a CUDA kernel. Nested calls share their caller's.
    pub(crate) stream: usize,
    /// For a nested call: how many calls it is inline in, and the tensors to write into.
    pub(crate) inline_depth: usize,
    pub(crate) given: &'a [Option<Tensor>],
    /// Where calls have a time-out and a thread can watch it.
    pub(crate) stopper: Option<&'a Arc<Stopper>>,
    /// In a worker process.
    pub(crate) remote: Option<&'a Arc<dyn Remote>>,
}

impl<'a> Caller<'a> {
    pub(crate) fn new(
        predictor: &'a Arc<PredictorSettings>,
        run: RunSettings,
        context: Option<&'a Context<'a>>,
    ) -> Self {
        let (states, seed, stream, inline_depth, given, stopper, remote) = Default::default();
        Self { predictor, run, context, states, seed, stream, inline_depth, given, stopper, remote }
    }
}

/// A tensor that a kernel may still be writing.
#[derive(Clone)]
pub(super) struct CallTensor {
    pub(super) tensor: Tensor,
    /// For one that the kernel allocated or took over: the bytes that its strings may take.
    pub(super) room: Option<usize>,
}

impl CallTensor {
    /// The tensor, once it is safe to read.
    #[inline]
    pub(super) fn seal(self) -> Result<Tensor> {
        self.check().map(|()| self.tensor)
    }

    #[inline]
    fn check(&self) -> Result<()> {
        match self.room.filter(|_| self.tensor.dtype() == DType::String) {
            Some(room) => check_offsets(self.tensor.string_offsets()?, room),
            None => Ok(()),
        }
    }
}

/// What a call handle points at.
pub(crate) struct Frame<'a> {
    pub(crate) kernel: Cow<'a, Arc<Kernel>>,
    pub(super) predictor: Cow<'a, Arc<PredictorSettings>>,
    pub(super) run: RunSettings,
    pub(crate) inputs: Inputs,
    pub(super) given: Cow<'a, [Option<Tensor>]>,
    pub(super) seed: u64,
    pub(crate) stream: usize,
    /// What takes down the launches, if they are only recorded.
    pub(crate) tape: Option<Arc<Tape>>,
    pub(super) inline_depth: usize,
    pub(super) stopper: Option<Arc<Stopper>>,
    pub(super) due: Option<Box<Due>>,
    pub(super) remote: Option<Arc<dyn Remote>>,
    /// The scheduler's context, for rule 3.
    context: Option<NonNull<Context<'static>>>,
    thread: usize,
    has_returned: AtomicBool,
    /// Only the kernel's own thread counts them.
    pub(super) calls_started: AtomicU64,
    /// For a frame on the heap: itself, and whether its run was cancelled.
    pub(super) later: Option<(Weak<Later>, Arc<AtomicBool>)>,
    /// The kernel's arguments, where they must outlive its return.
    pub(super) kept_args: OnceCell<Box<(RawInputs, OnceCell<abi::RunArgs>)>>,
    borrowed: Option<BorrowedState>,
    pub(super) state: Mutex<State>,
}

// SAFETY: the raw pointers point into the frame or at a plugin's state, the cells are set before
// any other thread can see it, and rules 2 and 3 hold.
unsafe impl Send for Frame<'_> {}
// SAFETY: as above.
unsafe impl Sync for Frame<'_> {}

#[derive(Default)]
pub(super) struct State {
    pub(super) outputs: SmallVec<[Option<CallTensor>; 1]>,
    /// A bit for each input that has become an output.
    pub(super) reused: u64,
    /// It outlasts the call.
    pub(super) spare: Option<Spare>,
    /// Value `n` is at `n - 1`. Boxed, since a plugin keeps pointers to its shape.
    pub(super) values: Vec<Option<Box<CallTensor>>>,
    pub(super) scratch: Vec<Storage>,
    pub(super) tickets: BTreeMap<u64, Ticket>,
    /// The tickets of calls that may finish later, oldest first, until they are waited for.
    pub(super) deferrable: VecDeque<u64>,
    /// The latest failure of a nested call, to recognise it if the kernel passes it on as text.
    pub(super) nested_failure: Option<Error>,
    pub(super) listeners: Vec<Arc<Listener>>,
    pub(super) at_end_of_data: bool,
    pub(super) was_deferred: bool,
    /// Between `defer` and `complete`: the reference that keeps the frame alive.
    pub(super) deferred: Option<Arc<Later>>,
    pub(super) failure: Option<Error>,
}

impl<'a> Frame<'a> {
    /// A frame for calls that do not finish later, of which the first is that of `kernel`.
    #[inline]
    pub(crate) fn borrowing(kernel: &'a Arc<Kernel>, caller: Caller<'a>) -> Self {
        Self::new(
            Cow::Borrowed(kernel),
            Cow::Borrowed(caller.predictor),
            Cow::Borrowed(caller.given),
            caller,
        )
    }

    #[inline]
    pub(super) fn new(
        kernel: Cow<'a, Arc<Kernel>>,
        predictor: Cow<'a, Arc<PredictorSettings>>,
        given: Cow<'a, [Option<Tensor>]>,
        caller: Caller<'_>,
    ) -> Self {
        Self {
            kernel,
            predictor,
            run: caller.run,
            inputs: Inputs::new(),
            given,
            seed: caller.seed,
            stream: caller.stream,
            tape: None,
            inline_depth: caller.inline_depth,
            stopper: caller.stopper.cloned(),
            due: None,
            remote: caller.remote.cloned(),
            context: caller.context.map(|context| NonNull::from(context).cast()),
            thread: this_thread(),
            has_returned: AtomicBool::new(false),
            calls_started: AtomicU64::new(0),
            later: None,
            kept_args: OnceCell::new(),
            borrowed: None,
            state: Mutex::default(),
        }
    }

    /// Calls a kernel that does not finish later, on the frame's `inputs`, which it uses up. If all
    /// goes well, `take` gets each output and then each mutated input. `described` is working memory.
    #[inline]
    pub(crate) fn call(
        &mut self,
        kernel: &'a Arc<Kernel>,
        states: Option<&Arc<States>>,
        seed: u64,
        described: &mut RawInputs,
        take: impl FnMut(Tensor),
    ) -> Result<()> {
        (self.kernel, self.seed) = (Cow::Borrowed(kernel), seed);
        (*self.has_returned.get_mut(), *self.calls_started.get_mut()) = (false, 0);
        match self.begin(states) {
            Ok(()) => {
                self.describe_inputs(described);
                self.invoke(&self.args(described));
            }
            Err(error) => self.state.get_mut().failure = Some(error),
        }
        self.finish(take)
    }

    /// # Safety
    /// `call` must be live for `'f`.
    #[inline]
    pub(crate) unsafe fn of<'f>(call: *mut abi::Call) -> &'f Self {
        // SAFETY: the caller's promise.
        unsafe { &*call.cast() }
    }

    /// The scheduler's context, or an error where rule 3 forbids its use.
    #[inline]
    pub(super) fn context(&self) -> Result<Option<&Context<'_>>> {
        if self.thread != this_thread() || self.has_returned.load(Relaxed) {
            return Err(Error::misuse(
                "this service works only on the kernel's thread, until it returns",
            ));
        }
        // SAFETY: `run` has not returned, so the body that owns the context is up this stack.
        Ok(self.context.map(|context| unsafe { context.as_ref() }))
    }

    /// Whether the run has been cancelled. Any thread.
    pub(crate) fn is_cancelled(&self) -> bool {
        // In naive mode, and for a brief run, no other thread is there to cancel it.
        if self.deadline().is_some_and(|deadline| Instant::now() >= deadline) {
            return true;
        }
        match (&self.remote, &self.later) {
            (Some(remote), _) => remote.is_cancelled(),
            (_, Some((_, cancelled))) => cancelled.load(Relaxed),
            // SAFETY: this frame ends before its body does, and the method only reads a flag.
            _ => self.context.is_some_and(|context| unsafe { context.as_ref() }.is_cancelled()),
        }
    }

    /// That of the run, or the call's own if it is earlier.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.run.deadline.into_iter().chain(self.due.as_ref().map(|due| due.at)).min()
    }

    /// Runs a callback of the kernel with its budget of threads, and with its GPU current.
    #[inline]
    fn enter<T>(&self, callback: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.kernel.gpu().map(|gpu| gpu.enter()).transpose()?;
        self.kernel.operator.math.limit(self.predictor.library_threads, callback)
    }

    /// Checks the inputs, and takes a state.
    #[inline(always)]
    pub(super) fn begin(&mut self, states: Option<&Arc<States>>) -> Result<()> {
        let (kernel, resources) = (&**self.kernel, &self.predictor.resources);
        for (position, input) in self.inputs.iter_mut().enumerate() {
            let (port, Some(input)) = (kernel.operator.input(position), input) else { continue };
            port.check("input", Some(input.dtype()), Some(input.shape().len()))?;
            if input.address().is_null() || port.has(abi::PORT_SHAPE_ONLY) {
                continue;
            }
            if !kernel.is_in_place(port, input) {
                return Err(Error::misuse(format_args!(
                    "input `{}` is on the wrong device",
                    port.name
                )));
            }
            if port.has(abi::PORT_MUTATED) && !input.is_writable() {
                *input = match kernel.gpu().filter(|_| !input.is_on_host()) {
                    Some(gpu) => gpu.copy_to(gpu, input, self.stream)?,
                    None => input.copy_in(|bytes| resources.host.storage(bytes))?,
                };
            }
        }
        fit(&mut self.state.get_mut().outputs, kernel.num_outputs, || None);
        if let Some(timeout) = kernel.timeout {
            self.start_clock(timeout)?;
        }
        if let Some(states) = states {
            self.borrowed = Some(self.enter(|| states.take())?);
        }
        if self.kernel.cuda.is_some() { self.begin_on_gpu() } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn describe_inputs(&self, described: &mut RawInputs) {
        fit(described, self.inputs.len(), || abi::Tensor::ABSENT);
        for (described, input) in described.iter_mut().zip(&self.inputs) {
            *described = input.as_ref().map_or(abi::Tensor::ABSENT, Tensor::to_abi);
        }
    }

    #[inline]
    pub(super) fn args(&self, inputs: &RawInputs) -> abi::RunArgs {
        abi::RunArgs {
            size: size_of::<abi::RunArgs>() as u64,
            instance: self.kernel.instance.0,
            state: self.borrowed.as_ref().map_or(ptr::null_mut(), |borrowed| borrowed.state.0),
            inputs: inputs.as_ptr(),
            num_inputs: inputs.len() as u64,
            num_outputs: self.kernel.num_outputs as u64,
        }
    }

    /// Runs the kernel, and then whatever it started and left unfinished.
    #[inline(always)]
    pub(super) fn invoke(&self, args: &abi::RunArgs) {
        match &self.predictor.meter {
            None => self.invoke_untimed(args),
            Some(meter) => self.invoke_timed(args, meter),
        }
    }

    #[inline(always)]
    pub(super) fn invoke_untimed(&self, args: &abi::RunArgs) {
        let (raw, call) = (&self.kernel.raw, ptr::from_ref(self).cast_mut().cast());
        // SAFETY: the kernel's own context, with a handle and arguments that outlive the call.
        let run =
            || raw.run.map_or(Ok(()), |run| unsafe { to_result(run(raw.context, call, args)) });
        let result = self.enter(run);
        self.has_returned.store(true, Relaxed);
        if result.is_err() || self.calls_started.load(Relaxed) > 0 {
            self.settle(result);
        }
    }

    #[inline(never)]
    fn settle(&self, result: Result<()>) {
        let mut state = self.state.lock();
        let (tickets, nested) = (std::mem::take(&mut state.tickets), state.nested_failure.take());
        state.deferrable.clear();
        drop(state);
        let result = result.map_err(|error| {
            let is_the_same = |nested: &Error| {
                nested.kind() == error.kind() && nested.to_string() == error.message()
            };
            nested.filter(is_the_same).unwrap_or(error)
        });
        let unwaited = tickets.into_values().map(|ticket| ticket.wait().map(drop));
        if let Err(error) = unwaited.fold(result, Result::and) {
            self.state.lock().failure = Some(error); // wins over a completion's
        }
    }

    /// Hands over the outputs if the call has succeeded, and lets go of all that it held.
    #[inline]
    pub(super) fn finish(&mut self, mut take: impl FnMut(Tensor)) -> Result<()> {
        while let Some(listener) = self.state.get_mut().listeners.pop() {
            listener.notify(false);
        }
        if self.due.is_some() {
            self.stop_clock();
        }
        let ran_on_gpu = self.kernel.cuda.is_some() && *self.has_returned.get_mut();
        let enqueued = if ran_on_gpu { self.finish_on_gpu() } else { Ok(()) };
        let result = self.check_outputs().and(enqueued);
        let (state, operator) = (self.state.get_mut(), &self.kernel.operator);
        if result.is_ok() {
            state.outputs.iter_mut().filter_map(Option::take).for_each(|held| take(held.tensor));
            for (position, input) in self.inputs.iter_mut().enumerate() {
                if operator.input(position).has(abi::PORT_MUTATED) {
                    input.take().map(&mut take);
                }
            }
        }
        state.clear();
        for input in &mut self.inputs {
            if let Some(spare) = input.take().and_then(Tensor::into_spare) {
                state.spare = Some(spare);
            }
        }
        if let Some(mut borrowed) = self.borrowed.take() {
            borrowed.is_spoilt =
                result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Panic);
        }
        result.map_err(|error| error.arising_in(|| operator.origin(self.kernel.name.as_str())))
    }

    #[inline]
    fn check_outputs(&mut self) -> Result<()> {
        let (state, operator) = (self.state.get_mut(), &self.kernel.operator);
        state.failure.take().map_or(Ok(()), Err)?;
        if state.at_end_of_data {
            let why = "only an operator with ordered state can signal the end of its data";
            let is_source = self.kernel.has_ordered_state();
            return Err(if is_source { Error::end_of_data() } else { Error::misuse(why) });
        }
        for (position, output) in state.outputs.iter().enumerate() {
            let name = || &operator.output(position).name;
            let unset = || Error::misuse(format_args!("it did not set output `{}`", name()));
            output.as_ref().ok_or_else(unset)?.check()?;
        }
        if self.kernel.expected.is_empty() { Ok(()) } else { self.check_inference() }
    }

    /// Compares a plugin's outputs, which are all set, with what it had inferred.
    #[inline(never)]
    fn check_inference(&mut self) -> Result<()> {
        let (outputs, kernel) = (self.state.get_mut().outputs.iter().flatten(), &self.kernel);
        for (position, (output, expected)) in outputs.zip(&kernel.expected).enumerate() {
            expected.check(&kernel.operator.output(position).name, &output.tensor, &self.inputs)?;
        }
        Ok(())
    }
}

impl State {
    /// Makes ready for another call. By now no ticket, listener or failure is left.
    #[inline(always)]
    fn clear(&mut self) {
        self.outputs.iter_mut().for_each(|output| *output = None);
        (self.reused, self.at_end_of_data) = (0, false);
        if !self.values.is_empty() || !self.scratch.is_empty() || self.nested_failure.is_some() {
            self.clear_the_rest();
        }
    }

    #[inline(never)]
    fn clear_the_rest(&mut self) {
        self.values.clear();
        self.scratch.clear();
        self.nested_failure = None;
    }
}

/// Gives a list this length. The lists of one call mostly fit the next, and filling them in place
/// is much quicker than pushing, which stalls the processor on the copy of each element.
#[inline(always)]
pub(crate) fn fit<A: smallvec::Array>(
    list: &mut SmallVec<A>,
    len: usize,
    new: impl Fn() -> A::Item,
) {
    if list.len() != len {
        list.resize_with(len, new);
    }
}

/// A number that no other living thread has.
#[inline]
fn this_thread() -> usize {
    thread_local! {
        static LOCAL: Cell<u8> = const { Cell::new(0) };
    }
    LOCAL.with(|local| ptr::from_ref(local).addr())
}

/// A seed for part `part` of what `seed` stands for. This is SplitMix64's output function.
#[inline]
pub(crate) fn derive_seed(seed: u64, part: u64) -> u64 {
    let mixed = seed.wrapping_add(part.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}
