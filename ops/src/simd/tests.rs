//! What the tests of the loops do not show of each level.

use opweave_plugin::{bf16, f16};

use super::*;
use crate::support::testing::{Random, cpus};

#[test]
fn a_limit_gives_the_best_level_that_is_not_above_it() {
    let (best, foreign) =
        if cfg!(target_arch = "aarch64") { ("neon", "avx2") } else { ("avx512", "neon") };
    assert_eq!(Level::at_most(best).unwrap(), Level::all()[0]);
    assert!(matches!(Level::at_most("scalar"), Ok(Level::Portable(_))));
    assert!(Level::at_most(foreign).is_err());
    #[cfg(target_arch = "x86_64")]
    assert!(!matches!(Level::at_most("avx2").unwrap(), Level::Avx512(..)));
}

#[test]
fn short_loads_and_stores_touch_only_their_own_lanes() {
    fn check<S: Simd>(simd: S, len: usize) {
        let (numbers, bytes): (Vec<_>, Vec<_>) =
            (1..=len as u8).map(|it| (f32::from(it), 200 + it)).unzip();
        let (mut floats, mut stored, count) = ([9.0; 20], [9; 20], len.min(S::LANES));
        let vector = Floats::load_or(simd, &numbers, -1.0);
        assert_eq!(vector.sum(), (count * (count + 1) / 2) as f32 - (S::LANES - count) as f32);
        assert_eq!(vector.greatest(), if len == 0 { -1.0 } else { count as f32 });
        vector.store(&mut floats[..len]);
        Ints::load_bytes(simd, &bytes).store_bytes(&mut stored[..len]);
        assert_eq!((&floats[..count], &stored[..count]), (&numbers[..count], &bytes[..count]));
        assert_eq!((floats[count], stored[count]), (9.0, 9));
    }
    for cpu in cpus() {
        (0..=17).for_each(|len| dispatch!(cpu.level, simd => check(simd, len)));
    }
}

#[test]
fn every_16_bit_float_widens_exactly() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    for (cpu, is_f16) in cpus().flat_map(|cpu| [(cpu, false), (cpu, true)]) {
        for from in all.windows(MAX_LANES).step_by(3) {
            let mut found = [0.0; 4];
            dispatch!(cpu.level, simd => Floats::widen(simd, from, is_f16).store(&mut found));
            for (found, &bits) in found.into_iter().zip(from) {
                let expected = if is_f16 {
                    f16::from_bits(bits).to_f32()
                } else {
                    bf16::from_bits(bits).to_f32()
                };
                assert!(found == expected || found.is_nan() && expected.is_nan(), "{bits:x}");
            }
        }
    }
}

#[test]
fn a_transposition_writes_its_elements_and_no_others() {
    for mut random in Random::cases(60) {
        let [rows, columns] = [random.below(40), random.below(40)];
        let steps = [columns + random.below(3), rows + random.size(3)];
        let from: Vec<_> = (0..rows * steps[0]).map(|at| at as f32).collect();
        let element = |at: usize| {
            let (column, row) = (at / steps[1], at % steps[1]);
            if row < rows { from[row * steps[0] + column] } else { -1.0 }
        };
        let expected: Vec<_> = (0..columns * steps[1]).map(element).collect();
        for cpu in cpus() {
            let mut to = vec![-1.0; expected.len()];
            transpose(cpu.level, &from, &mut to, [rows, columns], steps);
            assert_eq!(to, expected, "{:?}", cpu.level);
        }
    }
}
