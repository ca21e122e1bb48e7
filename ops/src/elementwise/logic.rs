//! Operators whose results are booleans.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result};

use super::binary::{infer_shape, output_shape};
use super::narrow;
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, FLOATS, NUMBERS, Number};
use crate::support::walk::Walk;
use crate::support::wide::{self, with_float, with_wide};
use crate::support::{gpu, infer_shared_type, onnx, shared_type};

pub(super) static PTX: &str = include_str!("logic.ptx");
const BOOL: &[DType] = &[DType::Bool];

pub(super) fn operators() -> [Operator; 11] {
    let order = |name, doc, less, equal, greater| {
        let (order, types) =
            (Order { less, equal, greater }, if less || greater { NUMBERS } else { DType::ALL });
        let how = u32::from(less) | u32::from(equal) << 1 | u32::from(greater) << 2;
        pair(name, doc, types)
            .cpu(move |_| Ok(move |call: &Call<'_>| order.compare(call)))
            .cuda(move |node| pair_on_cuda(node, "Compare", how))
    };
    // Bit `i` of the table is the result if `i` operands are true.
    let gate = |name, doc, table: u8| {
        pair(name, doc, BOOL)
            .cpu(move |_| Ok(move |call: &Call<'_>| connect(call, table)))
            .cuda(move |node| pair_on_cuda(node, "Connect", table.into()))
    };
    let floats =
        [FLOATS, &[DType::F8E4M3FN, DType::F8E4M3FNUZ, DType::F8E5M2, DType::F8E5M2FNUZ]].concat();
    let detect = |name, doc| Attr::new::<bool>(name).doc(doc).default(true);
    [
        order("Equal", "Tells where `A` equals `B`. NaN equals nothing.", false, true, false),
        order("Greater", "Tells where `A` is greater than `B`.", false, false, true),
        order("GreaterOrEqual", "Tells where `A` is at least `B`.", false, true, true),
        order("Less", "Tells where `A` is less than `B`.", true, false, false),
        order("LessOrEqual", "Tells where `A` is at most `B`.", true, true, false),
        gate("And", "Tells where both operands are true.", 0b100),
        gate("Or", "Tells where either operand is true.", 0b110),
        gate("Xor", "Tells where exactly one operand is true.", 0b010),
        single("Not", "Negates each boolean.", BOOL).cuda(single_on_cuda).cpu(|_| {
            Ok(|call: &Call<'_>| test_each(call, call.input(0)?.data::<bool>()?, |x| !x))
        }),
        single("IsNaN", "Tells which elements are NaN.", &floats).opsets(9..).cuda(single_on_cuda).cpu(|_| {
            Ok(|call: &Call<'_>| {
                with_float!(call.dtype(0)?, T => test_each(call, floats_of(call)?, T::is_nan))
            })
        }),
        (single("IsInf", "Tells which elements are infinite.", &floats).opsets(10..))
            .attr(detect("detect_negative", "Whether negative infinity counts."))
            .attr(detect("detect_positive", "Whether positive infinity counts."))
            .cpu(is_infinite),
    ]
}

fn pair(name: &str, doc: &str, types: &[DType]) -> Operator {
    onnx(name, doc)
        .elementwise()
        .opsets(7..)
        .input(Port::new("A").doc("The first operand.").types(types))
        .input(Port::new("B").doc("The second operand, of the same type.").types(types))
        .output(Port::new("C").doc("The result, in the broadcast shape.").types(BOOL))
        .infer(|node| {
            infer_shared_type(node)?;
            node.infer_output(0, Some(DType::Bool), infer_shape(node)?.as_deref())
        })
}

fn single(name: &str, doc: &str, types: &[DType]) -> Operator {
    onnx(name, doc)
        .input(Port::new("X").doc("A tensor of any shape.").types(types))
        .output(Port::new("Y").doc("The result, in the same shape.").types(BOOL))
        .infer(|node| node.infer_output(0, Some(DType::Bool), node.input(0)?.shape()))
}

fn pair_on_cuda(node: &Node<'_>, entry: &'static str, how: u32) -> Result<impl Kernel + use<>> {
    gpu::require_types(node, 2, |dtype| gpu::TYPES.contains(&dtype))?;
    Ok(move |call: &Call<'_>| {
        let (shape, _) = (output_shape(call)?, shared_type(call)?);
        let walk = gpu::walk(&Walk::broadcast(&shape, [call.shape(0)?, call.shape(1)?]))?;
        let (left, right) = (gpu::any_input(call, 0)?, gpu::any_input(call, 1)?);
        let (out, len) = gpu::typed_output(call, 0, DType::Bool, &shape)?;
        let launch = gpu::threads(PTX, entry, len);
        // SAFETY: the parameters of `PAIR`; both operands broadcast to the output's shape.
        unsafe { call.cuda()?.launch(launch, &[&left, &right, &out, &len, &how, &walk]) }
    })
}

fn single_on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_types(node, 1, |dtype| gpu::TYPES.contains(&dtype))?;
    Ok(|call: &Call<'_>| {
        let input = gpu::any_input(call, 0)?;
        let (out, len) = gpu::typed_output(call, 0, DType::Bool, call.shape(0)?)?;
        // SAFETY: the function's parameters; both tensors have `len` elements.
        unsafe {
            call.cuda()?.launch(gpu::threads(PTX, "Test", len), &[&input, &out.address, &len])
        }
    })
}

/// Which ways of `A` to stand to `B` give true.
#[derive(Clone, Copy)]
struct Order {
    less: bool,
    equal: bool,
    greater: bool,
}

impl Order {
    fn compare(self, call: &Call<'_>) -> Result<()> {
        match shared_type(call)? {
            DType::String => equal_strings(call),
            dtype => with_wide!(dtype, T => self.compare_numbers::<T>(call)),
        }
    }

    fn compare_numbers<T: Number>(self, call: &Call<'_>) -> Result<()> {
        let operands = [wide::input::<T>(call, 0)?, wide::input(call, 1)?];
        test_pairs(call, operands, move |a, b| self.holds(a, b))
    }

    #[inline(always)]
    fn holds<T: Number>(self, a: T, b: T) -> bool {
        (a < b) & self.less | (a == b) & self.equal | (a > b) & self.greater
    }
}

fn equal_strings(call: &Call<'_>) -> Result<()> {
    let (a, b, shape) = (call.input(0)?, call.input(1)?, output_shape(call)?);
    let (walk, a, b) =
        (Walk::broadcast(&shape, [a.shape(), b.shape()]), a.strings()?, b.strings()?);
    for (position, out) in call.output::<bool>(0, &shape)?.iter_mut().enumerate() {
        let [left, right] = walk.offsets(position);
        *out = a.bytes(left) == b.bytes(right);
    }
    Ok(())
}

fn connect(call: &Call<'_>, table: u8) -> Result<()> {
    let [one, two] = [1, 2].map(|count| table >> count & 1 == 1);
    test_pairs(call, [call.input(0)?.data::<bool>()?, call.input(1)?.data()?], move |a, b| {
        (a ^ b) & one | a & b & two
    })
}

fn is_infinite(node: &Node<'_>) -> Result<impl Fn(&Call<'_>) -> Result<()> + use<>> {
    let (negative, positive): (bool, bool) =
        (node.attr("detect_negative")?, node.attr("detect_positive")?);
    Ok(move |call: &Call<'_>| {
        with_float!(call.dtype(0)?, T => test_each(call, floats_of(call)?, |x: T| {
            (x == T::NEG_INFINITY) & negative | (x == T::INFINITY) & positive
        }))
    })
}

/// The elements of the input, which may be 8-bit floats.
fn floats_of<'c, T: Number>(call: &'c Call<'_>) -> Result<&'c [T]> {
    let Some(values) = narrow::values(call.dtype(0)?) else { return wide::input(call, 0) };
    let bytes = call.input(0)?.bytes()?;
    let floats = call.scratch(bytes.len())?;
    floats.iter_mut().zip(bytes).for_each(|(to, &byte)| *to = values[usize::from(byte)].cast());
    Ok(floats)
}

fn test_each<T: Copy + Sync>(
    call: &Call<'_>,
    input: &[T],
    test: impl Fn(T) -> bool + Copy + Sync,
) -> Result<()> {
    Cpu::of(call).split(call.output(0, call.shape(0)?)?, 64, 1, &|start, out| {
        fill(out, &input[start..], test);
        Ok(())
    })
}

fn test_pairs<T: Copy + Sync>(
    call: &Call<'_>,
    operands: [&[T]; 2],
    test: impl Fn(T, T) -> bool + Copy + Sync,
) -> Result<()> {
    let shape = output_shape(call)?;
    let walk = Walk::broadcast(&shape, [call.shape(0)?, call.shape(1)?]);
    fill_pairs(Cpu::of(call), &walk, operands, call.output(0, &shape)?, test)
}

fn fill_pairs<T: Copy + Sync>(
    cpu: Cpu<'_>,
    walk: &Walk<2>,
    [a, b]: [&[T]; 2],
    out: &mut [bool],
    test: impl Fn(T, T) -> bool + Copy + Sync,
) -> Result<()> {
    let level = cpu.level;
    cpu.split(out, 64, 1, &|start, out| {
        for (run, [left, right]) in walk.runs(start, out.len()) {
            let (a, b, out) = (&a[left..], &b[right..], &mut out[run]);
            dispatch!(level, _ => match (walk.inner.steps, a[0], b[0]) {
                ([0, 0], a, b) => out.fill(test(a, b)),
                ([0, _], a, _) => fill(out, b, |b| test(a, b)),
                ([_, 0], _, b) => fill(out, a, |a| test(a, b)),
                _ => out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = test(a, b)),
            });
        }
        Ok(())
    })
}

#[inline(always)]
fn fill<T: Copy>(out: &mut [bool], from: &[T], test: impl Fn(T) -> bool) {
    out.iter_mut().zip(from).for_each(|(out, &x)| *out = test(x));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::{Random, cpus};

    #[test]
    fn comparisons_match_plain_indexing() {
        let at_most = Order { less: true, equal: true, greater: false };
        for mut random in Random::cases(200) {
            let (walk, [a, b], offsets) = random.broadcast();
            let expected: Vec<_> = offsets.iter().map(|&[i, j]| a[i] <= b[j]).collect();
            for cpu in cpus() {
                let mut out: Vec<_> = expected.iter().map(|right| !right).collect();
                fill_pairs(cpu, &walk, [&a, &b], &mut out, |a, b| at_most.holds(a, b)).unwrap();
                assert!(out == expected, "{walk:?} at {:?}", cpu.level);
            }
        }
    }
}
