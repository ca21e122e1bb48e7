//! Rounding to `f16` and `bf16` once, by way of wider floats.
//!
//! Rounding to nearest twice can turn a number just above a tie into the tie, and `half` rounds
//! twice or drops low bits. So each step but the last rounds *to odd*, which keeps that distinction.

/// The `f32` from which `f16::from_f32` and `bf16::from_f32` give the float nearest to `x`.
#[inline]
pub fn narrow(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs());
    f32::from_bits(towards_zero | 1)
}

/// The `f64` that [`narrow`] treats as it would the 64-bit integer `x`.
#[inline]
pub fn widen(x: i128) -> f64 {
    const DROPPED: u64 = (1 << 11) - 1;
    let size = x.unsigned_abs() as u64;
    let is_inexact = size >> f64::MANTISSA_DIGITS != 0 && size & DROPPED != 0;
    let size = if is_inexact { (size & !DROPPED) | (DROPPED + 1) } else { size } as f64;
    if x < 0 { -size } else { size }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn either_side_of_every_tie_rounds_to_its_nearest() {
        fn check(largest: u16, value: fn(u16) -> f64, round: fn(f32) -> u16) {
            for below in 0..largest {
                let tie = (value(below) + value(below + 1)) / 2.0;
                let found = [tie.next_down(), tie, tie.next_up()].map(|x| round(narrow(x)));
                assert_eq!(found, [below, below + below % 2, below + 1]);
                assert_eq!(round(narrow(-tie.next_up())), 0x8000 | (below + 1));
            }
        }
        check(f16::MAX.to_bits(), |x| f16::from_bits(x).into(), |x| f16::from_f32(x).to_bits());
        check(bf16::MAX.to_bits(), |x| bf16::from_bits(x).into(), |x| bf16::from_f32(x).to_bits());
        assert!(bf16::from_f32(narrow(1e300)).is_infinite() && narrow(f64::NAN).is_nan());
    }

    #[test]
    fn a_large_integer_just_above_a_tie_rounds_up() {
        let round = |x| bf16::from_f32(narrow(widen(x))).to_f64() as i128;
        let tie = (1 << 60) + (1 << 52);
        let (below, above) = (1 << 60, (1 << 60) + (1 << 53));
        assert_eq!([tie, tie + 1, -tie - 1].map(round), [below, above, -above]);
    }
}
