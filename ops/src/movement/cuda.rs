//! The CUDA kernels of this family, for elements of any size.

use opweave_plugin::{Call, Launch, Node, Param, Result};

use super::gather::Picks;
use super::strided::{Deliver, Strided};
use crate::support::gpu::{self, Data, Divisor, NULL, THREADS};
use crate::support::shape;
use crate::support::walk::Walk;

static PTX: &str = include_str!("cuda.ptx");
/// `TILE` of `cuda.cu`.
const TILE: usize = 32;
/// The inputs that one launch of `Concat` takes.
const PARTS: usize = 8;
/// The indices that the two kernels of `Gather` take. A launch has room for 4 KB.
const FEW: usize = 128;
const MANY: usize = 1000;

/// How a node sets its outputs to elements of its first input, if it can do that here.
pub(super) fn deliver(node: &Node<'_>) -> Result<Deliver> {
    gpu::require_plain(node, 1).and(Ok(view_or_copy))
}

fn view_or_copy(source: &Strided, call: &Call<'_>, output: usize, shape: &[usize]) -> Result<()> {
    if source.is_contiguous() && !shape.contains(&0) {
        return call.set_output(output, &call.value(0)?.view(source.first, shape)?);
    }
    let (out, _) = gpu::typed_output(call, output, call.dtype(0)?, shape)?;
    copy(call, source, gpu::any_input(call, 0)?, out)
}

/// The elements of an input that `walk` visits, copied unless they are in that order already.
pub(crate) fn rearranged(call: &Call<'_>, index: usize, walk: Walk<1>) -> Result<Data> {
    let (input, len, source) =
        (gpu::any_input(call, index)?, walk.len(), Strided { first: 0, walk });
    if len == 0 || source.is_contiguous() {
        return Ok(input);
    }
    let out = gpu::scratch(call, call.dtype(index)?, len)?;
    copy(call, &source, input, out).map(|()| out)
}

/// `out` has room for the elements, whose number is a [`gpu::count`].
fn copy(call: &Call<'_>, source: &Strided, input: Data, out: Data) -> Result<()> {
    let (cuda, len, first) = (call.cuda()?, source.walk.len() as u32, source.first as u32);
    if len == 0 {
        return Ok(());
    }
    let entry = match input.element_size() {
        2 => Some("Transpose2"),
        4 => Some("Transpose4"),
        _ => None,
    };
    let Some((Walk { outer, inner: rows }, entry)) = source.transposed_rows().zip(entry) else {
        let in_quads = gpu::walks_in_quads(&source.walk, [input.advance(source.first)]);
        let (launch, quads) =
            gpu::elements(PTX, "Copy", len, in_quads && gpu::is_aligned(&[out], &[]));
        let walk = gpu::walk(&source.walk)?;
        // SAFETY: the function's parameters; the walk visits only elements of the input.
        return unsafe { cuda.launch(launch, &[&input, &out, &len, &quads, &first, &walk]) };
    };
    let (matrices, columns) = (Walk::new(outer), source.walk.inner);
    let tiles = matrices.len() * rows.size.div_ceil(TILE) * columns.size.div_ceil(TILE);
    let launch = Launch::new(PTX, entry, [tiles as u32, 1, 1], [THREADS, 1, 1]);
    let [rows, columns, step] = [rows.size, columns.size, columns.steps[0]].map(|x| x as u32);
    let matrices = gpu::walk(&matrices)?;
    // SAFETY: the function's parameters, which describe the same walk in three parts.
    unsafe { cuda.launch(launch, &[&input, &out, &rows, &columns, &step, &first, &matrices]) }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Part {
    data: Data,
    len: u32,
    quads: u32,
    column: u32,
    width: Divisor,
}

impl Param for Part {}

/// Makes each of the output's `rows` rows of the same row of every input in turn.
pub(super) fn concat(call: &Call<'_>, rows: usize, shape: &[usize]) -> Result<()> {
    let (out, out_len @ 1..) = gpu::output(call, shape)? else { return Ok(()) };
    let (out_width, mut column) = (out_len / rows as u32, 0);
    for first in (0..call.num_inputs()).step_by(PARTS) {
        let mut parts = [Part { data: NULL, len: 0, quads: 0, column: 0, width: [0; 3] }; PARTS];
        let (count, mut threads) = (PARTS.min(call.num_inputs() - first), 0);
        for (index, part) in (first..).zip(&mut parts[..count]) {
            let (data, len) = (gpu::any_input(call, index)?, call.input(index)?.len() as u32);
            let width = len as usize / rows;
            let in_quads = gpu::is_aligned(&[data, out], &[width, column, out_width as usize]);
            let quads = if in_quads { len / 4 } else { 0 };
            *part = Part { data, len, quads, column: column as u32, width: gpu::divisor(width) };
            (column, threads) = (column + width, threads.max(len - 3 * quads));
        }
        let grid = [threads.div_ceil(THREADS), count as u32, 1];
        let launch = Launch::new(PTX, "Concat", grid, [THREADS, 1, 1]);
        // SAFETY: the function's parameters; the parts' widths add up to the output's.
        unsafe { call.cuda()?.launch(launch, &[&parts, &out, &out_width])? };
    }
    Ok(())
}

/// The indices travel in the launches, so that neither they nor a verdict on them is waited for.
pub(super) fn gather<I: Copy + Into<i64>>(
    call: &Call<'_>,
    picks: &Picks<'_, I>,
    shape: &[usize],
) -> Result<()> {
    let (out, len @ 1..) = gpu::output(call, shape)? else { return Ok(()) };
    let (input, &Picks { indices, size, width }) = (gpu::any_input(call, 0)?, picks);
    let in_quads = gpu::is_aligned(&[input, out], &[width]);
    for (first, some) in (0..).step_by(MANY).zip(indices.chunks(MANY)) {
        let (few, mut many) = (some.len() <= FEW, [0_u32; MANY]);
        for (to, &index) in many.iter_mut().zip(some) {
            *to = shape::wrap(index.into(), size).unwrap_or_default() as u32;
        }
        let (entry, resolved): (_, &dyn Param) = match many.first_chunk::<FEW>() {
            Some(start) if few => ("Gather128", start),
            _ => ("Gather1000", &many),
        };
        let len = len / indices.len() as u32 * some.len() as u32;
        let ((launch, quads), out) =
            (gpu::elements(PTX, entry, len, in_quads), out.advance(first * width));
        let picks = describe(width, some.len(), [size, indices.len()]);
        // SAFETY: the parameters of `GATHER`; every index is in range.
        unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &quads, &picks, resolved])? };
    }
    Ok(())
}

/// The kernels' `Picks`.
fn describe(width: usize, count: usize, [size, out_size]: [usize; 2]) -> [u32; 8] {
    let ([a, b, c], [d, e, f]) = (gpu::divisor(width), gpu::divisor(count));
    [a, b, c, d, e, f, size as u32, out_size as u32]
}

/// The same by the second input, which is `i32` on the device. `size` is not 0 unless that is empty.
pub(super) fn take(call: &Call<'_>, size: usize, width: usize, shape: &[usize]) -> Result<()> {
    let (out, len @ 1..) = gpu::output(call, shape)? else { return Ok(()) };
    let (input, indices, count) =
        (gpu::any_input(call, 0)?, gpu::any_input(call, 1)?, call.input(1)?.len());
    let (launch, quads) = gpu::elements(PTX, "Take", len, gpu::is_aligned(&[input, out], &[width]));
    let picks = describe(width, count, [size, count]);
    // SAFETY: the function's parameters; it reads only the first `size` slices.
    unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &quads, &picks, &indices.address]) }
}

/// `Where`, whose inputs broadcast to this shape.
pub(super) fn select(call: &Call<'_>, shape: &[usize]) -> Result<()> {
    let [condition, x, y] = [0, 1, 2].map(|index| gpu::any_input(call, index));
    let (condition, x, y) = (condition?, x?, y?);
    let first = gpu::walk(&Walk::broadcast(shape, [call.shape(0)?, call.shape(1)?]))?;
    let second = gpu::walk(&Walk::broadcast(shape, [call.shape(2)?]))?;
    let (out, len) = gpu::typed_output(call, 0, call.dtype(1)?, shape)?;
    let launch = gpu::threads(PTX, "Where", len);
    // SAFETY: the function's parameters; the walks visit only elements of the inputs.
    unsafe { call.cuda()?.launch(launch, &[&condition, &x, &y, &out, &len, &first, &second]) }
}
