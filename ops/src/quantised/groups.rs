//! Which elements share a scale and a zero point, and reading all three whatever their types.

use std::ops::Range;

use opweave_plugin::{Attr, Call, DType, Dim, Node, Result, TensorRef, bf16, ensure, f16};

use super::rule::Inputs;
use crate::elementwise::narrow;
use crate::simd::{Level, dispatch};
use crate::support::shape::{self, Dims, PerAxis};

/// The most elements of a run.
pub(super) const RUN: usize = 256;

/// The attributes with which `QuantizeLinear` and `DequantizeLinear` group elements.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub(super) axis: i64,
    /// 0 if there are no blocks.
    pub(super) block: usize,
}

impl Grouping {
    pub(super) fn axis_attr() -> Attr {
        let doc = "The axis along which the scale changes, unless there is only one.";
        Attr::new::<i64>("axis").doc(doc).default(1)
    }

    pub(super) fn block_attr() -> Attr {
        let doc = "How many neighbours along `axis` share a scale, which then has the input's rank. \
                   With 0, the scale is a vector or a number.";
        Attr::new::<i64>("block_size").doc(doc).default(0)
    }

    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { axis: node.attr("axis")?, block: size_attr(node, "block_size")? })
    }

    /// Checks the inputs `scale` and `zero` against the tensor `x`.
    pub(super) fn check(self, inputs: &Inputs, [x, scale, zero]: [usize; 3]) -> Result<()> {
        let Some(scales) = inputs.shape(scale) else { return Ok(()) };
        let may_be_single = |shape| shape::check_single(shape, "").is_ok();
        if let Some(zeros) = inputs.shape(zero) {
            let fits =
                shape::agree(zeros, scales) || [zeros, scales].into_iter().all(may_be_single);
            ensure!(fits, "the zero point is {zeros:?}, but the scale is {scales:?}");
        }
        let Some(x) = inputs.shape(x).filter(|_| !may_be_single(scales)) else { return Ok(()) };
        let axis = shape::axis(self.axis, x.len())?;
        let mut wanted = Dims::from_slice(if self.block == 0 { &x[axis..=axis] } else { x });
        if self.block > 0 {
            wanted[axis] = blocks(x[axis], self.block);
        }
        ensure!(
            shape::agree(scales, &wanted),
            "the scale is {scales:?}, but {x:?} needs {wanted:?}"
        );
        Ok(())
    }

    /// For shapes that have been checked.
    pub(super) fn groups(self, x: &[usize], scales: &[usize]) -> Result<Groups> {
        if scales.iter().all(|&size| size == 1) {
            return Ok(Groups::new([(x.iter().product(), 1, [0; 2])]));
        }
        let axis = shape::axis(self.axis, x.len())?;
        let (outer, inner) = (x[..axis].iter().product(), x[axis + 1..].iter().product());
        let steps = match self.block {
            0 => [0, 1, 0],
            _ => [scales[axis] * inner, inner, 1],
        };
        let axes = [(outer, 1), (x[axis], self.block.max(1)), (inner, 1)].into_iter().zip(steps);
        Ok(Groups::new(axes.map(|((size, block), step)| (size, block, [step; 2]))))
    }
}

/// An attribute that must not be negative.
pub(super) fn size_attr(node: &Node<'_>, name: &str) -> Result<usize> {
    let size: i64 = node.attr(name)?;
    ensure!(size >= 0, "`{name}` must not be negative, but is {size}");
    Ok(size as usize)
}

/// How many blocks cover an axis.
pub(super) fn blocks(size: Dim, block: usize) -> Dim {
    size.size().map_or(Dim::UNKNOWN, |size| size.div_ceil(block).into())
}

/// For each axis: its size, the size of its blocks, and the steps of the scales and of the zero
/// points from one block to the next.
pub(super) struct Groups(PerAxis<(usize, usize, [usize; 2])>);

/// Neighbouring elements, with the offsets of their first scale and zero point.
pub(super) struct Run {
    pub(super) elements: Range<usize>,
    offsets: [usize; 2],
    /// Whether each element has the next scale and zero point.
    varies: bool,
}

impl Groups {
    pub(super) fn new(axes: impl IntoIterator<Item = (usize, usize, [usize; 2])>) -> Self {
        Self(axes.into_iter().filter(|&(size, ..)| size != 1).collect())
    }

    /// The longest run from `start` that stops before `end`.
    pub(super) fn run(&self, start: usize, end: usize) -> Run {
        let (mut rest, mut offsets) = (start, [0; 2]);
        for &(size, block, steps) in self.0.iter().rev() {
            let index = rest % size / block;
            (rest, offsets) = (rest / size, [0, 1].map(|at| offsets[at] + index * steps[at]));
        }
        let (size, block, steps) = self.0.last().copied().unwrap_or((1, 1, [0; 2]));
        let (at, varies) = (start % size, block == 1 && steps == [1; 2]);
        let same = if varies || steps == [0; 2] { size } else { block - at % block };
        Run { elements: start..end.min(start + same.min(size - at).min(RUN)), offsets, varies }
    }
}

/// The elements of a tensor, which are read as `f32`.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) dtype: DType,
    /// How many share a byte, from its low end.
    pub(super) per_byte: usize,
}

impl<'a> Elements<'a> {
    pub(super) fn of(tensor: TensorRef<'a>) -> Result<Self> {
        Ok(Self { bytes: tensor.bytes()?, dtype: tensor.dtype(), per_byte: 1 })
    }

    pub(super) fn optional(call: &'a Call<'_>, input: usize) -> Result<Option<Self>> {
        call.has_input(input).then(|| Self::of(call.input(input)?)).transpose()
    }

    /// The same bytes as packed unsigned integers.
    pub(super) fn with_bits(self, bits: usize) -> Self {
        match bits {
            2 => Self { dtype: DType::U2, per_byte: 4, ..self },
            4 => Self { dtype: DType::U4, per_byte: 2, ..self },
            _ => self,
        }
    }

    pub(super) fn get(&self, level: Level, index: usize) -> f32 {
        let mut one = [0.0];
        self.read(level, index, &mut one);
        one[0]
    }

    pub(super) fn read(&self, level: Level, start: usize, to: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(from: &[u8], to: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            to.iter_mut().zip(from.as_chunks().0).for_each(|(to, &from)| *to = read(from));
        }

        if let Some(table) = narrow::values(self.dtype) {
            let (shift, bits) = (self.per_byte.ilog2(), 8 / self.per_byte);
            for (at, to) in (start..).zip(to) {
                let code = self.bytes[at >> shift] >> ((at & (self.per_byte - 1)) * bits);
                *to = table[usize::from(code)];
            }
            return;
        }
        let from = &self.bytes[start * self.dtype.size()..];
        match self.dtype {
            DType::U8 => dispatch!(level, _ => each(from, to, |[x]| x.into())),
            DType::I8 => dispatch!(level, _ => each(from, to, |[x]| x.cast_signed().into())),
            DType::U16 => each(from, to, |x| u16::from_ne_bytes(x).into()),
            DType::I16 => each(from, to, |x| i16::from_ne_bytes(x).into()),
            DType::I32 => each(from, to, |x| i32::from_ne_bytes(x) as f32),
            DType::F16 => each(from, to, |x| f16::from_ne_bytes(x).into()),
            DType::BF16 => each(from, to, |x| bf16::from_ne_bytes(x).into()),
            _ => each(from, to, f32::from_ne_bytes),
        }
    }
}

type Visit<'a> = dyn FnMut(Range<usize>, &[f32], &[f32]) + 'a;

/// The scales and zero points of a tensor.
pub(super) struct Parameters<'a> {
    pub(super) groups: Groups,
    pub(super) scales: Elements<'a>,
    pub(super) zeros: Option<Elements<'a>>,
    /// What stands in for omitted zero points.
    pub(super) zero: f32,
}

impl<'a> Parameters<'a> {
    /// For the inputs of a call that [`Grouping::check`] has accepted.
    pub(super) fn new(
        call: &'a Call<'_>,
        grouping: Grouping,
        [x, scale, zero]: [usize; 3],
    ) -> Result<Self> {
        let groups = grouping.groups(call.shape(x)?, call.shape(scale)?)?;
        let (scales, zeros) = (Elements::of(call.input(scale)?)?, Elements::optional(call, zero)?);
        Ok(Self { groups, scales, zeros, zero: 0.0 })
    }

    /// Calls `visit` with runs that cover `elements`, and the scale and zero point of each element.
    pub(super) fn each_run(&self, level: Level, elements: Range<usize>, visit: &mut Visit<'_>) {
        let (mut start, mut both) = (elements.start, [[0.0; RUN], [self.zero; RUN]]);
        while start < elements.end {
            let run = self.groups.run(start, elements.end);
            let (len, sources) = (run.elements.len(), [Some(self.scales), self.zeros]);
            for ((from, to), offset) in sources.iter().zip(&mut both).zip(run.offsets) {
                match from {
                    Some(from) if run.varies => from.read(level, offset, &mut to[..len]),
                    Some(from) => to[..len].fill(from.get(level, offset)),
                    None => {}
                }
            }
            start = run.elements.end;
            visit(run.elements, &both[0][..len], &both[1][..len]);
        }
    }

    /// Dequantises the elements of `x` from `start` on.
    pub(super) fn dequantise(&self, level: Level, x: Elements<'_>, start: usize, out: &mut [f32]) {
        self.each_run(level, start..start + out.len(), &mut |run, scales, zeros| {
            let out = &mut out[run.start - start..run.end - start];
            x.read(level, run.start, out);
            dispatch!(level, _ => {
                for ((out, scale), zero) in out.iter_mut().zip(scales).zip(zeros) {
                    *out = (*out - zero) * scale;
                }
            });
        });
    }
}
