//! `Concat`.

use opweave_plugin::{Attr, Call, Dim, Error, Kernel, Node, Operator, Port, Result};

use super::strided::Item;
use super::{Movement, cuda};
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims, Sizes};
use crate::support::{gpu, infer_shared_type, known_shape, onnx, shared_type};

pub(super) fn operator() -> Operator {
    let inputs = "Tensors of one type, whose shapes differ only along the axis.";
    onnx("Concat", "Joins tensors along one axis.")
        .opsets(4..)
        .input(Port::new("inputs").doc(inputs).variadic().copied())
        .output(Port::new("concat_result").doc("The inputs, one after another."))
        .attr(Attr::new::<i64>("axis").doc("The axis to join along."))
        .infer(infer)
        .cpu(Concat::new)
        .cuda(|node| {
            gpu::require_plain(node, node.num_inputs())?;
            let concat = Concat::new(node)?;
            Ok(move |call: &Call<'_>| {
                let (rows, shape) = concat.plan(call)?;
                cuda::concat(call, rows, &shape)
            })
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let concat = Concat::new(node)?;
    let (mut joined, mut all_known) = (None::<Dims>, true);
    for index in 0..node.num_inputs() {
        match (node.input(index)?.shape(), &joined) {
            (Some(_), _) if concat.may_ignore[index] => {}
            (Some(next), Some(so_far)) => joined = Some(concat.join(so_far, next)?),
            (Some(first), None) => joined = Some(first.into()),
            (None, _) => all_known = false,
        }
    }
    if joined.is_none() && all_known {
        let shapes = (0..node.num_inputs()).filter_map(|index| known_shape(node, index));
        joined = shapes.max_by_key(|shape| shape.len()).map(Dims::from_slice);
    }
    if let Some(joined) = &mut joined {
        let axis = shape::axis(concat.axis, joined.len())?;
        if !all_known {
            joined[axis] = Dim::UNKNOWN;
        }
    }
    node.infer_output(0, infer_shared_type(node)?, joined.as_deref())
}

struct Concat {
    axis: i64,
    /// An input that adds nothing may have any shape, as in PyTorch and ONNX Runtime. That holds
    /// for these, on whose shapes inference does not rely.
    may_ignore: Vec<bool>,
}

impl Concat {
    fn new(node: &Node<'_>) -> Result<Self> {
        let mut concat = Self { axis: node.attr("axis")?, may_ignore: vec![] };
        let shapes = (0..node.num_inputs()).map(|index| known_shape(node, index));
        // Beside a higher rank, a vector can only be empty.
        let has_matrix = shapes.clone().flatten().any(|shape| shape.len() > 1);
        let may_ignore = |shape: &[Dim]| match shape {
            [size] if size.size().is_none() => has_matrix,
            _ => concat.adds_nothing(shape),
        };
        concat.may_ignore = shapes.map(|shape| shape.is_none_or(may_ignore)).collect();
        Ok(concat)
    }

    fn adds_nothing(&self, shape: &[Dim]) -> bool {
        let axis = if shape.len() == 1 { Some(0) } else { shape::wrap(self.axis, shape.len()) };
        axis.is_some_and(|axis| shape[axis].size() == Some(0))
    }

    fn join(&self, a: &[Dim], b: &[Dim]) -> Result<Dims> {
        let axis = shape::axis(self.axis, a.len())?;
        let size = |i: usize| match (a[i].size(), b[i].size()) {
            _ if i != axis => shape::unify(a[i], b[i]),
            (Some(a), Some(b)) => Some((a + b).into()),
            _ => Some(Dim::UNKNOWN),
        };
        let joined = (a.len() == b.len()).then(|| (0..a.len()).map(size).collect()).flatten();
        joined.ok_or_else(|| {
            Error::invalid(format_args!("cannot join {a:?} and {b:?} along axis {axis}"))
        })
    }

    /// The positions before the axis in a run, and the output's shape.
    fn plan(&self, call: &Call<'_>) -> Result<(usize, Sizes)> {
        shared_type(call)?;
        let mut joined = None::<Dims>;
        for (index, &may_ignore) in self.may_ignore.iter().enumerate() {
            let next = shape::dims(call.shape(index)?);
            if !(may_ignore && self.adds_nothing(&next)) {
                joined = Some(joined.map_or(Ok(next.clone()), |it| self.join(&it, &next))?);
            }
        }
        let widest =
            || (0..call.num_inputs()).flat_map(|at| call.shape(at)).max_by_key(|it| it.len());
        let shape = joined
            .map_or_else(|| Ok(widest().unwrap_or_default().into()), |it| shape::sizes(&it))?;
        Ok((shape[..shape::axis(self.axis, shape.len())?].iter().product(), shape))
    }
}

impl Kernel for Concat {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (rows, shape) = self.plan(call)?;
        SideBySide { rows }.apply(call, call.num_inputs(), &shape)
    }
}

/// Each of the output's `rows` rows is the same row of every input in turn.
struct SideBySide {
    rows: usize,
}

impl Movement for SideBySide {
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let width = out.len() / self.rows;
        cpu.split(out, width, 1, &|start, out| {
            let mut column = 0;
            for input in inputs.iter().filter(|input| !input.is_empty()) {
                let own = input.len() / self.rows;
                let rows = input[start / width * own..].chunks_exact(own);
                for (out, row) in out.chunks_exact_mut(width).zip(rows) {
                    out[column..][..own].copy_from_slice(row);
                }
                column += own;
            }
            Ok(())
        })
    }
}
