//! Where `Resize` samples one axis, and the loop that interpolates along it.

use opweave_plugin::Result;

use crate::support::cpu::Cpu;
use crate::support::number::Number;

/// How a position in the output becomes one in the input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    HalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    Crop,
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Down if the axis grows, and up if it shrinks.
    Oldest,
}

/// The change of one axis.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub(super) input: usize,
    pub(super) output: usize,
    /// The size of the output before it was rounded.
    pub(super) exact: f64,
    /// The part of the input to sample, as fractions of it.
    pub(super) region: [f64; 2],
    pub(super) coordinates: Coordinates,
}

impl Scaling {
    pub(super) fn changes_nothing(&self) -> bool {
        self.input == self.output && self.exact == self.input as f64 && self.region == [0.0, 1.0]
    }

    /// The position in the input for an index of the output, unless it is outside a cropped input.
    fn position(&self, index: usize) -> Option<f64> {
        let (x, input, exact) = (index as f64, self.input as f64, self.exact);
        // Corners align with the output as it is, as in PyTorch and ONNX Runtime.
        let last_output = self.output as f64 - 1.0;
        let centre = (x + 0.5) * input / exact;
        Some(match self.coordinates {
            _ if self.changes_nothing() => x,
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if self.output == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => centre - 0.5,
            Coordinates::HalfPixelSymmetric => {
                input / 2.0 * (1.0 - self.output as f64 / exact) + centre - 0.5
            }
            Coordinates::HalfPixelForNearest => centre,
            Coordinates::AlignCorners => x * (input - 1.0) / last_output,
            Coordinates::Asymmetric => x * input / exact,
            Coordinates::Crop => {
                let ([start, end], last) = (self.region, input - 1.0);
                let along = if self.output == 1 { 0.5 } else { x / last_output };
                let position = (start + along * (end - start)) * last;
                return (0.0..=last).contains(&position).then_some(position);
            }
        })
    }

    /// The index in the input that is nearest to one of the output.
    pub(super) fn nearest(&self, index: usize, rounding: Rounding) -> Option<usize> {
        // Scales are `f32`, so a position within their error of a half or a whole is meant as one.
        let position = self.position(index)?;
        let tie = (position * 2.0).round() / 2.0;
        let error = (position.abs() + 0.5) * f64::from(f32::EPSILON);
        let is_meant = match self.exact.fract() {
            0.0 => position as f32 == tie as f32,
            _ => (position - tie).abs() <= error,
        };
        let position = if is_meant { tie } else { position };
        let rounded = match rounding {
            Rounding::HalfDown => (position - 0.5).ceil(),
            Rounding::HalfUp => (position + 0.5).floor(),
            Rounding::Oldest if self.exact < self.input as f64 => position.ceil(),
            Rounding::Down | Rounding::Oldest => position.floor(),
            Rounding::Up => position.ceil(),
        };
        Some((rounded as usize).min(self.input - 1))
    }

    /// Overwrites what lies outside a cropped axis that is followed by `width` elements.
    pub(super) fn extrapolate<T: Number>(&self, width: usize, value: T, out: &mut [T]) {
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            if self.position(row % self.output).is_none() {
                out.fill(value);
            }
        }
    }
}

/// How the elements near a position are weighed.
#[derive(Clone, Copy)]
pub(super) struct Filter {
    /// The coefficient of the cubic curve. Without it, the curve is linear.
    pub(super) cubic: Option<f64>,
    /// Whether the curve widens as much as the axis shrinks.
    pub(super) antialias: bool,
    /// Whether positions outside the input have no weight, in place of the nearest element's.
    pub(super) excludes_outside: bool,
}

impl Filter {
    fn weight(&self, distance: f64) -> f64 {
        match (self.cubic, distance.abs()) {
            (None, x) => (1.0 - x).max(0.0),
            (Some(a), x @ ..=1.0) => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            (Some(a), x @ ..2.0) => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            (Some(_), _) => 0.0,
        }
    }

    /// Resizes the axis that is followed by `width` elements. Neither tensor is empty.
    pub(super) fn interpolate<T: Number>(
        &self,
        cpu: Cpu<'_>,
        scaling: &Scaling,
        width: usize,
        from: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let &Scaling { input, output, exact, .. } = scaling;
        let squeeze = if self.antialias { (exact / input as f64).min(1.0) } else { 1.0 };
        let reach = (if self.cubic.is_some() { 2.0 } else { 1.0 } / squeeze).ceil() as usize;
        let (taps, len) = (2 * reach, output.saturating_mul(2 * reach));
        let (offsets, weights) = (cpu.scratch::<u64>(len)?, cpu.scratch::<T>(len)?);
        let tables = offsets.chunks_exact_mut(taps).zip(weights.chunks_exact_mut(taps));
        for (index, (offsets, weights)) in tables.enumerate() {
            let position = scaling.position(index).unwrap_or_default();
            let place = |tap: usize| position.floor() - (reach - 1) as f64 + tap as f64;
            let weight = |tap| match (0.0..input as f64).contains(&place(tap)) {
                false if self.excludes_outside => 0.0,
                _ => self.weight((place(tap) - position) * squeeze),
            };
            let total: f64 = (0..taps).map(weight).sum();
            for tap in 0..taps {
                offsets[tap] = ((place(tap) as usize).min(input - 1) * width) as u64;
                weights[tap] = T::from_f64(weight(tap) / total);
            }
        }
        cpu.split(out, width, 2 * taps, &|start, out| {
            let (mut block, mut index) = (start / width / output, start / width % output);
            for out in out.chunks_exact_mut(width) {
                let from = &from[block * input * width..];
                let terms = offsets[index * taps..][..taps].iter().zip(&weights[index * taps..]);
                add_terms(terms.map(|(&at, &weight)| (&from[at as usize..], weight)), out);
                (block, index) =
                    if index + 1 < output { (block, index + 1) } else { (block + 1, 0) };
            }
            Ok(())
        })
    }
}

/// Sets `out` to a weighted sum of rows.
#[inline(always)]
fn add_terms<'a, T: Number>(terms: impl Iterator<Item = (&'a [T], T)>, out: &mut [T]) {
    if let [out] = out {
        *out = terms.fold(T::default(), |sum, (row, weight)| sum.add(row[0].mul(weight)));
        return;
    }
    out.fill(T::default());
    for (row, weight) in terms {
        out.iter_mut().zip(row).for_each(|(sum, x)| *sum = sum.add(x.mul(weight)));
    }
}
