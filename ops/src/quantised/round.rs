//! Rounding floats to small integers.

use opweave_plugin::{DType, Result};

use crate::simd::math::ROUND;
use crate::simd::{Floats, Ints, Simd, dispatch};
use crate::support::cpu::Cpu;

/// The integers that a type holds.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub(super) low: f32,
    pub(super) high: f32,
}

impl Range {
    pub(super) const U8: Self = Self { low: 0.0, high: 255.0 };

    /// For an integer type of at most 16 bits.
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (low, high) = match dtype {
            DType::U2 => (0.0, 3.0),
            DType::I2 => (-2.0, 1.0),
            DType::U4 => (0.0, 15.0),
            DType::I4 => (-8.0, 7.0),
            DType::U8 => (0.0, 255.0),
            DType::I8 => (-128.0, 127.0),
            DType::U16 => (0.0, 65535.0),
            DType::I16 => (-32768.0, 32767.0),
            _ => return None,
        };
        Some(Self { low, high })
    }

    /// For `i8`, or else `u8`.
    pub(super) fn of_byte(dtype: DType) -> Self {
        Self::of(dtype).unwrap_or(Self::U8)
    }

    /// Rounds with ties to even, adds the zero point and saturates. NaN becomes the least. Only the
    /// low 16 bits of the result count.
    #[inline(always)]
    pub(super) fn round(self, x: f32, zero: f32) -> u32 {
        let (low, high) = (self.low - zero, self.high - zero);
        let raised = if x > low { x } else { low };
        ((if raised < high { raised } else { high }) + ROUND + zero).to_bits()
    }

    /// The same for each lane.
    #[inline(always)]
    pub(super) fn round_lanes<S: Simd>(self, x: Floats<S>, zero: f32) -> Ints<S> {
        (x.max(self.low - zero).min(self.high - zero) + ROUND).bits() + zero as i32
    }
}

/// Quantises to `u8` over the range of the numbers and 0, as `DynamicQuantizeLinear` does. Returns
/// the scale and the zero point.
pub(crate) fn quantise(cpu: Cpu<'_>, from: &[f32], to: &mut [u8]) -> Result<(f32, u8)> {
    let level = cpu.level;
    let (least, most) = dispatch!(level, simd => {
        let (mut least, mut most) = (Floats::splat(simd, 0.0), Floats::splat(simd, 0.0));
        for from in from.chunks(simd.lanes()) {
            let x = Floats::load(simd, from);
            (least, most) = (x.min(least), x.max(most));
        }
        (-(-least).greatest(), most.greatest())
    });
    let scale = if most == least { 1.0 } else { (most - least) / 255.0 };
    let zero = Range::U8.round(-least / scale, 0.0) as u8;
    cpu.split(to, 64, 4, &|start, to| {
        dispatch!(level, simd => for (to, from) in to.chunks_mut(simd.lanes()).zip(from[start..].chunks(simd.lanes())) {
            Range::U8.round_lanes(Floats::load(simd, from) / scale, zero.into()).store_bytes(to);
        });
        Ok(())
    })?;
    Ok((scale, zero))
}
