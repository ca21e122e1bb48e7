//! `Trilu`.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use super::Movement;
use super::strided::Item;
use crate::support::cpu::Cpu;
use crate::support::{check_scalar, infer_like_input, known_shape, microsoft, onnx, shape, wide};

pub(super) fn operators() -> [Operator; 2] {
    let doc = "Keeps a triangle of each matrix, and replaces the rest by zeros.";
    [declare(onnx("Trilu", doc).opsets(14..)), declare(microsoft("Trilu", doc))]
}

fn declare(operator: Operator) -> Operator {
    let k = "How far right of the main diagonal the last one to keep is. Without it, 0.";
    operator
        .input(Port::new("input").doc("Matrices of any type."))
        .input(Port::new("k").doc(k).types(&[DType::I64]).on_host().optional())
        .output(Port::new("output").doc("The result, in the same type and shape."))
        .attr(Attr::new::<bool>("upper").doc("Whether to keep the upper triangle.").default(true))
        .infer(infer)
        .cpu(|node| {
            let is_upper = node.attr("upper")?;
            Ok(move |call: &Call<'_>| run(call, is_upper))
        })
}

fn check(input: &[Dim]) -> Result<()> {
    ensure!(input.len() >= 2, "the input must be matrices, not {input:?}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    known_shape(node, 0).map_or(Ok(()), check)?;
    check_scalar(node, 1, "k")?;
    infer_like_input(node)
}

fn run(call: &Call<'_>, is_upper: bool) -> Result<()> {
    let (shape, diagonal) = (call.shape(0)?, wide::scalar(call, 1, "k")?.unwrap_or(0));
    check(&shape::dims(shape))?;
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    Triangle { rows, columns, diagonal, is_upper }.apply(call, 1, shape)
}

struct Triangle {
    rows: usize,
    columns: usize,
    diagonal: i64,
    is_upper: bool,
}

impl Movement for Triangle {
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let &Self { rows, columns, diagonal, is_upper } = self;
        cpu.split(out, columns, 1, &|start, out| {
            out.copy_from_slice(&inputs[0][start..][..out.len()]);
            for (row, out) in (start / columns..).zip(out.chunks_exact_mut(columns)) {
                let border = diagonal.saturating_add((row % rows) as i64 + i64::from(!is_upper));
                let (left, right) = out.split_at_mut(border.clamp(0, columns as i64) as usize);
                (if is_upper { left } else { right }).fill(T::constant([0; 8]));
            }
            Ok(())
        })
    }
}
