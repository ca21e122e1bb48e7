//! `OrtKernelInfo`: what a library may know of a node. Kernels keep it, so it owns all of that.

use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use opweave_plugin::{DType, Error, Node, Result};

use crate::attrs::{Attr, give_text};
use crate::custom_op::CustomOp;
use crate::shape::{Shape, every_type};
use crate::status::Text;
use crate::table::Out;
use crate::value::{Value, lock};

/// The attribute that lists the types of a node's outputs, for an operator that leaves them open.
pub const OUTPUT_TYPES: &str = "output_types";

/// It is always in an `Arc`.
pub(crate) struct Info {
    pub(crate) operator: Arc<CustomOp>,
    name: String,
    attrs: Vec<Attr>,
    pub(crate) inputs: Vec<Option<Shape>>,
    /// Their types, where the node or inference tells them.
    pub(crate) outputs: Vec<Option<DType>>,
    /// Whether the operator has inference that has not run, and might tell of other types.
    pub(crate) awaits_inference: bool,
    constants: Vec<Mutex<Constant>>,
}

/// An input's value, which is copied only if the library asks for it while its kernel is created.
enum Constant {
    Unknown,
    Lent(Value<'static>),
    Kept(Value<'static>),
}

impl Info {
    pub(crate) fn new(operator: &Arc<CustomOp>, node: &Node<'_>) -> Result<Self> {
        let attrs: Vec<_> = node.attrs()?.iter().map(Attr::new).collect::<Result<_>>()?;
        let listed = attrs.iter().find(|attr| attr.name.to_bytes() == OUTPUT_TYPES.as_bytes());
        let output = |at| {
            let name = listed?.strings().get(at)?;
            every_type().find(|dtype| dtype.name().as_bytes() == name)
        };
        let inputs = (0..node.num_inputs()).map(|at| node.input(at).ok().map(|it| Shape::of(&it)));
        Ok(Self {
            operator: operator.clone(),
            name: node.name().into(),
            inputs: inputs.collect(),
            outputs: (0..node.num_outputs()).map(output).collect(),
            constants: (0..node.num_inputs()).map(|_| Constant::Unknown.into()).collect(),
            awaits_inference: !operator.functions.infer.is_null(),
            attrs,
        })
    }

    /// Lets the library see the node's constants during `work`.
    pub(crate) fn lending<T>(&self, node: &Node<'_>, work: impl FnOnce() -> T) -> T {
        for (at, constant) in self.constants.iter().enumerate() {
            if let Some(Ok(value)) =
                node.input(at).ok().and_then(|it| it.value()).map(Value::borrow)
            {
                // SAFETY: it is taken back below, while the node lives. `work` does not unwind.
                *lock(constant) = Constant::Lent(unsafe { mem::transmute::<Value, Value>(value) });
            }
        }
        let result = work();
        let lent = self.constants.iter().map(lock).filter(|it| matches!(**it, Constant::Lent(_)));
        lent.for_each(|mut constant| *constant = Constant::Unknown);
        result
    }

    pub(crate) fn attr(&self, name: Text) -> Result<&Attr> {
        let found = self.attrs.iter().find(|attr| attr.name.to_bytes() == name.bytes());
        found.ok_or_else(|| Error::invalid(format_args!("attribute `{name}` must be set")))
    }

    pub(crate) fn input(&self, index: usize) -> Result<&Shape> {
        let input = self.inputs.get(index).and_then(Option::as_ref);
        input.ok_or_else(|| Error::invalid(format_args!("input {index} is missing")))
    }

    /// The type of an output, given those of the inputs.
    #[inline]
    pub(crate) fn output_type(
        &self,
        index: usize,
        input_type: impl Fn(usize) -> Option<DType>,
    ) -> Option<DType> {
        let stated = || *self.outputs.get(index)?;
        let followed = || {
            input_type(self.operator.input_followed_by(index).filter(|_| !self.awaits_inference)?)
        };
        self.operator.output(index)?.dtype.or_else(stated).or_else(followed)
    }
}

entries! {
    fn KernelInfo_GetInputCount(info: &Info, out: Out<usize>) {
        out.write(info.inputs.len());
    }

    fn KernelInfo_GetOutputCount(info: &Info, out: Out<usize>) {
        out.write(info.outputs.len());
    }

    fn KernelInfo_GetInputName(info: &Info, index: usize, out: *mut u8, size: *mut usize) {
        let name = info.input(index).map(|_| format!("input_{index}")).unwrap_or_default();
        // SAFETY: the API.
        unsafe { give_text(name.as_bytes(), out, size)? };
    }

    fn KernelInfo_GetOutputName(_info: &Info, index: usize, out: *mut u8, size: *mut usize) {
        // SAFETY: the API.
        unsafe { give_text(format!("output_{index}").as_bytes(), out, size)? };
    }

    fn KernelInfo_GetInputTypeInfo(info: &Info, index: usize, out: Out<Box<Shape>>) {
        out.write(Box::new(info.input(index)?.clone()));
    }

    fn KernelInfo_GetOutputTypeInfo(info: &Info, index: usize, out: Out<Box<Shape>>) {
        let dtype = info.output_type(index, |at| info.input(at).ok()?.dtype);
        out.write(Box::new(Shape { dtype, lacks_rank: true, ..Shape::default() }));
    }

    fn KernelInfo_GetNodeName(info: &Info, out: *mut u8, size: *mut usize) {
        // SAFETY: the API.
        unsafe { give_text(info.name.as_bytes(), out, size)? };
    }

    fn KernelInfo_GetOperatorDomain(info: &Info, out: *mut u8, size: *mut usize) {
        // SAFETY: the API.
        unsafe { give_text(info.operator.domain.as_bytes(), out, size)? };
    }

    fn KernelInfo_GetOperatorType(info: &Info, out: *mut u8, size: *mut usize) {
        // SAFETY: the API.
        unsafe { give_text(info.operator.name.as_bytes(), out, size)? };
    }

    fn KernelInfo_GetOperatorSinceVersion(info: &Info, out: Out<i32>) {
        out.write(*info.operator.opsets.start() as i32);
    }

    fn KernelInfoGetConstantInput_tensor(
        info: &Info, index: usize, is_constant: Out<i32>, out: Out<*const Value<'static>>,
    ) {
        let mut constant = info.constants.get(index).map(lock);
        if let Some(constant) = constant.as_deref_mut()
            && let Constant::Lent(value) = constant
        {
            *constant = Constant::Kept(value.copy()?);
        }
        let kept = if let Some(Constant::Kept(value)) = constant.as_deref() { value } else { ptr::null() };
        is_constant.write((!kept.is_null()).into());
        out.write(kept);
    }

    fn CopyKernelInfo(info: *const Info, out: Out<*const Info>) {
        // SAFETY: by the API it is live, and it came from `Arc::as_ptr`.
        unsafe { Arc::increment_strong_count(info) };
        out.write(info);
    }

    plain:
    fn ReleaseKernelInfo(info: *const Info) {
        if !info.is_null() {
            // SAFETY: by the API it is from `CopyKernelInfo`.
            unsafe { Arc::decrement_strong_count(info) };
        }
    }
}
