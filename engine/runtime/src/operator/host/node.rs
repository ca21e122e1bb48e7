//! A node before any run: inference, and the services of a node handle.

use std::sync::Arc;
use std::{fmt, ptr};

use opweave_abi as abi;
use opweave_plugin::__private::dtype_to_abi;
use opweave_scheduler::Name;
use smallvec::SmallVec;

use super::{SharedBlocks, raw, serve, to_result};
use crate::base::{Error, Result, ensure};
use crate::device::Gpu;
use crate::graph::Attr;
use crate::operator::Operator;
use crate::operator::Resources;
use crate::operator::attrs::Lowered;
use crate::tensor::memory::HOST;
use crate::tensor::{DType, Tensor};

/// What is known of a value before any run.
#[derive(Clone, Default)]
pub(crate) struct Known {
    pub(crate) dtype: Option<DType>,
    /// Negative sizes are unknown, as in the ABI.
    pub(crate) shape: Option<SmallVec<[i64; 4]>>,
    pub(crate) constant: Option<Tensor>,
}

impl Known {
    /// The type and shape of a tensor.
    pub(crate) fn like(tensor: &Tensor) -> Self {
        let shape = tensor.shape().iter().map(|&size| size as i64).collect();
        Self { dtype: Some(tensor.dtype()), shape: Some(shape), constant: None }
    }

    pub(crate) fn constant(tensor: Tensor) -> Self {
        let known = Self::like(&tensor);
        Self { constant: Some(tensor), ..known }
    }

    pub(crate) fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(SmallVec::len)
    }

    /// Whether a tensor agrees with all that is known.
    pub(crate) fn allows(&self, tensor: &Tensor) -> bool {
        let fits = |(&known, &size): (&i64, &usize)| known < 0 || known as usize == size;
        self.dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && self.rank().is_none_or(|rank| rank == tensor.shape().len())
            && self.shape.iter().flatten().zip(tensor.shape()).all(fits)
    }

    fn to_abi(&self) -> abi::Tensor {
        let partial = || abi::Tensor {
            device: HOST,
            dtype: self.dtype.map_or(abi::DataType { code: 0, bits: 0, lanes: 1 }, dtype_to_abi),
            ndim: self.rank().map_or(-1, |rank| rank as i32),
            shape: self.shape.as_ref().map_or(ptr::null(), |shape| shape.as_ptr()),
            ..abi::Tensor::ABSENT
        };
        self.constant.as_ref().map_or_else(partial, Tensor::to_abi)
    }
}

/// Such as `f32 [?, 3]`.
impl fmt::Display for Known {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype.map_or("a tensor", DType::name))?;
        let size = |&size: &i64| if size < 0 { "?".into() } else { size.to_string() };
        let sizes = self.shape.as_ref().map(|sizes| sizes.iter().map(size).collect::<Vec<_>>());
        sizes.map_or(Ok(()), |sizes| write!(f, " [{}]", sizes.join(", ")))
    }
}

/// A use of an operator whose attributes and number of inputs and outputs have been checked.
#[derive(Clone)]
pub(crate) struct NodeSpec {
    pub(crate) name: Name,
    pub(crate) operator: Arc<Operator>,
    pub(crate) opset: i64,
    /// As [`resolve`](crate::operator::attrs::resolve) gives them.
    pub(crate) attrs: Vec<Option<Attr>>,
    pub(crate) num_outputs: usize,
}

/// What a node handle points at.
pub(crate) struct Planning<'a> {
    pub(crate) resources: &'a Resources,
    /// For a CUDA kernel's `create`.
    pub(crate) gpu: Option<&'a Gpu>,
    pub(crate) spec: &'a NodeSpec,
    pub(crate) inputs: &'a [Option<&'a Known>],
    /// For `create`, where later nodes of the plan may use the same constants.
    pub(super) shared: Option<&'a SharedBlocks>,
    pub(crate) outputs: Vec<Known>,
    pub(super) released: Vec<usize>,
}

impl NodeSpec {
    /// Names this node in an error that names no other.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.arising_in(|| self.operator.origin(self.name.as_str()))
    }

    /// Whether the two give the same outputs for the same inputs, if they are pure.
    pub(crate) fn computes_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.operator, &other.operator)
            && (self.opset, self.num_outputs) == (other.opset, other.num_outputs)
            && self.attrs.len() == other.attrs.len()
            && self.attrs.iter().zip(&other.attrs).all(|pair| match pair {
                (Some(a), Some(b)) => a.is_same(b),
                (a, b) => a == b,
            })
    }

    /// Checks the inputs, and tells what the operator and its ports say of the outputs.
    pub(crate) fn infer(
        &self,
        resources: &Resources,
        inputs: &[Option<&Known>],
    ) -> Result<Vec<Known>> {
        let operator = &self.operator;
        for (position, known) in inputs.iter().enumerate() {
            known.map_or(Ok(()), |known| {
                operator.input(position).check("input", known.dtype, known.rank())
            })?;
        }
        let planning =
            self.plan(resources, inputs, None, None, |node, args| match operator.raw.infer {
                // SAFETY: the operator's own context, with a handle and arguments that outlive the call.
                Some(infer) => unsafe { to_result(infer(operator.raw.context, node, args)) },
                None => Ok(()),
            })?;
        let mut outputs = planning.outputs;
        // A name that no input has would tie the size to that of some other value.
        let given = || inputs.iter().flatten().flat_map(|known| known.shape.iter().flatten());
        for size in outputs.iter_mut().flat_map(|known| known.shape.iter_mut().flatten()) {
            if *size < -1 && operator.info.plugin.is_some() && !given().any(|name| name == size) {
                *size = -1;
            }
        }
        for (position, known) in outputs.iter_mut().enumerate() {
            let port = operator.output(position);
            port.check("output", known.dtype, known.rank())?;
            if let [only] = port.types[..] {
                known.dtype = Some(only);
            }
            if let [only] = port.ranks[..] {
                known.shape.get_or_insert_with(|| SmallVec::from_elem(-1, only));
            }
        }
        Ok(outputs)
    }

    /// Lends a node handle and arguments to a callback, and returns what it told the handle.
    pub(super) fn plan<'a>(
        &'a self,
        resources: &'a Resources,
        inputs: &'a [Option<&'a Known>],
        gpu: Option<&'a Gpu>,
        shared: Option<&'a SharedBlocks>,
        callback: impl FnOnce(*mut abi::Node, &abi::NodeArgs) -> Result<()>,
    ) -> Result<Planning<'a>> {
        let attrs = Lowered::new(&self.operator.info.attrs, &self.attrs);
        let raw_inputs: SmallVec<[_; 4]> =
            inputs.iter().map(|input| input.map_or(abi::Tensor::ABSENT, Known::to_abi)).collect();
        let args = abi::NodeArgs {
            size: size_of::<abi::NodeArgs>() as u64,
            opset: self.opset,
            device: device_of(gpu),
            attrs: attrs.raw.as_ptr(),
            num_attrs: attrs.raw.len() as u64,
            inputs: raw_inputs.as_ptr(),
            num_inputs: raw_inputs.len() as u64,
            num_outputs: self.num_outputs as u64,
            other_attrs: attrs.others.as_ptr(),
            num_other_attrs: attrs.others.len() as u64,
            name: abi::Str::new(self.name.as_str().as_bytes()),
        };
        let outputs = vec![Known::default(); self.num_outputs];
        let (spec, released) = (self, vec![]);
        let mut planning = Planning { resources, gpu, spec, inputs, shared, outputs, released };
        callback(ptr::from_mut(&mut planning).cast(), &args)?;
        Ok(planning)
    }
}

/// A GPU or the CPU, for the ABI.
pub(super) fn device_of(gpu: Option<&Gpu>) -> abi::Device {
    gpu.map_or(HOST, Gpu::place)
}

pub(super) unsafe extern "C" fn infer_output(
    node: *mut abi::Node,
    index: u64,
    known: *const abi::Tensor,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    let (planning, known) = unsafe { (&mut *node.cast::<Planning<'_>>(), &*known) };
    serve(|| {
        let output = planning.outputs.get_mut(index as usize);
        let output =
            output.ok_or_else(|| Error::misuse(format_args!("it has no output {index}")))?;
        output.dtype = (known.dtype.bits != 0).then(|| raw::dtype(known.dtype)).transpose()?;
        // SAFETY: the ABI.
        let sizes = (known.ndim >= 0).then(|| unsafe { raw::sizes(known.shape, known.ndim) });
        output.shape = sizes.transpose()?.map(SmallVec::from_slice);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn release_input(
    node: *mut abi::Node,
    index: u64,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    let planning = unsafe { &mut *node.cast::<Planning<'_>>() };
    serve(|| {
        let input = planning.inputs.get(index as usize).copied().flatten();
        ensure!(
            input.is_some_and(|input| input.constant.is_some()),
            "input {index} is not a constant"
        );
        planning.released.push(index as usize);
        Ok(())
    })
}
