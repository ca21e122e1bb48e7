//! Vectors of `f32` and of `i32`, with Rust's operators. A right operand may be one number.

use std::ops::{Add, AddAssign, BitAnd, BitXor, Div, Mul, Neg, Shl, Shr, Sub};

use super::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Floats<S: Simd>(S::F, S);

/// Its arithmetic wraps.
#[derive(Clone, Copy)]
pub(crate) struct Ints<S: Simd>(pub(super) S::I, S);

/// The outcome of a comparison in each lane.
#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Simd>(S::M, S);

/// A vector, or a number for all of its lanes.
pub(crate) trait Lanes<S: Simd, V> {
    fn to_vector(self, simd: S) -> V;
}

macro_rules! operators {
    ($vector:ident of $number:ty: $($trait:ident::$method:ident = $instruction:ident),*) => {
        impl<S: Simd> Lanes<S, Self> for $vector<S> {
            #[inline(always)]
            fn to_vector(self, _: S) -> Self {
                self
            }
        }

        impl<S: Simd> Lanes<S, $vector<S>> for $number {
            #[inline(always)]
            fn to_vector(self, simd: S) -> $vector<S> {
                $vector::splat(simd, self)
            }
        }

        $(impl<S: Simd, T: Lanes<S, Self>> $trait<T> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                Self(self.1.$instruction(self.0, other.to_vector(self.1).0), self.1)
            }
        })*
    };
}

operators!(Floats of f32: Add::add = add, Sub::sub = sub, Mul::mul = mul, Div::div = div);
operators!(
    Ints of i32: Add::add = add_ints, Sub::sub = sub_ints, Mul::mul = mul_ints,
    BitAnd::bitand = and, BitXor::bitxor = xor
);

/// Defines methods of [`Floats`], with a name for it and for each other operand.
macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($x:ident $(, $other:ident)*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name(self, $($other: impl Lanes<S, Self>),*) -> $result {
            let $x = self;
            $(let $other = $other.to_vector(self.1);)*
            $body
        }
    )*};
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub(crate) fn splat(simd: S, value: f32) -> Self {
        Self(simd.splat(value), simd)
    }

    /// A vector of this value, for the same instructions.
    #[inline(always)]
    pub(crate) fn like(self, value: f32) -> Self {
        Self::splat(self.1, value)
    }

    /// Loads `count` lanes, or all if that is more, and clears the others.
    ///
    /// # Safety
    /// That many can be read at `from`, which need not be aligned.
    #[inline(always)]
    pub(crate) unsafe fn read(simd: S, from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(
            unsafe {
                if count >= S::LANES { simd.load(from) } else { simd.load_first(from, count) }
            },
            simd,
        )
    }

    /// Stores `count` lanes, or all if that is more.
    ///
    /// # Safety
    /// That many can be written at `to`, which need not be aligned.
    #[inline(always)]
    pub(crate) unsafe fn write(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if count >= S::LANES {
                self.1.store(to, self.0)
            } else {
                self.1.store_first(to, count, self.0)
            }
        }
    }

    /// The first lanes of `from`, filled up with zeros if it is shorter than a vector.
    #[inline(always)]
    pub(crate) fn load(simd: S, from: &[f32]) -> Self {
        // SAFETY: the slice has that many.
        unsafe { Self::read(simd, from.as_ptr(), from.len()) }
    }

    /// The same, filled up with `padding`.
    #[inline(always)]
    pub(crate) fn load_or(simd: S, from: &[f32], padding: f32) -> Self {
        const PLACES: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let lanes = Self::load(simd, from);
        match from.len() >= S::LANES {
            true => lanes,
            false => Self::load(simd, &PLACES).lt(from.len() as f32).select(lanes, padding),
        }
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    pub(crate) fn store(self, to: &mut [f32]) {
        // SAFETY: the slice has that many.
        unsafe { self.write(to.as_mut_ptr(), to.len()) }
    }

    /// Widens the bits of a whole vector of `f16`, or of `bf16`.
    #[inline(always)]
    pub(crate) fn widen(simd: S, from: &[u16], is_f16: bool) -> Self {
        let from = from[..S::LANES].as_ptr();
        // SAFETY: the slice has that many.
        unsafe {
            if is_f16 {
                Self(simd.load_f16(from), simd)
            } else {
                (Ints(simd.load_u16(from), simd) << 16).as_floats()
            }
        }
    }

    /// Applies a function that has no vector form.
    #[inline(always)]
    pub(crate) fn each_lane(self, function: fn(f32) -> f32) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        lanes[..S::LANES].iter_mut().for_each(|lane| *lane = function(*lane));
        Self::load(self.1, &lanes)
    }

    /// Combines all lanes in pairs, and leaves the result in the first.
    #[inline(always)]
    fn reduce(mut self, is_sum: bool) -> f32 {
        for _ in 0..S::LANES.ilog2() {
            let [low, high] = self.interleave(self);
            self = if is_sum { low + high } else { low.max(high) };
        }
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        lanes[0]
    }

    methods! {
        mul_add(x, factor, term) -> Self = Self(x.1.mul_add(x.0, factor.0, term.0), x.1);
        /// The greater, or the other if either is NaN.
        max(x, other) -> Self = Self(x.1.max(x.0, other.0), x.1);
        /// The lesser, or the other if either is NaN.
        min(x, other) -> Self = Self(x.1.min(x.0, other.0), x.1);
        /// NaN stays.
        clamp(x, least, most) -> Self = most.min(least.max(x));
        sqrt(x) -> Self = Self(x.1.sqrt(x.0), x.1);
        floor(x) -> Self = Self(x.1.floor(x.0), x.1);
        ceil(x) -> Self = -(-x).floor();
        round_ties_even(x) -> Self = Self(x.1.round_ties_even(x.0), x.1);
        abs(x) -> Self = (x.bits() & i32::MAX).as_floats();
        copysign(x, sign) -> Self = (x.abs().bits() ^ (sign.bits() & i32::MIN)).as_floats();
        bits(x) -> Ints<S> = Ints(x.1.bits(x.0), x.1);
        /// The lanes of both in turn: those of their first halves, and then those of the second.
        interleave(x, other) -> [Self; 2] = {
            let [low, high] = x.1.interleave(x.0, other.0);
            [Self(low, x.1), Self(high, x.1)]
        };
        sum(x) -> f32 = x.reduce(true);
        /// The greatest lane, if none is NaN.
        greatest(x) -> f32 = x.reduce(false);

        lt(x, other) -> Mask<S> = Mask(x.1.lt(x.0, other.0), x.1);
        le(x, other) -> Mask<S> = Mask(x.1.le(x.0, other.0), x.1);
        gt(x, other) -> Mask<S> = other.lt(x);
        ge(x, other) -> Mask<S> = other.le(x);
        eq(x, other) -> Mask<S> = Mask(x.1.eq(x.0, other.0), x.1);
    }
}

impl<S: Simd> AddAssign for Floats<S> {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<S: Simd> Neg for Floats<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        (self.bits() ^ i32::MIN).as_floats()
    }
}

impl<S: Simd> Mask<S> {
    /// The lanes of `a` where it holds, and those of `b` elsewhere.
    #[inline(always)]
    pub(crate) fn select(
        self,
        a: impl Lanes<S, Floats<S>>,
        b: impl Lanes<S, Floats<S>>,
    ) -> Floats<S> {
        Floats(self.1.select(self.0, a.to_vector(self.1).0, b.to_vector(self.1).0), self.1)
    }

    #[inline(always)]
    pub(crate) fn any(self) -> bool {
        self.1.any(self.0)
    }
}

impl<S: Simd> Ints<S> {
    #[inline(always)]
    pub(crate) fn splat(simd: S, value: i32) -> Self {
        Self(simd.splat_int(value), simd)
    }

    #[inline(always)]
    pub(super) fn with(self, lanes: S::I) -> Self {
        Self(lanes, self.1)
    }

    /// # Safety
    /// A vector can be read at `from`, which need not be aligned.
    #[inline(always)]
    pub(crate) unsafe fn read(simd: S, from: *const i32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Floats::read(simd, from.cast(), S::LANES) }.bits()
    }

    /// The first lanes of `from`, filled up with zeros if it is shorter than a vector.
    #[inline(always)]
    pub(crate) fn load(simd: S, from: &[i32]) -> Self {
        // SAFETY: the slice has that many, and only their bits are moved.
        unsafe { Floats::read(simd, from.as_ptr().cast(), from.len()) }.bits()
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    pub(crate) fn store(self, to: &mut [i32]) {
        // SAFETY: as for `load`.
        unsafe { self.as_floats().write(to.as_mut_ptr().cast(), to.len()) }
    }

    /// Like [`load`](Self::load), with a byte for each lane.
    #[inline(always)]
    pub(crate) fn load_bytes(simd: S, from: &[u8]) -> Self {
        let mut padded = [0; MAX_LANES];
        let whole = if from.len() >= S::LANES {
            from
        } else {
            super::copy_few(from, &mut padded);
            &padded
        };
        // SAFETY: either has a byte for each lane.
        Self(unsafe { simd.load_u8(whole.as_ptr()) }, simd)
    }

    /// Like [`store`](Self::store), with the low byte of each lane.
    #[inline(always)]
    pub(crate) fn store_bytes(self, to: &mut [u8]) {
        if to.len() >= S::LANES {
            // SAFETY: it has a byte for each lane.
            return unsafe { self.1.store_u8(to.as_mut_ptr(), self.0) };
        }
        let mut padded = [0; MAX_LANES];
        // SAFETY: so has this.
        unsafe { self.1.store_u8(padded.as_mut_ptr(), self.0) };
        super::copy_few(&padded[..to.len()], to);
    }

    /// The floats that have these bits.
    #[inline(always)]
    pub(crate) fn as_floats(self) -> Floats<S> {
        Floats(self.1.with_bits(self.0), self.1)
    }

    /// The nearest floats.
    #[inline(always)]
    pub(crate) fn to_floats(self) -> Floats<S> {
        Floats(self.1.convert(self.0), self.1)
    }
}

impl<S: Simd> Shl<u32> for Ints<S> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, by: u32) -> Self {
        self.with(self.1.shl(self.0, by))
    }
}

impl<S: Simd> Shr<u32> for Ints<S> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, by: u32) -> Self {
        self.with(self.1.shr(self.0, by))
    }
}
