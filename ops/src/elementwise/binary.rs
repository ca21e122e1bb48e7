//! The table of operators that combine broadcast inputs of one type.

use opweave_plugin::{Call, DType, Kernel, Node, Operator, Port, Result};

use super::logic;
use super::zip::{self, Binary, Loop};
use crate::support::cpu::Cpu;
use crate::support::number::{NUMBERS, Number, with_type};
use crate::support::shape::{self, Dims, Sizes};
use crate::support::staged::SINGLES;
use crate::support::walk::Walk;
use crate::support::{gpu, infer_shared_type, onnx, shared_type};

static PTX: &str = include_str!("binary.ptx");

/// Each row is the documentation, the name, the kind of ports and the formula.
macro_rules! table {
    ($(#[doc = $doc:literal] $name:ident: $ports:ident, |$a:ident, $b:ident| $formula:expr;)*) => {
        $(#[doc = $doc]
        pub(super) struct $name;

        impl Binary for $name {
            #[inline(always)]
            fn apply<T: Number>($a: T, $b: T) -> Option<T> {
                $formula
            }
        })*

        /// The loop for `f32` of the row with this name.
        pub(crate) fn named(name: &str) -> Option<Loop<f32>> {
            match name {
                $(stringify!($name) => Some(zip::vectorised::<$name>),)*
                "Pow" => Some(super::pow::floats),
                "PRelu" => Some(zip::vectorised::<super::prelu::PRelu>),
                _ => None,
            }
        }

        pub(super) fn operators() -> Vec<Operator> {
            vec![$(kernels::<$name>($ports(stringify!($name), $doc.trim()), stringify!($name))),*]
        }
    };
}

table! {
    /// Adds two tensors, with broadcasting. Integers wrap.
    Add: pair, |a, b| Some(a.add(b));
    /// Subtracts `B` from `A`, with broadcasting. Integers wrap.
    Sub: pair, |a, b| Some(a.sub(b));
    /// Multiplies two tensors element by element, with broadcasting. Integers wrap.
    Mul: pair, |a, b| Some(a.mul(b));
    /// Divides `A` by `B`, with broadcasting. Integers round towards zero, and refuse a zero `B`.
    Div: pair, |a, b| a.div(b);
    /// Takes the greatest of the inputs at each position, with broadcasting. NaN wins.
    Max: many, |a, b| Some(a.greater(b));
    /// Takes the least of the inputs at each position, with broadcasting. NaN wins.
    Min: many, |a, b| Some(a.lesser(b));
}

pub(super) fn pair(name: &str, doc: &str) -> Operator {
    onnx(name, doc)
        .elementwise()
        .opsets(7..)
        .input(Port::new("A").doc("The first operand.").types(NUMBERS))
        .input(Port::new("B").doc("The second operand, of the same type.").types(NUMBERS))
        .output(result_port("C"))
        .infer(infer)
}

fn many(name: &str, doc: &str) -> Operator {
    many_of(name, doc, NUMBERS)
}

pub(super) fn many_of(name: &str, doc: &str, types: &[DType]) -> Operator {
    onnx(name, doc)
        .elementwise()
        .opsets(6..)
        .input(Port::new("data_0").doc("Tensors of one type.").types(types).variadic())
        .output(result_port(&name.to_lowercase()).types(types))
        .infer(infer)
}

pub(super) fn result_port(name: &str) -> Port {
    Port::new(name).doc("The result, in the broadcast shape.").types(NUMBERS).reuses_input()
}

fn kernels<F: Binary>(operator: Operator, name: &'static str) -> Operator {
    operator.cpu(|_| Ok(run::<F> as fn(&Call<'_>) -> _)).cuda(move |node| OnCuda::new(node, name))
}

pub(super) fn infer(node: &Node<'_>) -> Result<()> {
    node.infer_output(0, infer_shared_type(node)?, infer_shape(node)?.as_deref())
}

/// The shape that all inputs broadcast to, if all their ranks are known.
pub(crate) fn infer_shape(node: &Node<'_>) -> Result<Option<Dims>> {
    let mut all = Dims::new();
    for index in 0..node.num_inputs() {
        let Some(input) = node.input(index)?.shape() else { return Ok(None) };
        all = shape::broadcast(&all, input)?;
    }
    shape::count(&all)?;
    Ok(Some(all))
}

/// The shape that all inputs broadcast to.
pub(crate) fn output_shape(call: &Call<'_>) -> Result<Sizes> {
    let mut all = shape::dims(call.shape(0)?);
    for index in 1..call.num_inputs() {
        all = shape::broadcast(&all, &shape::dims(call.shape(index)?))?;
    }
    shape::sizes(&all)
}

pub(super) fn run<F: Binary>(call: &Call<'_>) -> Result<()> {
    match shared_type(call)? {
        DType::F32 => fold(call, zip::vectorised::<F>).map(drop),
        dtype => with_type!(dtype, T => fold(call, zip::plain::<F, T>).map(drop)),
    }
}

/// Combines the first two inputs, in the buffer of either if it can be had, and then the result
/// with each further input. A lone input is combined with itself. Returns the output.
#[allow(clippy::mut_from_ref, reason = "the host hands out each output once")]
pub(super) fn fold<'c, T: Number>(call: &'c Call<'_>, each_run: Loop<T>) -> Result<&'c mut [T]> {
    let (cpu, shape) = (Cpu::of(call), output_shape(call)?);
    let pair = [0, call.num_inputs().min(2) - 1];
    let (reused, out) = take_output::<T>(call, &shape, pair)?;
    let operand = |index| match reused == Some(index) {
        true => Ok(None),
        false => call.input(index)?.data().map(Some),
    };
    let walk = Walk::broadcast(&shape, [call.shape(pair[0])?, call.shape(pair[1])?]);
    zip::zip(cpu, &walk, [operand(pair[0])?, operand(pair[1])?], out, each_run)?;
    for index in 2..call.num_inputs() {
        let walk = Walk::broadcast(&shape, [&shape, call.shape(index)?]);
        zip::zip(cpu, &walk, [None, operand(index)?], out, each_run)?;
    }
    Ok(out)
}

/// The output, and which of the inputs `candidates` it has taken over.
#[allow(clippy::mut_from_ref, reason = "the host hands out each output once")]
fn take_output<'c, T: Number>(
    call: &'c Call<'_>,
    shape: &[usize],
    candidates: [usize; 2],
) -> Result<(Option<usize>, &'c mut [T])> {
    for index in candidates {
        if call.shape(index)? == shape
            && let Some(out) = call.reuse(0, index)?
        {
            return Ok((Some(index), out));
        }
    }
    Ok((None, call.output(0, shape)?))
}

/// Folds the inputs as [`fold`] does, with the function of `binary.cu` that has this name.
pub(super) struct OnCuda(&'static str);

/// In the order of the kernel for integers.
const ON_INTEGERS: [&str; 5] = ["Add", "Sub", "Mul", "Max", "Min"];

impl OnCuda {
    pub(super) fn new(node: &Node<'_>, name: &'static str) -> Result<Self> {
        let takes = |dtype| match dtype {
            DType::U8 | DType::I32 | DType::I64 => ON_INTEGERS.contains(&name),
            _ => SINGLES.contains(&dtype),
        };
        gpu::require_types(node, node.num_inputs(), takes).map(|()| Self(name))
    }
}

impl Kernel for OnCuda {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (shape, is_float) = (output_shape(call)?, SINGLES.contains(&call.dtype(0)?));
        let on_integers = ON_INTEGERS.iter().position(|&name| name == self.0 && !is_float);
        let input = if on_integers.is_some() { gpu::any_input } else { gpu::input };
        on_integers.map(|_| shared_type(call)).transpose()?;
        let (mut left, mut left_shape) = (input(call, 0)?, call.shape(0)?);
        let second = call.num_inputs().min(2) - 1;
        let mut right = input(call, second)?;
        let (out, len) = gpu::output_over(call, &shape, second + 1)?;
        for index in second..call.num_inputs() {
            if index > second {
                right = input(call, index)?;
            }
            let walk = Walk::broadcast(&shape, [left_shape, call.shape(index)?]);
            let in_quads =
                gpu::walks_in_quads(&walk, [left, right]) && gpu::is_aligned(&[out], &[]);
            let (launch, how) = match on_integers {
                Some(which) => (gpu::threads(logic::PTX, "Integers", len), which as u32),
                None => gpu::elements(PTX, self.0, len, in_quads),
            };
            let walk = gpu::walk(&walk)?;
            // SAFETY: the parameters of `BINARY` or `PAIR`; both operands broadcast to the output's shape.
            unsafe { call.cuda()?.launch(launch, &[&left, &right, &out, &len, &how, &walk])? };
            (left, left_shape) = (out, &shape);
        }
        Ok(())
    }
}
