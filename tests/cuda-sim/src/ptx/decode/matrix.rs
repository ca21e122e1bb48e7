//! What came with compute capability 8.0: asynchronous copies, and tensor cores for 16-bit floats.

use half::{bf16, f16};

use super::Decoder;
use super::access::place;
use crate::ptx::kernel::{Op, Register};
use crate::ptx::syntax::{Literal, Operand};
use crate::ptx::types::{Space, Type};
use crate::status::Result;

pub(super) fn decode(d: &mut Decoder<'_, '_>, name: &str) -> Result {
    if d.builder.target() < 80 {
        return Err(d.malformed("it needs the target sm_80"));
    }
    let op = match name {
        "cp" if d.flag("async") => copy(d)?,
        "ldmatrix" => load(d)?,
        "mma" => multiply(d)?,
        "cvt" => return convert_pair(d),
        _ => return Err(d.unknown()),
    };
    d.emit(op);
    Ok(())
}

fn require(d: &mut Decoder<'_, '_>, modifiers: &[&str]) -> Result {
    modifiers.iter().try_for_each(|name| d.required(&[name]).map(drop))
}

fn copy(d: &mut Decoder<'_, '_>) -> Result<Op> {
    use {Literal::Integer, Operand::Literal as Number};
    match (d.required(&["cg", "commit_group", "wait_group"])?, &d.instruction.operands[..]) {
        ("commit_group", []) => Ok(Op::GroupCopies),
        ("wait_group", &[Number(Integer(pending))]) => Ok(Op::AwaitCopies(pending as usize)),
        ("cg", [to, from, Number(Integer(16)), bytes]) => {
            require(d, &["shared", "global"])?;
            let (to, from) = (
                place(d, to, Space::Shared, Type::U64)?,
                place(d, from, Space::Global, Type::U64)?,
            );
            Ok(Op::StartCopy { to, from, bytes: d.source(bytes, Type::U32)? })
        }
        _ => Err(d.malformed("only copies of 16 bytes with a source size are simulated")),
    }
}

fn load(d: &mut Decoder<'_, '_>) -> Result<Op> {
    require(d, &["sync", "aligned", "m8n8", "shared", "b16"])?;
    let (count, is_transposed) = (d.required(&["x1", "x2", "x4"])?, d.flag("trans"));
    let [Operand::Vector(to), rows] = d.operands()? else {
        return Err(d.malformed("expected a vector"));
    };
    if count != format!("x{}", to.len()) {
        return Err(d.malformed("the vector has the wrong length"));
    }
    let to = to.iter().map(|to| d.destination(to)).collect::<Result<_>>()?;
    Ok(Op::LoadMatrices { rows: place(d, rows, Space::Shared, Type::U64)?, to, is_transposed })
}

fn multiply(d: &mut Decoder<'_, '_>) -> Result<Op> {
    let widen: fn(u16) -> f32 = match d.modifiers[..] {
        [.., "row", "col", "f32", "f16", "f16", "f32"] => |bits| f16::from_bits(bits).into(),
        [.., "row", "col", "f32", "bf16", "bf16", "f32"] => |bits| bf16::from_bits(bits).into(),
        _ => return Err(d.unknown()),
    };
    d.modifiers.truncate(d.modifiers.len() - 6);
    require(d, &["sync", "aligned", "m16n8k16"])?;
    let [to, a, b, c] = d.operands()?;
    Ok(Op::MultiplyMatrices {
        to: vector(d, to, |d, part| d.destination(part))?,
        a: vector(d, a, |d, part| d.source(part, Type::B32))?,
        b: vector(d, b, |d, part| d.source(part, Type::B32))?,
        c: vector(d, c, |d, part| d.source(part, Type::F32))?,
        widen,
    })
}

fn vector<'a, 'b, const N: usize>(
    d: &mut Decoder<'a, 'b>,
    operand: &'a Operand<'a>,
    register: fn(&mut Decoder<'a, 'b>, &Operand<'a>) -> Result<Register>,
) -> Result<[Register; N]> {
    let parts = if let Operand::Vector(parts) = operand { &parts[..] } else { &[] };
    let registers = parts.iter().map(|part| register(d, part)).collect::<Result<Vec<_>>>()?;
    registers.try_into().map_err(|_| d.malformed(format_args!("expected a vector of {N}")))
}

/// The first source goes to the upper half.
fn convert_pair(d: &mut Decoder<'_, '_>) -> Result {
    let narrow: fn(f32) -> u16 = match d.required(&["f16x2", "bf16x2"])? {
        "f16x2" => |x| f16::from_f32(x).to_bits(),
        _ => |x| bf16::from_f32(x).to_bits(),
    };
    require(d, &["rn", "f32"])?;
    let half = move |bits: u64| match f32::from_bits(bits as u32) {
        x if x.is_nan() => 0x7fff,
        x => u64::from(narrow(x)),
    };
    d.compute([Type::F32; 2], move |[high, low]| half(high) << 16 | half(low))
}
