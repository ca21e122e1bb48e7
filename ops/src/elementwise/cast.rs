//! `Cast` and `CastLike`, between numbers, booleans and strings.

use opweave_plugin::{Attr, Call, DType, Error, Kernel, Node, Operator, Port, Result, TensorRef};

use super::narrow::{self, Direction, Rounding};
use crate::support::cpu::Cpu;
use crate::support::gpu::Data;
use crate::support::number::{Convert, Exact, convert, with_type};
use crate::support::staged::SINGLES;
use crate::support::{choice, gpu, onnx};

static PTX: &str = include_str!("cast.ptx");

const SATURATE_SINCE: i64 = 19;
const ROUND_MODE_SINCE: i64 = 24;

pub(super) fn operators() -> [Operator; 6] {
    let saturate = "Whether an 8-bit float that is out of range becomes the nearest finite one.";
    let saturate = Attr::new::<bool>("saturate").doc(saturate).default(true);
    let round_mode = "How to round to `f8e8m0`: `up`, `down` or `nearest`.";
    let round_mode = Attr::new::<String>("round_mode").doc(round_mode).default("up");
    let saturating = |it: Operator| it.attr(saturate.clone());
    [
        operator().opsets(6..SATURATE_SINCE),
        saturating(operator()).opsets(SATURATE_SINCE..ROUND_MODE_SINCE),
        saturating(operator()).opsets(ROUND_MODE_SINCE..).attr(round_mode.clone()),
        like().opsets(15..SATURATE_SINCE),
        saturating(like()).opsets(SATURATE_SINCE..ROUND_MODE_SINCE),
        saturating(like()).opsets(ROUND_MODE_SINCE..).attr(round_mode),
    ]
}

fn port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::ALL, DType::NARROW].concat())
}

fn operator() -> Operator {
    let doc = "Converts each element to another type. Integers wrap. A float that becomes an \
               integer rounds towards zero and saturates, and NaN becomes 0. For 2 or 4 bits, it \
               rounds to the nearest and wraps.";
    let to = "The type, as ONNX numbers it: 1 is f32, 6 is i32, 7 is i64, 9 is bool.";
    onnx("Cast", doc)
        .elementwise()
        .input(port("input", "A tensor of any type.").copied())
        .output(port("output", "The converted tensor, in the same shape.").view())
        .attr(Attr::new::<i64>("to").doc(to))
        .infer(|node| node.infer_output(0, Some(Cast::new(node)?.to), node.input(0)?.shape()))
        .cpu(Cast::new)
        .cuda(on_cuda)
}

fn like() -> Operator {
    onnx("CastLike", "Converts each element to the type of another tensor, as `Cast` does.")
        .input(port("input", "A tensor of any type."))
        .input(port("target_type", "A tensor of the type to convert to.").shape_only())
        .output(port("output", "The converted tensor, in the same shape.").view())
        .infer(|node| {
            rounding(node)?;
            node.infer_output(0, node.input(1)?.dtype(), node.input(0)?.shape())
        })
        .cpu(|node| {
            let rounding = rounding(node)?;
            Ok(move |call: &Call<'_>| Cast { to: call.dtype(1)?, rounding }.run(call))
        })
}

/// The type that has this number in ONNX.
pub(crate) fn onnx_type(number: i64) -> Result<DType> {
    use DType::*;
    let ordinary = [F32, U8, I8, U16, I16, I32, I64, String, Bool, F16, F64, U32, U64];
    let later = [BF16, F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, U4, I4, F4E2M1, F8E8M0, U2, I2];
    let mut all = (1..).zip(ordinary).chain((16..).zip(later));
    all.find(|&(known, _)| known == number).map(|(_, dtype)| dtype).ok_or_else(|| {
        let name = match number {
            14 => ", complex64",
            15 => ", complex128",
            _ => "",
        };
        Error::unsupported(format_args!("cannot cast to ONNX type {number}{name}"))
    })
}

fn rounding(node: &Node<'_>) -> Result<Rounding> {
    let directions =
        [("up", Direction::Up), ("down", Direction::Down), ("nearest", Direction::Nearest)];
    Ok(Rounding {
        saturates: node.opset() < SATURATE_SINCE || node.attr("saturate")?,
        direction: match node.opset() {
            ROUND_MODE_SINCE.. => choice(node, "round_mode", &directions)?,
            _ => Direction::Up,
        },
    })
}

struct Cast {
    to: DType,
    rounding: Rounding,
}

impl Cast {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { to: onnx_type(node.attr("to")?)?, rounding: rounding(node)? })
    }

    fn cast_from<A: Convert>(&self, call: &Call<'_>, from: &[A]) -> Result<()> {
        let shape = call.shape(0)?;
        match self.to {
            DType::String => call.output_strings(0, shape, from.iter().map(|&x| print(x))),
            DType::Bool => cast_all::<A, bool>(call, from, shape),
            to if DType::NARROW.contains(&to) => self.narrow(call, &|at| Ok(from[at].to_exact())),
            to => with_type!(to, B => cast_all::<A, B>(call, from, shape)),
        }
    }

    /// Casts from a narrow type, by way of one that holds its `values`.
    fn widen<A: Convert>(&self, call: &Call<'_>, values: &[f32; 256]) -> Result<()> {
        let bytes = call.input(0)?.bytes()?;
        let wide = call.scratch::<A>(bytes.len())?;
        wide.iter_mut().zip(bytes).for_each(|(to, &byte)| *to = values[usize::from(byte)].cast());
        self.cast_from(call, wide)
    }

    /// Casts to a narrow type.
    fn narrow(
        &self,
        call: &Call<'_>,
        from: &(dyn Fn(usize) -> Result<Exact> + Sync),
    ) -> Result<()> {
        // SAFETY: the type is not `bool`.
        let out = unsafe { call.output_bytes(0, self.to, call.shape(0)?)? };
        Cpu::of(call).split(out, 64, 32, &|start, out| {
            for (at, to) in (start..).zip(out) {
                *to = narrow::encode(from(at)?, self.to, self.rounding);
            }
            Ok(())
        })
    }
}

impl Kernel for Cast {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.input(0)?;
        match (input.dtype(), self.to) {
            (from, to) if from == to => call.forward(0, 0),
            (DType::String, DType::Bool) => parse_all::<bool>(call, input),
            (DType::String, to) if DType::NARROW.contains(&to) => {
                let strings = input.strings()?;
                self.narrow(call, &|at| parse(strings.text(at)?))
            }
            (DType::String, to) => with_type!(to, B => parse_all::<B>(call, input)),
            (DType::Bool, _) => self.cast_from::<bool>(call, input.data()?),
            (from, _) => match narrow::values(from) {
                Some(values) if narrow::is_integer(from) => self.widen::<i8>(call, values),
                Some(values) => self.widen::<f32>(call, values),
                None => with_type!(from, A => self.cast_from::<A>(call, input.data()?)),
            },
        }
    }
}

/// Casts only to `f32`, since integers are mostly indices or sizes, which are read on the host.
fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    let to = Cast::new(node)?.to;
    gpu::require_types(node, 1, |from| gpu::TYPES.contains(&from))?;
    gpu::require(gpu::TYPES.contains(&to), "floats of up to 32 bits, bool, u8, i32 and i64")?;
    Ok(move |call: &Call<'_>| {
        let (from, input) = (call.dtype(0)?, gpu::any_input(call, 0)?);
        if from == to {
            return call.forward(0, 0);
        }
        let (out, len) = gpu::typed_output(call, 0, to, call.shape(0)?)?;
        launch(call, input, out, len)
    })
}

/// Both have `len` elements, of [`gpu::TYPES`].
fn launch(call: &Call<'_>, input: Data, out: Data, len: u32) -> Result<()> {
    let are_floats =
        [input, out].iter().all(|it| it.dtype().is_some_and(|it| SINGLES.contains(&it)));
    let entry = if are_floats { "BetweenFloats" } else { "Other" };
    let (launch, quads) =
        gpu::elements(PTX, entry, len, are_floats && gpu::is_aligned(&[input, out], &[]));
    // SAFETY: the parameters of both functions.
    unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &quads]) }
}

/// Floats on the device as `f32`, for a kernel that takes no others.
pub(crate) fn widened(call: &Call<'_>, floats: Data, len: usize) -> Result<Data> {
    if !floats.is_half() {
        return Ok(floats);
    }
    let wide = gpu::scratch(call, DType::F32, len)?;
    launch(call, floats, wide, len as u32).map(|()| wide)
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
