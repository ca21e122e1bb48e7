//! Running a predictor.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};

use runtime::scheduler::Result;
use runtime::{DLManagedTensorVersioned, EngineType, PendingRun, RunOptions, Tensor, Tensors};

use crate::boundary::{Data, array, catch, guard, is_null, misuse, required, utf8};
use crate::cancel::{Group, Membership};
use crate::options::{self, check_flags, priority};
use crate::{OpweaveCanceller, OpweaveError, OpweavePredictor};

/// The run fails as overloaded, in place of waiting, when too much is pending.
pub const OPWEAVE_RUN_OR_REFUSE: u32 = 1;

/// An input of a run.
#[repr(C)]
pub struct OpweaveInput {
    /// Its name in the graph.
    pub name: *const c_char,
    /// The run takes it over, even if it fails, and never changes its elements. It copies them only
    /// if they are strided or misaligned. The deleter is called exactly once, when nothing uses them:
    /// that can be after a cancelled run has returned, or when an output that shares them is freed.
    /// One tensor may serve several inputs of a run.
    pub tensor: *mut DLManagedTensorVersioned,
}

/// How one run is made.
#[repr(C)]
pub struct OpweaveRunOptions {
    /// The size of this struct.
    pub size: usize,
    /// Run flags.
    pub flags: u32,
    /// Among ready work, a positive one goes before 0, and a negative one after.
    pub priority: i32,
    /// How long after the call its deadline is, when it is cancelled and fails; 0 means never.
    pub timeout_ms: u64,
    /// What can cancel it, or null.
    pub canceller: *const OpweaveCanceller,
}

/// Receives a run's result: an error and no outputs, or null and the outputs. It owns the error
/// and each tensor, but the list lives only until it returns.
pub type OpweaveDone = Option<
    unsafe extern "C" fn(
        data: *mut c_void,
        error: *mut OpweaveError,
        outputs: *const *mut DLManagedTensorVersioned,
        num_outputs: usize,
    ),
>;

/// The arguments that both kinds of run share.
struct Request<'a> {
    predictor: &'a OpweavePredictor,
    inputs: Vec<(&'a str, Tensor)>,
    options: RunOptions,
    group: Option<Arc<Group>>,
}

impl Request<'_> {
    /// Takes over the tensors, whatever else is wrong.
    ///
    /// # Safety
    /// The contract must hold for the arguments, for as long as the request lives.
    unsafe fn read(
        predictor: *const OpweavePredictor,
        (inputs, num_inputs): (*const OpweaveInput, usize),
        options: *const OpweaveRunOptions,
    ) -> Result<Self> {
        let now = Instant::now();
        // SAFETY: the caller's promise.
        unsafe {
            let inputs = take_over(array(inputs, num_inputs, "inputs")?)?;
            let (predictor, given) = (required(predictor, "predictor")?, options::read(options)?);
            check_flags(given.flags, OPWEAVE_RUN_OR_REFUSE)?;
            let mut options = RunOptions::default();
            let timeout = (given.timeout_ms > 0).then(|| Duration::from_millis(given.timeout_ms));
            options.deadline = timeout.and_then(|timeout| now.checked_add(timeout));
            options.priority = priority(given.priority);
            options.or_refuse = given.flags & OPWEAVE_RUN_OR_REFUSE != 0;
            let group = given.canceller.as_ref().map(|canceller| canceller.0.clone());
            group.as_deref().map_or(Ok(()), Group::check)?;
            Ok(Self { predictor, inputs, options, group })
        }
    }

    fn start(self) -> (PendingRun, Option<Membership>) {
        let run = self.predictor.predictor.run_async(self.inputs, &self.options);
        let membership = self.group.map(|group| group.join(&run));
        (run, membership)
    }

    fn run(self) -> Result<Tensors> {
        if self.group.is_none() {
            return Ok(self.predictor.predictor.run_with(self.inputs, &self.options)?);
        }
        let (run, _membership) = self.start();
        Ok(run.wait()?)
    }
}

/// # Safety
/// The contract must hold for the inputs.
unsafe fn take_over(inputs: &[OpweaveInput]) -> Result<Vec<(&str, Tensor)>> {
    // All are imported before any failure is looked at, so that each is deleted.
    let mut tensors: Vec<Option<runtime::Result<Tensor>>> = Vec::with_capacity(inputs.len());
    for (at, input) in inputs.iter().enumerate() {
        tensors.push(match inputs[..at].iter().position(|other| other.tensor == input.tensor) {
            Some(first) => tensors[first].clone(),
            // SAFETY: the caller's promise; this is the first time that it is listed.
            None => NonNull::new(input.tensor).map(|tensor| unsafe { Tensor::from_dlpack(tensor) }),
        });
    }
    let name = |(input, tensor): (&OpweaveInput, Option<runtime::Result<Tensor>>)| {
        // SAFETY: the caller's promise.
        let name = unsafe { utf8(input.name, "name") }?;
        let tensor = tensor.ok_or_else(|| misuse(format_args!("input `{name}` is null")))?;
        let refuse = |error: runtime::Error| {
            runtime::Error::new(error.kind(), format_args!("input `{name}`: {error}"))
        };
        Ok((name, tensor.map_err(refuse)?))
    };
    inputs.iter().zip(tensors).map(name).collect()
}

/// Exports all outputs or none.
fn give_away(outputs: Tensors) -> Result<Vec<*mut DLManagedTensorVersioned>> {
    let mut given = Vec::new();
    for (_, tensor) in outputs {
        match crate::tensor::give(tensor) {
            Ok(tensor) => given.push(tensor.as_ptr()),
            Err(error) => {
                // SAFETY: nobody else has seen them.
                given.into_iter().for_each(|tensor| unsafe { crate::opweave_tensor_free(tensor) });
                return Err(error.into());
            }
        }
    }
    Ok(given)
}

/// Runs a predictor, and waits. It stores each output, in the predictor's order, for the caller to
/// free. They are contiguous and not copied, and read-only if anything else shares their elements.
/// In a blocking body or operator, the run nests in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_run(
    predictor: *const OpweavePredictor,
    inputs: *const OpweaveInput,
    num_inputs: usize,
    outputs: *mut *mut DLManagedTensorVersioned,
    num_outputs: usize,
    options: *const OpweaveRunOptions,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    guard(|| unsafe {
        let cleared = array(outputs, num_outputs, "outputs")
            .map(|_| (0..num_outputs).for_each(|at| outputs.add(at).write(ptr::null_mut())));
        let request = Request::read(predictor, (inputs, num_inputs), options)?;
        cleared?;
        let needed = request.predictor.predictor.outputs().len();
        if num_outputs != needed {
            return Err(misuse(format_args!(
                "`num_outputs` is {num_outputs}, but must be {needed}"
            )));
        }
        for (at, tensor) in give_away(request.run()?)?.into_iter().enumerate() {
            outputs.add(at).write(tensor);
        }
        Ok(())
    })
}

/// Starts a run, and never waits. Unless this returns an error, `done` is called exactly once, with
/// `data`, which may be null, and with the outputs or whatever else goes wrong.
///
/// An engine calls these callbacks one at a time, on a thread outside its pools, so they may use
/// every function, but a slow one delays the others. A naive engine calls it before this returns.
/// A body or an operator cannot start such a run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_run_async(
    predictor: *const OpweavePredictor,
    inputs: *const OpweaveInput,
    num_inputs: usize,
    done: OpweaveDone,
    data: *mut c_void,
    options: *const OpweaveRunOptions,
) -> *mut OpweaveError {
    guard(|| {
        // SAFETY: the contract.
        let request = unsafe { Request::read(predictor, (inputs, num_inputs), options) }?;
        let (done, data) = (done.ok_or_else(|| is_null("done"))?, Data(data));
        // Not used once the run has started, since the callback may free it. With a handle of our
        // own, this could be left to end the engine, and so to wait for that callback.
        let shared = &request.predictor.shared;
        if shared.engine.scheduler().enclosing_scope()?.is_some() {
            return Err(misuse("a body or an operator can run a predictor only by waiting for it"));
        }
        let is_naive = shared.engine.config().engine_type == EngineType::Naive;
        let queue = (!is_naive).then(|| shared.callbacks.queue()).transpose()?;
        let (run, membership) = request.start();
        let deliver = move |result: Result<Tensors>| {
            drop(membership);
            let (error, outputs) = match catch(|| give_away(result?)) {
                Ok(outputs) => (ptr::null_mut(), outputs),
                Err(error) => (OpweaveError::boxed(error), vec![]),
            };
            // SAFETY: the contract.
            unsafe { done(data.get(), error, outputs.as_ptr(), outputs.len()) }
        };
        match queue {
            Some(queue) => queue.watch(run, Box::new(deliver)),
            None => deliver(run.wait().map_err(Into::into)),
        }
        Ok(())
    })
}
