//! One view of a node's inputs and of a call's, for the shape rules of operators with many ports.

use std::array;

use opweave_plugin::{Array, Call, DType, Dim, Error, Node, Result, TensorRef, ensure};

use super::shape::{self, Dims};
use super::{agree, known_shape, run_dims};

/// Stands for any size in [`Inputs::fit`].
pub(crate) const ANY: Dim = Dim::UNKNOWN;

/// What is known of the inputs. In a run that is everything.
#[derive(Clone, Copy)]
pub(crate) enum Inputs<'a> {
    Node(&'a Node<'a>),
    Call(&'a Call<'a>),
}

impl<'a> Inputs<'a> {
    pub(crate) fn has(self, index: usize) -> bool {
        match self {
            Self::Node(node) => node.has_input(index),
            Self::Call(call) => call.has_input(index),
        }
    }

    /// The shape of an input, if there is one and its rank is known.
    pub(crate) fn shape(self, index: usize) -> Option<Dims> {
        match self {
            Self::Node(node) => known_shape(node, index).map(Dims::from_slice),
            Self::Call(call) => run_dims(call, index),
        }
    }

    pub(crate) fn rank(self, index: usize) -> Option<usize> {
        self.shape(index).map(|shape| shape.len())
    }

    /// The elements of an input, if they are known.
    pub(crate) fn value(self, index: usize) -> Option<TensorRef<'a>> {
        match self {
            Self::Node(node) => node.input(index).ok()?.value(),
            Self::Call(call) => call.input(index).ok(),
        }
    }

    /// The element type that these inputs must share, if that of any is known.
    pub(crate) fn dtype(self, indices: &[usize]) -> Result<Option<DType>> {
        agree(indices.iter().filter(|&&index| self.has(index)).filter_map(|&index| match self {
            Self::Node(node) => node.input(index).ok()?.dtype(),
            Self::Call(call) => call.dtype(index).ok(),
        }))
    }

    /// Checks that an input, unless it is omitted, can have a shape. Returns what is then known of
    /// that shape.
    pub(crate) fn fit<const N: usize>(
        self,
        index: usize,
        name: &str,
        mut expected: [Dim; N],
    ) -> Result<[Dim; N]> {
        self.narrow(index, name, &mut expected).map(|()| expected)
    }

    fn narrow(self, index: usize, name: &str, expected: &mut [Dim]) -> Result<()> {
        let Some(found) = self.shape(index) else { return Ok(()) };
        ensure!(shape::agree(&found, expected), "`{name}` is {found:?}, but must be {expected:?}");
        for (expected, found) in expected.iter_mut().zip(found) {
            *expected = shape::unify(found, *expected).unwrap_or(found);
        }
        Ok(())
    }

    /// Refuses a node that has only some of these inputs.
    pub(crate) fn together(self, indices: &[usize], names: &str) -> Result<()> {
        let is_whole = indices.iter().all(|&index| self.has(index) == self.has(indices[0]));
        ensure!(is_whole, "{names} must be given together");
        Ok(())
    }
}

/// Like [`shape::sizes`], for a fixed rank.
pub(crate) fn sizes<const N: usize>(shape: [Dim; N]) -> Result<[usize; N]> {
    shape::sizes(&shape).map(|sizes| array::from_fn(|axis| sizes[axis]))
}

pub(crate) fn plus(a: Dim, b: Dim) -> Result<Dim> {
    match (a.size(), b.size()) {
        (_, Some(0)) => Ok(a),
        (Some(a), Some(b)) => shape::dim(a + b),
        _ => Ok(ANY),
    }
}

pub(crate) fn times(a: Dim, b: impl Into<Dim>) -> Result<Dim> {
    shape::product(&[a, b.into()])
}

/// The size of each head, when the last axis of an input holds all of them.
pub(crate) fn per_head(all: Dim, heads: usize, name: &str) -> Result<Dim> {
    let Some(all) = all.size() else { return Ok(ANY) };
    let is_even = heads > 0 && all % heads == 0;
    ensure!(is_even, "the {all} columns of `{name}` do not divide into {heads} heads");
    Ok((all / heads).into())
}

/// Reads an attribute that must be at least 1.
pub(crate) fn positive(node: &Node<'_>, name: &str) -> Result<usize> {
    let value: i64 = node.attr(name)?;
    ensure!(value > 0, "`{name}` must be positive, not {value}");
    Ok(value as usize)
}

/// Refuses a valid node that asks for something that is not implemented.
pub(crate) fn refuse_if(is_asked: bool, what: &str) -> Result<()> {
    if is_asked { Err(Error::unsupported(format_args!("{what} is not supported"))) } else { Ok(()) }
}

/// Tells the types and shapes of as many of these outputs as the node has.
pub(crate) fn infer_outputs(node: &Node<'_>, outputs: &[(Option<DType>, &[Dim])]) -> Result<()> {
    let mut outputs = (0..node.num_outputs()).zip(outputs);
    outputs.try_for_each(|(index, &(dtype, shape))| node.infer_output(index, dtype, Some(shape)))
}

/// An `f32` input for an example, with small numbers.
pub(crate) fn sample(shape: &[usize]) -> Array {
    let elements = (0..shape.iter().product()).map(|at: usize| (at * 3 % 7) as f32 / 4.0 - 0.5);
    Array::new(shape, elements.collect::<Vec<_>>())
}
