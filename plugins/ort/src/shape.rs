//! Element types, and `OrtTensorTypeAndShapeInfo`, which also serves as `OrtTypeInfo`.

use std::ffi::{CString, c_char};

use opweave_plugin::__private::abi;
use opweave_plugin::{DType, Dim, Error, Known, Result};
use smallvec::SmallVec;

use crate::status::{Text, c_string};
use crate::table::Out;

pub(crate) const TENSOR: i32 = 1;

/// ONNX's numbers, where an element is stored as it is here.
const TYPES: [(i32, DType); 18] = {
    use DType::*;
    [
        (1, F32),
        (7, I64),
        (2, U8),
        (3, I8),
        (4, U16),
        (5, I16),
        (6, I32),
        (8, String),
        (9, Bool),
        (10, F16),
        (11, F64),
        (12, U32),
        (13, U64),
        (16, BF16),
        (17, F8E4M3FN),
        (18, F8E4M3FNUZ),
        (19, F8E5M2),
        (20, F8E5M2FNUZ),
    ]
};

pub(crate) fn every_type() -> impl Iterator<Item = DType> {
    TYPES.into_iter().map(|(_, dtype)| dtype)
}

#[inline]
pub(crate) fn number(dtype: Option<DType>) -> i32 {
    TYPES.iter().find(|it| Some(it.1) == dtype).map_or(0, |it| it.0)
}

/// `None` stands for any.
pub(crate) fn dtype(number: i32) -> Result<Option<DType>> {
    match TYPES.iter().find(|it| it.0 == number) {
        None if number != 0 => {
            Err(Error::unsupported(format_args!("ONNX's element type {number} is not supported")))
        }
        found => Ok(found.map(|it| it.1)),
    }
}

#[derive(Clone, Default)]
pub(crate) struct Shape {
    pub(crate) dtype: Option<DType>,
    pub(crate) sizes: SmallVec<[i64; 5]>,
    /// Those of unknown sizes. It may be empty.
    pub(crate) names: Vec<CString>,
    pub(crate) lacks_rank: bool,
}

impl Shape {
    #[inline]
    pub(crate) fn new(dtype: DType, sizes: &[usize]) -> Self {
        let sizes = sizes.iter().map(|&size| size as i64).collect();
        Self { dtype: Some(dtype), sizes, names: vec![], lacks_rank: false }
    }

    pub(crate) fn of(known: &Known<'_>) -> Self {
        let size = |dim: &Dim| dim.size().map_or(-1, |size| size as i64);
        let sizes = known.shape().unwrap_or_default().iter().map(size).collect();
        Self { dtype: known.dtype(), sizes, names: vec![], lacks_rank: known.shape().is_none() }
    }

    /// -1 if it is unknown.
    #[inline]
    pub(crate) fn count(&self) -> i64 {
        let times = |count: i64, &size: &i64| count.checked_mul(size).filter(|_| size >= 0);
        self.sizes.iter().try_fold(1, times).unwrap_or(-1)
    }
}

/// The library may pass on the null that it got for an omitted input.
#[inline]
pub(crate) fn given<T>(handle: Option<T>) -> Result<T> {
    handle.ok_or_else(|| Error::invalid("it needs an input that the node does not have"))
}

/// # Safety
/// There must be room for `room` elements at `to`.
#[inline]
pub(crate) unsafe fn store<T>(elements: impl Iterator<Item = T>, to: *mut T, room: usize) {
    // SAFETY: the caller's promise.
    elements.take(room).enumerate().for_each(|(at, it)| unsafe { to.add(at).write_unaligned(it) });
}

entries! {
    fn CreateTensorTypeAndShapeInfo(out: Out<Box<Shape>>) {
        out.write(Box::default());
    }

    fn SetTensorElementType(shape: &mut Shape, number: i32) {
        shape.dtype = dtype(number)?;
    }

    fn SetDimensions(shape: &mut Shape, sizes: *const i64, rank: usize) {
        // SAFETY: the API.
        shape.sizes = unsafe { abi::slice(sizes, rank as u64) }.into();
    }

    fn SetSymbolicDimensions(shape: &mut Shape, names: *const Text, rank: usize) {
        // SAFETY: the API.
        let names = unsafe { abi::slice(names, rank as u64) };
        shape.names = names.iter().map(|name| c_string(name.bytes())).collect();
    }

    fn GetTensorElementType(shape: Option<&Shape>, out: Out<i32>) {
        out.write(number(given(shape)?.dtype));
    }

    fn GetDimensionsCount(shape: Option<&Shape>, out: Out<usize>) {
        out.write(given(shape)?.sizes.len());
    }

    fn GetDimensions(shape: Option<&Shape>, out: *mut i64, room: usize) {
        // SAFETY: the API.
        unsafe { store(given(shape)?.sizes.iter().copied(), out, room) };
    }

    fn GetSymbolicDimensions(shape: Option<&Shape>, out: *mut *const c_char, room: usize) {
        let Shape { sizes, names, .. } = given(shape)?;
        let name = |axis| names.get(axis).map_or(c"", CString::as_c_str).as_ptr();
        // SAFETY: the API.
        unsafe { store((0..sizes.len()).map(name), out, room) };
    }

    fn GetTensorShapeElementCount(shape: Option<&Shape>, out: Out<i64>) {
        out.write(given(shape)?.count());
    }

    fn CastTypeInfoToTensorInfo(shape: *const Shape, out: Out<*const Shape>) {
        out.write(shape);
    }

    fn GetOnnxTypeFromTypeInfo(_shape: *const Shape, out: Out<i32>) {
        out.write(TENSOR);
    }

    plain:
    fn TensorTypeAndShape_HasShape(shape: &Shape) -> bool {
        !shape.lacks_rank
    }

    fn ReleaseTensorTypeAndShapeInfo(_shape: Option<Box<Shape>>) {}

    fn ReleaseTypeInfo(_shape: Option<Box<Shape>>) {}
}
