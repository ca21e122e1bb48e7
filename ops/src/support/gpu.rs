//! What the CUDA kernels share on the host: the other half of `gpu.cuh`, `data.cuh` and `team.cuh`.
//!
//! They count elements in 32 bits, which a GPU divides much faster than 64.
//! A *quad* is four neighbouring elements, which one instruction moves if they are aligned.

use opweave_plugin::{Call, DType, DevicePtr, Error, Launch, Node, Param, Result, ensure};

use super::staged::SINGLES;
use super::walk::Walk;

/// The threads of a block, unless a kernel says otherwise.
pub(crate) const THREADS: u32 = 256;
/// What stands for an omitted input.
pub(crate) const NULL: Data = Data { address: DevicePtr(0), kind: 0, shift: 2 };
/// The types that kernels can compute with, in the order of their `Type`.
pub(crate) const TYPES: [DType; 7] =
    [DType::F32, DType::F16, DType::BF16, DType::Bool, DType::U8, DType::I32, DType::I64];
const MAX_AXES: usize = 8;

/// The elements of a tensor on the device.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Data {
    pub(crate) address: DevicePtr,
    /// The kernels' `Type`.
    pub(crate) kind: u32,
    shift: u32,
}

impl Param for Data {}

impl Data {
    pub(crate) fn new(address: DevicePtr, dtype: DType) -> Self {
        let kind = TYPES.iter().position(|&known| known == dtype).unwrap_or(TYPES.len());
        Self { address, kind: kind as u32, shift: dtype.size().max(1).ilog2() }
    }

    /// Its type, if it is one of [`TYPES`].
    pub(crate) fn dtype(self) -> Option<DType> {
        TYPES.get(self.kind as usize).copied()
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self.dtype(), Some(DType::F16 | DType::BF16))
    }

    pub(crate) fn element_size(self) -> usize {
        1 << self.shift
    }

    /// The elements from this one on.
    pub(crate) fn advance(self, elements: usize) -> Self {
        Self { address: DevicePtr(self.address.0 + ((elements as u64) << self.shift)), ..self }
    }

    /// Whether a thread can move this many elements at once, from here and from any multiples of
    /// these steps on. No instruction moves more than 16 bytes.
    pub(crate) fn takes(self, lanes: usize, steps: &[usize]) -> bool {
        self.address.0.is_multiple_of((lanes << self.shift).min(16) as u64)
            && steps.iter().all(|step| step.is_multiple_of(lanes))
    }
}

/// What the choice of a kernel depends on.
#[derive(Clone, Copy)]
pub(crate) struct Device {
    /// Whether it runs the modules whose names start with `half_`.
    pub(crate) has_tensor_cores: bool,
    pub(crate) multiprocessors: usize,
}

impl Device {
    pub(crate) fn of(node: &Node<'_>) -> Self {
        let multiprocessors = node.multiprocessors().max(1) as usize;
        Self { has_tensor_cores: node.compute_capability() >= 80, multiprocessors }
    }
}

/// Leaves a node to the CPU unless those of its first `inputs` inputs that it has are known to have
/// a type that the kernel `takes`, and none is known to have more axes than a kernel can walk.
pub(crate) fn require_types(
    node: &Node<'_>,
    inputs: usize,
    takes: impl Fn(DType) -> bool,
) -> Result<()> {
    for input in (0..inputs).filter_map(|index| node.input(index).ok()) {
        let dtype = input.dtype().ok_or_else(|| takes_only("inputs whose types are known"))?;
        if !takes(dtype) {
            return Err(Error::unsupported(format_args!("the CUDA kernel does not take {dtype}")));
        }
        check_axes(input.shape().map_or(0, <[_]>::len))?;
    }
    Ok(())
}

/// The same for `f32`, `f16` and `bf16`.
pub(crate) fn require_floats(node: &Node<'_>, inputs: usize) -> Result<()> {
    require_types(node, inputs, |dtype| SINGLES.contains(&dtype))
}

/// The same for a kernel that only moves elements.
pub(crate) fn require_plain(node: &Node<'_>, inputs: usize) -> Result<()> {
    require_types(node, inputs, |dtype| dtype != DType::String && !dtype.is_container())
}

/// Leaves a node to the CPU unless it is what the kernel `takes`.
pub(crate) fn require(is_so: bool, takes: &str) -> Result<()> {
    if is_so { Ok(()) } else { Err(takes_only(takes)) }
}

/// The error that leaves a node to the CPU.
pub(crate) fn takes_only(what: &str) -> Error {
    Error::unsupported(format_args!("the CUDA kernel takes only {what}"))
}

/// Leaves a node to the CPU if its first input may hold strings, which a GPU cannot.
pub(crate) fn refuse_strings(node: &Node<'_>) -> Result<()> {
    match node.input(0)?.dtype() {
        None | Some(DType::String) => Err(Error::unsupported("the input may hold strings")),
        Some(_) => Ok(()),
    }
}

/// Refuses a walk that is too long for a kernel. In a constructor, that leaves the node to the CPU.
pub(crate) fn check_axes(axes: usize) -> Result<()> {
    if axes > MAX_AXES {
        let message = format!("the CUDA kernel takes at most {MAX_AXES} axes, not {axes}");
        return Err(Error::unsupported(message));
    }
    Ok(())
}

/// A number of elements or threads as a kernel takes it, with room to round it up.
pub(crate) fn count(count: usize) -> Result<u32> {
    i32::try_from(count).map(i32::cast_unsigned).map_err(|_| {
        Error::unsupported(format_args!("{count} elements are too many for the CUDA kernel"))
    })
}

/// An input of any type whose offsets all fit a [`count`].
pub(crate) fn any_input(call: &Call<'_>, index: usize) -> Result<Data> {
    let input = call.input(index)?;
    count(input.len())?;
    Ok(Data::new(input.device_ptr()?, input.dtype()))
}

/// The same for floats.
pub(crate) fn input(call: &Call<'_>, index: usize) -> Result<Data> {
    let dtype = call.dtype(index)?;
    ensure!(SINGLES.contains(&dtype), "expected f32, f16 or bf16, not {dtype}");
    any_input(call, index)
}

/// The same, or [`NULL`] if the node omits it.
pub(crate) fn optional(call: &Call<'_>, index: usize) -> Result<Data> {
    if call.has_input(index) { input(call, index) } else { Ok(NULL) }
}

/// Allocates an output, and returns it with its number of elements.
pub(crate) fn typed_output(
    call: &Call<'_>,
    index: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<(Data, u32)> {
    let len = count(shape.iter().product())?;
    Ok((Data::new(call.cuda()?.output(index, dtype, shape)?, dtype), len))
}

/// The same for the first output, in the type of the first input.
pub(crate) fn output(call: &Call<'_>, shape: &[usize]) -> Result<(Data, u32)> {
    typed_output(call, 0, call.dtype(0)?, shape)
}

/// The same, in the buffer of one of the first `inputs` inputs if that can be had.
pub(crate) fn output_over(call: &Call<'_>, shape: &[usize], inputs: usize) -> Result<(Data, u32)> {
    let dtype = call.dtype(0)?;
    for index in 0..inputs {
        if (call.shape(index)?, call.dtype(index)?) == (shape, dtype)
            && let Some(out) = call.cuda()?.reuse(0, index)?
        {
            return Ok((Data::new(out, dtype), count(shape.iter().product())?));
        }
    }
    output(call, shape)
}

/// Allocates working memory for `len` elements.
pub(crate) fn scratch(call: &Call<'_>, dtype: DType, len: usize) -> Result<Data> {
    Ok(Data::new(call.cuda()?.scratch(count(len)? as usize * dtype.size())?, dtype))
}

/// Whether quads are aligned in all these tensors, and at any multiples of these steps.
pub(crate) fn is_aligned(tensors: &[Data], steps: &[usize]) -> bool {
    tensors.iter().all(|data| data.takes(4, steps))
}

/// A thread for each part that `with_elements` makes of `len` elements, and the number of quads.
pub(crate) fn elements<'a>(
    ptx: &'static str,
    entry: &'a str,
    len: u32,
    in_quads: bool,
) -> (Launch<'a>, u32) {
    let quads = if in_quads { len / 4 } else { 0 };
    (threads(ptx, entry, len - 3 * quads), quads)
}

/// At least `threads` threads.
pub(crate) fn threads<'a>(ptx: &'static str, entry: &'a str, threads: u32) -> Launch<'a> {
    Launch::new(ptx, entry, [threads.div_ceil(THREADS), 1, 1], [THREADS, 1, 1])
}

/// A team for each of `lines` lines of `len` elements, which its members read a few at a time.
pub(crate) fn teams<'a>(
    ptx: &'static str,
    entry: &'a str,
    [lines, len]: [u32; 2],
    in_quads: bool,
) -> Launch<'a> {
    let loads = if in_quads { len / 4 } else { len };
    let size = loads.div_ceil(4).next_power_of_two().min(THREADS);
    Launch::new(ptx, entry, [lines.div_ceil(THREADS / size), 1, 1], [size, THREADS / size, 1])
}

/// Teams of one, for lines that lie side by side, where neighbouring threads should take
/// neighbouring lines. With few lines that would leave the device idle.
pub(crate) fn teams_side_by_side<'a>(
    ptx: &'static str,
    entry: &'a str,
    [lines, len]: [u32; 2],
) -> Launch<'a> {
    teams(ptx, entry, [lines, if lines < THREADS { len } else { 1 }], false)
}

/// The kernels' `Divisor`.
pub(crate) type Divisor = [u32; 3];

/// Prepares a [`count`] for division. For 0, by which nothing is ever divided, 1 stands in.
pub(crate) fn divisor(value: usize) -> Divisor {
    let value = u64::from(value as u32).max(1);
    let power = value.next_power_of_two();
    [value, ((power - value) << 32) / value + 1, power.ilog2().into()].map(|part| part as u32)
}

/// A walk over one or two tensors from [`input`] or [`output`], laid out as the kernels' `Walk`.
pub(crate) fn walk<const N: usize>(walk: &Walk<N>) -> Result<[[u32; 5]; MAX_AXES]> {
    check_axes(walk.outer.len() + 1)?;
    let mut axes = [[1, 1, 0, 0, 0]; MAX_AXES];
    for (to, axis) in axes.iter_mut().zip([&walk.inner].into_iter().chain(walk.outer.iter().rev()))
    {
        to[..3].copy_from_slice(&divisor(axis.size));
        to[3..][..N].copy_from_slice(&axis.steps.map(|step| step as u32));
    }
    Ok(axes)
}

/// Whether each four positions of a walk are, in each tensor, an aligned quad or one element.
pub(crate) fn walks_in_quads<const N: usize>(walk: &Walk<N>, tensors: [Data; N]) -> bool {
    let fits = |i: usize| match walk.inner.steps[i] {
        0 => true,
        1 => is_aligned(&[tensors[i]], &[]) && walk.outer.iter().all(|axis| axis.steps[i] % 4 == 0),
        _ => false,
    };
    (walk.outer.is_empty() || walk.inner.size.is_multiple_of(4)) && (0..N).all(fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_up_to_the_greatest_count() {
        const MOST: u32 = i32::MAX as u32;
        for value in (1..300).chain([65_535, 65_537, (1 << 30) - 1, 1 << 30, (1 << 30) + 1, MOST]) {
            let [_, factor, shift] = divisor(value as usize);
            let last = MOST / value * value;
            for n in [0, value - 1, value, last - 1, last, MOST] {
                let high = ((u64::from(n) * u64::from(factor)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
