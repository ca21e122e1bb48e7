//! A node before any run: its attributes, and what is known of its inputs.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::{fmt, slice};

use opweave_abi as abi;
use serde_core::de::DeserializeOwned;

use crate::boundary::Host;
use crate::tensor::{fresh, rank};
use crate::{DType, Element, Error, Result, TensorRef, attr_serde};

/// The size of an axis, which may be unknown before a run. Passing an input's unknown size on to
/// an output tells the engine that the two are equal.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Dim(i64);

impl Dim {
    /// A size of which nothing is known.
    pub const UNKNOWN: Self = Self(-1);

    /// The size, if it is known.
    pub fn size(self) -> Option<usize> {
        usize::try_from(self.0).ok()
    }

    /// Whether the two sizes are equal in every run.
    pub fn is_same(self, other: Self) -> bool {
        self.0 == other.0 && self.0 != Self::UNKNOWN.0
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        i64::try_from(size).map_or(Self::UNKNOWN, Self)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size() {
            Some(size) => write!(f, "{size}"),
            None => f.write_str("?"),
        }
    }
}

/// What is known of an input before any run.
#[derive(Clone, Copy)]
pub struct Known<'a>(&'a abi::Tensor);

impl<'a> Known<'a> {
    /// The element type.
    pub fn dtype(&self) -> Option<DType> {
        DType::from_abi(self.0.dtype)
    }

    /// The sizes, if the rank is known.
    pub fn shape(&self) -> Option<&'a [Dim]> {
        let rank = u64::try_from(self.0.ndim).ok()?;
        // SAFETY: the host provides `ndim` sizes for `'a`, and `Dim` is transparent.
        Some(unsafe { abi::slice(self.0.shape.cast(), rank) })
    }

    /// The whole tensor, in host memory, if it is a constant.
    pub fn value(&self) -> Option<TensorRef<'a>> {
        // SAFETY: a tensor with data has known sizes, and is constant for `'a`.
        (!self.0.data.is_null()).then(|| unsafe { TensorRef::from_abi(self.0) }.ok())?
    }
}

/// A node of a graph, as inference and a kernel's constructor see it.
pub struct Node<'a> {
    pub(crate) host: Host,
    pub(crate) raw: *mut abi::Node,
    pub(crate) args: &'a abi::NodeArgs,
    pub(crate) attr_names: &'a [String],
}

impl<'a> Node<'a> {
    /// The version of the operator's domain that the graph asks for.
    pub fn opset(&self) -> i64 {
        self.args.opset
    }

    /// Reads a declared attribute.
    pub fn attr<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        // SAFETY: the host's value, which lives as long as the arguments.
        unsafe { attr_serde::read(self.raw_attr(name)?) }
            .map_err(|error| Error::invalid(format_args!("attribute `{name}`: {error}")))
    }

    /// Reads an attribute declared with [`Attr::tensor`](crate::Attr::tensor), if the node sets it.
    pub fn tensor_attr(&self, name: &str) -> Result<Option<TensorRef<'a>>> {
        let value = self.raw_attr(name)?;
        match value.kind {
            abi::ATTR_NONE => Ok(None),
            // SAFETY: this kind holds one constant tensor, which lives as long as the arguments.
            abi::ATTR_TENSOR => unsafe { TensorRef::from_abi(&*value.data.cast()).map(Some) },
            _ => Err(Error::misuse(format_args!("attribute `{name}` is not a tensor"))),
        }
    }

    /// The number of inputs, counting omitted ones that come before the last.
    pub fn num_inputs(&self) -> usize {
        self.args.num_inputs as usize
    }

    /// The number of outputs.
    pub fn num_outputs(&self) -> usize {
        self.args.num_outputs as usize
    }

    /// Whether the node has this input.
    pub fn has_input(&self, index: usize) -> bool {
        self.input(index).is_ok()
    }

    /// What is known of an input.
    pub fn input(&self, index: usize) -> Result<Known<'a>> {
        // SAFETY: the array lives as long as the arguments.
        let inputs = unsafe { abi::slice(self.args.inputs, self.args.num_inputs) };
        let input = inputs.get(index).filter(|input| input.dtype.lanes != 0);
        input.map(Known).ok_or_else(|| Error::invalid(format_args!("input {index} is missing")))
    }

    /// In inference: tells what is known of an output.
    pub fn infer_output(
        &self,
        index: usize,
        dtype: Option<DType>,
        shape: Option<&[Dim]>,
    ) -> Result<()> {
        let known = abi::Tensor {
            dtype: dtype.map_or(abi::DataType { code: 0, bits: 0, lanes: 1 }, DType::to_abi),
            ndim: shape.map_or(-1, rank),
            shape: shape.map_or(ptr::null(), |shape| shape.as_ptr().cast()),
            ..abi::Tensor::ABSENT
        };
        // SAFETY: a live handle.
        unsafe { self.host.check((self.host.infer_output)(self.raw, index as u64, &known)) }
    }

    /// In a kernel's constructor: allocates memory with arbitrary values, for packed weights say.
    pub fn block<T: Element>(&self, len: usize) -> Result<Block<T>> {
        let (mut raw, mut data) = (ptr::null_mut(), ptr::null_mut());
        let bytes = len.saturating_mul(size_of::<T>()) as u64;
        // SAFETY: a live handle; then a new block of this size, which `Block` owns.
        let data = unsafe {
            self.host.check((self.host.block_new)(self.raw, bytes, &mut raw, &mut data))?;
            NonNull::from(fresh::<T>(data, len))
        };
        Ok(Block { host: self.host, raw, data })
    }

    /// In a kernel's constructor: says that runs will read only the type and shape of a constant
    /// input, so that the engine can free it.
    pub fn release_input(&self, index: usize) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { self.host.check((self.host.release_input)(self.raw, index as u64)) }
    }

    fn raw_attr(&self, name: &str) -> Result<&'a abi::AttrValue> {
        // SAFETY: the array lives as long as the arguments.
        let values = unsafe { abi::slice(self.args.attrs, self.args.num_attrs) };
        let value = self.attr_names.iter().zip(values).find(|(declared, _)| *declared == name);
        let undeclared = || Error::misuse(format_args!("attribute `{name}` was not declared"));
        Ok(value.ok_or_else(undeclared)?.1)
    }
}

/// A slice in the engine's memory, aligned to 64 bytes and counted against its limit.
pub struct Block<T> {
    pub(crate) host: Host,
    pub(crate) raw: *mut abi::Block,
    pub(crate) data: NonNull<[T]>,
}

// SAFETY: it owns plain elements, like a `Box<[T]>`, and may be freed on any thread.
unsafe impl<T: Element> Send for Block<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Block<T> {}

impl<T> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block owns the elements.
        unsafe { slice::from_raw_parts(self.data.as_ptr().cast(), self.data.len()) }
    }
}

impl<T> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the block owns the elements, and is borrowed exclusively.
        unsafe { self.data.as_mut() }
    }
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        // SAFETY: the block is ours, and not used again.
        unsafe { (self.host.block_free)(self.raw) }
    }
}
