//! The kernel function of a support vector machine.

use opweave_plugin::{Block, Call, Node, Result};

use crate::ml::linear::{Vectors, row_len};
use crate::ml::scores::room;
use crate::ml::{check_len, count_samples, distance, floats};
use crate::support::cpu::Cpu;
use crate::support::{choice, wide};

/// About the most values of the kernel function that exist at a time.
const BATCH: usize = 1 << 18;
/// The work of one value of the kernel function, in the units of [`Cpu::split`].
const FUNCTION_COST: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Function {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

enum Layout {
    ForProducts(Vectors),
    ForDistances(Block<f32>),
}

/// The support vectors and the kernel function.
pub(super) struct Supports {
    layout: Layout,
    pub(super) count: usize,
    features: usize,
    function: Function,
    params: [f32; 3],
}

impl Supports {
    pub(super) fn new(node: &Node<'_>, count: usize) -> Result<Self> {
        use Function::*;
        let names =
            [("LINEAR", Linear), ("POLY", Polynomial), ("RBF", Radial), ("SIGMOID", Sigmoid)];
        let (function, params) =
            (choice(node, "kernel_type", &names)?, floats(node, "kernel_params")?);
        if !params.is_empty() {
            check_len("kernel_params", params.len(), 3)?;
        }
        let vectors = floats(node, "support_vectors")?;
        let features = row_len(node, "support_vectors", vectors.len(), count)?;
        let layout = if function == Radial {
            let mut packed = node.block(distance::packed_len(count, features))?;
            distance::pack(&vectors, features, &mut packed);
            Layout::ForDistances(packed)
        } else {
            Layout::ForProducts(Vectors::new(node, "support_vectors", count)?)
        };
        Ok(Self {
            layout,
            count,
            features,
            function,
            params: params.try_into().unwrap_or_default(),
        })
    }

    /// Fills a row of `width` for each sample. `decide` gets the function's value for each support
    /// vector, and does `cost` work with each.
    #[allow(clippy::mut_from_ref, reason = "each block is new")]
    pub(super) fn decisions<'c>(
        &self,
        call: &'c Call<'_>,
        [width, cost]: [usize; 2],
        decide: &(dyn Fn(&[f32], &mut [f64]) + Sync),
    ) -> Result<&'c mut [f64]> {
        let (cpu, rows) = (Cpu::of(call), count_samples(call, self.features)?);
        let batch = (BATCH / self.count).max(16);
        let (out, values) = (room(call, rows, width)?, room(call, rows.min(batch), self.count)?);
        let x = wide::input::<f32>(call, 0)?;
        for (x, out) in x.chunks(batch * self.features).zip(out.chunks_mut(batch * width)) {
            cpu.core().check()?;
            let values = &mut values[..out.len() / width * self.count];
            match &self.layout {
                Layout::ForProducts(vectors) => vectors.multiply(cpu, x, values)?,
                Layout::ForDistances(packed) => {
                    distance::squared_distances(cpu, x, packed, self.features, values)?
                }
            }
            cpu.split(values, 1, FUNCTION_COST, &|_, values| {
                self.finish(values);
                Ok(())
            })?;
            cpu.split(out, width, (8 * cost * self.count).div_ceil(width), &|start, out| {
                let values = values[start / width * self.count..].chunks_exact(self.count);
                values
                    .zip(out.chunks_exact_mut(width))
                    .for_each(|(values, out)| decide(values, out));
                Ok(())
            })?;
        }
        Ok(out)
    }

    /// Turns products or squared distances into values of the function.
    fn finish(&self, values: &mut [f32]) {
        let ([gamma, constant, degree], values) = (self.params, values.iter_mut());
        match self.function {
            Function::Linear => {}
            Function::Polynomial => values.for_each(|x| *x = (gamma * *x + constant).powf(degree)),
            Function::Radial => values.for_each(|x| *x = (-gamma * *x).exp()),
            Function::Sigmoid => values.for_each(|x| *x = (gamma * *x + constant).tanh()),
        }
    }
}
