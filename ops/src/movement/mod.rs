//! Operators that copy elements to other places without looking at them.
//!
//! They see an element as an array of bytes, or as a reference to a string, so each is compiled
//! once for each size of element and not for each type.

mod blocks;
mod concat;
mod crop;
pub(crate) mod cuda;
mod expand;
mod gather;
mod gather_elements;
mod gather_nd;
mod one_hot;
mod pad;
pub(crate) mod remap;
mod reverse_sequence;
mod scatter_elements;
mod scatter_nd;
mod select;
mod slice;
mod split;
mod strided;
mod take;
mod transpose;
mod trilu;
mod unfold;

use std::slice::{from_raw_parts, from_raw_parts_mut};

use opweave_plugin::{Call, DType, Operator, Result};
use smallvec::SmallVec;

use crate::support::agree;
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::walk::Walk;
use strided::{Item, Strided};

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![
        concat::operator(),
        gather::operator(),
        gather_elements::operator(),
        one_hot::operator(),
        reverse_sequence::operator(),
        select::operator(),
        transpose::operator(),
        unfold::operator(),
    ];
    operators.extend(blocks::operators());
    operators.extend(crop::operators());
    operators.extend(expand::operators());
    operators.extend(gather_nd::operators());
    operators.extend(pad::operators());
    operators.extend(scatter_elements::operators());
    operators.extend(scatter_nd::operators());
    operators.extend(split::operators());
    operators.extend(slice::operators());
    operators.extend(take::operators());
    operators.extend(trilu::operators());
    operators
}

/// Sets the first output to slices of the first input, along an axis that has `size` of them, each
/// of `width` elements. The indices are in range.
pub(crate) fn pick(
    call: &Call<'_>,
    indices: &[i64],
    size: usize,
    width: usize,
    shape: &[usize],
) -> Result<()> {
    gather::Picks { indices, size, width }.apply(call, 1, shape)
}

/// The numbers of 4 or 8 bytes that `walk` visits, copied unless they are in that order already.
pub(crate) fn rearranged<'a, T: Number>(
    cpu: Cpu<'a>,
    from: &'a [T],
    walk: Walk<1>,
) -> Result<&'a [T]> {
    const { assert!(matches!(size_of::<T>(), 4 | 8)) };
    let (len, source) = (walk.len(), Strided { first: 0, walk });
    if len == 0 || source.is_contiguous() {
        return Ok(&from[..len]);
    }
    let copy = cpu.scratch::<T>(len)?;
    // SAFETY: numbers have no padding, and any bytes are a number.
    let (from, to): (&[u8], &mut [u8]) = unsafe {
        let to = from_raw_parts_mut(copy.as_mut_ptr().cast(), size_of_val(copy));
        (from_raw_parts(from.as_ptr().cast(), size_of_val(from)), to)
    };
    match size_of::<T>() {
        4 => source.fill(cpu, &[from.as_chunks::<4>().0], to.as_chunks_mut().0)?,
        _ => source.fill(cpu, &[from.as_chunks::<8>().0], to.as_chunks_mut().0)?,
    }
    Ok(copy)
}

/// A way to fill an output with elements of the inputs.
trait Movement {
    /// Writes all of `out`, which is not empty.
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()>;

    /// Sets the only output from the first `inputs` inputs.
    fn apply(&self, call: &Call<'_>, inputs: usize, shape: &[usize]) -> Result<()> {
        self.set(call, &(0..inputs).collect::<SmallVec<[_; 8]>>(), 0, shape)
    }

    /// Sets an output from the inputs at these positions, which must have one type.
    fn set(&self, call: &Call<'_>, inputs: &[usize], output: usize, shape: &[usize]) -> Result<()> {
        agree(inputs.iter().filter_map(|&index| call.dtype(index).ok()))?;
        let ports = Ports { call, inputs, output, shape };
        match call.dtype(inputs[0])? {
            DType::String => ports.strings(&|cpu, from, out| self.fill(cpu, from, out)),
            dtype => match dtype.size() {
                1 => ports.bytes::<1>(&|cpu, from, out| self.fill(cpu, from, out)),
                2 => ports.bytes::<2>(&|cpu, from, out| self.fill(cpu, from, out)),
                4 => ports.bytes::<4>(&|cpu, from, out| self.fill(cpu, from, out)),
                _ => ports.bytes::<8>(&|cpu, from, out| self.fill(cpu, from, out)),
            },
        }
    }
}

/// [`Movement::fill`] for one kind of item.
type Fill<'a, T> = dyn Fn(Cpu<'_>, &[&[T]], &mut [T]) -> Result<()> + 'a;

/// The tensors of one movement.
struct Ports<'a> {
    call: &'a Call<'a>,
    inputs: &'a [usize],
    output: usize,
    shape: &'a [usize],
}

impl Ports<'_> {
    fn bytes<const SIZE: usize>(self, fill: &Fill<'_, [u8; SIZE]>) -> Result<()> {
        let Self { call, inputs, output, shape } = self;
        // SAFETY: unless the call fails, each element becomes one of the same type.
        let out = unsafe { call.output_bytes(output, call.dtype(inputs[0])?, shape)? };
        if out.is_empty() {
            return Ok(());
        }
        let inputs = inputs.iter().map(|&index| Ok(call.input(index)?.bytes()?.as_chunks().0));
        fill(Cpu::of(call), &inputs.collect::<Result<SmallVec<[_; 8]>>>()?, out.as_chunks_mut().0)
    }

    /// What moves is each string's input and position, in memory that counts against the limit.
    fn strings(self, fill: &Fill<'_, [u64; 2]>) -> Result<()> {
        let Self { call, inputs, output, shape } = self;
        let inputs = inputs.iter().map(|&index| call.input(index)?.strings());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let table = |len: usize| {
            call.scratch::<u64>(len.saturating_mul(2)).map(|flat| flat.as_chunks_mut::<2>().0)
        };
        let places = inputs.iter().zip(0..).map(|(strings, input)| {
            let places = table(strings.len())?;
            places.iter_mut().zip(0..).for_each(|(place, position)| *place = [input, position]);
            Ok(&*places)
        });
        let (places, out) = (places.collect::<Result<Vec<_>>>()?, table(shape.iter().product())?);
        if !out.is_empty() {
            fill(Cpu::of(call), &places, out)?;
        }
        let strings = out.iter().map(|&[input, position]| {
            inputs.get(input as usize).map_or(&[][..], |input| input.bytes(position as usize))
        });
        call.output_strings(output, shape, strings)
    }
}
