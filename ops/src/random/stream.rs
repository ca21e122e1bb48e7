//! Where a call's random numbers come from.
//!
//! A node without a seed of its own draws from the engine's. A node with one draws, in the first
//! run of a predictor whose seed is 0, what ONNX Runtime draws on Linux, so that the two can be
//! compared. That fixes the generator and the methods below: they are those of GCC's C++ library.
//! Its later runs mix both seeds.

use opweave_plugin::{Call, DType};
use rand_mt::Mt;

/// The modulus and the factor of Park and Miller's generator.
const MODULUS: u64 = (1 << 31) - 1;
const FACTOR: u64 = 16_807;

#[allow(clippy::large_enum_variant, reason = "there is one, on the stack")]
enum Generator {
    ParkMiller(u64),
    Twister(Mt),
}

pub(super) struct Stream {
    generator: Generator,
    /// Whether fractions have the precision of `f64`, and not only that of `f32`.
    is_precise: bool,
    /// The second of the last pair of normal numbers.
    spare: Option<f64>,
}

impl Stream {
    /// A stream for making numbers of this type.
    pub(super) fn new(call: &Call<'_>, own_seed: Option<f32>, dtype: DType) -> Self {
        let halves = |seed: u64| [seed as u32, (seed >> 32) as u32];
        let generator = match (own_seed.map(|seed| seed as i64 as u32), call.run_seed()) {
            (None, _) => Generator::Twister(Mt::new_with_key(halves(call.seed()))),
            (Some(own), 0) => Generator::ParkMiller((u64::from(own) % MODULUS).max(1)),
            (Some(own), run) => {
                Generator::Twister(Mt::new_with_key(halves(run).into_iter().chain([own])))
            }
        };
        Self { generator, is_precise: dtype == DType::F64, spare: None }
    }

    /// A number from 0 to below 1.
    pub(super) fn fraction(&mut self) -> f64 {
        match &mut self.generator {
            Generator::Twister(twister) if self.is_precise => {
                (twister.next_u64() >> 11) as f64 / (1_u64 << 53) as f64
            }
            Generator::Twister(twister) => f64::from(twister.next_u32() >> 8) / f64::from(1 << 24),
            Generator::ParkMiller(state) => {
                let range = (MODULUS - 1) as f64;
                let mut next = || {
                    *state = *state * FACTOR % MODULUS;
                    (*state - 1) as f64
                };
                match self.is_precise {
                    true => ((next() + next() * range) / (range * range)).min(1_f64.next_down()),
                    false => (next() as f32 / range as f32).min(1_f32.next_down()).into(),
                }
            }
        }
    }

    /// A number of the standard normal distribution, by Marsaglia's polar method.
    pub(super) fn normal(&mut self) -> f64 {
        if let Some(spare) = self.spare.take() {
            return spare;
        }
        loop {
            let [x, y] = [(); 2].map(|()| 2.0 * self.fraction() - 1.0);
            let square = match self.is_precise {
                true => x * x + y * y,
                false => ((x as f32).powi(2) + (y as f32).powi(2)).into(),
            };
            if square > 0.0 && square <= 1.0 {
                let factor = (-2.0 * square.ln() / square).sqrt();
                self.spare = Some(x * factor);
                return y * factor;
            }
        }
    }
}
