//! Plain data: strings, tensors and attribute values.

use core::ffi::c_void;

/// Borrowed bytes with a length and no terminator. Names and messages are UTF-8.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Str {
    /// The first byte.
    pub data: *const u8,
    /// The number of bytes.
    pub len: u64,
}

impl Str {
    /// Points at `bytes`, which must outlive every use of the result.
    pub const fn new(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr(), len: bytes.len() as u64 }
    }

    /// Borrows the bytes.
    ///
    /// # Safety
    /// They must stay valid and unchanged for `'a`.
    pub unsafe fn as_bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.data, self.len) }
    }
}

/// Borrows an array that crossed the boundary. A null pointer gives an empty slice.
///
/// # Safety
/// Any other pointer must point at `len` elements that stay valid and unchanged for `'a`.
pub unsafe fn slice<'a, T>(data: *const T, len: u64) -> &'a [T] {
    if data.is_null() || len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { core::slice::from_raw_parts(data, len as usize) }
}

/// Signed integers of 8, 16, 32 or 64 bits. Since 1.1 also of 2 or 4, which are narrow types: an
/// element of such a type takes one byte, and fills its lowest bits.
pub const TYPE_INT: u8 = 0;
/// Unsigned integers of the same widths.
pub const TYPE_UINT: u8 = 1;
/// IEEE floats of 16, 32 or 64 bits.
pub const TYPE_FLOAT: u8 = 2;
/// bfloat16, with 16 bits.
pub const TYPE_BFLOAT: u8 = 4;
/// Booleans, with 8 bits. Each byte is 0 or 1.
pub const TYPE_BOOL: u8 = 6;
/// Byte strings, with 64 bits. For n strings the data is n + 1 unsigned 64-bit offsets that start
/// at 0 and never fall, followed at once by the bytes that they index.
pub const TYPE_STRING: u8 = 128;
/// Since 1.1. A narrow float with 8 bits, which DLPack and ONNX know by the same name.
pub const TYPE_FLOAT8_E4M3FN: u8 = 10;
/// Since 1.1. Likewise.
pub const TYPE_FLOAT8_E4M3FNUZ: u8 = 11;
/// Since 1.1. Likewise.
pub const TYPE_FLOAT8_E5M2: u8 = 12;
/// Since 1.1. Likewise.
pub const TYPE_FLOAT8_E5M2FNUZ: u8 = 13;
/// Since 1.1. Likewise.
pub const TYPE_FLOAT8_E8M0: u8 = 14;
/// Since 1.1. Likewise, with 4 bits.
pub const TYPE_FLOAT4_E2M1: u8 = 17;
/// Since 1.1. A container, with 64 bits: tensors of one type, or maps. A container has one axis, for
/// its length, and no data to read. The extension `opweave.containers` makes and opens it.
pub const TYPE_SEQUENCE: u8 = 129;
/// Since 1.1. A container, with 64 bits: a vector of keys, and a vector of values.
pub const TYPE_MAP: u8 = 130;
/// Since 1.1. A container, with 64 bits and length 0: an optional value that is not there.
pub const TYPE_NONE: u8 = 131;

/// An element type, laid out as DLPack's `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType {
    /// One of the type constants.
    pub code: u8,
    /// The width of an element. During inference, 0 means that the type is unknown.
    pub bits: u8,
    /// 1, or 0 in a tensor that stands for an omitted optional input.
    pub lanes: u16,
}

/// Host memory.
pub const DEVICE_CPU: i32 = 1;
/// The memory of a CUDA device.
pub const DEVICE_CUDA: i32 = 2;

/// Where memory is, laid out as DLPack's `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// One of the device constants.
    pub kind: i32,
    /// Which device of that kind.
    pub index: i32,
}

/// The most axes that a tensor has.
pub const MAX_RANK: u32 = 32;

/// A tensor, laid out as DLPack's `DLTensor`. Rank 0 and empty tensors are ordinary.
///
/// It owns nothing, and its data is read-only unless an item says otherwise. An omitted optional
/// input is all zeros. In `infer` and `create` a tensor tells what is known before any run, and
/// parts of it may be unknown.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// The elements, aligned for their type. Null if the value is unknown, was released, or is an
    /// input of which only the shape was asked for; never null because the tensor is empty.
    pub data: *mut c_void,
    /// Where `data` is.
    pub device: Device,
    /// The rank, or -1 if it is unknown.
    pub ndim: i32,
    /// The element type.
    pub dtype: DataType,
    /// `ndim` sizes. A negative size is unknown; within one graph, equal numbers below -1 stand
    /// for the same unknown size.
    pub shape: *const i64,
    /// Steps in elements, or null for row-major order without gaps. Always null unless the input
    /// has the strided hint.
    pub strides: *const i64,
    /// Always 0.
    pub byte_offset: u64,
}

impl Tensor {
    /// An omitted optional input.
    pub const ABSENT: Self = Self {
        data: core::ptr::null_mut(),
        device: Device { kind: 0, index: 0 },
        ndim: 0,
        dtype: DataType { code: 0, bits: 0, lanes: 0 },
        shape: core::ptr::null(),
        strides: core::ptr::null(),
        byte_offset: 0,
    };
}

/// No value: an attribute without a default that the node does not set.
pub const ATTR_NONE: u32 = 0;
/// Signed 64-bit integers, as `int64_t`.
pub const ATTR_INT: u32 = 1;
/// 64-bit floats, as `double`. The host converts integers.
pub const ATTR_FLOAT: u32 = 2;
/// Byte strings, as string structs. The host turns a pipeline's file reference into its content.
pub const ATTR_STRING: u32 = 3;
/// Tensor structs in host memory.
pub const ATTR_TENSOR: u32 = 4;
/// Signed 64-bit integers that are 0 or 1.
pub const ATTR_BOOL: u32 = 5;
/// Added to another kind: a list of any length in place of exactly one value.
pub const ATTR_LIST: u32 = 256;

/// The value of an attribute. It owns nothing, and lives as long as the struct that holds it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttrValue {
    /// One of the attribute kinds.
    pub kind: u32,
    /// The number of elements at `data`.
    pub count: u64,
    /// The elements.
    pub data: *const c_void,
}

impl AttrValue {
    /// No value.
    pub const NONE: Self = Self { kind: ATTR_NONE, count: 0, data: core::ptr::null() };
}

/// An attribute's name and value.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NamedAttr {
    /// The name.
    pub name: Str,
    /// The value.
    pub value: AttrValue,
}
