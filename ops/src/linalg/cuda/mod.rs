//! Products of matrices on CUDA.

pub(crate) mod epilogue;
pub(crate) mod tiling;

use opweave_plugin::{Call, DeviceBlock, DevicePtr, Node, Result, Shared};

use self::epilogue::Epilogue;
use self::tiling::{Matrix, Plan};
use super::product::Product;
use crate::movement;
use crate::support::gpu;
use crate::support::walk::{Axis, Walk};

static PTX: &str = include_str!("matmul.ptx");

/// Matrices on the device, whose rows have been filled up with zeros to whole quads.
pub(crate) struct Packed {
    block: Shared<DeviceBlock>,
    stride: usize,
}

impl Packed {
    /// Uploads rows, which start as zeros, to take the place of the second input.
    pub(crate) fn new(
        node: &Node<'_>,
        layout: &str,
        [rows, columns]: [usize; 2],
        fill_row: impl Fn(usize, &mut [f32]),
    ) -> Result<Self> {
        let stride = columns.next_multiple_of(4);
        let block = node.shared_upload(1, &format!("{layout}, {rows} by {columns}"), || {
            let mut all = node.block(gpu::count(rows * stride)? as usize)?;
            all.fill(0.0);
            for (index, row) in all.chunks_exact_mut(stride).enumerate() {
                fill_row(index, &mut row[..columns]);
            }
            node.upload(&all)
        })?;
        node.release_input(1)?;
        Ok(Self { block, stride })
    }

    pub(crate) fn matrix(&self) -> Matrix {
        Matrix::new(self.block.device_ptr(), self.stride)
    }
}

/// The second input of a product.
pub(crate) struct Weights {
    is_transposed: bool,
    packed: Option<Packed>,
}

impl Weights {
    /// Packs a constant matrix, unless it can be read in quads as it is.
    pub(crate) fn new(node: &Node<'_>, is_transposed: bool) -> Result<Self> {
        let constant = node.input(1)?.value().filter(|b| !b.is_empty());
        let packed = match constant.map(|b| (b, b.shape())) {
            Some((b, &[rows, columns])) if is_transposed || columns % 4 != 0 => {
                let b = b.data::<f32>()?;
                let (sizes, [down, across]) = match is_transposed {
                    true => ([columns, rows], [1, columns]),
                    false => ([rows, columns], [columns, 1]),
                };
                let layout = if is_transposed { "transposed" } else { "padded" };
                Some(Packed::new(node, layout, sizes, |row, to| {
                    let from = b[row * down..].iter().step_by(across);
                    to.iter_mut().zip(from).for_each(|(to, &from)| *to = from);
                })?)
            }
            _ => None,
        };
        Ok(Self { is_transposed, packed })
    }

    /// Enqueues the product of the first input with these, and its epilogue.
    pub(crate) fn multiply(
        &self,
        call: &Call<'_>,
        product: &Product,
        is_left_transposed: bool,
        epilogue: &Epilogue,
    ) -> Result<()> {
        let (&Product { m, k, n, .. }, matrices) = (product, product.batch.len());
        if matrices * m * n == 0 {
            return Ok(());
        }
        let a = Matrix::new(operand(call, 0, [m, k], is_left_transposed)?, k);
        let b = match &self.packed {
            Some(packed) => packed.matrix(),
            None => Matrix::new(operand(call, 1, [k, n], self.is_transposed)?, n),
        };
        let plan = Plan::new(matrices, [m, k, n], a.is_aligned() && b.is_aligned());
        let batch = gpu::walk(&product.batch)?;
        plan.run(call, PTX, epilogue, |launch, sizes, epilogue| {
            // SAFETY: the parameters of `MATMUL`, with the sizes of these very tensors.
            unsafe { call.cuda()?.launch(launch, &[&a, &b, &batch, sizes, epilogue]) }
        })
    }
}

/// An input as it is multiplied, which takes a copy if it is transposed.
fn operand(
    call: &Call<'_>,
    index: usize,
    [rows, columns]: [usize; 2],
    is_transposed: bool,
) -> Result<DevicePtr> {
    if !is_transposed {
        return gpu::input(call, index);
    }
    let axes = [Axis { size: rows, steps: [1] }, Axis { size: columns, steps: [rows] }];
    movement::cuda::rearranged(call, index, Walk::new(axes))
}
