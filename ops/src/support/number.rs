//! Arithmetic and conversion for every numeric element type, and choosing among them at run time.

use std::slice;

use half::slice::HalfFloatSliceExt;
use opweave_plugin::__private::{narrow, widen};
use opweave_plugin::{DType, Element, bf16, f16};

/// The floating-point types.
pub(crate) const FLOATS: &[DType] = NUMBERS.split_at(4).0;
/// The types that have negative numbers.
pub(crate) const SIGNED: &[DType] = NUMBERS.split_at(8).0;
/// The types that implement [`Number`].
pub(crate) const NUMBERS: &[DType] = {
    use DType::*;
    &[F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]
};

/// Evaluates an expression of type `Result` with `$T` standing for the Rust type of a [`DType`],
/// which is one of those listed, or else any of [`NUMBERS`].
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::support::number::with_type!($dtype, $T in [
            opweave_plugin::f16, opweave_plugin::bf16, f32, f64,
            i8, i16, i32, i64, u8, u16, u32, u64
        ] => $body)
    };
    ($dtype:expr, $T:ident in [$($rust:ty),*] => $body:expr) => {
        match $dtype {
            $(<$rust as opweave_plugin::Element>::DTYPE => {
                type $T = $rust;
                $body
            })*
            other => Err(opweave_plugin::Error::unsupported(format_args!(
                "{other} elements are not supported"
            ))),
        }
    };
}
pub(crate) use with_type;

/// An element of any type, without loss.
#[derive(Clone, Copy)]
pub(crate) enum Exact {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

/// A number or a boolean.
pub(crate) trait Convert: Element {
    fn to_exact(self) -> Exact;

    fn from_exact(value: Exact) -> Self;

    /// Converts as Rust's `as` does: integers wrap, and floats saturate when they become integers.
    #[inline(always)]
    fn cast<T: Convert>(self) -> T {
        T::from_exact(self.to_exact())
    }

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value.cast()
    }
}

impl Convert for bool {
    fn to_exact(self) -> Exact {
        Exact::Unsigned(self.into())
    }

    fn from_exact(value: Exact) -> Self {
        f64::from_exact(value) != 0.0
    }
}

/// A float, or an integer whose arithmetic wraps. Its default is zero.
pub(crate) trait Number: Convert {
    /// What no other number is below.
    const LOWEST: Self;
    /// What no other number is above.
    const HIGHEST: Self;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn neg(self) -> Self;
    fn abs(self) -> Self;
    /// `None` if an integer is divided by zero. Integers round towards zero.
    fn div(self, other: Self) -> Option<Self>;

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }

    /// The nearest number in a range, or `max` if that is empty. NaN stays.
    #[inline(always)]
    fn clipped(self, min: Self, max: Self) -> Self {
        let raised = if self < min { min } else { self };
        if raised > max { max } else { raised }
    }

    /// Whether it comes after `other` in the order that has NaN last.
    #[inline(always)]
    fn outranks(self, other: Self) -> bool {
        self > other || self.is_nan() && !other.is_nan()
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! convert {
    ($($rust:ty: $variant:ident, |$x:ident| $narrow:expr;)*) => {$(
        impl Convert for $rust {
            #[inline(always)]
            fn to_exact(self) -> Exact {
                Exact::$variant(self.into())
            }

            #[inline(always)]
            fn from_exact(value: Exact) -> Self {
                match value {
                    Exact::Signed($x) => $narrow,
                    Exact::Unsigned($x) => $narrow,
                    Exact::Float($x) => $narrow,
                }
            }
        }
    )*};
}

/// The `f32` that rounds to the same 16-bit float as the number itself does.
trait ToOdd {
    fn to_odd(self) -> f32;
}

impl ToOdd for f64 {
    #[inline(always)]
    fn to_odd(self) -> f32 {
        narrow(self)
    }
}

impl ToOdd for i64 {
    fn to_odd(self) -> f32 {
        narrow(widen(self.into()))
    }
}

impl ToOdd for u64 {
    fn to_odd(self) -> f32 {
        narrow(widen(self.into()))
    }
}

convert! {
    f16: Float, |x| f16::from_f32(x.to_odd());
    bf16: Float, |x| bf16::from_f32(x.to_odd());
    f32: Float, |x| x as _;
    f64: Float, |x| x as _;
}

macro_rules! floats {
    ($($rust:ty),*) => {$(
        impl Number for $rust {
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn sub(self, other: Self) -> Self { self - other }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn neg(self) -> Self { -self }
            #[inline(always)]
            fn abs(self) -> Self { self.copysign(Self::default()) }
            #[inline(always)]
            fn div(self, other: Self) -> Option<Self> { Some(self / other) }
        }
    )*};
}

floats!(f16, bf16, f32, f64);

macro_rules! integers {
    ($($rust:ty),* => $variant:ident) => {$(
        convert!($rust: $variant, |x| x as _;);

        impl Number for $rust {
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            fn sub(self, other: Self) -> Self { self.wrapping_sub(other) }
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn neg(self) -> Self { self.wrapping_neg() }
            fn abs(self) -> Self { self.abs_diff(0) as Self }
            fn div(self, other: Self) -> Option<Self> {
                (other != 0).then(|| self.wrapping_div(other))
            }
        }
    )*};
}

integers!(i8, i16, i32, i64 => Signed);
integers!(u8, u16, u32, u64 => Unsigned);

/// The same elements, if they have the type `T`.
#[inline(always)]
pub(crate) fn as_type<A: Element, T: Element>(elements: &[A]) -> Option<&[T]> {
    // SAFETY: an element type has one Rust type.
    (A::DTYPE == T::DTYPE)
        .then(|| unsafe { slice::from_raw_parts(elements.as_ptr().cast(), elements.len()) })
}

/// Like [`as_type`].
#[inline(always)]
pub(crate) fn as_type_mut<A: Element, T: Element>(elements: &mut [A]) -> Option<&mut [T]> {
    // SAFETY: the same.
    (A::DTYPE == T::DTYPE)
        .then(|| unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), elements.len()) })
}

/// Converts each element of `from` into its place in `to`.
pub(crate) fn convert<A: Convert, B: Convert>(from: &[A], to: &mut [B]) {
    let len = from.len().min(to.len());
    let (from, to) = (&from[..len], &mut to[..len]);
    // The processor converts whole vectors of these.
    if let (Some(from), Some(to)) = (as_type::<_, f16>(from), as_type_mut(to)) {
        return from.convert_to_f32_slice(to);
    }
    if let (Some(from), Some(to)) = (as_type(from), as_type_mut::<_, f16>(to)) {
        return to.convert_from_f32_slice(from);
    }
    for (to, from) in to.iter_mut().zip(from) {
        *to = from.cast();
    }
}
