//! A node before its runs: checking it, inference, and its kernel and state.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use opweave_abi as abi;

use super::attrs;
use super::loading::{Registered, Registry, expect_clean, list};
use super::memory::{CPU, Memory, Tensor};
use super::services::{serve, to_result};
use crate::attr::Lowered;
use crate::boundary::text;
use crate::{AttrValue, DType, Error, Port, Result, ensure};

/// A use of an operator, with its attributes and its number of outputs checked.
pub(super) struct Spec {
    pub(super) operator: Arc<Registered>,
    pub(super) num_outputs: usize,
    opset: i64,
    attrs: Vec<Option<AttrValue>>,
    /// Those that an operator with open attributes has not declared.
    other_attrs: Vec<(String, AttrValue)>,
}

/// What inference said of an output. Negative sizes are unknown.
#[derive(Clone, Default)]
pub(super) struct Inferred(Option<DType>, Option<Vec<i64>>);

/// What a node handle points at.
struct Planning {
    inputs: Vec<abi::Tensor>,
    outputs: Vec<Inferred>,
    released: Vec<usize>,
}

impl Spec {
    pub(super) fn new(
        registry: &Registry,
        name: &str,
        opset: i64,
        attrs: &[(String, AttrValue)],
        outputs: Option<usize>,
    ) -> Result<Self> {
        let (operator, opset) = registry.find(name, opset)?;
        let is_open = operator.raw.flags & abi::OPERATOR_OPEN_ATTRIBUTES != 0;
        let is_other = |name: &String| is_open && operator.attrs.iter().all(|it| it.name != *name);
        let (other_attrs, attrs): (_, Vec<_>) =
            attrs.iter().cloned().partition(|it| is_other(&it.0));
        let (attrs, ports) = (attrs::resolve(&operator.attrs, &attrs)?, &operator.outputs);
        let num_outputs = outputs.unwrap_or(ports.len());
        let is_spare = |port: &Port| port.has(abi::PORT_OPTIONAL);
        let fits = takes(ports, num_outputs) && ports.iter().skip(num_outputs).all(is_spare);
        ensure!(fits, "it was asked for {num_outputs} outputs, but gives {}", names(ports));
        Ok(Self { operator, num_outputs, opset, attrs, other_attrs })
    }

    /// Checks the inputs of a run, and tells what the operator infers from their types and shapes.
    pub(super) fn infer(&self, inputs: &[Option<Tensor>]) -> Result<Vec<Inferred>> {
        let (ports, given) = (&self.operator.inputs, inputs.len());
        ensure!(takes(ports, given), "it was given {given} inputs, but takes {}", names(ports));
        for position in 0..given.max(ports.len()) {
            let port = port_at(ports, position);
            if let Some(Some(input)) = inputs.get(position) {
                port.check("input", input.dtype, input.shape.len())?;
            } else {
                let is_gap = position < given && port.has(abi::PORT_VARIADIC);
                ensure!(
                    port.has(abi::PORT_OPTIONAL) && !is_gap,
                    "input `{}` is missing",
                    port.name
                );
            }
        }
        let abi::Operator { infer, context, .. } = self.operator.raw;
        let planning = self.plan(inputs, true, |node, args| {
            // SAFETY: the operator's own context, with a handle and arguments that outlive the call.
            infer.map_or(Ok(()), |infer| unsafe { to_result(infer(context, node, args)) })
        })?;
        Ok(planning.outputs)
    }

    pub(super) fn check_inference(&self, inferred: &[Inferred], outputs: &[Tensor]) -> Result<()> {
        for (position, (Inferred(dtype, sizes), output)) in inferred.iter().zip(outputs).enumerate()
        {
            let (found, shape) = (output.dtype, &*output.shape);
            let fits = |(&size, &found): (&i64, &usize)| size < 0 || size as usize == found;
            let differs =
                |sizes: &&Vec<_>| sizes.len() != shape.len() || !sizes.iter().zip(shape).all(fits);
            let said = match (dtype.filter(|&dtype| dtype != found), sizes.as_ref().filter(differs))
            {
                (Some(dtype), _) => dtype.to_string(),
                (_, Some(sizes)) => format!("{sizes:?}"),
                _ => continue,
            };
            let name = &port_at(&self.operator.outputs, position).name;
            let why = format!("output `{name}` is {found} {shape:?}, but was inferred as {said}");
            return Err(Error::misuse(why));
        }
        Ok(())
    }

    /// Creates the CPU kernel, for inputs that `infer` has accepted and any others of their kind.
    pub(super) fn create(self, inputs: &[Option<Tensor>]) -> Result<Arc<Kernel>> {
        let raw = self.operator.kernels.iter().find(|kernel| kernel.device == abi::DEVICE_CPU);
        let raw = *raw.ok_or_else(|| Error::unsupported("it has no kernel for cpu"))?;
        let mut instance = ptr::null_mut();
        let Planning { released, .. } = self.plan(inputs, false, |node, args| {
            let Some(create) = raw.create else { return Ok(()) };
            // SAFETY: the kernel's own context, with a handle and arguments that outlive the call.
            unsafe { to_result(create(raw.context, node, args, &mut instance)) }
        })?;
        let (state, kinds) = (AtomicPtr::default(), kinds(inputs));
        Ok(Arc::new(Kernel { spec: self, raw, instance, released, state, kinds }))
    }

    /// Lends a node handle and arguments to a callback. Only constants have their data.
    fn plan(
        &self,
        inputs: &[Option<Tensor>],
        with_sizes: bool,
        callback: impl FnOnce(*mut abi::Node, &abi::NodeArgs) -> Result<()>,
    ) -> Result<Planning> {
        static UNKNOWN: [i64; abi::MAX_RANK as usize] = [-1; _];
        let known = |input: &Option<Tensor>| match input {
            None => abi::Tensor::ABSENT,
            Some(input) if input.is_constant => input.to_abi(),
            Some(input) => {
                let shape = if with_sizes { input.shape.as_ptr().cast() } else { UNKNOWN.as_ptr() };
                abi::Tensor { data: ptr::null_mut(), shape, ..input.to_abi() }
            }
        };
        let values: Vec<_> =
            self.attrs.iter().map(|attr| attr.as_ref().map(Lowered::new)).collect();
        let attrs: Vec<_> = (values.iter().zip(&self.operator.attrs))
            .map(|(value, attr)| match (value, attr.kind) {
                (Some(value), Some(kind)) => abi::AttrValue { kind, ..value.raw },
                _ => abi::AttrValue::NONE,
            })
            .collect();
        let values: Vec<_> = self.other_attrs.iter().map(|it| Lowered::new(&it.1)).collect();
        let others: Vec<_> = (self.other_attrs.iter().zip(&values))
            .map(|((name, _), value)| abi::NamedAttr { name: text(name), value: value.raw })
            .collect();
        let mut planning = Planning {
            inputs: inputs.iter().map(known).collect(),
            outputs: vec![Inferred::default(); self.num_outputs],
            released: vec![],
        };
        let args = abi::NodeArgs {
            size: size_of::<abi::NodeArgs>() as u64,
            opset: self.opset,
            device: CPU,
            attrs: attrs.as_ptr(),
            num_attrs: attrs.len() as u64,
            inputs: planning.inputs.as_ptr(),
            num_inputs: inputs.len() as u64,
            num_outputs: self.num_outputs as u64,
            other_attrs: others.as_ptr(),
            num_other_attrs: others.len() as u64,
            name: text("test"),
        };
        callback(ptr::from_mut(&mut planning).cast(), &args).map(|()| planning)
    }
}

/// What `create` made of a node, and the state that no call is using.
pub(super) struct Kernel {
    pub(super) spec: Spec,
    pub(super) raw: abi::Kernel,
    pub(super) instance: *mut c_void,
    pub(super) released: Vec<usize>,
    state: AtomicPtr<c_void>,
    /// The types and ranks of the inputs that it was created for.
    kinds: Vec<Option<(DType, usize)>>,
}

// SAFETY: by the ABI's rule 5, callbacks and what they are given may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    pub(super) fn suits(&self, inputs: &[Option<Tensor>]) -> bool {
        self.kinds == kinds(inputs)
    }

    /// The state for one call, made if need be; null if the kernel has none.
    pub(super) fn take_state(&self) -> Result<*mut c_void> {
        let mut state = self.state.swap(ptr::null_mut(), SeqCst);
        let is_needed = state.is_null() && self.raw.state != abi::STATE_NONE;
        if let Some(state_new) = self.raw.state_new.filter(|_| is_needed) {
            // SAFETY: the kernel's own context and instance.
            unsafe { to_result(state_new(self.raw.context, self.instance, &mut state))? };
        }
        Ok(state)
    }

    pub(super) fn keep_state(&self, state: *mut c_void) {
        self.state.store(state, SeqCst);
    }

    pub(super) fn free_state(&self) {
        let state = self.state.swap(ptr::null_mut(), SeqCst);
        if let Some(state_free) = self.raw.state_free.filter(|_| !state.is_null()) {
            // SAFETY: the kernel's own state, which no call is using.
            expect_clean(unsafe { to_result(state_free(self.raw.context, self.instance, state)) });
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.free_state();
        if let Some(destroy) = self.raw.destroy {
            // SAFETY: every call holds the kernel, so this is the instance's last use.
            expect_clean(unsafe { to_result(destroy(self.raw.context, self.instance)) });
        }
    }
}

/// The port of a position that has been accepted. A variadic last one covers all later positions.
pub(super) fn port_at(ports: &[Port], position: usize) -> &Port {
    &ports[position.min(ports.len() - 1)]
}

fn takes(ports: &[Port], count: usize) -> bool {
    count <= ports.len() || ports.last().is_some_and(|last| last.has(abi::PORT_VARIADIC))
}

fn names(ports: &[Port]) -> String {
    list(ports.iter().map(|port| &port.name))
}

fn kinds(inputs: &[Option<Tensor>]) -> Vec<Option<(DType, usize)>> {
    inputs
        .iter()
        .map(|input| input.as_ref().map(|input| (input.dtype, input.shape.len())))
        .collect()
}

pub(super) unsafe extern "C" fn infer_output(
    node: *mut abi::Node,
    index: u64,
    known: *const abi::Tensor,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        let (output, known) =
            ((&mut *node.cast::<Planning>()).outputs.get_mut(index as usize), *known);
        let output = output.ok_or_else(|| Error::misuse(format!("it has no output {index}")))?;
        let sizes = u64::try_from(known.ndim).ok().map(|rank| abi::slice(known.shape, rank).into());
        *output = Inferred(DType::from_abi(known.dtype), sizes);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn release_input(
    node: *mut abi::Node,
    index: u64,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    let planning = unsafe { &mut *node.cast::<Planning>() };
    serve(|| {
        let input = planning.inputs.get(index as usize);
        ensure!(
            input.is_some_and(|input| !input.data.is_null()),
            "input {index} is not a constant"
        );
        planning.released.push(index as usize);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn block_new(
    _: *mut abi::Node,
    bytes: u64,
    block: *mut *mut abi::Block,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    serve(|| {
        let memory = Box::new(Memory::new(bytes as usize)?);
        // SAFETY: the ABI.
        unsafe { (*data, *block) = (memory.address(), Box::into_raw(memory).cast()) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn block_free(block: *mut abi::Block) {
    // SAFETY: the box from `block_new`; the SDK never passes null.
    drop(unsafe { Box::from_raw(block.cast::<Memory>()) });
}
