//! `EyeLike`.

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result, ensure};

use crate::elementwise::cast::onnx_type;
use crate::support::number::NUMBERS;
use crate::support::{known_shape, onnx, wide};

pub(super) fn operator() -> Operator {
    let types = [NUMBERS, &[DType::Bool]].concat();
    let input = Port::new("input").doc("A matrix of the shape to make.");
    let dtype = "The type, as ONNX numbers it. Without it, that of the input.";
    onnx("EyeLike", "Makes a matrix with ones on a diagonal, and zeros elsewhere.")
        .opsets(9..)
        .input(input.types(&types).rank(2).shape_only())
        .output(Port::new("output").doc("The new matrix.").types(&types).rank(2))
        .attr(Attr::new::<Option<i64>>("dtype").doc(dtype))
        .attr(Attr::new::<i64>("k").doc("How far right of the main diagonal they are.").default(0))
        .infer(|node| {
            let shape = known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN; 2]);
            node.infer_output(0, Eye::new(node)?.dtype.or(node.input(0)?.dtype()), Some(shape))
        })
        .cpu(Eye::new)
}

struct Eye {
    dtype: Option<DType>,
    diagonal: i64,
}

impl Eye {
    fn new(node: &Node<'_>) -> Result<Self> {
        let dtype = node.attr::<Option<i64>>("dtype")?.map(onnx_type).transpose()?;
        if let Some(dtype) = dtype {
            ensure!(
                NUMBERS.contains(&dtype) || dtype == DType::Bool,
                "cannot make ones of {dtype}"
            );
        }
        Ok(Self { dtype, diagonal: node.attr("k")? })
    }
}

impl Kernel for Eye {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        let eye = call.scratch::<f32>(shape[0] * shape[1])?;
        eye.fill(0.0);
        for (row, index) in eye.chunks_exact_mut(shape[1].max(1)).zip(0_usize..) {
            if let Some(one) =
                index.checked_add_signed(self.diagonal as isize).and_then(|at| row.get_mut(at))
            {
                *one = 1.0;
            }
        }
        wide::write(call, 0, self.dtype.unwrap_or(call.dtype(0)?), shape, eye)
    }
}
