//! The launch of `LayerNormalization` and `RMSNormalization`: the other half of `layer.cu`.

use opweave_plugin::{Call, Node, Param, Result};

use super::layer::stretched;
use crate::movement::cuda::rearranged;
use crate::support::gpu::{self, Data};
use crate::support::shape;

static PTX: &str = include_str!("layer.ptx");

#[repr(C)]
struct Parameter {
    data: Data,
    row_step: u32,
}

#[repr(C)]
struct Job {
    input: Data,
    out: Data,
    scale: Parameter,
    bias: Parameter,
    sizes: [u32; 2],
    is_centred: u32,
    epsilon: f32,
}

impl Param for Job {}

pub(crate) fn require(node: &Node<'_>) -> Result<()> {
    gpu::require_floats(node, 3)?;
    gpu::require(node.num_outputs() == 1, "nodes without further outputs")
}

/// The inputs are `X`, and factors and perhaps biases that have been checked to broadcast to it.
pub(crate) fn launch(call: &Call<'_>, axis: i64, epsilon: f64, is_centred: bool) -> Result<()> {
    let (input, x) = (gpu::input(call, 0)?, call.shape(0)?);
    let (out, all) = match is_centred {
        true => gpu::output_over(call, x, 1)?,
        false => gpu::typed_output(call, 0, call.dtype(1)?, x)?,
    };
    if all == 0 {
        return Ok(());
    }
    let row = &x[shape::axis(axis, x.len())?..];
    let len = row.iter().product();
    let parameter = |index| -> Result<_> {
        if gpu::optional(call, index)? == gpu::NULL {
            return Ok(Parameter { data: gpu::NULL, row_step: 0 });
        }
        let walk = stretched(call.shape(index)?, x, row);
        let row_step = if walk.len() == len { 0 } else { len as u32 };
        Ok(Parameter { data: rearranged(call, index, walk)?, row_step })
    };
    let (scale, bias, sizes) = (parameter(1)?, parameter(2)?, [all / len as u32, len as u32]);
    let in_quads = gpu::is_aligned(&[input, out, scale.data, bias.data], &[len]);
    let launch = gpu::teams(PTX, if in_quads { "InQuads" } else { "Singly" }, sizes, in_quads);
    let (is_centred, epsilon) = (is_centred.into(), epsilon as f32);
    let job = Job { input, out, scale, bias, sizes, is_centred, epsilon };
    // SAFETY: the function's parameter; each tensor has one row of `len`, or all the rows.
    unsafe { call.cuda()?.launch(launch, &[&job]) }
}
