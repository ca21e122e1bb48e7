//! Loads, stores, atomics and address conversions.

use super::Decoder;
use super::rounding::Format;
use crate::ptx::kernel::{Op, Place, Update};
use crate::ptx::syntax::Operand;
use crate::ptx::types::{Kind, Space, Type};
use crate::status::Result;

/// There are no caches here, and accesses happen in program order.
const HINTS: &[&str] = &["volatile", "ca", "cg", "cs", "lu", "cv", "wb", "wt"];

pub(super) fn decode(d: &mut Decoder<'_, '_>, name: &str) -> Result {
    let space = d.take(Space::parse).unwrap_or(Space::Generic);
    let ty = d.ty(|ty| ty.kind != Kind::Predicate)?;
    match name {
        "cvta" if space != Space::Generic && ty == Type::U64 => {
            d.flag("to");
            d.compute([ty], |[address]| address)?;
        }
        "ld" | "ldu" => {
            d.one_of(HINTS);
            if space == Space::Global {
                d.flag("nc");
            }
            let [to, address] = d.operands()?;
            let to = elements(d, to)?.iter().map(|to| d.destination(to)).collect::<Result<_>>()?;
            let place = place(d, address, space, ty)?;
            d.emit(Op::Load { place, to });
        }
        "st" if space != Space::Const => {
            d.one_of(HINTS);
            let [address, from] = d.operands()?;
            let from = elements(d, from)?.iter().map(|a| d.source(a, ty)).collect::<Result<_>>()?;
            let place = place(d, address, space, ty)?;
            d.emit(Op::Store { place, from });
        }
        "atom" | "red" if matches!(space, Space::Generic | Space::Global | Space::Shared) => {
            atomic(d, name == "atom", space, ty)?;
        }
        _ => return Err(d.unknown()),
    }
    Ok(())
}

fn elements<'a>(d: &mut Decoder<'a, '_>, operand: &'a Operand<'a>) -> Result<&'a [Operand<'a>]> {
    match (d.one_of(&["v2", "v4"]), operand) {
        (None, Operand::Vector(parts)) if parts.len() == 1 => Ok(parts),
        (None, scalar) => Ok(std::slice::from_ref(scalar)),
        (Some("v2"), Operand::Vector(parts)) if parts.len() == 2 => Ok(parts),
        (Some("v4"), Operand::Vector(parts)) if parts.len() == 4 => Ok(parts),
        _ => Err(d.malformed("the vector has the wrong length")),
    }
}

pub(super) fn place<'a>(
    d: &mut Decoder<'a, '_>,
    at: &Operand<'a>,
    space: Space,
    ty: Type,
) -> Result<Place> {
    let mut words = d.instruction.opcode.split('.');
    let atomic = words.any(|word| matches!(word, "atom" | "red" | "volatile"));
    match *at {
        Operand::Address(base, offset) => {
            Ok(Place { space, base: d.named(base)?, offset, ty, atomic })
        }
        _ => Err(d.malformed("expected an address")),
    }
}

fn atomic(d: &mut Decoder<'_, '_>, returns: bool, space: Space, ty: Type) -> Result {
    let name = d.required(&["add", "min", "max", "and", "or", "xor", "exch", "cas"])?;
    let update: Update = match name {
        "add" if ty.kind == Kind::Float => {
            let flush = ty == Type::F32 && space != Space::Shared;
            let format = Format { flush, ..Format::plain(ty) };
            Box::new(move |old, a, _| format.write(format.read(old) + format.read(a)))
        }
        _ if ty.kind == Kind::Float => return Err(d.unknown()),
        "add" => Box::new(|old, a, _| old.wrapping_add(a)),
        "min" => Box::new(move |old, a, _| ty.number(old).min(ty.number(a)) as u64),
        "max" => Box::new(move |old, a, _| ty.number(old).max(ty.number(a)) as u64),
        "and" => Box::new(|old, a, _| old & a),
        "or" => Box::new(|old, a, _| old | a),
        "xor" => Box::new(|old, a, _| old ^ a),
        "exch" => Box::new(|_, a, _| a),
        _ => Box::new(move |old, a, b| if ty.truncate(old ^ a) == 0 { b } else { old }),
    };
    let (to, address, a, b) = match (returns, name, d.instruction.operands.as_slice()) {
        (true, "cas", [to, address, a, b]) => (d.destination(to)?, address, a, b),
        (true, _, [to, address, a]) if name != "cas" => (d.destination(to)?, address, a, a),
        (false, _, [address, a]) if name != "cas" => (d.builder.temporary(), address, a, a),
        _ => return Err(d.malformed("the wrong number of operands")),
    };
    let from = [d.source(a, ty)?, d.source(b, ty)?];
    let place = place(d, address, space, ty)?;
    d.emit(Op::Atomic { place, to, from, update });
    Ok(())
}
