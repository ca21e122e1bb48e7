//! The loop that interpolates every channel of an image at the same scattered points.

use opweave_plugin::{Error, Result};
use smallvec::SmallVec;

use crate::support::cpu::Cpu;
use crate::support::number::Number;

/// A point reads up to four elements along each axis, and all their combinations.
const MOST_AXES: usize = 3;
/// For how many points at a time the elements to read are listed.
const BATCH: usize = 128;

/// The indices that a point reads along one axis, with their weights.
pub(crate) type Near = SmallVec<[(usize, f64); 4]>;

pub(crate) fn check_axes(axes: usize) -> Result<()> {
    match axes {
        ..=MOST_AXES => Ok(()),
        _ => Err(Error::unsupported(format!("sampling along {axes} spatial axes"))),
    }
}

/// The indices on both sides of a position, which may be outside any axis, with linear weights.
pub(crate) fn linear(position: f64) -> [(i64, f64); 2] {
    let (floor, fraction) = split(position);
    [(floor, 1.0 - fraction), (floor + 1, fraction)]
}

/// The whole part of a position, far from overflowing, and the rest.
pub(super) fn split(position: f64) -> (i64, f64) {
    let position = position.clamp(-1e18, 1e18);
    (position.floor() as i64, position - position.floor())
}

/// An index, unless it is outside an axis.
pub(crate) fn inside(index: i64, size: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < size)
}

/// Images whose channels are each sampled at `count` points.
pub(crate) struct Points<'a> {
    pub(crate) channels: usize,
    pub(crate) spatial: &'a [usize],
    pub(crate) count: usize,
    /// Given an image, a point and an axis, tells what to read.
    pub(crate) locate: &'a (dyn Fn(usize, usize, usize) -> Near + Sync),
}

impl Points<'_> {
    /// Fills `out`, which has an element for each image, channel and point.
    pub(crate) fn sample<T: Number>(&self, cpu: Cpu<'_>, x: &[T], out: &mut [T]) -> Result<()> {
        let (&Self { channels, count, .. }, len) = (self, self.spatial.iter().product::<usize>());
        cpu.split(out, count, 32, &|start, mut out| {
            let (mut plane, mut taps) = (start / count, Vec::new());
            while !out.is_empty() {
                let planes = (channels - plane % channels).min(out.len() / count);
                let (image, rest) = out.split_at_mut(planes * count);
                for first in (0..count).step_by(BATCH) {
                    let mut ends = [0; BATCH];
                    taps.clear();
                    for (end, point) in ends.iter_mut().zip(first..count) {
                        self.list(plane / channels, point, &mut taps);
                        *end = taps.len();
                    }
                    for (plane, out) in (plane..).zip(image.chunks_exact_mut(count)) {
                        weigh(&x[plane * len..][..len], &taps, &ends, &mut out[first..]);
                    }
                }
                (plane, out) = (plane + planes, rest);
            }
            Ok(())
        })
    }

    /// Appends the offsets in a channel that a point reads, with their weights.
    fn list(&self, image: usize, point: usize, taps: &mut Vec<(usize, f64)>) {
        let first = taps.len();
        taps.push((0, 1.0));
        for (axis, &size) in self.spatial.iter().enumerate() {
            let (near, end) = ((self.locate)(image, point, axis), taps.len());
            for outer in first..end {
                let (offset, weight) = taps[outer];
                taps.extend(near.iter().map(|&(at, own)| (offset * size + at, weight * own)));
            }
            taps.drain(first..end);
        }
    }
}

/// Sets the first outputs to weighted sums, each of the taps up to its end.
fn weigh<T: Number>(channel: &[T], taps: &[(usize, f64)], ends: &[usize], out: &mut [T]) {
    let mut start = 0;
    for (out, &end) in out.iter_mut().zip(ends) {
        let terms = taps[start..end].iter().map(|&(at, weight)| channel[at].cast::<f64>() * weight);
        (*out, start) = (T::from_f64(terms.fold(0.0, |sum, term| sum + term)), end);
    }
}
