//! One rule for each operator, which checks the inputs and gives the output's type and shape, both
//! in inference and in a call.

use opweave_plugin::{Call, DType, Dim, Node, Operator, Result, ensure};
use smallvec::SmallVec;

use super::round::Range;
use crate::simd::{Floats, Ints, Simd};
use crate::support::gpu::Device;
use crate::support::shape::{self, Dims};
use crate::support::wide;

/// What is known of a tensor: its type and its shape.
pub(super) type Facts = (Option<DType>, Option<Dims>);

/// What is known of each input that is not omitted.
pub(super) struct Inputs(SmallVec<[Option<Facts>; 9]>);

impl Inputs {
    pub(super) fn of_node(node: &Node<'_>) -> Self {
        let known = (0..node.num_inputs()).map(|index| node.input(index).ok());
        Self(known.map(|it| it.map(|it| (it.dtype(), it.shape().map(Dims::from_slice)))).collect())
    }

    pub(super) fn of_call(call: &Call<'_>) -> Self {
        let facts = |at| (call.dtype(at).ok(), call.shape(at).ok().map(shape::dims));
        Self((0..call.num_inputs()).map(|at| call.has_input(at).then(|| facts(at))).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has(&self, index: usize) -> bool {
        self.facts(index).is_some()
    }

    pub(super) fn dtype(&self, index: usize) -> Option<DType> {
        self.facts(index)?.0
    }

    pub(super) fn shape(&self, index: usize) -> Option<&[Dim]> {
        self.facts(index)?.1.as_deref()
    }

    /// The sizes of an input, if all are known.
    pub(super) fn sizes(&self, index: usize) -> Option<shape::Sizes> {
        self.shape(index)?.iter().map(|dim| dim.size()).collect()
    }

    /// The number of elements, if it is known.
    pub(super) fn count(&self, index: usize) -> Option<usize> {
        Some(self.sizes(index)?.into_iter().fold(1, usize::saturating_mul))
    }

    fn facts(&self, index: usize) -> Option<&Facts> {
        self.0.get(index)?.as_ref()
    }

    /// The type that these inputs must share.
    pub(super) fn shared_type(&self, indices: &[usize]) -> Result<Option<DType>> {
        crate::support::agree(indices.iter().filter_map(|&index| self.dtype(index)))
    }

    /// Checks that the input `scale` and the zero point after it have one element each.
    pub(super) fn check_per_tensor(&self, scale: usize) -> Result<()> {
        self.check_single(scale, "scale")?;
        self.check_single(scale + 1, "zero_point")
    }

    pub(super) fn check_single(&self, index: usize, name: &str) -> Result<()> {
        self.shape(index).map_or(Ok(()), |shape| shape::check_single(shape, name))
    }

    /// Checks the number of an input's elements, whatever its shape.
    pub(super) fn check_count(&self, index: usize, name: &str, wanted: usize) -> Result<()> {
        let found = self.count(index).unwrap_or(wanted);
        ensure!(found == wanted, "`{name}` must have {wanted} elements, not {found}");
        Ok(())
    }
}

/// An operator with one output.
pub(super) trait Rule: Send + Sync + 'static {
    /// Refuses inputs that cannot be right, and tells what follows of the output.
    fn output(&self, inputs: &Inputs) -> Result<Facts>;

    /// Packs constant inputs, which may not all have been checked.
    fn prepare(&mut self, _node: &Node<'_>) -> Result<()> {
        Ok(())
    }

    /// Sets an output that has at least one element, from inputs that the rule has accepted.
    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()>;
}

type New = dyn Fn(&Node<'_>) -> Result<Box<dyn Rule>> + Send + Sync;

/// Adds inference and the kernel.
pub(super) fn implement<R: Rule>(
    operator: Operator,
    new: impl Fn(&Node<'_>) -> Result<R> + Send + Sync + 'static,
) -> Operator {
    implement_boxed(operator, std::sync::Arc::new(move |node| Ok(Box::new(new(node)?))))
}

fn implement_boxed(operator: Operator, new: std::sync::Arc<New>) -> Operator {
    let for_kernel = new.clone();
    let operator = operator.infer(move |node| {
        let (dtype, shape) = new(node)?.output(&Inputs::of_node(node))?;
        node.infer_output(0, dtype, shape.as_deref())
    });
    operator.cpu(move |node| {
        let mut rule = for_kernel(node)?;
        rule.prepare(node)?;
        Ok(move |call: &Call<'_>| match checked(&*rule, call)? {
            (dtype, shape) if shape.contains(&0) => output_bytes(call, dtype, &shape).map(drop),
            (dtype, shape) => rule.compute(call, dtype, &shape),
        })
    })
}

fn checked(rule: &dyn Rule, call: &Call<'_>) -> Result<(DType, shape::Sizes)> {
    let (dtype, shape) = rule.output(&Inputs::of_call(call))?;
    let (dtype, shape) = dtype.zip(shape).expect("a call knows its inputs");
    Ok((dtype, shape::sizes(&shape)?))
}

/// A rule with a CUDA kernel.
pub(super) trait OnCuda: Rule {
    /// Leaves the node to the CPU unless the kernel takes it.
    fn require(&self, node: &Node<'_>) -> Result<()>;

    /// As [`Rule::compute`].
    fn launch(&self, call: &Call<'_>, device: Device, dtype: DType, shape: &[usize]) -> Result<()>;
}

/// Adds inference and both kernels.
pub(super) fn implement_with_cuda<R: OnCuda>(
    operator: Operator,
    new: impl Fn(&Node<'_>) -> Result<R> + Copy + Send + Sync + 'static,
) -> Operator {
    implement(operator, new).cuda(move |node| {
        let (rule, device) = (new(node)?, Device::of(node));
        super::cuda::require_device(node)?;
        rule.require(node)?;
        Ok(move |call: &Call<'_>| match checked(&rule, call)? {
            (dtype, shape) if shape.contains(&0) => call.cuda()?.output(0, dtype, &shape).map(drop),
            (dtype, shape) => rule.launch(call, device, dtype, &shape),
        })
    })
}

/// Allocates an output of numbers.
#[allow(clippy::mut_from_ref, reason = "the host hands out each output once")]
pub(super) fn output_bytes<'c>(
    call: &'c Call<'_>,
    dtype: DType,
    shape: &[usize],
) -> Result<&'c mut [u8]> {
    assert!(dtype != DType::Bool);
    // SAFETY: the assertion.
    unsafe { call.output_bytes(0, dtype, shape) }
}

/// Sets an output of any type of float to what `fill` writes.
pub(super) fn output_floats(
    call: &Call<'_>,
    dtype: DType,
    shape: &[usize],
    fill: &dyn Fn(&mut [f32]) -> Result<()>,
) -> Result<()> {
    if dtype == DType::F32 {
        return fill(call.output(0, shape)?);
    }
    let floats = call.scratch(shape.iter().product())?;
    fill(floats)?;
    wide::write(call, 0, dtype, shape, floats)
}

/// The one scale and zero point of a tensor of bytes.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    pub(super) scale: f32,
    pub(super) zero: f32,
    pub(super) range: Range,
}

impl Affine {
    /// Reads the input `scale` and the zero point after it.
    pub(super) fn read(call: &Call<'_>, scale: usize, dtype: DType) -> Result<Self> {
        Ok(Self {
            scale: wide::scalar(call, scale, "scale")?.unwrap_or(1.0),
            zero: wide::scalar(call, scale + 1, "zero_point")?.unwrap_or(0.0),
            range: Range::of_byte(dtype),
        })
    }

    /// A byte less the zero point.
    #[inline(always)]
    pub(super) fn steps(self, byte: u8) -> f32 {
        let flip = if self.range.low < 0.0 { 0x80 } else { 0 };
        f32::from(byte ^ flip) - (self.zero - self.range.low)
    }

    #[inline(always)]
    pub(super) fn decode(self, byte: u8) -> f32 {
        self.steps(byte) * self.scale
    }

    /// The same for as many bytes as a vector has lanes.
    #[inline(always)]
    pub(super) fn decode_lanes<S: Simd>(self, simd: S, bytes: &[u8]) -> Floats<S> {
        let flip = if self.range.low < 0.0 { 0x80 } else { 0 };
        ((Ints::load_bytes(simd, bytes) ^ flip).to_floats() - (self.zero - self.range.low))
            * self.scale
    }

    #[inline(always)]
    pub(super) fn encode(self, x: f32) -> u8 {
        self.range.round(x / self.scale, self.zero) as u8
    }
}
