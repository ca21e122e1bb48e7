//! Element types.

use std::fmt;

use half::{bf16, f16};
use opweave_abi as abi;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors hold. Strings have accessors of their own.
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    label = "write `f16`, `bf16`, `f32`, `f64`, `i8` to `i64`, `u8` to `u64` or `bool`"
)]
pub trait Element:
    sealed::Sealed + Copy + Default + PartialOrd + fmt::Debug + Send + Sync + 'static
{
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $code:ident $bits:literal $($rust:ty)?;)*) => {
        /// The type of a tensor's elements, or the kind of a [container](Self::CONTAINERS).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            const EVERY: &[Self] = &[$(Self::$variant),*];

            /// The name that pipelines and messages use, such as `f32` or `string`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[inline]
            pub(crate) const fn to_abi(self) -> abi::DataType {
                match self {
                    $(Self::$variant => abi::DataType { code: abi::$code, bits: $bits, lanes: 1 },)*
                }
            }

            #[inline]
            pub(crate) const fn from_abi(dtype: abi::DataType) -> Option<Self> {
                match (dtype.code, dtype.bits, dtype.lanes) {
                    $((abi::$code, $bits, 1) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        $($(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )?)*
    };
}

dtypes! {
    F16 "f16" TYPE_FLOAT 16 f16;
    BF16 "bf16" TYPE_BFLOAT 16 bf16;
    F32 "f32" TYPE_FLOAT 32 f32;
    F64 "f64" TYPE_FLOAT 64 f64;
    I8 "i8" TYPE_INT 8 i8;
    I16 "i16" TYPE_INT 16 i16;
    I32 "i32" TYPE_INT 32 i32;
    I64 "i64" TYPE_INT 64 i64;
    U8 "u8" TYPE_UINT 8 u8;
    U16 "u16" TYPE_UINT 16 u16;
    U32 "u32" TYPE_UINT 32 u32;
    U64 "u64" TYPE_UINT 64 u64;
    Bool "bool" TYPE_BOOL 8 bool;
    String "string" TYPE_STRING 64;
    I4 "i4" TYPE_INT 4;
    U4 "u4" TYPE_UINT 4;
    I2 "i2" TYPE_INT 2;
    U2 "u2" TYPE_UINT 2;
    F8E4M3FN "f8e4m3fn" TYPE_FLOAT8_E4M3FN 8;
    F8E4M3FNUZ "f8e4m3fnuz" TYPE_FLOAT8_E4M3FNUZ 8;
    F8E5M2 "f8e5m2" TYPE_FLOAT8_E5M2 8;
    F8E5M2FNUZ "f8e5m2fnuz" TYPE_FLOAT8_E5M2FNUZ 8;
    F8E8M0 "f8e8m0" TYPE_FLOAT8_E8M0 8;
    F4E2M1 "f4e2m1" TYPE_FLOAT4_E2M1 4;
    Sequence "sequence" TYPE_SEQUENCE 64;
    Map "map" TYPE_MAP 64;
    None "none" TYPE_NONE 64;
}

impl DType {
    /// The ordinary types, which a port allows unless it lists some.
    pub const ALL: &[Self] = Self::EVERY.split_at(Self::I4 as usize).0;
    /// The types of quantised models that Rust lacks. An element takes one byte, and fills its lowest
    /// bits.
    pub const NARROW: &[Self] =
        Self::EVERY.split_at(Self::Sequence as usize).0.split_at(Self::ALL.len()).1;
    /// Sequences, maps, and the optional value that is not there. A container has one axis, for its
    /// length, and holds tensors in place of elements.
    pub const CONTAINERS: &[Self] = Self::EVERY.split_at(Self::Sequence as usize).1;

    /// Whether it is one of [`CONTAINERS`](Self::CONTAINERS).
    #[inline]
    pub const fn is_container(self) -> bool {
        self as usize >= Self::Sequence as usize
    }

    /// The bytes of one element; for strings, of one offset.
    #[inline]
    pub const fn size(self) -> usize {
        (self.to_abi().bits as usize).div_ceil(8)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
