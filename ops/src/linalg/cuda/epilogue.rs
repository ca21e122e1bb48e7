//! What the CUDA kernels do to finished sums: the other half of `epilogue.cuh`.

use opweave_plugin::{Call, Node, Param, Result};

use crate::fused::epilogue::{self, RESIDUAL};
use crate::support::gpu::{self, Data, Divisor, NULL};

/// In the order of the kernels' `Activation`, which has none at 0.
const ACTIVATIONS: [&str; 9] =
    ["Clip", "Gelu", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Swish", "Tanh", "TanhGelu"];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Activation {
    kind: u32,
    parameters: [f32; 2],
}

impl Activation {
    /// That of a fused operator.
    pub(crate) fn new(node: &Node<'_>) -> Result<Self> {
        epilogue::activation(node)?; // refuses wrong attributes
        let Some(name) = node.attr::<Option<String>>("activation")? else {
            return Ok(Self::default());
        };
        let kind = ACTIVATIONS.iter().position(|&known| known == name).map_or(0, |at| at + 1);
        gpu::require(kind != 0, "other activations")?;
        let given = node.attr::<Option<Vec<f64>>>("parameters")?.unwrap_or_default();
        let parameters = [0, 1].map(|at| given.get(at).map_or(0.0, |&value| value as f32));
        Ok(Self { kind: kind as u32, parameters })
    }
}

/// Sets the output to activation(`alpha` · scale · sums + `beta` · bias + residual).
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Epilogue {
    out: Data,
    scale: Data,
    bias: Data,
    residual: Data,
    alpha: f32,
    beta: f32,
    bias_steps: [u32; 2],
    width: Divisor,
    image_step: u32,
    activation: Activation,
    /// How many elements it can take at a time.
    pub(super) lanes: u32,
}

impl Param for Epilogue {}

impl Epilogue {
    /// Only stores the sums, in rows of `width`.
    pub(crate) fn new(out: Data, width: usize) -> Self {
        Self {
            out,
            scale: NULL,
            bias: NULL,
            residual: NULL,
            alpha: 1.0,
            beta: 1.0,
            bias_steps: [0; 2],
            width: gpu::divisor(width),
            image_step: 0,
            activation: Activation::default(),
            lanes: lanes(8, out, &[width]),
        }
    }

    /// Takes the columns of the sums for several images, each of which has `rows` rows.
    pub(crate) fn in_images(self, rows: usize) -> Self {
        Self { image_step: (rows as u32).wrapping_mul(self.width[0]), ..self }
    }

    /// Multiplies each row by a factor of its own, if the address is not null.
    pub(crate) fn scale(self, scale: Data) -> Self {
        Self { scale, ..self }
    }

    pub(crate) fn factors(self, alpha: f32, beta: f32) -> Self {
        Self { alpha, beta, ..self }
    }

    /// Adds a bias, if the address is not null. It steps by 0 or 1 between columns, and then by 0
    /// or the width between rows.
    pub(crate) fn bias(self, bias: Data, steps: [usize; 2]) -> Self {
        let lanes = if steps[1] == 0 { self.lanes } else { lanes(self.lanes, bias, &[]) };
        Self { bias, bias_steps: steps.map(|step| step as u32), lanes, ..self }
    }

    /// Adds the last steps of a fused operator, whose output has this shape.
    pub(crate) fn ending(
        self,
        call: &Call<'_>,
        shape: &[usize],
        activation: Activation,
    ) -> Result<Self> {
        epilogue::check_residual(call, shape)?;
        let residual = gpu::optional(call, RESIDUAL)?;
        Ok(Self { residual, activation, lanes: lanes(self.lanes, residual, &[]), ..self })
    }

    /// Only stores the sums, elsewhere but in the same order.
    pub(super) fn unfinished(&self, out: Data) -> Self {
        Self { image_step: self.image_step, ..Self::new(out, self.width[0] as usize) }
    }
}

/// The most elements, up to a limit, that a thread can move at once in a tensor with these steps.
fn lanes(most: u32, data: Data, steps: &[usize]) -> u32 {
    [8, 4]
        .into_iter()
        .find(|&lanes| lanes <= most && data.takes(lanes as usize, steps))
        .unwrap_or(1)
}
