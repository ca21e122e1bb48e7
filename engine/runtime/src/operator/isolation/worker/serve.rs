//! The worker's thread in a lane: answering requests with the same host code that an engine uses.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use opweave_scheduler::Context;

use super::call::Call;
use super::{CORRUPTED, Plugin, quit};
use crate::base::{Error, ErrorKind, Result};
use crate::operator::host::{
    Caller, Inputs, Kernel, Known, NodeSpec, Outputs, PredictorSettings, Remote, RunSettings,
    States,
};
use crate::operator::isolation::lane::Lane;
use crate::operator::isolation::pack::{Item, PackedKnown, Value, map_present, pack_all};
use crate::operator::isolation::wire::{Input, Node, Reply, Report, Request, Run};
use crate::tensor::Tensor;
use crate::tensor::memory::Pool;

thread_local! {
    static SERVER: Cell<Option<NonNull<Server<'static>>>> = const { Cell::new(None) };
}

/// A kernel, with what its calls share.
pub(super) struct Created {
    kernel: Arc<Kernel>,
    pooled: Option<Arc<States>>,
    constants: Vec<Option<Tensor>>,
    settings: Arc<PredictorSettings>,
}

/// What a lane's thread has. The lane is never borrowed while the plugin's code runs.
pub(super) struct Server<'a> {
    plugin: &'a Arc<Plugin>,
    context: &'a Context<'a>,
    pub(super) lane: RefCell<Lane>,
    /// The innermost call that it is running, or 0.
    call: Cell<u64>,
}

/// Serves a lane until the host closes it.
pub(super) fn lane(plugin: &Arc<Plugin>, context: &Context<'_>, lane: Lane) {
    let server = Server { plugin, context, lane: RefCell::new(lane), call: Cell::new(0) };
    SERVER.set(Some(NonNull::from(&server).cast()));
    // The host would wait for ever for a thread that has unwound.
    let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| server.serve()));
    if !matches!(served, Ok(None)) {
        quit(CORRUPTED);
    }
    SERVER.set(None);
}

impl Server<'_> {
    /// Lets `work` use this thread's server, if that is running `call` now.
    pub(super) fn of<T>(call: u64, work: impl FnOnce(&Server<'_>) -> T) -> Option<T> {
        // SAFETY: it is set only while `lane` is further up this thread's stack.
        let server = unsafe { SERVER.get()?.as_ref() };
        (server.call.get() == call).then(|| work(server))
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.plugin.settings.resources.host
    }

    /// Answers requests until one comes that is itself an answer, or the lane is closed.
    pub(super) fn serve(&self) -> Option<Request> {
        loop {
            let mut lane = self.lane.borrow_mut();
            if !lane.spin() {
                while !lane.sleep(None) {}
            }
            let request = lane.receive().unwrap_or_else(|_| quit(CORRUPTED))?;
            drop(lane);
            let outer = self.call.take();
            let reply = match request {
                Request::Infer(node) => self.infer(&node),
                Request::Create(node, id, threads) => self.create(&node, id, threads),
                Request::Run(run) => self.run(&run),
                Request::Free(id) => Ok(self.free(id)),
                answer => {
                    self.call.set(outer);
                    return Some(answer);
                }
            };
            self.call.set(outer);
            let send = |reply: &Reply| self.lane.borrow_mut().send(reply);
            let sent = reply.and_then(|reply| send(&reply));
            sent.or_else(|error| send(&Reply::Failed(error.into())))
                .unwrap_or_else(|_| quit(CORRUPTED));
        }
    }

    fn unpack(&self, node: &Node) -> Result<(NodeSpec, Vec<Option<Known>>)> {
        let loaded = self.plugin.loaded.lock();
        let operator = loaded.operators.iter().find(|it| {
            (it.name.as_str(), it.info.first_opset) == (&node.operator.0, node.operator.1)
                && (it.info.attrs.len() == node.attrs.len() || it.info.open_attrs)
        });
        let why = "the plugin has started again, and no longer has this operator";
        let operator = operator.cloned().ok_or_else(|| Error::new(ErrorKind::Unavailable, why))?;
        drop(loaded);
        operator.check_arity(&node.inputs, node.num_outputs)?;
        let (lane, pool) = (&mut *self.lane.borrow_mut(), self.pool());
        let attrs = map_present(&node.attrs, |attr| attr.unpack(lane, pool))?;
        let (name, opset, num_outputs) = (node.name.clone().into(), node.opset, node.num_outputs);
        let inputs = map_present(&node.inputs, |input| input.unpack(lane, pool))?;
        Ok((NodeSpec { name, operator, opset, attrs, num_outputs }, inputs))
    }

    #[inline(never)]
    fn infer(&self, node: &Node) -> Result<Reply> {
        let (spec, inputs) = self.unpack(node)?;
        let inputs: Vec<_> = inputs.iter().map(Option::as_ref).collect();
        let outputs = spec.infer(&self.plugin.settings.resources, &inputs)?;
        let outputs = outputs.iter().map(|known| PackedKnown::pack(known, &mut vec![]));
        outputs.collect::<Result<_>>().map(Reply::Inferred)
    }

    #[inline(never)]
    fn create(
        &self,
        node: &Node,
        id: u64,
        [threads, library_threads]: [usize; 2],
    ) -> Result<Reply> {
        if !self.plugin.loaded.lock().kernels.contains_key(&id) {
            let (spec, inputs) = self.unpack(node)?;
            let settings =
                PredictorSettings { threads, library_threads, ..self.plugin.settings.clone() };
            let known: Vec<_> = inputs.iter().map(Option::as_ref).collect();
            let (kernel, released) = Kernel::create(&spec, &settings, &known, None, None)?;
            let constant = |(at, known): (usize, Option<Known>)| {
                let constant = known?.constant?;
                Some(if released.contains(&at) { constant.released() } else { constant })
            };
            let (kernel, settings) = (Arc::new(kernel), Arc::new(settings));
            let pooled = kernel.new_pooled_states(&settings.resources.reaper);
            let constants = inputs.into_iter().enumerate().map(constant).collect();
            let created = Arc::new(Created { kernel, pooled, constants, settings });
            self.plugin.loaded.lock().kernels.insert(id, created);
            drop(spec);
            self.pool().empty_cache(); // of the attributes and the released constants
        }
        Ok(Reply::Done(vec![]))
    }

    #[inline(never)]
    fn free(&self, id: u64) -> Reply {
        let mut loaded = self.plugin.loaded.lock();
        let freed = (loaded.ordered_states.remove(&id), loaded.kernels.remove(&id));
        drop(loaded);
        drop(freed);
        Reply::Done(vec![])
    }

    fn run(&self, run: &Run) -> Result<Reply> {
        let mut loaded = self.plugin.loaded.lock();
        let Some(created) = loaded.kernels.get(&run.kernel).cloned() else {
            return Ok(Reply::NoKernel);
        };
        let Created { kernel, pooled, settings, .. } = &*created;
        let ordered = run.ordered_state.and_then(|id| match loaded.ordered_states.get(&id) {
            Some(known) => Some(known.clone()),
            None => {
                kernel.new_states().inspect(|new| _ = loaded.ordered_states.insert(id, new.clone()))
            }
        });
        drop(loaded);

        let finishes_later = kernel.operator.finishes_later;
        let inputs = self.inputs(run, &created, finishes_later)?;
        let call = Arc::new(Call::new(run.id, finishes_later));
        self.plugin.calls.lock().insert(run.id, call.clone());
        self.call.set(run.id);
        let deadline = run.time_left.and_then(|left| Instant::now().checked_add(left));
        let caller = Caller::new(
            settings,
            RunSettings { deadline, seed: run.run_seed, ..RunSettings::default() },
            Some(self.context),
        );
        let (states, remote) = (pooled.as_ref().or(ordered.as_ref()), call as Arc<dyn Remote>);
        let caller = Caller { states, seed: run.seed, remote: Some(&remote), ..caller };
        if finishes_later {
            let (plugin, id) = (self.plugin.clone(), run.id);
            kernel.call_then(inputs, caller, move |outputs| plugin.finished(id, outputs));
            return Ok(Reply::Returned);
        }
        let outputs = kernel.call(inputs, caller);
        self.plugin.calls.lock().remove(&run.id);
        pack_all(&outputs?, &mut *self.lane.borrow_mut()).map(Reply::Done)
    }

    /// Arrays stay where they are, unless the call may outlast its place in the lane.
    fn inputs(&self, run: &Run, created: &Created, finishes_later: bool) -> Result<Inputs> {
        let lane = &mut *self.lane.borrow_mut();
        let input = |(at, input): (usize, &Input)| match input {
            Input::Omitted => Ok(None),
            Input::Constant => Ok(created.constants.get(at).cloned().flatten()),
            Input::Given(Value::Item(Item::Array(array))) if !finishes_later => Ok(Some(
                Tensor::over(lane.storage(array.elements, None)?, array.dtype.get()?, &array.shape),
            )),
            Input::Given(value) => value.unpack_input(lane, self.pool()).map(Some),
        };
        run.inputs.iter().enumerate().map(input).collect()
    }
}

impl Plugin {
    fn finished(&self, id: u64, outputs: Result<Outputs>) {
        let call = self.calls.lock().remove(&id);
        drop(call);
        let mut elements = vec![];
        let values = outputs.and_then(|outputs| pack_all(&outputs, &mut elements));
        let reported =
            values.and_then(|it| self.link.report(&Report::Finished(id, Ok(it)), &elements));
        let failed = |error: Error| self.link.report(&Report::Finished(id, Err(error.into())), &[]);
        reported.or_else(failed).unwrap_or_else(|_| quit(1));
    }
}
