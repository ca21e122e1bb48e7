//! Products of matrices on CUDA.

pub(crate) mod epilogue;
pub(crate) mod tiling;

use opweave_plugin::{
    Call, DType, DeviceBlock, Element, Node, Param, Result, Shared, TensorRef, bf16, f16,
};

use self::epilogue::Epilogue;
use self::tiling::{Family, Matrix, Plan};
use super::product::Product;
use crate::elementwise::cast::widened;
use crate::movement;
use crate::support::gpu::{self, Data, Device};
use crate::support::number::{Convert, Number};
use crate::support::walk::{Axis, Walk};

static PTX: &str = include_str!("matmul.ptx");
static ON_TENSOR_CORES: &str = include_str!("half_matmul.ptx");

/// The type in which a node's second input is multiplied.
pub(crate) fn factor_type(node: &Node<'_>) -> Result<DType> {
    let (first, second) = (node.input(0)?.dtype(), node.input(1)?.dtype());
    Ok(first.filter(|_| first == second && Device::of(node).has_tensor_cores).unwrap_or(DType::F32))
}

/// A matrix on the device, whose rows have been filled up with zeros to whole 16 bytes.
pub(crate) struct Packed {
    block: Shared<DeviceBlock>,
    dtype: DType,
    rows: usize,
    stride: usize,
}

/// For a row of a packed matrix: the elements of the constant that go to its columns, in order.
pub(crate) type Sources<'a> = &'a dyn Fn(usize, &mut dyn FnMut(Option<usize>));

impl Packed {
    /// Uploads elements of the second input, which is constant, to take its place. `None` is a zero.
    pub(crate) fn new(
        node: &Node<'_>,
        constant: TensorRef<'_>,
        layout: &str,
        [rows, columns]: [usize; 2],
        sources: Sources<'_>,
    ) -> Result<Self> {
        let dtype = factor_type(node)?;
        let sizes @ [_, stride] = [rows, columns.next_multiple_of(16 / dtype.size())];
        let layout = format!("{layout}, {rows} by {columns} of {dtype}");
        let block = node.shared_upload(1, &layout, || match (constant.dtype(), dtype) {
            (_, DType::F16) => pack::<f16, f16>(node, constant.data()?, sizes, sources),
            (_, DType::BF16) => pack::<bf16, bf16>(node, constant.data()?, sizes, sources),
            (DType::F16, _) => pack::<f16, f32>(node, constant.data()?, sizes, sources),
            (DType::BF16, _) => pack::<bf16, f32>(node, constant.data()?, sizes, sources),
            _ => pack::<f32, f32>(node, constant.data()?, sizes, sources),
        })?;
        node.release_input(1)?;
        Ok(Self { block, dtype, rows, stride })
    }

    pub(crate) fn data(&self) -> Data {
        Data::new(self.block.device_ptr(), self.dtype)
    }

    pub(crate) fn matrix(&self) -> Matrix {
        Matrix::new(self.data(), self.stride)
    }
}

fn pack<A: Convert + Element, B: Number>(
    node: &Node<'_>,
    from: &[A],
    [rows, stride]: [usize; 2],
    sources: Sources<'_>,
) -> Result<DeviceBlock> {
    let mut all = node.block::<B>(gpu::count(rows * stride)? as usize)?;
    all.fill(B::default());
    for (index, row) in all.chunks_exact_mut(stride).enumerate() {
        let mut places = row.iter_mut();
        sources(index, &mut |source| {
            if let Some((to, at)) = places.next().zip(source) {
                *to = from[at].cast();
            }
        });
    }
    node.upload(&all)
}

/// The second input of a product.
pub(crate) struct Weights {
    device: Device,
    is_transposed: bool,
    packed: Option<Packed>,
}

impl Weights {
    /// Packs a constant matrix, unless it is aligned and has the right type as it is.
    pub(crate) fn new(node: &Node<'_>, is_transposed: bool) -> Result<Self> {
        let (constant, dtype) =
            (node.input(1)?.value().filter(|b| !b.is_empty()), factor_type(node)?);
        let packed = match constant.map(|b| (b, b.shape())) {
            Some((b, &[rows, columns]))
                if is_transposed || b.dtype() != dtype || columns * dtype.size() % 16 != 0 =>
            {
                let (sizes, [down, across]) = match is_transposed {
                    true => ([columns, rows], [1, columns]),
                    false => ([rows, columns], [columns, 1]),
                };
                let layout = if is_transposed { "transposed" } else { "padded" };
                Some(Packed::new(node, b, layout, sizes, &|row, next| {
                    (0..sizes[1]).for_each(|column| next(Some(row * down + column * across)));
                })?)
            }
            _ => None,
        };
        Ok(Self { device: Device::of(node), is_transposed, packed })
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
        let a = operand(call, 0, [m, k], is_left_transposed)?;
        let b = match &self.packed {
            Some(it) => Factor { data: it.data(), stride: it.stride, len: it.rows * it.stride },
            None => {
                let data = operand(call, 1, [k, n], self.is_transposed)?;
                Factor { data, stride: n, len: call.input(1)?.len() }
            }
        };
        multiply(call, self.device, product, a, b, epilogue)
    }
}

/// The matrices on the right of a product.
pub(crate) struct Factor {
    pub(crate) data: Data,
    /// From row to row.
    pub(crate) stride: usize,
    pub(crate) len: usize,
}

/// Enqueues a product whose result is not empty. `a` has the elements of the first input.
pub(crate) fn multiply(
    call: &Call<'_>,
    device: Device,
    product: &Product,
    mut a: Data,
    Factor { data: mut b, stride, len }: Factor,
    epilogue: &Epilogue,
) -> Result<()> {
    let &Product { m, k, n, .. } = product;
    let is_aligned = |a, b| Matrix::new(a, k).is_aligned() && Matrix::new(b, stride).is_aligned();
    let are_halves = a.is_half() && a.dtype() == b.dtype();
    let (ptx, family) = if device.has_tensor_cores && are_halves && is_aligned(a, b) {
        (ON_TENSOR_CORES, Family::HalfProduct)
    } else {
        (a, b) = (widened(call, a, call.input(0)?.len())?, widened(call, b, len)?);
        (PTX, if is_aligned(a, b) { Family::Aligned } else { Family::Unaligned })
    };
    let plan = Plan::new(device, family, product.batch.len(), [m, k, n]);
    let (kind, batch) = (a.kind, gpu::walk(&product.batch)?);
    let (a, b) = (Matrix::new(a, k), Matrix::new(b, stride));
    plan.run(call, ptx, epilogue, |launch, sizes, epilogue| {
        let parameters: [&dyn Param; 6] = [&a, &b, &batch, sizes, epilogue, &kind];
        let count = if family == Family::HalfProduct { 6 } else { 5 };
        // SAFETY: the parameters of that module's `MATMUL`, with the sizes of these very tensors.
        unsafe { call.cuda()?.launch(launch, &parameters[..count]) }
    })
}

/// An input as it is multiplied, which takes a copy if it is transposed.
fn operand(
    call: &Call<'_>,
    index: usize,
    [rows, columns]: [usize; 2],
    is_transposed: bool,
) -> Result<Data> {
    let input = gpu::input(call, index)?;
    if !is_transposed {
        return Ok(input);
    }
    let axes = [Axis { size: rows, steps: [1] }, Axis { size: columns, steps: [rows] }];
    movement::cuda::rearranged(call, index, Walk::new(axes))
}
