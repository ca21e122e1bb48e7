//! `ConcatFromSequence`.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Result, TensorRef, Value, ensure};

use super::{items, sequence_port, tensor_port};
use crate::support::cpu::Cpu;
use crate::support::onnx;
use crate::support::shape::{self, Dims, Sizes};

pub(super) fn operator() -> Operator {
    let items = "Tensors of one type, whose shapes differ only along an axis that is not new.";
    let new_axis = "Whether the axis is a new one, with a position for each tensor.";
    onnx("ConcatFromSequence", "Joins the tensors of a sequence along one axis.")
        .opsets(11..)
        .input(sequence_port("input_sequence", items))
        .output(tensor_port("concat_result", "The tensors, one after another."))
        .attr(Attr::new::<i64>("axis").doc("The axis to join along."))
        .attr(Attr::new::<bool>("new_axis").doc(new_axis).default(false))
        .cpu(Concat::new)
}

struct Concat {
    axis: i64,
    is_new: bool,
}

impl Concat {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { axis: node.attr("axis")?, is_new: node.attr("new_axis")? })
    }

    /// The output's shape, and the number of positions before the axis.
    fn plan(&self, tensors: &[TensorRef<'_>]) -> Result<(Sizes, usize)> {
        let first = tensors[0].shape();
        let axis = shape::axis(self.axis, first.len() + usize::from(self.is_new))?;
        let mut total = 0_usize;
        for shape in tensors.iter().map(TensorRef::shape) {
            let is_same = |at: usize| shape[at] == first[at] || at == axis && !self.is_new;
            ensure!(
                shape.len() == first.len() && (0..first.len()).all(is_same),
                "cannot join {first:?} and {shape:?} along axis {axis}"
            );
            total = total.saturating_add(if self.is_new { 1 } else { shape[axis] });
        }
        let mut joined: Dims = shape::dims(first);
        match self.is_new {
            true => joined.insert(axis, shape::dim(total)?),
            false => joined[axis] = shape::dim(total)?,
        }
        shape::check_rank(joined.len())?;
        Ok((shape::sizes(&joined)?, first[..axis].iter().product()))
    }
}

impl Kernel for Concat {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let items = items(call)?;
        ensure!(!items.is_empty(), "the sequence is empty, so the result would have no shape");
        let mut tensors = items.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
        let dtype = tensors[0].dtype();
        ensure!(!dtype.is_container(), "the items must be tensors, not {dtype}s");
        let (shape, rows) = self.plan(&tensors)?;
        tensors.retain(|tensor| !tensor.is_empty());
        let rows = if tensors.is_empty() { 0 } else { rows };

        if dtype == DType::String {
            let parts = tensors.iter().map(TensorRef::strings).collect::<Result<Vec<_>>>()?;
            let row = |row: usize| {
                parts.iter().flat_map(move |part| {
                    let width = part.len() / rows;
                    (0..width).map(move |column| part.bytes(row * width + column))
                })
            };
            // A sequence can hold one tensor any number of times, so even counting may take long.
            call.scratch::<u64>(shape.iter().product())?;
            return call.output_strings(0, &shape, (0..rows).flat_map(row));
        }
        // SAFETY: unless the call fails, each element becomes one of the same type.
        let out = unsafe { call.output_bytes(0, dtype, &shape)? };
        let parts = tensors.iter().map(TensorRef::bytes).collect::<Result<Vec<_>>>()?;
        let Some(width) = out.len().checked_div(rows) else { return Ok(()) };
        Cpu::of(call).split(out, width, 1, &|start, out| {
            let mut column = 0;
            for part in &parts {
                let own = part.len() / rows;
                let from = part[start / width * own..].chunks_exact(own);
                for (out, row) in out.chunks_exact_mut(width).zip(from) {
                    out[column..][..own].copy_from_slice(row);
                }
                column += own;
            }
            Ok(())
        })
    }
}
