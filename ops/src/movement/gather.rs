//! `Gather`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Element, Error, Kernel, Node, Operator, Port, Result,
};

use super::strided::Item;
use super::{Movement, cuda};
use crate::support::cpu::Cpu;
use crate::support::list::INDICES;
use crate::support::shape::{self, Dims, Sizes};
use crate::support::{gpu, onnx};

pub(super) fn operator() -> Operator {
    let indices = "Indices along the axis, in any shape. A negative one counts from the end.";
    onnx("Gather", "Picks slices along one axis by their indices.")
        .input(Port::new("data").doc("A tensor of any type.").copied())
        .input(Port::new("indices").doc(indices).types(INDICES).on_host())
        .output(Port::new("output").doc("The slices; the axes of `indices` replace `axis`."))
        .attr(Attr::new::<i64>("axis").doc("The axis to pick along.").default(0))
        .infer(infer)
        .cpu(Gather::new)
        .cuda(|node| {
            gpu::require_plain(node, 1).and(Ok(Gather { is_on_cuda: true, ..Gather::new(node)? }))
        })
}

pub(super) fn infer(node: &Node<'_>) -> Result<()> {
    let data = node.input(0)?;
    let shape = match (data.shape(), node.input(1)?.shape()) {
        (Some(data), Some(indices)) => Some(Gather::new(node)?.shape(data, indices)?),
        _ => None,
    };
    node.infer_output(0, data.dtype(), shape.as_deref())
}

pub(super) struct Gather {
    axis: i64,
    is_on_cuda: bool,
}

impl Gather {
    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { axis: node.attr("axis")?, is_on_cuda: false })
    }

    fn shape(&self, data: &[Dim], indices: &[Dim]) -> Result<Dims> {
        let axis = shape::axis(self.axis, data.len())?;
        shape::check_rank(data.len() - 1 + indices.len())?;
        Ok(data[..axis].iter().chain(indices).chain(&data[axis + 1..]).copied().collect())
    }

    /// The axis in a run, and the output's shape.
    pub(super) fn plan(&self, call: &Call<'_>) -> Result<(usize, Sizes)> {
        let [data, indices] = [call.shape(0)?, call.shape(1)?].map(shape::dims);
        Ok((shape::axis(self.axis, data.len())?, shape::sizes(&self.shape(&data, &indices)?)?))
    }

    fn pick<I: Element + Into<i64>>(&self, call: &Call<'_>) -> Result<()> {
        let (data, (axis, shape)) = (call.shape(0)?, self.plan(call)?);
        let indices = call.input(1)?.data::<I>()?;
        let size = data[axis];
        indices.iter().try_for_each(|&index| resolve(index.into(), axis, data).map(drop))?;
        let picks = Picks { indices, size, width: data[axis + 1..].iter().product() };
        if self.is_on_cuda {
            cuda::gather(call, &picks, &shape)
        } else {
            picks.apply(call, 1, &shape)
        }
    }
}

impl Kernel for Gather {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        match call.dtype(1)? {
            DType::I32 => self.pick::<i32>(call),
            _ => self.pick::<i64>(call),
        }
    }
}

/// An index along an axis of `data`, which counts from the end if it is negative.
#[inline]
pub(super) fn resolve(index: i64, axis: usize, data: &[usize]) -> Result<usize> {
    shape::wrap(index, data[axis]).ok_or_else(|| {
        Error::invalid(format_args!("index {index} is out of range for axis {axis} of {data:?}"))
    })
}

/// Indices that are in range for an axis of `size` slices, each of `width` elements.
pub(super) struct Picks<'a, I> {
    pub(super) indices: &'a [I],
    pub(super) size: usize,
    pub(super) width: usize,
}

impl<I: Element + Into<i64>> Movement for Picks<'_, I> {
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let &Self { indices, size, width } = self;
        cpu.split(out, width, 2, &|start, out| {
            let (mut block, mut next) =
                (start / width / indices.len(), start / width % indices.len());
            for out in out.chunks_exact_mut(width) {
                let index = shape::wrap(indices[next].into(), size).unwrap_or_default();
                match (out, &inputs[0][(block * size + index) * width..][..width]) {
                    ([out], [from]) => *out = *from,
                    (out, from) => out.copy_from_slice(from),
                }
                (block, next) =
                    if next + 1 < indices.len() { (block, next + 1) } else { (block + 1, 0) };
            }
            Ok(())
        })
    }
}
