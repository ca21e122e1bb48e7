//! The callbacks of the stand-ins, and the requests that they make outside any call.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use opweave_abi as abi;
use parking_lot::Mutex;

use super::lane::Lane;
use super::launch::SETUP_TIME;
use super::pack::{PackedAttr, PackedKnown, map_present};
use super::patience::Patience;
use super::process::Process;
use super::supervisor::{IsCancelled, Setback, pause_unless};
use super::wire::{self, Node, Reply, Request};
use super::{Supervisor, call, new_id};
use crate::base::{Error, Result};
use crate::operator::host::{Frame, Known, NodeSpec, Planning, PredictorSettings, serve};

/// A stand-in's instance: all that it takes to create the real kernel again.
pub(super) struct Proxy {
    pub(super) id: u64,
    pub(super) spec: NodeSpec,
    pub(super) inputs: Vec<Option<Known>>,
    threads: [usize; 2],
    /// The process in which it was last created.
    created_in: Mutex<u64>,
}

/// A stand-in's ordered state.
pub(super) struct OrderedState {
    pub(super) id: u64,
    /// The process that has the real one, or 0 before the first call.
    pub(super) home: AtomicU64,
}

/// What a call is made to.
#[derive(Clone)]
pub(super) struct Callee {
    pub(super) proxy: Arc<Proxy>,
    pub(super) state: Option<Arc<OrderedState>>,
}

/// The worker keeps pooled states by itself.
pub(super) fn kernel(device: i32, has_ordered_state: bool) -> abi::Kernel {
    abi::Kernel {
        size: size_of::<abi::Kernel>() as u64,
        device,
        state: if has_ordered_state { abi::STATE_ORDERED } else { abi::STATE_NONE },
        context: ptr::null_mut(),
        create: None,
        destroy: Some(destroy),
        state_new: Some(state_new),
        state_free: Some(state_free),
        run: Some(run),
    }
}

pub(super) fn supervisor(spec: &NodeSpec) -> Result<&Supervisor> {
    spec.operator.plugin.supervisor.as_ref().ok_or_else(|| Error::misuse("it is not isolated"))
}

/// Creates the real kernel, and returns the stand-in's instance.
pub(crate) fn create(
    spec: &NodeSpec,
    predictor: &PredictorSettings,
    inputs: &[Option<&Known>],
    is_on_gpu: bool,
) -> Result<*mut c_void> {
    if is_on_gpu {
        // Not as unsupported, which would move the node to the CPU without a word.
        return Err(Error::invalid(
            "the plugin is isolated, and a CUDA kernel cannot run in a worker process; load the \
             plugin without isolation, or run this node on the CPU",
        ));
    }
    let proxy = Proxy {
        id: new_id(),
        spec: spec.clone(),
        inputs: inputs.iter().map(|input| input.cloned()).collect(),
        threads: [predictor.threads, predictor.library_threads],
        created_in: Mutex::new(0),
    };
    supervisor(spec)?.attempt(|process| proxy.create_in(process, &|| false))?;
    Ok(Box::into_raw(Box::new(Arc::new(proxy))).cast())
}

impl Proxy {
    pub(super) fn create_in(
        &self,
        process: &Arc<Process>,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<(), Setback> {
        let mut created_in = loop {
            match self.created_in.try_lock() {
                Some(turn) => break turn,
                None => pause_unless(is_cancelled)?,
            }
        };
        if *created_in != process.id {
            let inputs: Vec<_> = self.inputs.iter().map(Option::as_ref).collect();
            let request = |node| Request::Create(node, self.id, self.threads);
            match ask_about(&self.spec, &inputs, process, is_cancelled, request)? {
                Reply::Done(_) => *created_in = process.id,
                other => return Err(process.unexpected(other)),
            }
        }
        Ok(())
    }

    /// Has the workers let go of the kernel or of a state.
    fn free(&self, id: u64) {
        for process in supervisor(&self.spec).map(Supervisor::running).unwrap_or_default() {
            let patience = Patience::new(&self.spec.name, 0, Some(SETUP_TIME));
            _ = ask(&process, patience, &|| false, |_| Ok(Request::Free(id)));
        }
    }
}

fn ask_about(
    spec: &NodeSpec,
    inputs: &[Option<&Known>],
    process: &Arc<Process>,
    is_cancelled: IsCancelled<'_>,
    request: impl FnOnce(Node) -> Request,
) -> Result<Reply, Setback> {
    ask(process, Patience::new(&spec.name, 0, process.launch.setup_time()), is_cancelled, |lane| {
        Ok(request(Node {
            operator: (spec.operator.name.to_string(), spec.operator.info.first_opset),
            name: spec.name.to_string(),
            opset: spec.opset,
            attrs: map_present(&spec.attrs, |attr| PackedAttr::pack(attr, lane))?,
            inputs: map_present(inputs, |known| PackedKnown::pack(known, lane))?,
            num_outputs: spec.num_outputs,
        }))
    })
}

/// Makes a request whose reply has no elements.
fn ask(
    process: &Arc<Process>,
    mut patience: Patience,
    is_cancelled: IsCancelled<'_>,
    request: impl FnOnce(&mut Lane) -> Result<Request>,
) -> Result<Reply, Setback> {
    process.with_lane(|lane| {
        let lane = lane.as_mut().ok_or_else(wire::garbled)?;
        let request = request(lane)?;
        lane.expire_if_grown(); // by weights, whose room no call will need
        process.exchange(lane, &request, &mut patience, is_cancelled)
    })
}

pub(super) unsafe extern "C" fn infer(
    _: *mut c_void,
    node: *mut abi::Node,
    _: *const abi::NodeArgs,
) -> *mut abi::Status {
    // SAFETY: only this host calls a stand-in, and its node handles are these.
    let Planning { spec, inputs, outputs, .. } = unsafe { &mut *node.cast::<Planning<'_>>() };
    serve(|| {
        let inferred = supervisor(spec)?.attempt(|process| {
            match ask_about(spec, inputs, process, &|| false, Request::Infer)? {
                Reply::Inferred(inferred) => Ok(inferred),
                other => Err(process.unexpected(other)),
            }
        })?;
        outputs.iter_mut().zip(inferred).try_for_each(|(to, it)| it.outline().map(|it| *to = it))
    })
}

unsafe extern "C" fn destroy(_: *mut c_void, instance: *mut c_void) -> *mut abi::Status {
    // SAFETY: the box from `create`, at its last use.
    let proxy = unsafe { Box::from_raw(instance.cast::<Arc<Proxy>>()) };
    proxy.free(proxy.id);
    ptr::null_mut()
}

unsafe extern "C" fn state_new(
    _: *mut c_void,
    _: *mut c_void,
    state: *mut *mut c_void,
) -> *mut abi::Status {
    let new = Arc::new(OrderedState { id: new_id(), home: AtomicU64::new(0) });
    // SAFETY: the ABI.
    unsafe { state.write(Box::into_raw(Box::new(new)).cast()) };
    ptr::null_mut()
}

unsafe extern "C" fn state_free(
    _: *mut c_void,
    instance: *mut c_void,
    state: *mut c_void,
) -> *mut abi::Status {
    // SAFETY: the boxes from `create` and from `state_new`, the latter at its last use.
    let (proxy, state) = unsafe {
        (&*instance.cast::<Arc<Proxy>>(), Box::from_raw(state.cast::<Arc<OrderedState>>()))
    };
    if state.home.load(Relaxed) != 0 {
        proxy.free(state.id);
    }
    ptr::null_mut()
}

unsafe extern "C" fn run(
    _: *mut c_void,
    call: *mut abi::Call,
    args: *const abi::RunArgs,
) -> *mut abi::Status {
    // SAFETY: this host's own handle, with the boxes from `create` and `state_new`.
    let (frame, proxy, state) = unsafe {
        let abi::RunArgs { instance, state, .. } = *args;
        let state = state.cast::<Arc<OrderedState>>().as_ref();
        (Frame::of(call), &*instance.cast::<Arc<Proxy>>(), state)
    };
    serve(|| call::run(frame, &Callee { proxy: proxy.clone(), state: state.cloned() }))
}
