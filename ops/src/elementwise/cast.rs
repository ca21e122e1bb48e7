//! `Cast` and `CastLike`, between numbers, booleans and strings.

use opweave_plugin::{Attr, Call, DType, Error, Kernel, Node, Operator, Port, Result, TensorRef};

use crate::support::cpu::Cpu;
use crate::support::number::{Convert, Exact, convert, with_type};
use crate::support::{gpu, onnx};

static PTX: &str = include_str!("cast.ptx");

pub(super) fn operators() -> [Operator; 6] {
    let unused = "Matters only for 8-bit floats, which are not supported.";
    let saturate = Attr::new::<bool>("saturate").doc(unused).default(true);
    let round_mode = Attr::new::<String>("round_mode").doc(unused).default("up");
    [
        operator().opsets(9..19),
        operator().opsets(19..24).attr(saturate.clone()),
        operator().opsets(24..).attr(saturate.clone()).attr(round_mode.clone()),
        like().opsets(15..19),
        like().opsets(19..24).attr(saturate.clone()),
        like().opsets(24..).attr(saturate).attr(round_mode),
    ]
}

fn operator() -> Operator {
    let doc = "Converts each element to another type. Integers wrap. A float that becomes an \
               integer rounds towards zero and saturates, and NaN becomes 0.";
    let to = "The type, as ONNX numbers it: 1 is f32, 6 is i32, 7 is i64, 9 is bool.";
    onnx("Cast", doc)
        .input(Port::new("input").doc("A tensor of any type.").copied())
        .output(Port::new("output").doc("The converted tensor, in the same shape.").view())
        .attr(Attr::new::<i64>("to").doc(to))
        .infer(|node| node.infer_output(0, Some(Cast::new(node)?.to), node.input(0)?.shape()))
        .cpu(Cast::new)
        .cuda(on_cuda)
}

fn like() -> Operator {
    onnx("CastLike", "Converts each element to the type of another tensor, as `Cast` does.")
        .input(Port::new("input").doc("A tensor of any type."))
        .input(Port::new("target_type").doc("A tensor of the type to convert to.").shape_only())
        .output(Port::new("output").doc("The converted tensor, in the same shape.").view())
        .infer(|node| node.infer_output(0, node.input(1)?.dtype(), node.input(0)?.shape()))
        .cpu(|_| Ok(|call: &Call<'_>| Cast { to: call.dtype(1)? }.run(call)))
}

/// The error for one of ONNX's other types.
fn lacking(number: i64) -> Error {
    let names = "complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 \
                 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2";
    let name = names.split(' ').zip(14..).find(|&(_, known)| known == number);
    let name = name.map_or(String::new(), |(name, _)| format!(", {name}"));
    Error::unsupported(format_args!("cannot cast to ONNX type {number}{name}"))
}

struct Cast {
    to: DType,
}

impl Cast {
    fn new(node: &Node<'_>) -> Result<Self> {
        let to = match node.attr::<i64>("to")? {
            1 => DType::F32,
            2 => DType::U8,
            3 => DType::I8,
            4 => DType::U16,
            5 => DType::I16,
            6 => DType::I32,
            7 => DType::I64,
            8 => DType::String,
            9 => DType::Bool,
            10 => DType::F16,
            11 => DType::F64,
            12 => DType::U32,
            13 => DType::U64,
            16 => DType::BF16,
            to => return Err(lacking(to)),
        };
        Ok(Self { to })
    }

    fn cast_from<A: Convert>(&self, call: &Call<'_>, input: TensorRef<'_>) -> Result<()> {
        let (from, shape) = (input.data::<A>()?, input.shape());
        match self.to {
            DType::String => call.output_strings(0, shape, from.iter().map(|&x| print(x))),
            DType::Bool => cast_all::<A, bool>(call, from, shape),
            to => with_type!(to, B => cast_all::<A, B>(call, from, shape)),
        }
    }
}

impl Kernel for Cast {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.input(0)?;
        match (input.dtype(), self.to) {
            (from, to) if from == to => call.forward(0, 0),
            (DType::String, DType::Bool) => parse_all::<bool>(call, input),
            (DType::String, to) => with_type!(to, B => parse_all::<B>(call, input)),
            (DType::Bool, _) => self.cast_from::<bool>(call, input),
            (from, _) => with_type!(from, A => self.cast_from::<A>(call, input)),
        }
    }
}

/// Casts only to `f32`, since integers are mostly indices or sizes, which are read on the host.
fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    let entry = match (node.input(0)?.dtype(), Cast::new(node)?.to) {
        (Some(DType::F32), DType::F32) => None,
        (Some(DType::Bool | DType::U8), DType::F32) => Some("FromU8"),
        (Some(DType::I32), DType::F32) => Some("FromI32"),
        (Some(DType::I64), DType::F32) => Some("FromI64"),
        _ => return Err(gpu::takes_only("bool, u8, i32 or i64 that become f32")),
    };
    Ok(move |call: &Call<'_>| {
        let Some(entry) = entry else { return call.forward(0, 0) };
        let (input, (out, len)) =
            (call.input(0)?.device_ptr()?, gpu::output(call, call.shape(0)?)?);
        let (launch, quads) = gpu::elements(PTX, entry, len, gpu::is_aligned(&[out], &[]));
        // SAFETY: the parameters of `CAST` for the input's type; both tensors have `len` elements.
        unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &quads]) }
    })
}

fn cast_all<A: Convert, B: Convert>(call: &Call<'_>, from: &[A], shape: &[usize]) -> Result<()> {
    Cpu::of(call).split(call.output::<B>(0, shape)?, 64, 2, &|start, to| {
        convert(&from[start..], to);
        Ok(())
    })
}

fn parse_all<B: Convert>(call: &Call<'_>, input: TensorRef<'_>) -> Result<()> {
    let strings = input.strings()?;
    for (index, to) in call.output::<B>(0, input.shape())?.iter_mut().enumerate() {
        *to = B::from_exact(parse(strings.text(index)?)?);
    }
    Ok(())
}

fn parse(text: &str) -> Result<Exact> {
    (text.parse().map(Exact::Signed))
        .or_else(|_| text.parse().map(Exact::Unsigned))
        .or_else(|_| text.parse().map(Exact::Float))
        .map_err(|_| Error::invalid(format_args!("{text:?} is not a number")))
}

/// The shortest plain decimal that reads back as the same number, or ONNX's name for it.
fn print<A: Convert>(number: A) -> String {
    match number.to_exact() {
        Exact::Signed(x) => x.to_string(),
        Exact::Unsigned(x) => x.to_string(),
        Exact::Float(x) if x.is_infinite() => x.to_string().to_uppercase(),
        Exact::Float(x) if A::DTYPE == DType::F64 => x.to_string(),
        Exact::Float(x) => (x as f32).to_string(),
    }
}
