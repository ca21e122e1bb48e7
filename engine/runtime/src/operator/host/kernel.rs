//! A kernel created for one node.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use opweave_abi as abi;
use opweave_scheduler::{Group, Name};

use super::expected::Expected;
use super::node::{Known, NodeSpec, device_of};
use super::{PredictorSettings, SharedBlocks, log_failure, to_result};
use crate::base::{Device, Error, Result};
use crate::device::{Gpu, Uses};
use crate::operator::{Operator, PortInfo, isolation};
use crate::tensor::Tensor;
use crate::trace::Label;

/// A pointer that only a plugin's callbacks look behind.
#[derive(Clone, Copy)]
pub(super) struct Opaque(pub(super) *mut c_void);

// SAFETY: by the ABI's rule 5, callbacks and what they are given may be used from any thread.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

impl Opaque {
    pub(super) fn get(&self) -> *mut c_void {
        self.0
    }
}

/// What `create` made of a node. All runs and all clones of a predictor share it.
pub(crate) struct Kernel {
    pub(crate) name: Name,
    pub(crate) operator: Arc<Operator>,
    pub(crate) num_outputs: usize,
    /// For a CUDA kernel: its GPU, and its calls there, which may use memory that it keeps.
    pub(super) cuda: Option<(Arc<Gpu>, Box<Uses>)>,
    pub(super) raw: abi::Kernel,
    pub(super) instance: Opaque,
    /// Its operator's share of the custom-op pool, and its limit.
    pub(crate) group: Group,
    /// For a plugin's operator: the longest that a call may take.
    pub(crate) timeout: Option<Duration>,
    /// For each output, unless they go unchecked.
    pub(super) expected: Vec<Expected>,
    /// Whether a call has taken the stream or a seed, read a value back or called an operator.
    pub(super) is_unrecordable: AtomicBool,
}

// SAFETY: as for `Opaque`, which covers the context in `raw`.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Creates the kernel, and returns it with the positions of the inputs that it released.
    /// Fails as unsupported if there is none for the device.
    pub(crate) fn create(
        spec: &NodeSpec,
        predictor: &PredictorSettings,
        inputs: &[Option<&Known>],
        gpu: Option<&Arc<Gpu>>,
        shared: Option<&SharedBlocks>,
    ) -> Result<(Self, Vec<usize>)> {
        let cuda = gpu.map(|gpu| (gpu.clone(), Box::new(gpu.new_uses())));
        let gpu = gpu.map(Arc::as_ref);
        let Some(&raw) = spec.operator.kernel(device_of(gpu).kind) else {
            let (device, others) =
                (if gpu.is_some() { "cuda" } else { "cpu" }, &spec.operator.info.devices);
            let why =
                format!("it has no kernel for {device}, only for {}", crate::base::list(others));
            return Err(Error::unsupported(why));
        };
        let (_entered, mut instance) = (gpu.map(Gpu::enter).transpose()?, ptr::null_mut());
        let (resources, operator) = (&predictor.resources, spec.operator.clone());
        let planning = spec.plan(resources, inputs, gpu, shared, |node, args| {
            if operator.is_isolated() {
                instance = isolation::create(spec, predictor, inputs, gpu.is_some())?;
            }
            let Some(create) = raw.create else { return Ok(()) };
            // SAFETY: the kernel's own context, with a handle and arguments that outlive the call.
            let create = || unsafe { to_result(create(raw.context, node, args, &mut instance)) };
            operator.math.limit(predictor.library_threads, create)
        })?;
        let kernel = Self {
            name: spec.name.clone(),
            num_outputs: spec.num_outputs,
            cuda,
            raw,
            instance: Opaque(instance),
            group: operator.group.limited_by(resources.limit_of(&operator.info)),
            timeout: resources.call_timeout.filter(|_| operator.info.plugin.is_some()),
            expected: vec![],
            is_unrecordable: false.into(),
            operator,
        };
        Ok((kernel, planning.released))
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.group.limit().is_some()
    }

    /// Whether it runs on the custom-op pool, as any with a limit does.
    #[inline]
    pub(crate) fn may_block(&self) -> bool {
        !self.operator.info.never_blocks || self.is_limited()
    }

    /// Whether, as far as its calls have shown, the shapes and the host's inputs decide all that it does.
    pub(crate) fn can_be_recorded(&self) -> bool {
        let mut ports = self.operator.info.inputs.iter();
        self.operator.info.pure
            && !self.may_block()
            && !self.operator.finishes_later
            && self.raw.state == abi::STATE_NONE
            && !ports.any(|port| port.has(abi::PORT_MUTATED))
            && !self.is_unrecordable.load(Relaxed)
    }

    /// Makes each call fail whose outputs contradict what was inferred from these inputs.
    pub(crate) fn expect<'k>(
        &mut self,
        inputs: &[Option<&Known>],
        outputs: impl Iterator<Item = &'k Known>,
    ) {
        self.expected = outputs.map(|output| Expected::new(output, inputs)).collect();
    }

    pub(super) fn label(&self) -> Label<'_> {
        Label { node: &self.name, operator: &self.operator.name }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.cuda.as_ref().map(|(gpu, _)| gpu)
    }

    pub(crate) fn device(&self) -> Device {
        self.gpu().map_or(Device::Cpu, |gpu| gpu.device())
    }

    /// Whether the tensors at one of its ports are in host memory.
    #[inline]
    pub(crate) fn is_on_host(&self, port: &PortInfo) -> bool {
        self.cuda.is_none() || port.has(abi::PORT_HOST)
    }

    /// Whether a tensor is on the device where one of its ports wants it.
    #[inline]
    pub(super) fn is_in_place(&self, port: &PortInfo, tensor: &Tensor) -> bool {
        match self.gpu().filter(|_| !self.is_on_host(port)) {
            Some(gpu) => !tensor.is_on_host() && gpu.owns(tensor),
            None => tensor.is_on_host(),
        }
    }

    /// Runs a callback that frees something, once the GPU has finished with it.
    pub(super) fn clean_up(&self, callback: impl FnOnce() -> *mut abi::Status) {
        if self.gpu().is_some_and(|gpu| gpu.is_inherited()) {
            return; // neither we nor the callback may call the driver
        }
        let _entered = self.cuda.as_ref().map(|(gpu, calls)| gpu.enter_when_idle(calls));
        // SAFETY: what a callback returns.
        unsafe { log_failure(callback(), format_args!("node `{}`", self.name)) };
    }

    pub(crate) fn has_ordered_state(&self) -> bool {
        self.raw.state == abi::STATE_ORDERED
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Some(destroy) = self.raw.destroy {
            // SAFETY: every call and every state holds the kernel, so this is the last use.
            self.clean_up(|| unsafe { destroy(self.raw.context, self.instance.0) });
        }
    }
}
