//! Arithmetic on shapes whose sizes may be unknown.
//!
//! A shape rule is written once, on [`Dim`]s. Inference calls it with what it knows; a kernel calls
//! it with [`dims`] of its inputs, and turns the result back with [`sizes`].

use opweave_plugin::{Dim, Error, Result, ensure};
use smallvec::{SmallVec, smallvec};

/// One item for each axis, off the heap for usual ranks.
pub(crate) type PerAxis<T> = SmallVec<[T; 8]>;
/// A shape as far as it is known.
pub(crate) type Dims = PerAxis<Dim>;
/// A shape in a run.
pub(crate) type Sizes = PerAxis<usize>;

/// The most axes that a tensor has.
const MAX_RANK: usize = 32;

pub(crate) fn dims(shape: &[usize]) -> Dims {
    shape.iter().map(|&size| size.into()).collect()
}

/// The sizes of a shape that is wholly known. No product of any of them overflows.
pub(crate) fn sizes(shape: &[Dim]) -> Result<Sizes> {
    let sizes: Option<Sizes> = shape.iter().map(|dim| dim.size()).collect();
    let fits = |sizes: &Sizes| {
        sizes.iter().try_fold(1_isize, |all, &size| all.checked_mul(size.max(1) as isize)).is_some()
    };
    sizes.filter(fits).ok_or_else(|| too_large(shape))
}

/// The number of elements, if it is known. It is an error if there are too many.
pub(crate) fn count(shape: &[Dim]) -> Result<Option<usize>> {
    if shape.iter().any(|dim| dim.size().is_none()) {
        return Ok(None);
    }
    Ok(Some(sizes(shape)?.iter().product()))
}

/// The size of one axis that stands for all of these.
pub(crate) fn product(shape: &[Dim]) -> Result<Dim> {
    let mut factors = shape.iter().filter(|dim| dim.size() != Some(1));
    match (factors.next(), factors.next()) {
        (Some(&only), None) => Ok(only),
        _ => Ok(count(shape)?.map_or(Dim::UNKNOWN, Dim::from)),
    }
}

/// A size that has been computed, and may be too large.
pub(crate) fn dim(size: usize) -> Result<Dim> {
    ensure!(isize::try_from(size).is_ok(), "the size {size} is too large");
    Ok(size.into())
}

fn too_large(shape: &[Dim]) -> Error {
    Error::invalid(format_args!("the shape {shape:?} is too large"))
}

/// A shape of which only the rank is known.
pub(crate) fn unknown(rank: usize) -> Result<Dims> {
    check_rank(rank)?;
    Ok(smallvec![Dim::UNKNOWN; rank])
}

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, "a tensor has at most {MAX_RANK} axes, not {rank}");
    Ok(())
}

/// Refuses a shape that cannot have exactly one element.
pub(crate) fn check_single(shape: &[Dim], name: &str) -> Result<()> {
    let is_single = shape.iter().all(|dim| dim.size().is_none_or(|size| size == 1));
    ensure!(is_single, "`{name}` must have one element, not the shape {shape:?}");
    Ok(())
}

/// The better known of two sizes that must be equal, or `None` if they cannot be.
pub(crate) fn unify(a: Dim, b: Dim) -> Option<Dim> {
    match (a.size(), b.size()) {
        (Some(left), Some(right)) => (left == right).then_some(a),
        (None, Some(_)) => Some(b),
        _ => Some(a),
    }
}

/// Whether two shapes can be equal.
pub(crate) fn agree(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| unify(a, b).is_some())
}

/// Whether `from` can broadcast to `to` and leave that unchanged.
pub(crate) fn stretches(from: &[Dim], to: &[Dim]) -> bool {
    let fits = |(&from, &to): (&Dim, &Dim)| from.size() == Some(1) || unify(from, to).is_some();
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(fits)
}

/// The shape that two shapes broadcast to, by NumPy's rule.
pub(crate) fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Dims> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = Dims::from_slice(long);
    for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        *dim = match (dim.size(), other.size()) {
            (_, Some(1)) => *dim,
            (Some(1), _) => other,
            (None, None) if !dim.is_same(other) => Dim::UNKNOWN,
            _ => unify(*dim, other).ok_or_else(|| {
                Error::invalid(format_args!("the shapes {a:?} and {b:?} do not broadcast"))
            })?,
        };
    }
    Ok(shape)
}

/// Resolves an index below `len` that counts from the end if it is negative.
#[inline]
pub(crate) fn wrap(index: i64, len: usize) -> Option<usize> {
    let index = if index < 0 { index + len as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < len)
}

/// Resolves an axis that counts from the end if it is negative.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    wrap(axis, rank)
        .ok_or_else(|| Error::invalid(format_args!("axis {axis} is out of range for rank {rank}")))
}

/// Distinct axes of one tensor.
#[derive(Clone, Copy)]
pub(crate) struct AxisSet(u64);

impl AxisSet {
    pub(crate) const ALL: Self = Self(u64::MAX);

    /// An axis and all later ones.
    pub(crate) fn starting_at(axis: usize) -> Self {
        Self(u64::MAX << axis)
    }

    /// Like [`new`](Self::new), for operators to which naming an axis twice is naming it once.
    pub(crate) fn with_repeats(axes: &[i64], rank: usize) -> Result<Self> {
        check_rank(rank)?;
        axes.iter().try_fold(Self(0), |set, &named| Ok(Self(set.0 | 1 << axis(named, rank)?)))
    }

    pub(crate) fn new(axes: &[i64], rank: usize) -> Result<Self> {
        check_rank(rank)?;
        let mut set = Self(0);
        for &named in axes {
            let index = axis(named, rank)?;
            ensure!(!set.contains(index), "the axes {axes:?} name axis {index} twice");
            set.0 |= 1 << index;
        }
        Ok(set)
    }

    pub(crate) fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 != 0
    }
}

/// For each axis, how many elements lie between neighbours in row-major order.
pub(crate) fn strides(shape: &[usize]) -> Sizes {
    let mut strides: Sizes = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis]); // only an empty tensor's wrap
    }
    strides
}

/// The steps of a tensor that broadcasts to `N` axes: 0 along those that it lacks or has once.
pub(crate) fn broadcast_steps<const N: usize>(shape: &[usize]) -> [usize; N] {
    let strides = strides(shape);
    let own = |axis: usize| (axis + shape.len()).checked_sub(N).filter(|&own| shape[own] != 1);
    std::array::from_fn(|axis| own(axis).map_or(0, |own| strides[own]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{partly_known, show};

    #[test]
    fn broadcasting_keeps_what_is_known() {
        let both = |a, b| show(broadcast(&partly_known(a), &partly_known(b)));
        assert_eq!(both(&[-1, 1, -1, 0], &[5, 3, 1]), "[?, 5, 3, 0]");
        assert_eq!(both(&[], &[-1, 1]), "[?, 1]");
        assert_eq!(both(&[-1, 2], &[3]), "the shapes [?, 2] and [3] do not broadcast");
    }

    #[test]
    fn even_an_empty_shape_must_not_overflow() {
        assert!(sizes(&dims(&[0, 1 << 31, 1 << 31])).is_ok());
        assert!(sizes(&dims(&[0, 1 << 32, 1 << 31])).is_err());
    }
}
